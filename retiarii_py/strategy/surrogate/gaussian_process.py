"""Gaussian process regression on encoded candidates, and the normal distribution's tails."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .encoding import Encoding, Rows

# The log-normal priors of the hyperparameters, each as a median and the spread of its logarithm.
_PRIOR = (
    (0.15, 1.5),  # the variance of the additive part
    (1.2, 0.7),  # of the interactions
    (0.01, 1.2),  # of the noise
    (0.5, 0.6),  # the inverse squared length scale for what stands where
    (0.7, 0.6),  # and for how often each value occurs among labels with the same candidates
)
_RELEVANCE_SPREAD = 0.5  # of each block's own factor on its length scale
_MIN_NOISE = 1e-4
_STEPS = 12
_FIT_ROWS = 120
_REFIT_GROWTH = 1.12


class GaussianProcess:
    """An additive effect for each gene, plus interactions that fade with distance, plus noise.

    One set of relevances weighs the genes in both parts. The hyperparameters are the mode of their posterior, found
    again whenever the data have grown by an eighth.
    """

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._tuned = (-1, 0)

    def fit(self, rows: Rows, targets: np.ndarray, total: int) -> None:
        """Condition on `rows`, which were chosen from `total` observations."""
        self._shift, self._scale = targets.mean(), targets.std() or 1.0
        targets = (targets - self._shift) / self._scale
        features = self.encoding.features(rows)
        self._center = features.mean(axis=0)
        features -= self._center
        if self._tuned[0] != self.encoding.version or total >= self._tuned[1] * _REFIT_GROWTH:
            self._tuned = self.encoding.version, total
            some = self.encoding.numbers.permutation(len(rows))[:_FIT_ROWS]
            self._tune(features[some], targets[some])
        self._condition(features * self._weights**0.5, targets)

    def expect(self, rows: Rows) -> None:
        """Take `rows` to turn out as predicted. That leaves the mean alone and narrows the spread around them."""
        features = self.encoding.features(rows)
        means = (self.predict(features)[0] - self._shift) / self._scale
        self._condition(np.vstack([self._points, self._place(features)]), np.concatenate([self._targets, means]))

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation at `encoding.features(rows)`, without the noise."""
        points = self._place(features)
        between = self._kernel(points, self._points)[0]
        prior = self._additive * (points**2).sum(axis=1) + self._interactions + 1
        variance = np.maximum(prior - (between @ self._inverse * between).sum(axis=1), 1e-10)
        return between @ self._coefficients * self._scale + self._shift, variance**0.5 * self._scale

    @property
    def noise(self) -> float:
        """The standard deviation of an observation around the function."""
        return self._noise**0.5 * self._scale

    def _place(self, features: np.ndarray) -> np.ndarray:
        return (features - self._center) * self._weights**0.5

    def _kernel(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariance, whose constant stands for an unknown mean, and its two other parts."""
        products = left @ right.T
        near = products - (left**2).sum(axis=1)[:, None] / 2
        near -= (right**2).sum(axis=1) / 2
        np.exp(near, out=near)
        near *= self._interactions
        products *= self._additive
        return products + near + 1, products, near

    def _condition(self, points: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        covariance, additive, near = self._kernel(points, points)
        covariance.flat[:: len(points) + 1] += self._noise
        self._points, self._targets, self._inverse = points, targets, np.linalg.inv(covariance)
        self._coefficients = self._inverse @ targets
        return additive, near

    def _tune(self, features: np.ndarray, targets: np.ndarray) -> None:
        """Climb the posterior by the signs of its gradient (Rprop), which needs no line search."""
        blocks = self.encoding.blocks()
        count = blocks.max(initial=-1) + 1
        center = np.concatenate([np.log([median for median, _ in _PRIOR]), np.zeros(count)])
        spread = np.array([each for _, each in _PRIOR] + [_RELEVANCE_SPREAD] * count)
        logs, steps, previous = center.copy(), spread / 2, np.zeros(len(center))
        for _ in range(_STEPS):
            self._adopt(logs)
            points = features * self._weights**0.5
            additive, near = self._condition(points, targets)
            slope = (np.outer(self._coefficients, self._coefficients) - self._inverse) / 2
            pull = slope * near
            by_column = (points * ((self._additive * slope + pull) @ points)).sum(axis=0) - pull.sum(axis=1) @ points**2
            by_kind = np.bincount(self.encoding.members() > 1, by_column, 2)
            shared = (slope * additive).sum(), pull.sum(), slope.trace() * (self._noise - _MIN_NOISE), *by_kind
            gradient = np.concatenate([shared, np.bincount(blocks, by_column, count)]) - (logs - center) / spread**2
            steps = np.minimum(steps * np.where(gradient * previous < 0, 0.5, 1.2), 1.0)
            logs += steps * np.sign(gradient)
            previous = gradient
        self._adopt(logs)

    def _adopt(self, logs: np.ndarray) -> None:
        self._additive, self._interactions, noise, own, pooled = np.exp(logs[:5])
        self._noise = noise + _MIN_NOISE
        members = self.encoding.members()
        sharpness = np.where(members > 1, pooled * members, own)
        self._weights = sharpness / max(len(self.encoding.genes), 1) * np.exp(logs[5:])[self.encoding.blocks()]


@functools.cache
def _tails() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    z = np.linspace(-25, 25, 2001)
    cdf = np.array([math.erfc(-each / 2**0.5) / 2 for each in z])
    return z, np.log(cdf), np.log(z * cdf + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def log_cdf(z: np.ndarray) -> np.ndarray:
    """The logarithm of the standard normal distribution function. It keeps its slope far into the tail."""
    return np.interp(z, *_tails()[:2]) + np.minimum(z + 25, 0)


def log_improvement(mean: np.ndarray, deviation: np.ndarray, best: np.ndarray | float) -> np.ndarray:
    """The logarithm of the expected improvement of a normal variable over `best`."""
    z = (mean - best) / deviation
    return np.interp(z, *_tails()[::2]) + np.log(deviation * np.maximum(z / 25, 1)) + np.minimum(z + 25, 0)


@functools.cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    """Keep BLAS to one thread. These matrices are small, and its threads would spin against the trials'."""
    return _thread_pools().limit(limits=1, user_api='blas')
