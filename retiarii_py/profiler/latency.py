"""The time of a forward pass as a measure for a search: predicted for any GPU, or timed on a device here."""

from __future__ import annotations

import warnings

import torch
from torch import nn

from .._util.state import preserved_random_state
from .cuda.gpus import Gpu, find_gpu
from .measurement import copy_to, inputs_on
from .recording.log import Operator, Phase
from .recording.memo import plain_call
from .recording.recorder import PRECISIONS
from .settings import Settings, call_model, check_inputs, check_model, without_data
from .step import profile
from .timing.model import TimeModel, Timing, time_model
from .timing.stopwatch import median_seconds


def _notes(model: TimeModel, timing: Timing) -> list[str]:
    return [] if model.scales else model.caveats(timing)  # a calibration is the user's own doing


def _notes_on_a_product(gpu: Gpu, precision: str) -> list[str]:
    """What would be said of any network's time on `gpu` at `precision`."""
    dtype = PRECISIONS[precision] or torch.float32
    matrix = torch.empty(8, 8, dtype=dtype, device='meta')
    call = plain_call('aten.mm', (matrix, matrix), matrix, flops=2 * 8**3)
    model = time_model(gpu)
    return _notes(model, model.time([Operator(call.name, Phase.FORWARD, '', call.flops, 0, call)]))


class Latency:
    """A measure: the predicted seconds of a forward pass in eval mode, without gradients. It needs no GPU.

    Making one warns if that GPU was never timed at that precision, or has no tensor cores for it.

    Args:
        inputs: As for `profile`.
        gpu: As for `profile`.
        precision: 'fp32', or 'fp16' or 'bf16' for autocast.

    Example:
        >>> latency = Latency(torch.empty(64, 4096), gpu='T4')
        >>> latency(nn.Linear(4096, 1000)) < latency(nn.Linear(4096, 4096)) < 0.01
        True
    """

    weightless = True
    """It can be given a module on the meta device."""

    def __init__(self, inputs: object, *, gpu: str | None, precision: str = 'fp32') -> None:
        Settings(precision=precision, gpu=gpu)  # checks their values
        check_inputs(inputs)
        self.inputs = without_data(inputs)
        self._gpu = find_gpu(gpu)  # now, since a scoring process sees no local GPU
        self.gpu = gpu or self._gpu.name
        self.precision = precision
        # What is said here reaches the user, unlike what a scoring process says.
        self._said = _notes_on_a_product(self._gpu, precision)
        for note in self._said:
            warnings.warn(f'Latency is approximate: {note}.', stacklevel=2)

    def __call__(self, model: nn.Module) -> float:
        """The seconds for `model`, which is left as it was."""
        result = profile(model, self.inputs, gpu=self._gpu, precision=self.precision, training=False)
        for note in _notes(time_model(self._gpu), result.timing):
            if note not in self._said:
                warnings.warn(f'Latency is approximate: {note}.', stacklevel=1)  # from one line, so shown once
        return result.step_time

    def __repr__(self) -> str:
        return f'Latency({self.inputs!r}, gpu={self.gpu!r}, precision={self.precision!r})'


class MeasuredLatency:
    """A measure: the median seconds of a forward pass in eval mode, without gradients, timed here after a warm-up.

    In a search, nothing else of the run uses the device meanwhile.

    Args:
        inputs: As for `profile`. Floating-point tensors give only their shapes, and are filled with random numbers.
        device: Where a copy of the model runs, such as 'cpu' or 'cuda'.

    Example:
        >>> MeasuredLatency(torch.empty(1, 100))(nn.Linear(100, 10)) > 0
        True
    """

    def __init__(self, inputs: object, *, device: str | torch.device = 'cpu') -> None:
        check_inputs(inputs)
        try:
            found = torch.device(device)
        except (RuntimeError, TypeError):
            found = None
        if found is None or found.type == 'meta':
            raise ValueError(f"device must be a real device such as 'cpu' or 'cuda:0', not {device!r}")
        self.inputs = without_data(inputs)  # `torch.empty` may hold denormal numbers, which slow a CPU down
        self.device = str(found)

    def __call__(self, model: nn.Module) -> float:
        """The seconds for `model`, which is left as it was."""
        check_model(model)
        device = torch.device(self.device)
        if not torch.get_device_module(device).is_available():
            raise RuntimeError(f'there is no {self.device!r} device here to time on; Latency predicts without one')
        with preserved_random_state(), torch.no_grad():
            copy = copy_to(model, device).eval()
            inputs = inputs_on(self.inputs, device)
            return median_seconds(lambda: call_model(copy, inputs), device)

    def __repr__(self) -> str:
        return f'MeasuredLatency({self.inputs!r}, device={self.device!r})'
