"""Which choices matter most."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Integers: TypeAlias = NDArray[np.intp]

MOST_OPTIONS = 24  # of one label; rarer ones are fitted as one

_FEWEST_TRIALS = 8  # with five, the fit explains all of pure noise
_COSINES = 12
_ROUNDS = 40
_LEAST_NOISE = 1e-6
_OUTLIER_PERCENT = 1
_OUTLIER_SPANS = 1.5  # from the middle of the other metrics. One that far out has diverged


class _Features(NamedTuple):
    """What the effect of one label is a weighted sum of."""

    of_trials: _Floats
    """A row for each trial that uses the label."""
    of_even_draws: _Floats


def importances(
    samples: Sequence[Sequence[int]],
    metrics: Sequence[float],
    labels: int,
    scales: Mapping[int, Sequence[float]] | None = None,
) -> list[float | None]:
    """The share of the metric's variance that each label explains, or nothing if the trials cannot tell.

    A sample is `[label, option, label, option, ...]`. The metric is fitted as a sum of one effect per option, all
    labels together, so a label gets no credit for merely going along with another, as labels do in evolution. The
    variance is that over evenly drawn options, however the strategy favoured them. What the shares lack of 1 is noise,
    and what only combinations of choices do. A label that the trials do not vary has `None`.

    A label in `scales` has a place for each option, and its effect is a smooth curve over the span that was tried.
    """
    if len(metrics) < _FEWEST_TRIALS:
        return []
    low, high = np.percentile(metrics, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method='nearest')
    if low == high:
        return []
    scores = (np.array(metrics, dtype=float) - low) / (high - low)
    scores = np.where(abs(scores - 0.5) > _OUTLIER_SPANS, scores.clip(0, 1), scores)
    scores = (scores - scores.mean()) / scores.std()

    options = np.full((labels, len(metrics)), -1)
    for trial, sample in enumerate(samples):
        options[sample[::2], trial] = sample[1::2]
    scales = scales or {}
    features = {}
    for label, row in enumerate(options):
        taken = row[row >= 0]
        if len(np.unique(taken)) > 1:
            features[label] = _cosines(np.array(scales[label])[taken]) if label in scales else _indicators(taken)
    if not features:
        return [None] * labels
    columns = [_centred(each.of_trials, options[label] >= 0) for label, each in features.items()]
    owners = np.repeat(list(features), [each.shape[1] for each in columns])
    effects, noise = _fit(np.hstack(columns), owners, scores)

    variances = np.zeros(labels)
    for label, each in features.items():
        variances[label] = (each.of_even_draws @ effects[owners == label]).var() * np.mean(options[label] >= 0)
    shares = variances / (variances.sum() + noise)
    return [round(float(share), 4) if label in features else None for label, share in enumerate(shares)]


def _indicators(options: _Integers) -> _Features:
    """A column for each option."""
    _, numbers, counts = np.unique(options, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind='stable'))
    rows = np.eye(min(len(counts), MOST_OPTIONS))
    return _Features(rows[np.minimum(ranks[numbers], len(rows) - 1)], rows)


def _cosines(places: _Floats) -> _Features:
    """A cosine series. Its quicker terms are smaller, so the fit takes them only on more evidence."""
    frequencies = np.arange(1, _COSINES + 1)

    def series(positions: _Floats) -> _Floats:
        return np.cos(np.pi * np.outer(positions, frequencies)) / frequencies**2

    span = np.ptp(places) or 1.0  # 1 and 1.0 are two options in one place
    return _Features(series((places - places.min()) / span), series(np.linspace(0, 1, 101)))


def _centred(rows: _Floats, used: NDArray[np.bool_]) -> _Floats:
    """A trial that does not use the label has zeros."""
    columns = np.zeros((len(used), rows.shape[1]))
    columns[used] = rows - rows.mean(axis=0)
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
