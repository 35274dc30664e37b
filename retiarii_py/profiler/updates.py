"""The optimizer's part of a step, as it runs on CUDA."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .cuda.routing import patched
from .cuda.scratch import nbytes
from .log import Kind, Phase
from .recorder import Recorder
from .settings import Settings, tensors_in


def record_updates(recorder: Recorder, settings: Settings, parameters: list[nn.Parameter]) -> tuple[range, range]:
    """Log the first update, which creates the state, and a later one. Returns their positions among the events."""
    recorder.phase = Phase.OPTIMIZER
    if isinstance(settings.optimizer, str):
        return _named(recorder, settings.optimizer, parameters)
    events = recorder.log.events
    start = len(events)
    with patched(_meta_as_cuda()):
        optimizer = settings.build_optimizer(parameters)
        optimizer.step()
        middle = len(events)
        optimizer.step()
    for parameter, state in optimizer.state.items():
        owner = recorder.storage(parameter) if isinstance(parameter, nn.Parameter) else None
        for storage in filter(None, map(recorder.storage, tensors_in(state))):
            if storage.kind is Kind.TEMPORARIES:
                storage.kind, storage.module = Kind.STATE, owner.module if owner else ''
    recorder.keep(optimizer)
    return range(start, middle), range(middle, len(events))


def _named(recorder: Recorder, name: str, parameters: list[nn.Parameter]) -> tuple[range, range]:
    """What the default foreach implementations allocate, written down directly because running them is slow."""
    log = recorder.log
    learning = [(nbytes(p), owner.module) for p in parameters if p.grad is not None and (owner := recorder.storage(p))]
    positions = []
    for first in (True, False):
        start = len(log.events)
        recorder.note_kernel(f'{name} update', 0)
        if first:  # SGD keeps a momentum; Adam two moments
            for size, module in learning:
                for _ in range(1 if name == 'sgd' else 2):
                    log.allocate(size, Kind.STATE, module)
        if name != 'sgd':  # the square roots of all second moments exist at once
            for root in reversed([log.allocate(size, Kind.TEMPORARIES, module) for size, module in learning]):
                log.free(root)
        positions.append(range(start, len(log.events)))
    return positions[0], positions[1]


def _meta_as_cuda() -> list[tuple[Any, str, Any]]:
    """Add 'meta' to the devices for which torch's optimizers have foreach, fused and capturable kernels."""

    def with_meta(devices: Callable[..., list[str]]) -> Callable[..., list[str]]:
        return lambda *args, **kwargs: [*devices(*args, **kwargs), 'meta']

    names = [f'_get_{kind}_supported_devices' for kind in ('foreach_kernels', 'fused_kernels', 'capturable')]
    modules = [module for path, module in list(sys.modules.items()) if path.startswith('torch.optim.')]
    return [
        (module, name, with_meta(vars(module)[name])) for module in modules for name in names if name in vars(module)
    ]
