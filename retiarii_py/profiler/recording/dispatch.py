"""The dispatch mode that runs each operator on meta tensors and logs it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._util.devices import unsupported
from ..cuda.scratch import Scratch
from ..support import OFFLOADED, RANDOM
from . import memo
from .log import MemoryKind, Operator, Phase
from .memo import META, Traits
from .values import Value

if TYPE_CHECKING:
    from .recorder import Recorder

aten = torch.ops.aten
_ADD, _ITEM = aten.add.Tensor, aten._local_scalar_dense.default
_TRANSFERS = (aten._to_copy.default, aten.copy_.default)
_MASKS = (torch.bool, torch.uint8)
_NO_KERNEL = ('no fake impl', 'Meta kernel', "'Meta' backend", 'meta tensor', 'data-independent', 'register_fake')


class OperatorMode(TorchDispatchMode):
    """Sees every operator below autograd."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.ledger, self.log = recorder, recorder.ledger, recorder.log
        self.gpu = recorder.gpu
        self.context = (self.gpu.capability, self.gpu.multiprocessors, torch.get_default_dtype())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps every call in a guard, and imports the compiler to do so

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            traits = memo.traits(op)
            if traits.is_composite:  # arrives whole only in inference mode
                with self:
                    return op.decompose(*args, **(kwargs or {}))
            if traits.is_view:
                return op(*args, **(kwargs or {}))
            return self._run(op, traits, args, kwargs or {})

    def _run(self, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [traits.name, op._overloadname, self.context]
        tensors: list[Tensor] = []
        memo.describe(args, key, tensors)
        if kwargs:
            key += kwargs
            memo.describe(kwargs.values(), key, tensors)
        on_host = [tensor for tensor in tensors if not tensor.is_meta]
        device = kwargs.get('device')
        if len(on_host) == len(tensors) and device != META:
            if traits.is_random:
                self.recorder.drew_on_host = True
            elif traits.reads_values and self.recorder.drew_on_host and self.recorder.phase is not Phase.OPTIMIZER:
                self.recorder.note(RANDOM)
            return op(*args, **kwargs)
        if device is not None and device != META:
            if op is aten._to_copy.default and not args[0].is_floating_point() and self.ledger.view(args[0]):
                return op(self.ledger.read(args[0], traits.name), **kwargs)
            if op is aten._to_copy.default and device.type == 'cpu' and args[0].is_floating_point():
                self.recorder.note(OFFLOADED)
            return self._run(op, traits, args, {**kwargs, 'device': META})
        if op is aten._pack_padded_sequence.default:
            return self._log(traits, op(args[0], self.ledger.read(args[1], traits.name), args[2]))
        if on_host:
            if traits.written and isinstance(args[0], Tensor) and not args[0].is_meta:
                raise unsupported(traits.name, 'it writes to a CPU tensor. Create that tensor with device=x.device')
            if op not in _TRANSFERS and any(tensor.dim() for tensor in on_host):
                args, kwargs = tree_map_only(Tensor, self._adopt, (args, kwargs))
                return self._run(op, traits, args, kwargs)
            key += [tensor.is_meta for tensor in tensors]
        self.ledger.notice(tensors)
        if traits.reads_values and (result := self._from_values(op, traits, args, kwargs)) is not NotImplemented:
            return result

        if traits.returns_nothing and traits.name.startswith(('aten._foreach_', 'aten._fused_')):
            result = self._log(traits, None)
        else:
            try:
                result, outcome = memo.call(op, args, kwargs, key, tensors, self.gpu)
            except RuntimeError as error:
                if isinstance(error, NotImplementedError) or any(words in str(error) for words in _NO_KERNEL):
                    raise unsupported(traits.name, 'it has no meta kernel, or one that needs data') from error
                raise
            self._log(traits, result, outcome.flops, outcome.scratch)
        if op is _ADD and self.recorder.phase is Phase.BACKWARD:
            self._watch_sum(args, result)
        self._follow_values(op, traits, args, kwargs, tensors, result)
        return result

    def _adopt(self, tensor: Tensor) -> Tensor:
        """A CPU tensor that meets device tensors, such as a loss's targets, would be on the device too."""
        return tensor if tensor.is_meta or not tensor.dim() else self.ledger.twin(tensor, MemoryKind.INPUTS, known=True)

    def _log(self, traits: Traits, result: Any, flops: int = 0, scratch: Scratch | None = None) -> Any:
        recorder, log = self.recorder, self.log
        module = recorder.current_module()
        log.operators.append(Operator(traits.name, recorder.phase, module, flops, len(log.events)))
        kind = recorder.result_kind()
        held = [log.allocate(size, MemoryKind.TEMPORARIES, module) for size in scratch.copies] if scratch else []
        for position, output in enumerate(result if isinstance(result, tuple | list) else (result,)):
            if isinstance(output, Tensor) and output.is_meta:
                if output.layout != torch.strided:
                    raise unsupported(traits.name, 'the size of a sparse tensor depends on its values')
                entry = self.ledger.track(output, kind, module)
                if traits.written and (size := output.untyped_storage().nbytes()) > entry.storage.nbytes:
                    old, entry.storage = entry.storage, log.allocate(size, entry.storage.kind, module)  # resized
                    log.free(old)
                if scratch and (workspace := scratch.workspaces.get(position)):
                    log.free(log.allocate(workspace, MemoryKind.TEMPORARIES, module, optional=True))
        if scratch:
            held += [log.allocate(size, MemoryKind.TEMPORARIES, module) for size in scratch.buffers]
        if traits.uses_cublas:
            recorder.use_cublas()
        for storage in reversed(held):
            log.free(storage)
        return result

    def _watch_sum(self, args: Any, total: Tensor) -> None:
        """Note a sum of gradients that CUDA may do in place. A view shares its storage, which rules that out."""
        first, ledger = args[0], self.ledger
        if torch.is_grad_enabled() or not isinstance(args[1], Tensor) or not first.is_meta or first._is_view():
            return
        entry, new = ledger.entry(first), ledger.entry(total)
        same = first.shape == total.shape and first.dtype == total.dtype
        if entry and new and same and (first.is_contiguous() or is_non_overlapping_and_dense_or_false(first)):
            ledger.pending_sum = (entry, new, len(self.log.operators))

    def _from_values(self, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator whose result, or its shape, depends on values. `NotImplemented` if this call's does not."""

        def read(tensor: Tensor) -> Tensor:
            return self.ledger.read(tensor, traits.name)

        if op is aten.index.Tensor:
            if not any(index is not None and index.dtype in _MASKS for index in args[1]):
                return NotImplemented
            indices: list[Tensor | None] = []
            for index in args[1]:
                if index is None or index.dtype not in _MASKS:
                    indices.append(index)
                    continue
                if index.shape != args[0].shape[len(indices) : len(indices) + index.dim()]:
                    raise IndexError(f'a mask of shape {list(index.shape)} cannot index {list(args[0].shape)}')
                indices += self._to_device(traits, read(index).nonzero()).unbind(1)
            return self._run(op, traits, (args[0], indices), kwargs)
        if op is aten.masked_select.default:
            x, mask = torch.broadcast_tensors(*args)
            return self._from_values(aten.index.Tensor, traits, (x, [mask]), {})
        if op is _ITEM and self.recorder.phase is Phase.OPTIMIZER and self.ledger.view(args[0]) is None:
            self.recorder.note('the optimizer reads numbers from the device, which were taken to be 1')
            return torch.ones((), dtype=args[0].dtype, device='cpu').item()
        if kwargs.get('output_size') is not None or op.overloadpacket is aten._ctc_loss:
            return NotImplemented
        args, kwargs = tree_map_only(Tensor, read, (args, kwargs))
        return tree_map_only(Tensor, lambda real: self._to_device(traits, real), op(*args, **kwargs))

    def _to_device(self, traits: Traits, real: Tensor) -> Tensor:
        result = self._log(traits, torch.empty(real.shape, dtype=real.dtype, device=META))
        self.ledger.track(result, MemoryKind.TEMPORARIES, '').value = Value(result, Tensor.cpu, ((real,), {}))
        return result

    def _follow_values(
        self, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any
    ) -> None:
        """Give the results a recipe if every argument has one, and forget what unknown values overwrite."""
        ledger = self.ledger
        known = True
        if not traits.shape_only:
            for tensor in tensors:
                if tensor.is_meta and ((entry := ledger.entry(tensor)) is None or entry.value is None):
                    known = False
                    break
        if not known and not traits.written:
            return
        caveat = RANDOM if traits.is_random else ''
        recipe = None
        if known and traits.shape_only:
            blank = torch.empty((), dtype=args[0].dtype, device='cpu').expand(args[0].shape)
            recipe = ((blank, *args[1:]), kwargs)
        elif known:
            recipe = (self._frozen(args), {name: self._frozen(value) for name, value in kwargs.items()})
        if not traits.written:
            for position, output in enumerate(tree_leaves(result) if isinstance(result, tuple | list) else (result,)):
                if isinstance(output, Tensor) and output.is_meta and (entry := ledger.entry(output)):
                    entry.value = entry.value or Value(output, op, recipe, position, caveat)
            return
        for position, name in traits.written:
            target = args[position] if position < len(args) else kwargs.get(name)
            simple = known and len(traits.written) == 1 and position == 0 and isinstance(target, Tensor)
            for tensor in target if isinstance(target, list | tuple) else (target,):
                if tensor is not None and tensor.is_meta and (entry := ledger.entry(tensor)):
                    entry.value = Value(tensor, op, recipe, None, caveat) if simple else None

    def _frozen(self, value: Any) -> Any:
        """An argument as it is now, for a recipe that may be followed later."""
        if isinstance(value, Tensor):
            if value.is_meta:
                return self.ledger.view(value)
            return value.clone() if value.numel() <= 4096 else value
        return [self._frozen(item) for item in value] if isinstance(value, list | tuple) else value
