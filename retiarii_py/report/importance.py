"""Which choices matter most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Integers: TypeAlias = NDArray[np.intp]

_FEWEST_TRIALS = 8  # with five, the fit explains all of pure noise
_MOST_OPTIONS = 24  # of one label; rarer ones are fitted as one
_ROUNDS = 40
_LEAST_NOISE = 1e-6
_OUTLIER_PERCENT = 1


def importances(samples: Sequence[Sequence[int]], metrics: Sequence[float], labels: int) -> list[float | None]:
    """The share of the metric's variance that each label explains, or nothing if the trials cannot tell.

    A sample is `[label, option, label, option, ...]`. The metric is fitted as a sum of one effect per option, all
    labels together, so a label gets no credit for merely going along with another, as labels do in evolution. The
    variance is that over evenly drawn options, however the strategy favoured them. What the shares lack of 1 is noise,
    and what only combinations of choices do. A label that the trials do not vary has `None`.
    """
    if len(metrics) < _FEWEST_TRIALS:
        return []
    low, high = np.percentile(metrics, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method='nearest')
    if low == high:
        return []
    scores = (np.clip(np.array(metrics, dtype=float), low, high) - low) / (high - low)
    scores = (scores - scores.mean()) / scores.std()

    options = np.full((labels, len(metrics)), -1)
    for trial, sample in enumerate(samples):
        options[sample[::2], trial] = sample[1::2]
    columns = {label: _indicators(row) for label, row in enumerate(options) if len(np.unique(row[row >= 0])) > 1}
    if not columns:
        return [None] * labels
    owners = np.repeat(list(columns), [each.shape[1] for each in columns.values()])
    effects, noise = _fit(np.hstack(list(columns.values())), owners, scores)

    variances = np.zeros(labels)
    for label in columns:
        variances[label] = effects[owners == label].var() * np.mean(options[label] >= 0)
    shares = variances / (variances.sum() + noise)
    return [round(float(share), 4) if label in columns else None for label, share in enumerate(shares)]


def _indicators(options: _Integers) -> _Floats:
    """A centred column for each option of a label. A trial whose option is -1 does not use the label, and has zeros."""
    used = options >= 0
    _, numbers, counts = np.unique(options[used], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind='stable'))
    width = min(len(counts), _MOST_OPTIONS)
    taken = np.eye(width)[np.minimum(ranks[numbers], width - 1)]
    columns = np.zeros((len(options), width))
    columns[used] = taken - taken.mean(axis=0)
    return columns


def _fit(columns: _Floats, owners: _Integers, scores: _Floats) -> tuple[_Floats, float]:
    """The effect of each column, and the variance of the noise.

    This is ridge regression in which the data sets each label's penalty (automatic relevance determination, with
    MacKay's updates). So a clear effect is not shrunk, and one that chance could give goes to zero.
    """
    reduced = np.asarray(np.linalg.qr(np.column_stack([columns, scores]), mode='r'))  # the same fit from fewer rows
    inputs = reduced[:, :-1]
    targets = reduced[:, -1]
    priors = np.full(len(owners), 1 / len(np.unique(owners)))
    noise = 0.5
    for _ in range(_ROUNDS):
        covariance = (inputs * priors) @ inputs.T + noise * np.eye(len(targets))
        solved = np.linalg.solve(covariance, inputs)
        effects = priors * (targets @ solved)
        freedom = priors * np.sum(inputs * solved, axis=0)
        priors = (np.bincount(owners, effects**2) / (np.bincount(owners, freedom) + 1e-12))[owners]
        residual = targets - inputs @ effects
        noise = max(float(residual @ residual / max(len(scores) - 1 - freedom.sum(), 1e-3)), _LEAST_NOISE)
    return effects, noise
