"""The optimizer's part of a step, as it runs on CUDA."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._util.devices import unsupported
from .cuda.routing import patched
from .cuda.scratch import nbytes
from .recording.log import MemoryKind, Phase
from .recording.recorder import Recorder
from .settings import Settings, tensors_in


def record_update(recorder: Recorder, settings: Settings, parameters: list[nn.Parameter]) -> range:
    """Log the optimizer's state and one update. Returns the positions of the events that only create the state."""
    recorder.phase = Phase.OPTIMIZER
    if isinstance(settings.optimizer, str):
        return _named(recorder, settings.optimizer, parameters)
    log, start = recorder.log, len(recorder.log.events)
    with patched(_meta_as_cuda()):
        optimizer = settings.build_optimizer(parameters)
        if recorder.has_sparse_gradients and isinstance(optimizer, torch.optim.SparseAdam):
            return _named(recorder, 'adam', parameters)
        closure = inspect.signature(optimizer.step).parameters.get('closure')
        if closure is not None and closure.default is closure.empty:
            raise unsupported(type(optimizer).__name__, 'how often it reruns the model depends on the data')
        recorder.keep(optimizer)
        optimizer.step()
        creation = range(start, len(log.events))
        for storage in log.created(start):
            if storage.alive:
                storage.kind = MemoryKind.STATE
        optimizer.step()
    for parameter, state in getattr(optimizer, 'state', {}).items():
        if isinstance(parameter, nn.Parameter) and (owner := recorder.storage(parameter)):
            for storage in filter(None, map(recorder.storage, tensors_in(state))):
                storage.module = owner.module
    return creation


def _named(recorder: Recorder, name: str, parameters: list[nn.Parameter]) -> range:
    """What the default foreach implementations allocate, written down directly because running them is slow."""
    log = recorder.log
    with torch._C.DisableTorchFunction():
        learning = [(nbytes(p), own.module) for p in parameters if p.grad is not None and (own := recorder.storage(p))]
    start = len(log.events)
    for size, module in learning:
        for _ in range(1 if name == 'sgd' else 2):  # a momentum, or two moments
            log.allocate(size, MemoryKind.STATE, module)
    creation = range(start, len(log.events))
    recorder.note_kernel(f'{name} update', 0)
    if name != 'sgd':  # the square roots of all second moments exist at once
        for root in reversed([log.allocate(size, MemoryKind.TEMPORARIES, module) for size, module in learning]):
            log.free(root)
    return creation


def _meta_as_cuda() -> list[tuple[Any, str, Any]]:
    """Add 'meta' to the devices for which torch's optimizers have foreach, fused and capturable kernels."""

    def with_meta(devices: Callable[..., list[str]]) -> Callable[..., list[str]]:
        return lambda *args, **kwargs: [*devices(*args, **kwargs), 'meta']

    names = [f'_get_{kind}_supported_devices' for kind in ('foreach_kernels', 'fused_kernels', 'capturable')]
    modules = [module for path, module in list(sys.modules.items()) if path.startswith('torch.optim.')]
    return [
        (module, name, with_meta(vars(module)[name])) for module in modules for name in names if name in vars(module)
    ]
