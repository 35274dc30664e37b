"""Runs single calls on meta twins of real tensors, to learn the shape of their results."""

from __future__ import annotations

import torch
from torch.overrides import TorchFunctionMode

from ..._util.calls import Args, Function, Kwargs
from ..._util.devices import META
from ..._util.torch_compat import TorchDispatchMode, device_constructors, no_torch_function, tree_map_only
from ..cuda.gpus import find_gpu
from ..recording import memo
from ..recording.traits import Overload, traits_of


class OnTwins(TorchFunctionMode):
    """Replaces each real tensor with a meta tensor like it, and each device with `meta`."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same meta tensor each time for one `tensor`."""
        if id(tensor) not in self._twins:
            with no_torch_function(), torch.enable_grad():
                twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
                twin.requires_grad_(tensor.requires_grad)
                self._twins[id(tensor)] = (tensor, twin if tensor.is_leaf else twin.clone())
        return self._twins[id(tensor)][1]

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = getattr(func, '__name__', '')
        if name == '__float__' and args[0].dtype == torch.int64:
            return 1.0  # batch norm's count of batches, which sets a momentum and no shape
        args, kwargs = tree_map_only(torch.Tensor, self._on_meta, (args, kwargs or {}))
        if name in ('cuda', 'cpu', 'pin_memory'):
            return args[0]
        if name == 'to':
            args = tuple(META if isinstance(arg, (str, torch.device)) else arg for arg in args)
        if kwargs.get('device') is not None or getattr(func, '__wrapped__', func) in device_constructors():
            kwargs['device'] = META
        return func(*args, **kwargs)

    def _on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_meta else self.twin(tensor)


class Memoized(TorchDispatchMode):
    """Answers operators from the profiler's memo, since most meta kernels are slow."""

    def __init__(self) -> None:
        super().__init__()
        self._gpu = find_gpu('L40S')  # any will do: only the shapes of results are read

    def __torch_dispatch__(self, op: Overload, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        kwargs = kwargs or {}
        traits = traits_of(op)
        with no_torch_function():
            key: list[object] = [Memoized, op, torch.get_default_dtype(), *kwargs]
            tensors: list[torch.Tensor] = []
            memo.describe((*args, *kwargs.values()), key, tensors)
            if traits.is_view or traits.reads_values or not tensors or not all(tensor.is_meta for tensor in tensors):
                return op(*args, **kwargs)
            return memo.call(op, args, kwargs, key, tensors, self._gpu)[0]
