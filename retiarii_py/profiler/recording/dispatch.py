"""The dispatch mode that runs each operator on meta tensors and logs it."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._util.calls import Args, Kwargs
from ..._util.devices import META, unsupported
from ..._util.torch_compat import (
    EagerDispatchMode,
    PrivateOps,
    is_dense,
    is_view,
    lacks_meta_kernel,
    no_torch_function,
    tree_leaves,
    tree_map_only,
)
from ..cuda.scratch import Scratch
from . import memo
from .flops import is_uncounted
from .log import GUESSED, OFFLOADED, RANDOM, Call, MemoryKind, Operator, Phase, Storage
from .storages import GradientSum, LiveStorage
from .traits import Overload, Traits, traits_of
from .values import Value

if TYPE_CHECKING:
    from .recorder import Recorder

aten = torch.ops.aten
_ADD = aten.add.Tensor
_DETACH = aten.detach.default
_ITEM = PrivateOps.item.default
_TO_COPY = PrivateOps.to_copy.default
_PACK = PrivateOps.pack_padded_sequence.default
_TRANSFERS = (_TO_COPY, aten.copy_.default)
_SUPPRESSION = 'torchvision.nms'
_IS_META = operator.attrgetter('is_meta')
_SEQUENCES = (tuple, list)
_MASKS = (torch.bool, torch.uint8)
_LARGEST_COPIED = 4096  # elements up to which a recipe keeps its own copy of a CPU tensor


class OperatorMode(EagerDispatchMode):
    """Sees every operator below autograd, and logs those that would run on the GPU."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.tracker = recorder.tracker
        self.log = recorder.log
        self.gpu = recorder.gpu
        # What a call's results and cost depend on, besides its arguments.
        self.context = (self.gpu.capability, self.gpu.multiprocessors, torch.get_default_dtype())

    def __torch_dispatch__(self, op: Overload, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        with no_torch_function():
            traits = traits_of(op)
            if traits.is_composite:  # arrives whole only in inference mode
                with self:
                    return op.decompose(*args, **(kwargs or {}))
            if traits.is_view:
                self.log.operators[-1].views += 1
                if op is _DETACH:  # autograd calls it for every gradient, and the method is quicker
                    return Tensor.detach(*args)
                return op(*args, **(kwargs or {}))
            result = self._run(op, traits, args, kwargs or {})
            if (flow := self.recorder.dataflow) and flow.wants_operators:
                flow.add_operator(op, args, kwargs or {}, result)
            return result

    def _run(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> Any:
        key: list[object] = [traits.name, traits.overload, self.context]
        tensors: list[Tensor] = []
        memo.describe(args, key, tensors)
        if kwargs:
            key += kwargs
            memo.describe(kwargs.values(), key, tensors)
        if tensors and not kwargs and op is not _PACK and all(map(_IS_META, tensors)):  # nearly every call
            return self._run_on_device(op, traits, args, kwargs, key, tensors)
        on_host = [tensor for tensor in tensors if not tensor.is_meta]
        device = kwargs.get('device')
        if len(on_host) == len(tensors) and device != META:
            return self._run_on_host(op, traits, args, kwargs)
        if device is not None and device != META:
            return self._leave_device(op, traits, args, kwargs)
        if op is _PACK:  # the lengths are read, and the batch sizes that it returns are on the CPU
            return self._log(traits, op(args[0], self.tracker.read(args[1], traits.name), args[2]))
        if on_host:
            if traits.written and isinstance(args[0], Tensor) and not args[0].is_meta:
                raise unsupported(traits.name, 'it writes to a CPU tensor. Create that tensor with device=x.device')
            if op not in _TRANSFERS and any(tensor.dim() for tensor in on_host):
                args, kwargs = tree_map_only(Tensor, self._adopt, (args, kwargs))
                return self._run(op, traits, args, kwargs)
            key += [tensor.is_meta for tensor in tensors]
        return self._run_on_device(op, traits, args, kwargs, key, tensors)

    def _run_on_host(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        """Really run an operator that has only CPU tensors. It is not logged."""
        if traits.is_random:
            self.recorder.drew_on_host = True
        elif traits.reads_values and self.recorder.drew_on_host and self.recorder.phase is not Phase.OPTIMIZER:
            self.recorder.note(RANDOM)
        return op(*args, **kwargs)

    def _leave_device(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        """An operator asks for its result on a real device. Only integers and booleans that are known get there."""
        if op is _TO_COPY:
            source = args[0]
            if not source.is_floating_point() and self.tracker.view(source):
                return op(self.tracker.read(source, traits.name), **kwargs)
            if source.is_floating_point() and kwargs['device'].type == 'cpu':
                self.recorder.note(OFFLOADED)
        return self._run(op, traits, args, {**kwargs, 'device': META})

    def _run_on_device(
        self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs, key: list[object], tensors: list[Tensor]
    ) -> object:
        self.tracker.notice(tensors)
        if traits.name == _SUPPRESSION:
            return self._keep_all_boxes(traits, args[0])
        if traits.reads_values:
            result = self._from_values(op, traits, args, kwargs)
            if result is not NotImplemented:
                return result
        is_discrete = False
        if traits.is_multi_tensor_update:  # it allocates nothing, and its meta kernel is slow
            result = self._log(traits, None, memo.plain_call(traits.name, args))
        else:
            if is_uncounted(op):
                self.recorder.note(f'the FLOPs of {traits.name} are not counted')
                key.append('uncounted')  # once it has a formula, the remembered 0 must not be used
            try:
                result, cost = memo.call(op, args, kwargs, key, tensors, self.gpu)
            except RuntimeError as error:
                if lacks_meta_kernel(error):
                    raise unsupported(traits.name, 'it has no meta kernel, or one that needs data') from error
                raise
            self._log(traits, result, cost.call, cost.scratch)
            is_discrete = cost.is_discrete
        if op is _ADD and self.recorder.phase is Phase.BACKWARD:
            self._watch_sum(args, result)
        known = traits.shape_only or self._all_known(tensors)
        if known or traits.written:
            self._follow_values(op, traits, args, kwargs, known, result)
        elif is_discrete and self.recorder.guesses:
            self._guess(op, traits, args, kwargs, result)
        return result

    def _adopt(self, tensor: Tensor) -> Tensor:
        """A CPU tensor that meets device tensors, such as a loss's targets, would be on the device too."""
        return (
            tensor if tensor.is_meta or not tensor.dim() else self.tracker.twin(tensor, MemoryKind.INPUTS, known=True)
        )

    def _log(self, traits: Traits, result: Any, call: Call | None = None, scratch: Scratch | None = None) -> Any:
        """Log an operator, its results and what it borrows, in the order of CUDA's allocations. Returns `result`."""
        recorder = self.recorder
        log = self.log
        module = recorder.current_module()
        call = call or memo.plain_call(traits.name, (), result)
        log.operators.append(Operator(traits.name, recorder.phase, module, call.flops, len(log.events), call))
        kind = recorder.result_kind()
        held = self._borrow(scratch.copies, module) if scratch and scratch.copies else []
        for position, output in enumerate(result if isinstance(result, _SEQUENCES) else (result,)):
            if isinstance(output, Tensor) and output.is_meta:
                if output.layout is not torch.strided:
                    raise unsupported(traits.name, 'the size of a sparse tensor depends on its values')
                entry = self.tracker.track(output, kind, module)
                if traits.written:
                    self._follow_resize(output, entry, module)
                if scratch and (workspace := scratch.workspaces.get(position)):
                    log.free(log.allocate(workspace, MemoryKind.TEMPORARIES, module, optional=True))
        if scratch and scratch.buffers:
            held += self._borrow(scratch.buffers, module)
        if traits.uses_cublas:
            recorder.use_cublas()
        for storage in reversed(held):
            log.free(storage)
        return result

    def _borrow(self, sizes: tuple[int, ...], module: str) -> list[Storage]:
        return [self.log.allocate(size, MemoryKind.TEMPORARIES, module) for size in sizes]

    def _follow_resize(self, output: Tensor, entry: LiveStorage, module: str) -> None:
        """An operator may enlarge the storage that it writes to, which takes a new block and frees the old."""
        size = output.untyped_storage().nbytes()
        old = entry.storage
        if size > old.nbytes:
            entry.storage = self.log.allocate(size, old.kind, module)
            self.log.free(old)

    def _watch_sum(self, args: Args, total: Tensor) -> None:
        """Note a sum of gradients that CUDA may do in place. A view shares its storage, which rules that out."""
        first = args[0]
        if torch.is_grad_enabled() or not isinstance(args[1], Tensor) or not first.is_meta or is_view(first):
            return
        first_entry = self.tracker.entry(first)
        total_entry = self.tracker.entry(total)
        alike = first.shape == total.shape and first.dtype == total.dtype
        if first_entry and total_entry and alike and (first.is_contiguous() or is_dense(first)):
            self.tracker.pending_sum = GradientSum(first_entry, total_entry, len(self.log.operators))

    def _from_values(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> Any:
        """Run an operator whose result, or its shape, depends on values. `NotImplemented` if this call's does not."""

        def read(tensor: Tensor) -> Tensor:
            return self.tracker.read(tensor, traits.name)

        if op is aten.index.Tensor:
            return self._index_by_masks(op, traits, args[0], args[1])
        if op is aten.masked_select.default:
            x, mask = torch.broadcast_tensors(*args)
            return self._index_by_masks(aten.index.Tensor, traits, x, [mask])
        if op is _ITEM and self.recorder.phase is Phase.OPTIMIZER and self.tracker.view(args[0]) is None:
            self.recorder.note('the optimizer reads numbers from the device, which were taken to be 1')
            return torch.ones((), dtype=args[0].dtype, device='cpu').item()
        if kwargs.get('output_size') is not None or op.overloadpacket is PrivateOps.ctc_loss:
            return NotImplemented
        args, kwargs = tree_map_only(Tensor, read, (args, kwargs))
        return tree_map_only(Tensor, lambda real: self._to_device(traits, real), op(*args, **kwargs))

    def _index_by_masks(self, op: Overload, traits: Traits, x: Tensor, indices: list[Tensor | None]) -> object:
        """Index with the positions at which each mask is true, as CUDA does. `NotImplemented` if there is no mask."""
        if not any(index is not None and index.dtype in _MASKS for index in indices):
            return NotImplemented
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in _MASKS:
                expanded.append(index)
                continue
            if index.shape != x.shape[len(expanded) : len(expanded) + index.dim()]:
                raise IndexError(f'a mask of shape {list(index.shape)} cannot index {list(x.shape)}')
            expanded += self._to_device(traits, self.tracker.read(index, traits.name).nonzero()).unbind(1)
        return self._run(op, traits, (x, expanded), {})

    def _keep_all_boxes(self, traits: Traits, boxes: Tensor) -> Tensor:
        """The most that non-maximum suppression can leave."""
        self.recorder.note(GUESSED)
        return self._to_device(traits, torch.arange(len(boxes), device='cpu'))

    def _to_device(self, traits: Traits, real: Tensor) -> Tensor:
        """Log a result that had to be worked out on the CPU, and give a meta tensor that has its values."""
        result = self._log(traits, torch.empty(real.shape, dtype=real.dtype, device=META))
        self.tracker.track(result, MemoryKind.TEMPORARIES, '').value = Value.copy_of(result, real)
        return result

    def _follow_values(
        self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs, known: bool, result: object
    ) -> None:
        """Give the results a recipe if every argument is `known`, and forget what unknown values overwrite."""
        caveat = RANDOM if traits.is_random else ''
        if not traits.written:
            arguments = self._recipe_arguments(traits, args, kwargs)
            for position, output in enumerate(tree_leaves(result) if isinstance(result, _SEQUENCES) else (result,)):
                if isinstance(output, Tensor) and (entry := self._entry_of(output)):
                    entry.value = entry.value or Value(output, op, arguments, position, caveat)
            return
        writes_only_first = len(traits.written) == 1 and traits.written[0][0] == 0
        for position, name in traits.written:
            target = args[position] if position < len(args) else kwargs.get(name)
            value = None
            if known and writes_only_first and isinstance(target, Tensor):
                value = Value(target, op, self._recipe_arguments(traits, args, kwargs), None, caveat)
            for tensor in target if isinstance(target, _SEQUENCES) else (target,):
                if entry := self._entry_of(tensor):
                    entry.value = value

    def _guess(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs, result: object) -> None:
        """Give masks and indices that come from unknown values a recipe, with stand-ins for those values."""
        for position, output in enumerate(result if isinstance(result, _SEQUENCES) else (result,)):
            if not isinstance(output, Tensor) or not self._may_guess(output):
                continue
            if (entry := self._entry_of(output)) and entry.value is None:
                entry.value = Value(output, op, self._recipe_arguments(traits, args, kwargs), position, GUESSED)

    def _may_guess(self, output: Tensor) -> bool:
        """A single truth value is a branch, of which a guess would leave out one side."""
        return not output.is_floating_point() and not output.is_complex() and output.dim() > 0

    def _entry_of(self, value: object) -> LiveStorage | None:
        return self.tracker.entry(value) if isinstance(value, Tensor) and value.is_meta else None

    def _all_known(self, tensors: list[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.is_meta:
                entry = self.tracker.entry(tensor)
                if entry is None or entry.value is None:
                    return False
        return True

    def _recipe_arguments(self, traits: Traits, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if traits.shape_only:
            blank = torch.empty((), dtype=args[0].dtype, device='cpu').expand(args[0].shape)
            return (blank, *args[1:]), kwargs
        return [self._frozen(arg) for arg in args], {name: self._frozen(value) for name, value in kwargs.items()}

    def _frozen(self, value: object) -> object:
        """An argument as it is now, for a recipe that may be followed later."""
        if isinstance(value, _SEQUENCES):
            return [self._frozen(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.is_meta:
            return self.tracker.view(value) or self.tracker.stand_in(value)
        return value.clone() if value.numel() <= _LARGEST_COPIED else value
