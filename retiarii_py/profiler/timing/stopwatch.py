"""Time a function on a real device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

_WARM_UP_CALLS = 3
_WARM_UP_SECONDS = 0.05
_TIMED_CALLS = 7
_TIMED_SECONDS = 0.25


def _synchronize(device: torch.device) -> None:
    if device.type == 'cuda':
        torch.cuda.synchronize(device)
    else:
        torch.get_device_module(device).synchronize()


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """The median time of `run` until `device` has finished, after a warm-up."""

    def repeat(calls: int, seconds: float) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < calls or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            _synchronize(device)
            times.append(time.perf_counter() - start)
        return times

    repeat(_WARM_UP_CALLS, _WARM_UP_SECONDS)
    return statistics.median(repeat(_TIMED_CALLS, _TIMED_SECONDS))
