"""Which choices matter most."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_FEWEST_TRIALS = 4
_SWEEPS = 30
_SHRINKAGE = 1.0
_OUTLIER_PERCENT = 1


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

    table = np.full((labels, len(metrics)), -1)
    for column, sample in enumerate(samples):
        table[sample[::2], column] = sample[1::2]
    users = [np.flatnonzero(row >= 0) for row in table]
    options = [np.unique(row[used], return_inverse=True)[1] for row, used in zip(table, users, strict=True)]
    counts = [np.bincount(taken) for taken in options]
    varied = [label for label in range(labels) if len(counts[label]) > 1]
    effects = {label: np.zeros(len(users[label])) for label in varied}
    for _ in range(_SWEEPS):
        for label in varied:
            unexplained = residual[users[label]] + effects[label]
            sums = np.bincount(options[label], unexplained - unexplained.mean())
            effect = (sums / (counts[label] + _SHRINKAGE))[options[label]]
            effects[label] = effect - effect.mean()
            residual[users[label]] = unexplained - effects[label]

    shares = [0.0] * labels
    for label, effect in effects.items():
        if explained := float(effect @ effect):
            by_chance = (len(counts[label]) - 1) * float(residual.var())
            shares[label] = round(explained / len(metrics) * explained / (explained + by_chance), 4)
    return shares
