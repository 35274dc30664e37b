"""Times each call of a real forward pass, through the hooks of `HookTensor`."""

from __future__ import annotations

import operator
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from ...profiler.fx.patches import ModuleState
from ...profiler.recording.recorder import PRECISIONS, map_tensors
from ..hook_tensor import HookTensor, _plain
from ..plan import CallNames, Span
from ..planned import initialize_lazy_layers
from ..runtime.program import Program, ProgramPass, trace
from ..runtime.recomputation import Snapshot
from ..runtime.submodules import Members, Step, find_runs, intercepted, is_unit
from .training_step import TrainingStep

_PASSES = 2  # the first also pays for choosing and loading kernels


class _Stopwatch:
    """Adds up, by label, the time spent in torch functions."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.label: str | None = None
        self._device = device

    def _now(self) -> float:
        if self._device.type != 'cpu':
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def before(self, *call: Any) -> None:
        self._began = self._now()

    def after(self, *call: Any) -> None:
        if self.label is not None:
            self.seconds[self.label] += self._now() - self._began

    def time(self, label: str, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """Each call gets fresh wrappers, so one that writes to a view cannot trouble another."""
        args, kwargs = map_tensors(HookTensor, (args, kwargs))
        self.label = label
        result = function(*args, **kwargs)
        self.label = None
        return map_tensors(_plain, result)


class _TimedRun(ProgramPass):
    stopwatch: _Stopwatch

    def call(self, node: Node, args: tuple, kwargs: dict, checkpointed: bool) -> Any:
        label = self._program.labels[self._program.position[node]]
        return self.stopwatch.time(label, partial(super().call, node), (args, kwargs, False), {})


def _graph_pass(model: nn.Module, args: tuple, kwargs: dict, stopwatch: _Stopwatch) -> None:
    tracer = trace(model, args, kwargs)
    program = Program(tracer)
    run = _TimedRun(program, {path: operator.attrgetter(path)(model) for path in tracer.targets})
    run.stopwatch = stopwatch
    run.forward(Span(0, len(program.steps), {}), (args, kwargs))


def _submodule_pass(model: nn.Module, args: tuple, kwargs: dict, stopwatch: _Stopwatch) -> None:
    labels = CallNames()

    def handler(members: Members, steps: list[Step], args: tuple, kwargs: dict) -> Any:
        for (path, member), step in zip(members, steps, strict=True):
            timed = stopwatch.label is None and torch.is_grad_enabled() and is_unit(member)
            args = (stopwatch.time(labels.next(path), step, args, kwargs) if timed else step(*args, **kwargs),)
            kwargs = {}
        return args[0]

    with intercepted(find_runs(model), handler):
        model.forward(*args, **kwargs)


def time_calls(subject: TrainingStep, over: str) -> dict[str, float]:
    """Seconds by label. Nothing is kept for backward, so a model that cannot train unplanned can still be timed."""
    model, inputs, precision = subject.model, subject.arguments(), subject.settings.precision
    devices = [tensor.device for tensor in chain(model.parameters(), model.buffers())] or [torch.device('cpu')]
    if any(device.type == 'meta' for device in devices):
        raise ValueError("cost='time' runs the model, so it needs real weights. For a model on meta use cost='flops'.")
    device = devices[0]

    def real(tensor: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device, copy=True)

    initialize_lazy_layers(model, *map_tensors(real, inputs))
    passes = []
    for _ in range(_PASSES):
        stopwatch, state = _Stopwatch(device), ModuleState(list(model.modules()))
        try:
            if not model.training:
                model.train()
            with (
                Snapshot(model).reinstated(),
                torch.random.fork_rng([] if device.type == 'cpu' else [device], device_type=device.type),
                torch.enable_grad(),
                torch.autocast(device.type, PRECISIONS[precision], enabled=precision != 'fp32'),
                torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed),
                HookTensor.register_hooks(stopwatch.before, stopwatch.after),
            ):
                args, kwargs = map_tensors(real, inputs)
                (_graph_pass if over == 'graph' else _submodule_pass)(model, args, kwargs, stopwatch)
        finally:
            state.restore()
        passes.append(stopwatch.seconds)
    return {label: min(seconds[label] for seconds in passes) for label in passes[0]}
