"""Time a few models that each wait for one thing, and scale the time model to agree with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...engines.gpu.cards import Card
from ...profiler import MeasuredLatency, profile
from ...profiler.cuda.gpus import Gpu, find_gpu
from ...profiler.recording.log import Operator
from ...profiler.timing.calibration import calibration_path, save_calibration
from ...profiler.timing.constants import shipped_table
from ...profiler.timing.model import TimeModel, time_model
from ...profiler.timing.rates import Rates
from .findings import Finding

_ROUNDS = 20  # each probe also waits a little for the other resources, so their scales settle together
_LARGEST_SCALE = 8.0  # beyond this, something else is using the GPU, or the probe does not wait for what it should


class Probe(NamedTuple):
    """A model whose forward pass waits mostly for `resource`."""

    resource: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


def _small_layers() -> nn.Module:
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(30)]
    return nn.Sequential(*(nn.Sequential(*each) for each in layers))


def _repeated(layer: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(*(layer() for _ in range(8)))


PROBES = (
    Probe('host', _small_layers, (1, 8, 8, 8)),
    Probe('memory', _repeated(nn.ReLU), (1 << 26,)),
    Probe('fp32', _repeated(lambda: nn.Linear(2048, 2048)), (8192, 2048)),
    Probe('tensor', _repeated(lambda: nn.Linear(4096, 4096)), (8192, 4096), torch.float16),
    Probe('scalar', _repeated(lambda: nn.Conv2d(96, 96, 7, padding=3, groups=96)), (64, 96, 56, 56), torch.float16),
)


class _Timed(NamedTuple):
    resource: str
    operators: Sequence[Operator]
    seconds: float


def _time(probe: Probe, gpu: str) -> _Timed:
    with torch.device('meta'):
        model = probe.build().to(probe.dtype)
        inputs = torch.empty(probe.shape, dtype=probe.dtype)
    operators = profile(model, inputs, gpu=gpu, training=False).timing.operators
    return _Timed(probe.resource, operators, MeasuredLatency(inputs, device='cuda')(model))


def _fit(gpu: Gpu, probes: Sequence[_Timed]) -> dict[str, float]:
    """The scale of each probe's resource at which its prediction is what was measured."""
    scales = {probe.resource: 1.0 for probe in probes}
    for _ in range(_ROUNDS):
        for probe in probes:
            predicted = TimeModel(gpu, shipped_table(), scales).time(probe.operators).total
            scales[probe.resource] *= probe.seconds / predicted
    return scales


def calibrate(card: Card) -> Iterator[Finding]:
    """Time the probes on `card`, which is the current CUDA device, and save the scales."""
    local = find_gpu(None)
    has_tensor_cores = Rates(local).has_tensor_cores('float16')
    probes = [_time(probe, card.kind) for probe in PROBES if has_tensor_cores or probe.resource != 'tensor']
    # A search names the GPU by its kind, and `profile` asks torch. For a card that is not known those differ.
    fits = {gpu: _fit(gpu, probes) for gpu in (find_gpu(card.kind), local)}
    scales = fits[local]
    text = ', '.join(f'{resource} {scale:.2f}' for resource, scale in scales.items())
    if any(abs(math.log(scale)) > math.log(_LARGEST_SCALE) for scale in scales.values()):
        yield Finding('problem', f'Not saved, since times are this many times the expected: {text}. Is the GPU in use?')
        return
    for gpu, its_scales in fits.items():
        save_calibration(gpu, time_model(gpu).constants, its_scales)
    time_model.cache_clear()
    yield Finding('ok', f'Times here are this many times the expected: {text}.', dict(scales))
    yield Finding('ok', f'Saved in {calibration_path()}. Predictions for the {local.name} now use it.')
