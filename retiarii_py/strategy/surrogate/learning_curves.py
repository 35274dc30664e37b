"""One Gaussian process over candidates and steps, which predicts where each learning curve will end."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from .encoding import Encoding, Rows
from .hyperparameters import posterior_mode
from .observations import ranks

# The log-normal priors of the variances, each as a median and the spread of its logarithm.
_PRIOR = (
    (0.3, 1.0),  # what the choices decide about the whole curve
    (0.5, 0.7),  # and about its course
    (0.15, 1.0),  # a trial's own level
    (0.3, 0.7),  # its own slope
    (0.3, 0.7),  # and its own wandering
    (0.02, 1.0),  # noise
)
_SHARPNESS = 1.5, 1.0  # the same for the inverse squared length scale of each block of features, times the genes
_TIME_SCALE = 0.6  # over which the effect of the choices changes, as a share of the curve in logarithmic time
_WORST_LAG = 0.3  # a score counts as no further behind the median than this share of the best one's lead
_POINTS_PER_CURVE = 4
_STEPS = 10  # of the climb to the best hyperparameters
_REFIT_GROWTH = 1.25


class _Points(NamedTuple):
    features: np.ndarray
    times: np.ndarray
    """From 0 at the first step to 1 at the last, on a logarithmic scale."""
    curves: np.ndarray
    """The number of each point's curve, or -1 for a candidate that has none."""


class CurveModel:
    """A curve is a common trend, plus an effect of its choices that changes with time, plus a course of its own.

    So a few steps of one trial say something of all candidates like it, and a slow starter is told from a flat curve
    by its slope. Values are modelled on a scale of their own, on which neither their unit nor a divergence matters.
    """

    def __init__(self, encoding: Encoding, max_steps: int) -> None:
        self._encoding = encoding
        self._max_steps = max_steps
        self._tuned_version = -1
        self._tuned_size = 0

    def fit(self, rows: Rows, curves: Sequence[Sequence[float]]) -> None:
        """Condition on a curve of scores for each of `rows`. `best_so_far` is then on the model's scale."""
        steps = [_thinned(len(curve)) for curve in curves]
        numbers = np.repeat(np.arange(len(curves)), [len(each) for each in steps])
        scores = np.array([curve[step - 1] for curve, own in zip(curves, steps, strict=True) for step in own])
        times = np.minimum(np.log(np.concatenate(steps)) / np.log(self._max_steps), 1.0)
        self._features = self._encoding.features(rows)
        self._points = _Points(self._features[numbers], times, numbers)
        targets = _warp(scores)
        self.best_so_far = float(targets[np.cumsum([len(each) for each in steps]) - 1].max())
        if self._tuned_version != self._encoding.version or len(targets) >= self._tuned_size * _REFIT_GROWTH:
            self._tuned_version = self._encoding.version
            self._tuned_size = len(targets)
            self._tune(targets)
        self._condition(targets)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each fitted curve at the last step."""
        return self._predict(self._features, np.arange(len(self._features)))

    def ends_of_new(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for candidates that have not been trained, given their `encoding.features`."""
        return self._predict(features, np.full(len(features), -1))

    def _predict(self, features: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        covariance = self._covariance(_Points(features, np.ones(len(features)), curves), self._points)[0]
        prior = _trend(np.ones(1), np.ones(1)).item() + self._variances[:-1].sum()
        variance = prior - (covariance @ self._inverse * covariance).sum(axis=1)
        return covariance @ self._coefficients, np.sqrt(np.maximum(variance, 1e-6))

    def _covariance(self, left: _Points, right: _Points) -> tuple[np.ndarray, list[np.ndarray]]:
        """The covariance without the noise, and the part of it that each variance in `_PRIOR` makes."""
        ours, theirs = left.features * self._weights**0.5, right.features * self._weights**0.5
        alike = np.exp(ours @ theirs.T - (ours**2).sum(axis=1)[:, None] / 2 - (theirs**2).sum(axis=1) / 2)
        now, then = left.times[:, None], right.times
        same = left.curves[:, None] == right.curves
        shapes = (
            alike,
            alike * np.exp(-(((now - then) / _TIME_SCALE) ** 2) / 2),
            same,
            same * (now * then),
            same * np.minimum(now, then),
        )
        parts = [variance * shape for variance, shape in zip(self._variances[:-1], shapes, strict=True)]
        return sum(parts, _trend(left.times, right.times)), parts

    def _condition(self, targets: np.ndarray) -> list[np.ndarray]:
        covariance, parts = self._covariance(self._points, self._points)
        covariance.flat[:: len(targets) + 1] += self._variances[-1] + 1e-4
        self._inverse = np.linalg.inv(covariance)
        self._coefficients = self._inverse @ targets
        return parts

    def _tune(self, targets: np.ndarray) -> None:
        blocks = self._encoding.blocks()
        sharpness = _SHARPNESS[0] / max(len(self._encoding.genes), 1), _SHARPNESS[1]
        medians, spreads = np.array([*_PRIOR, *[sharpness] * (blocks.max(initial=-1) + 1)]).T

        def set_hyperparameters(logs: np.ndarray) -> None:
            self._variances = np.exp(logs[: len(_PRIOR)])
            self._weights = np.exp(logs[len(_PRIOR) :])[blocks]

        def likelihood_gradient(logs: np.ndarray) -> np.ndarray:
            set_hyperparameters(logs)
            parts = self._condition(targets)
            by_covariance = (np.outer(self._coefficients, self._coefficients) - self._inverse) / 2
            by_variances = [(by_covariance * part).sum() for part in parts]
            by_noise = by_covariance.trace() * self._variances[-1]
            by_likeness = by_covariance * (parts[0] + parts[1])
            points = self._points.features * self._weights**0.5
            by_column = (points * (by_likeness @ points)).sum(axis=0) - by_likeness.sum(axis=1) @ points**2
            return np.concatenate([by_variances, [by_noise], np.bincount(blocks, by_column)])

        set_hyperparameters(posterior_mode(likelihood_gradient, np.log(medians), spreads, _STEPS))


def _trend(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The covariance of what all curves share: an unknown level and slope."""
    return 1.0 + left[:, None] * right


@functools.cache
def _thinned(length: int) -> list[int]:
    """The steps of a curve that are modelled, counted from 1: the first, the last, and a few between."""
    return sorted({round(step) for step in np.geomspace(1, length, _POINTS_PER_CURVE).tolist()})


def _warp(scores: np.ndarray) -> np.ndarray:
    """Half a score's rank, which resolves the small differences of early steps, and half its lead over the median."""
    scores = np.nan_to_num(scores, nan=-1e300, posinf=-1e300, neginf=-1e300)
    by_rank = np.array([NormalDist().inv_cdf(each) for each in ranks(scores).tolist()])
    median = np.median(scores)
    lead = scores.max() - median or 1.0
    by_lead = np.maximum(scores - median, -_WORST_LAG * lead) / lead
    return (by_rank + by_lead / (by_lead.std() or 1.0)) / 2
