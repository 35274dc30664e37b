"""The dispatch mode of a followed run, in which tensors also live on the host and numbers can always be read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._util.calls import Args, Kwargs
from ..._util.devices import META, unsupported
from ..._util.torch_compat import SCALER_OPERATORS, PrivateOps, no_torch_function, tree_map_only, without_dispatch_modes
from ..recording import memo, values
from ..recording.dispatch import OperatorMode
from ..recording.log import GUESSED, MemoryKind
from ..recording.storages import StorageTracker
from ..recording.traits import Overload, Traits
from .host import written_by

if TYPE_CHECKING:
    from .recorder import RunRecorder

aten = torch.ops.aten
_ITEM = PrivateOps.item.default
_TO_COPY = PrivateOps.to_copy.default


class GuessingTracker(StorageTracker):
    """Gives stand-ins for the values that a step's tracker would refuse to read."""

    def notice(self, tensors: list[Tensor]) -> None:
        """A meta tensor that the run did not put on the GPU is not there, even if one is made in its shape."""

    def read(self, tensor: Tensor, operator: object) -> Tensor:
        with without_dispatch_modes(), no_torch_function(), torch.no_grad():
            if not tensor.is_meta:
                return tensor
            if view := self.view(tensor):
                try:
                    return values.read(view, self._report)
                except values.TooLarge:
                    pass
            self._report(GUESSED)
            return self.stand_in(tensor).make().contiguous()


class RunOperatorMode(OperatorMode):
    """Logs the operators of the GPU. Those of the host, and of the user's own meta tensors, are only run."""

    recorder: RunRecorder

    def _run(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> Any:
        recorder = self.recorder
        key: list[object] = [traits.name, traits.overload, self.context, torch.get_default_dtype()]
        tensors: list[Tensor] = []
        memo.describe(args, key, tensors)
        if kwargs:
            key += kwargs
            memo.describe(kwargs.values(), key, tensors)
        device = kwargs.get('device')
        on_meta = [tensor for tensor in tensors if tensor.is_meta]
        if not on_meta and device != META:
            if traits.written:
                recorder.outsiders.before_write(written_by(traits, args, kwargs))
            return recorder.host.run(op, traits, args, kwargs, tensors)
        if device is not None and device != META:
            return self._to_host(op, traits, args, kwargs)
        if not self._is_for_gpu(on_meta):
            return self._run_abstractly(op, traits, args, kwargs)
        recorder.before_operator(tensors)
        if len(on_meta) < len(tensors):
            return self._run_mixed(op, traits, args, kwargs)
        if traits.name in SCALER_OPERATORS:  # the flag of an overflow keeps its value, so that no update is skipped
            return self._log(traits, None if traits.is_multi_tensor_update or isinstance(args[0], list) else args[0])
        return self._run_on_device(op, traits, args, kwargs, key, tensors)

    def _is_for_gpu(self, on_meta: list[Tensor]) -> bool:
        """Whether a call means the GPU by the meta device. Libraries also build models on the real meta device."""
        if self.recorder.target is not None:
            return self.recorder.target == 'cuda'
        return not on_meta or any(map(self.tracker.entry, on_meta))

    def _run_abstractly(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        if traits.reads_values:
            raise unsupported(traits.name, 'it reads a tensor that the code itself put on the meta device')
        if traits.is_random and traits.written:  # an initialization, whose meta kernel is slow
            return args[0]
        return op(*args, **kwargs)

    def _run_mixed(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        """An operator has arguments on both sides, or copies from the host."""
        if traits.written and isinstance(args[0], Tensor) and not args[0].is_meta:
            args, kwargs = tree_map_only(Tensor, self._copy_on_host, (args, kwargs))
            return self._run(op, traits, args, kwargs)
        result = super()._run(op, traits, args, kwargs)
        if op is _TO_COPY and (entry := self.tracker.entry(result)):
            entry.storage.kind = MemoryKind.INPUTS
        return result

    def _to_host(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        if op is _TO_COPY:
            args = (self._copy_on_host(args[0]),)
            return self._run(op, traits, args, {**kwargs, 'pin_memory': None})
        if traits.shape_only:
            like = torch.empty((), dtype=args[0].dtype, device='cpu').expand(args[0].shape)
            return op(like, *args[1:], **kwargs)
        return op(*tree_map_only(Tensor, self._copy_on_host, args), **kwargs)

    def _copy_on_host(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        storage = self.recorder.storage(tensor)
        is_state = storage is None or storage.kind in (MemoryKind.WEIGHTS, MemoryKind.STATE)
        too_large = tensor.numel() * tensor.itemsize > values.MAX_BYTES
        if too_large or (is_state and self.tracker.view(tensor) is None):
            self.recorder.has_improvised = True
            return self.recorder.host.blank_like(torch.empty_like(tensor))
        return self.tracker.read(tensor, 'a copy to the CPU')

    def _from_values(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs) -> Any:
        if op is _ITEM:
            return self.tracker.read(args[0], traits.name).item()
        return super()._from_values(op, traits, args, kwargs)

    def _all_known(self, tensors: list[Tensor]) -> bool:
        """Weights are never known, although their initialization was seen: reading a loss would run the model."""
        host = self.recorder.host
        for tensor in tensors:
            if tensor.requires_grad or (type(tensor) is nn.Parameter and tensor.is_floating_point()):
                return False
            if not tensor.is_meta and host.is_blank(tensor):
                return False
        return super()._all_known(tensors)

    def _may_guess(self, output: Tensor) -> bool:
        """Branches too, or no check for a loss that is not finite could be passed."""
        return not output.is_floating_point() and not output.is_complex()
