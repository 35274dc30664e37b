"""Run the step that `profile` predicts on a real CUDA device."""

from __future__ import annotations

import copy
import functools
import gc
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .._util.calls import Args, Function, Kwargs
from .._util.tensors import map_tensors
from .._util.torch_compat import clear_cublas_workspaces, tree_map_only
from ..units import format_bytes, format_seconds
from .cuda.gpus import find_gpu
from .recording.recorder import PRECISIONS
from .recording.weights import lazy_like
from .settings import Loss, Optimizer, Settings, call_model, check_inputs, check_model
from .timing.stopwatch import median_seconds

_STEPS = 3


@dataclass(frozen=True)
class Measurement:
    """The peaks of `torch.cuda`'s counters in bytes, less what the process held before, and the GPU's name.

    `step_time` is the median seconds of a step, with its batch already on the GPU.
    """

    peak_allocated: int
    peak_reserved: int
    gpu: str
    step_time: float | None = None

    def __str__(self) -> str:
        allocated = format_bytes(self.peak_allocated)
        reserved = format_bytes(self.peak_reserved)
        time = '' if self.step_time is None else f', step time {format_seconds(self.step_time)}'
        return f'Measured on {self.gpu}: peak allocated {allocated}, peak reserved {reserved}{time}'


def _materialize(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. Meta tensors get small random numbers, or ones if they are discrete."""
    if not tensor.is_meta:
        real = tensor.detach().to(device, copy=True)
    elif tensor.is_floating_point() or tensor.is_complex():
        real = torch.empty_like(tensor, device=device).uniform_(0, 0.01)
    else:
        real = torch.ones_like(tensor, device=device)
    return real.requires_grad_(tensor.requires_grad)


def copy_to(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of `model` whose tensors go straight to `device`, ties kept."""
    copies: dict[int, Tensor] = {}
    loose = [value for module in model.modules() for value in vars(module).values() if type(value) is Tensor]
    for tensor in (*model.parameters(), *model.buffers(), *loose):
        if is_lazy(tensor):
            copies[id(tensor)] = lazy_like(tensor, device)
        else:
            real = _materialize(tensor, device)
            copies[id(tensor)] = nn.Parameter(real, real.requires_grad) if isinstance(tensor, nn.Parameter) else real
    return copy.deepcopy(model, copies).to(device)  # `.to` also flattens the weights of recurrent layers


def inputs_on(inputs: object, device: torch.device) -> object:
    """A copy of `inputs` with real tensors on `device`. A tensor that is given twice stays one."""
    copy_once = functools.cache(functools.partial(_materialize, device=device))
    return map_tensors(copy_once, inputs, objects='copy_if_needed')


class _TargetsTo(TorchFunctionMode):
    """Brings the tensors that a loss closes over to the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        def bring(tensor: Tensor) -> Tensor:
            stays = tensor.device.type == self.device.type or not (tensor.dim() or tensor.is_meta)
            return tensor if stays else _materialize(tensor, self.device)

        args, kwargs = tree_map_only(Tensor, bring, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Trainer:
    """Takes a copy of `model` on `device` through steps."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        self._model = copy_to(model, device)
        if not (settings.training and self._model.training):
            self._model.train(settings.training)
        self._settings = settings
        self._device = device
        self._dtype = PRECISIONS[settings.precision]
        self._optimizer: torch.optim.Optimizer | None = None  # built once lazy layers have their weights
        # A scale of 1 does not overflow, which would skip the update and leave the optimizer without state.
        self._scaler = torch.amp.GradScaler(device.type, init_scale=1.0, enabled=self._dtype == torch.float16)

    def step(self, batch: object) -> None:
        model = self._model
        settings = self._settings
        autocast = torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None)
        with torch.set_grad_enabled(settings.training), autocast:
            output = call_model(model, batch)
            with _TargetsTo(self._device):
                loss = settings.compute_loss(output) if settings.training or settings.loss else None
            del output
        if loss is None or not loss.requires_grad:
            return
        self._scaler.scale(loss).backward()
        if any(parameter.grad is not None for parameter in model.parameters()):
            self._optimizer = self._optimizer or settings.build_optimizer(list(model.parameters()))
            self._scaler.step(self._optimizer)
            self._scaler.update()
            model.zero_grad()


def run_steps(model: nn.Module, inputs: object, settings: Settings, device: torch.device, steps: int) -> _Trainer:
    """Train a copy of `model` on `device` for a few steps. The result can take more."""
    trainer = _Trainer(model, settings, device)
    for _ in range(steps):
        trainer.step(inputs_on(inputs, device))
    return trainer


def _measure_on(device: torch.device, model: nn.Module, inputs: object, settings: Settings) -> Measurement:
    allocated_before = torch.cuda.memory_allocated()
    reserved_before = torch.cuda.memory_reserved()
    trainer = run_steps(model, inputs, settings, device, _STEPS)
    torch.cuda.synchronize()
    peak_allocated = torch.cuda.max_memory_allocated() - allocated_before
    peak_reserved = torch.cuda.max_memory_reserved() - reserved_before
    step_time = median_seconds(functools.partial(trainer.step, inputs_on(inputs, device)), device)
    return Measurement(peak_allocated, peak_reserved, find_gpu(None).name, step_time)


def measure(
    model: nn.Module,
    inputs: object,
    *,
    loss: Loss | None = None,
    optimizer: Optimizer = 'adam',
    precision: str = 'fp32',
    gpu: str | None = None,
    training: bool = True,
) -> Measurement:
    """Run a few steps of a copy of `model` on the current CUDA device, and report its peaks and its time.

    This empties the CUDA cache and resets its peak counters.

    Args:
        model: A real or meta module. It is left as it was.
        inputs: As for `profile`. Meta tensors are filled with small random numbers, or ones if they are discrete.
        loss: As for `profile`.
        optimizer: As for `profile`.
        precision: As for `profile`.
        gpu: If given, it must have the compute capability of the current device.
        training: False measures a forward pass in eval mode without gradients.
    """
    settings = Settings(loss, optimizer, precision, gpu, training)
    check_model(model)
    check_inputs(inputs)
    if not torch.cuda.is_available():
        raise RuntimeError('measure() needs a CUDA device and none is available; profile() works without one')
    local = find_gpu(None)
    if gpu is not None and find_gpu(gpu).capability != local.capability:
        raise ValueError(f'cannot measure for gpu={gpu!r}: the CUDA device here is a {local.name}')
    device = torch.device('cuda', torch.cuda.current_device())
    gc.collect()
    clear_cublas_workspaces()  # the step should pay for its own
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        with torch.random.fork_rng([device]):
            return _measure_on(device, model, inputs, settings)
    finally:
        gc.collect()
        torch.cuda.empty_cache()
