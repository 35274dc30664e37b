"""The optimizer's part of a step, as it runs on CUDA."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable

import torch
from torch import nn

from .._util.devices import unsupported
from .._util.state import Patch, patched
from .._util.tensors import tensors_in
from .._util.torch_compat import FOREACH_USERS, OPTIMIZER_DEVICE_LISTS, no_torch_function, without_capture_checks
from .cuda.scratch import nbytes
from .recording.log import MemoryKind, Phase
from .recording.recorder import Recorder
from .settings import Settings


def record_update(recorder: Recorder, settings: Settings, parameters: list[nn.Parameter]) -> range:
    """Log the optimizer's state and one update. Returns the positions of the events that only create the state."""
    recorder.phase = Phase.OPTIMIZER
    if isinstance(settings.optimizer, str):
        return _record_builtin(recorder, settings.optimizer, parameters)
    log = recorder.log
    start = len(log.events)
    with patched([*meta_as_cuda(), *without_capture_checks()]):
        optimizer = settings.build_optimizer(parameters)
        if recorder.has_sparse_gradients and isinstance(optimizer, torch.optim.SparseAdam):
            return _record_builtin(recorder, 'adam', parameters)
        closure = inspect.signature(optimizer.step).parameters.get('closure')
        if closure is not None and closure.default is closure.empty:
            raise unsupported(type(optimizer).__name__, 'how often it reruns the model depends on the data')
        recorder.keep(optimizer)
        optimizer.step()  # the first update creates the state, and the second is like all later ones
        creation = range(start, len(log.events))
        for storage in log.created(start):
            if storage.alive:
                storage.kind = MemoryKind.STATE
        optimizer.step()
    _assign_state_to_modules(recorder, optimizer)
    return creation


def _assign_state_to_modules(recorder: Recorder, optimizer: torch.optim.Optimizer) -> None:
    states = getattr(optimizer, 'state', {})  # a wrapper of optimizers need only have `step`
    for parameter, state in states.items():
        weight = recorder.storage(parameter) if isinstance(parameter, nn.Parameter) else None
        if weight is None:
            continue
        for storage in map(recorder.storage, tensors_in(state)):
            if storage is not None:
                storage.module = weight.module


def _record_builtin(recorder: Recorder, name: str, parameters: list[nn.Parameter]) -> range:
    """What the default foreach implementations allocate, written down directly because running them is slow."""
    log = recorder.log
    learning = []  # the bytes and the module of each parameter that has a gradient
    with no_torch_function():
        for parameter in parameters:
            if parameter.grad is not None and (storage := recorder.storage(parameter)):
                learning.append((nbytes(parameter), storage.module))
    start = len(log.events)
    for size, module in learning:
        for _ in range(1 if name == 'sgd' else 2):  # a momentum, or two moments
            log.allocate(size, MemoryKind.STATE, module)
    creation = range(start, len(log.events))
    recorder.note_kernel(f'{name} update', 0, (sum(size for size, _ in learning), len(learning)))
    if name != 'sgd':  # the square roots of all second moments exist at once
        roots = [log.allocate(size, MemoryKind.TEMPORARIES, module) for size, module in learning]
        for root in reversed(roots):
            log.free(root)
    return creation


def meta_as_cuda() -> list[Patch]:
    """Add 'meta' to the devices for which optimizers and clipping have foreach, fused and capturable kernels."""

    def with_meta(devices: Callable[..., list[str]]) -> Callable[..., list[str]]:
        return lambda *args, **kwargs: [*devices(*args, **kwargs), 'meta']

    modules = [module for path, module in list(sys.modules.items()) if path.startswith(FOREACH_USERS)]
    return [
        (module, name, with_meta(vars(module)[name]))
        for module in modules
        for name in OPTIMIZER_DEVICE_LISTS
        if name in vars(module)
    ]
