"""Times each call of a real forward pass, through the hooks of `HookTensor`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import nn
from torch.fx import Node

from ..._util.state import ModuleState
from ..._util.tensors import map_tensors
from ...profiler.recording.recorder import PRECISIONS
from ..hook_tensor import HookTensor, unwrapped
from ..plan import CallNames, Span
from ..planned import initialize_lazy_layers
from ..runtime.program import Program, ProgramPass, trace
from ..runtime.recomputation import PassHistory
from ..runtime.snapshot import Snapshot
from ..runtime.submodules import Forward, NamedModules, find_sequences, intercepted, is_block
from .training_step import TrainingStep

_PASSES = 2  # the first also pays for choosing and loading kernels

_map_tensors = partial(map_tensors, objects='skip')  # an object such as a cache must stay the one that the model made


class _Stopwatch:
    """Adds up, by call name, the time spent in torch functions."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.call_name: str | None = None
        self._device = device

    def _now(self) -> float:
        if self._device.type != 'cpu':
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def before(self, *call: object) -> None:
        self._began = self._now()

    def after(self, *call: object) -> None:
        if self.call_name is not None:
            self.seconds[self.call_name] += self._now() - self._began

    def time(self, call_name: str, function: Callable[..., object], args: tuple, kwargs: dict) -> object:
        """Each call gets fresh wrappers, so one that writes to a view cannot trouble another."""
        args, kwargs = _map_tensors(HookTensor, (args, kwargs))
        self.call_name = call_name
        result = function(*args, **kwargs)
        self.call_name = None
        return _map_tensors(unwrapped, result)


class _TimedPass(ProgramPass):
    """A pass that times each step."""

    def __init__(self, program: Program, model: nn.Module, stopwatch: _Stopwatch) -> None:
        super().__init__(program, model, PassHistory())
        self._stopwatch = stopwatch

    def call(self, node: Node, args: tuple, kwargs: dict, checkpointed: bool) -> object:
        return self._stopwatch.time(self._call_name(node), partial(super().call, node), (args, kwargs, False), {})


def _graph_pass(model: nn.Module, args: tuple, kwargs: dict, stopwatch: _Stopwatch) -> None:
    program = Program(trace(model, args, kwargs))
    _TimedPass(program, model, stopwatch).forward(Span(0, len(program.steps), {}), (args, kwargs))


def _submodule_pass(model: nn.Module, args: tuple, kwargs: dict, stopwatch: _Stopwatch) -> None:
    call_names = CallNames()

    def handler(members: NamedModules, forwards: list[Forward], args: tuple, kwargs: dict) -> object:
        for (path, member), forward in zip(members, forwards, strict=True):
            if stopwatch.call_name is None and torch.is_grad_enabled() and is_block(member):
                args = (stopwatch.time(call_names.next(path), forward, args, kwargs),)
            else:
                args = (forward(*args, **kwargs),)
            kwargs = {}
        return args[0]

    with intercepted(find_sequences(model), handler):
        model.forward(*args, **kwargs)


def time_calls(training_step: TrainingStep, over: str) -> dict[str, float]:
    """Seconds by call name. Nothing is kept for backward, so a model too large to train unplanned can be timed."""
    model = training_step.model
    inputs = training_step.arguments()
    precision = training_step.settings.precision
    devices = [tensor.device for tensor in chain(model.parameters(), model.buffers())] or [torch.device('cpu')]
    if any(device.type == 'meta' for device in devices):
        raise ValueError(
            "cost='time' runs the model, so it needs real weights. For a model on meta use 'predicted_time'."
        )
    device = devices[0]

    def real(tensor: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device, copy=True)

    initialize_lazy_layers(model, *_map_tensors(real, inputs))
    timed_pass = _graph_pass if over == 'graph' else _submodule_pass
    passes = []
    for _ in range(_PASSES):
        stopwatch = _Stopwatch(device)
        state = ModuleState(list(model.modules()))
        try:
            if not model.training:
                model.train()
            with (
                Snapshot(model).reinstated(''),
                torch.random.fork_rng([] if device.type == 'cpu' else [device], device_type=device.type),
                torch.enable_grad(),
                torch.autocast(device.type, PRECISIONS[precision], enabled=precision != 'fp32'),
                torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed),
                HookTensor.register_hooks(stopwatch.before, stopwatch.after),
            ):
                args, kwargs = _map_tensors(real, inputs)
                timed_pass(model, args, kwargs, stopwatch)
        finally:
            state.restore()
        passes.append(stopwatch.seconds)
    return {call_name: min(seconds[call_name] for seconds in passes) for call_name in passes[0]}
