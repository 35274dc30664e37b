"""Which choices matter most."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_FEWEST_TRIALS = 4
_SWEEPS = 30
_SHRINKAGE = 1.0
_OUTLIER_PERCENT = 1


class _Effect:
    """What one label adds to the metric of each trial that uses it."""

    def __init__(self, options: NDArray[np.intp]) -> None:
        """`options` has the label's option in each trial, or -1 where it is not used."""
        self._trials = np.flatnonzero(options >= 0)
        self._options = np.unique(options[self._trials], return_inverse=True)[1]
        self.option_counts = np.bincount(self._options)
        self.values: NDArray[np.float64] = np.zeros(len(self._trials))

    def refit(self, residual: NDArray[np.float64]) -> None:
        """One step of backfitting: fit what the other labels leave unexplained, and update `residual`."""
        unexplained = residual[self._trials] + self.values
        sums = np.bincount(self._options, unexplained - unexplained.mean())
        values = (sums / (self.option_counts + _SHRINKAGE))[self._options]
        self.values = values - values.mean()
        residual[self._trials] = unexplained - self.values


def importances(samples: Sequence[Sequence[int]], metrics: Sequence[float], labels: int) -> list[float]:
    """The share of the metric's variance that each label explains, or nothing if the trials cannot tell.

    A sample is `[label, option, label, option, ...]`. The metric is fitted as a sum of one effect per option, all
    labels together, so a label gets no credit for merely going along with another, as labels do in evolution. A share
    that noise alone could give is scaled down.
    """
    if len(metrics) < _FEWEST_TRIALS:
        return []
    low, high = np.percentile(metrics, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method='nearest')
    if low == high:
        return []
    residual = (np.clip(np.array(metrics, dtype=float), low, high) - low) / (high - low)
    residual = (residual - residual.mean()) / residual.std()

    options = np.full((labels, len(metrics)), -1)
    for trial, sample in enumerate(samples):
        options[sample[::2], trial] = sample[1::2]
    effects = [_Effect(row) for row in options]
    varied = [effect for effect in effects if len(effect.option_counts) > 1]
    for _ in range(_SWEEPS):
        for effect in varied:
            effect.refit(residual)
    return [_share(effect, residual) for effect in effects]


def _share(effect: _Effect, residual: NDArray[np.float64]) -> float:
    explained = float(effect.values @ effect.values)
    if not explained:
        return 0.0
    by_chance = (len(effect.option_counts) - 1) * float(residual.var())
    return round(explained / len(residual) * explained / (explained + by_chance), 4)
