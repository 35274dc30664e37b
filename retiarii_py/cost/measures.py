"""Measures: numbers of the user's own, or predicted and timed latencies, taken of a candidate before it trains."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, SupportsFloat, TypeAlias

from ..trial import COST_NAMES

if TYPE_CHECKING:
    import torch

Measure: TypeAlias = Callable[['torch.nn.Module'], SupportsFloat]

_TAKEN_NAMES = (*COST_NAMES, 'default', 'metric')


def check_measures(measures: object) -> None:
    """Refuse what cannot be `config.measures`."""
    if not isinstance(measures, Mapping):
        raise TypeError(f"{measures!r} is not a dict such as {{'latency': Latency(inputs, gpu='T4')}}")
    for name, measure in measures.items():
        if not isinstance(name, str) or name in _TAKEN_NAMES:
            raise ValueError(f'{name!r} cannot name a measure: use a string other than {", ".join(_TAKEN_NAMES)}')
        if not callable(measure):
            raise TypeError(f'{name!r} must be a function from a module to a number, not {measure!r}')


def class_names(measures: Mapping[str, Measure]) -> dict[str, str]:
    """What a stored run says of each measure without unpickling it."""
    return {name: type(measure).__name__ for name, measure in measures.items()}


def latency_settings(measures: Mapping[str, Measure]) -> dict[str, str]:
    """What each latency is of, in words. Values that were taken under other settings do not compare with its own."""
    if not measures:
        return {}
    from .._util.tensors import tensors_in
    from ..profiler import Latency, MeasuredLatency

    settings = {}
    for name, measure in measures.items():
        if isinstance(measure, Latency | MeasuredLatency):
            shapes = ', '.join(str(tuple(tensor.shape)) for tensor in tensors_in(measure.inputs))
            where = f'{measure.gpu} in {measure.precision}' if isinstance(measure, Latency) else measure.device
            settings[name] = f'inputs {shapes} on {where}'
    return settings


# A measure is any function, so these two attributes are optional.


def needs_weights(measure: Measure) -> bool:
    """Whether it gets a real module. One with `weightless = True` gets one on the meta device."""
    return not getattr(measure, 'weightless', False)


def timed_device(measure: Measure) -> str | None:
    """The `device` that it times the module on, and so needs to itself."""
    device = getattr(measure, 'device', None)
    return None if device is None else str(device)


def take(name: str, measure: Measure, model: torch.nn.Module) -> float:
    """The measure of one candidate."""
    import torch

    result = measure(model)
    if isinstance(result, torch.Tensor):
        result = result.detach()
    if not isinstance(result, SupportsFloat) or not math.isfinite(result):
        raise ValueError(f'The measure {name!r} gave {result!r}, not a finite number.')
    return float(result)
