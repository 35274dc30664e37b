"""Note how a run calls a model, so that its step can be traced, drawn and planned without the run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import no_torch_function, without_dispatch_modes
from ..recording.recorder import PRECISIONS
from ..recording.storages import StorageTracker
from ..step import MemoryProfiler

IsCandidate = Callable[[nn.Module], bool]


class ExampleCall:
    """The largest call with gradients of any module that `is_candidate`, or failing that its largest without.

    Attributes:
        profiler: For a step with that call's inputs and precision.
        params: Those of the model that was called, once its lazy layers have theirs.
    """

    def __init__(self, is_candidate: IsCandidate, tracker: StorageTracker, gpu: str | None) -> None:
        self.is_candidate = is_candidate
        self.profiler: MemoryProfiler | None = None
        self.params = 0
        self._tracker = tracker
        self._gpu = gpu
        self._rank = (False, 0)

    def observe(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        """`model` is about to be called."""
        training = torch.is_grad_enabled()
        with without_dispatch_modes(), no_torch_function():
            rank = (training, sum(tensor.numel() for tensor in tensors_in((args, kwargs))))
            if rank <= self._rank or not rank[1]:
                return
            self._rank = rank
            inputs = inspect.signature(model.forward).bind(*args, **kwargs) if kwargs else None
            if inputs is not None and inputs.kwargs:
                named = dict(zip(inputs.signature.parameters, args, strict=False))
                arguments: object = {**named, **kwargs}
            else:
                arguments = inputs.args if inputs else args
            dtype = torch.get_autocast_dtype('cuda') if torch.is_autocast_enabled('cuda') else None
            precision = next((name for name, each in PRECISIONS.items() if each == dtype), 'fp32')
            detached = map_tensors(self._detached, arguments, objects='copy_if_needed')
            self.profiler = MemoryProfiler(detached, precision=precision, gpu=self._gpu, training=training)

    def count(self, model: nn.Module) -> None:
        """`model` has been called."""
        with no_torch_function():
            self.params = self.params or sum(each.numel() for each in model.parameters() if not is_lazy(each))

    def _detached(self, tensor: Tensor) -> Tensor:
        """A tensor like it that holds none of the run's memory. Indices and masks keep their values."""
        if tensor.is_floating_point() or (tensor.is_meta and self._tracker.view(tensor) is None):
            return torch.empty_like(tensor, device='meta')
        return self._tracker.read(tensor, 'an example')
