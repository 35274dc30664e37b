"""Gaussian process regression on encoded candidates, and the normal distribution's tails."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .encoding import Encoding, Rows
from .hyperparameters import posterior_mode

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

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
_STEPS = 12  # of the climb to the best hyperparameters
_FIT_ROWS = 120  # observations that the climb looks at
_REFIT_GROWTH = 1.12


class Normal(NamedTuple):
    """Independent normal distributions."""

    mean: np.ndarray
    spread: np.ndarray


class Evidence(NamedTuple):
    """The observations to which hyperparameters are fitted: centered features, and standardized targets."""

    features: np.ndarray
    targets: np.ndarray


def default_prior(
    encoding: Encoding, relevance_spread: float, shared: Sequence[tuple[float, float]] = _PRIOR
) -> Normal:
    """Of the logarithms of the hyperparameters: the `shared` ones, as in `_PRIOR`, and then each block's relevance."""
    block_count = encoding.blocks().max(initial=-1) + 1
    medians, spreads = np.array([*shared, *[(1.0, relevance_spread)] * block_count]).T
    return Normal(np.log(medians), spreads)


class GaussianProcess:
    """An additive effect for each gene, plus interactions that fade with distance, plus noise.

    One set of relevances weighs the genes in both parts. The hyperparameters are the mode of their posterior, found
    again whenever the data have grown by an eighth.
    """

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._tuned_version = -1
        self._tuned_total = 0

    def fit(self, rows: Rows, targets: np.ndarray, total: int) -> None:
        """Condition on `rows`, which were chosen from `total` observations."""
        self._shift = targets.mean()
        self._scale = targets.std() or 1.0
        targets = (targets - self._shift) / self._scale
        features = self.encoding.features(rows)
        self._center = features.mean(axis=0)
        features -= self._center
        if self._tuned_version != self.encoding.version or total >= self._tuned_total * _REFIT_GROWTH:
            self._tuned_version = self.encoding.version
            self._tuned_total = total
            some = self.encoding.numpy_rng.permutation(len(rows))[:_FIT_ROWS]
            self.evidence = Evidence(features[some], targets[some])
            self._set_hyperparameters(self._mode(self._prior(), [self.evidence]))
        self._condition(features * self._weights**0.5, targets)

    def expect(self, rows: Rows) -> None:
        """Take `rows` to turn out as predicted. That leaves the mean alone and narrows the spread around them."""
        features = self.encoding.features(rows)
        means = (self.mean(features) - self._shift) / self._scale
        self._condition(np.vstack([self._points, self._scaled(features)]), np.concatenate([self._targets, means]))

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation at `encoding.features(rows)`, without the noise."""
        points = self._scaled(features)
        covariance = self._kernel(points, self._points)[0]
        prior = self._additive * (points**2).sum(axis=1) + self._interactions + 1
        variance = np.maximum(prior - (covariance @ self._inverse * covariance).sum(axis=1), 1e-10)
        return covariance @ self._coefficients * self._scale + self._shift, variance**0.5 * self._scale

    def mean(self, features: np.ndarray) -> np.ndarray:
        """The mean alone, which is quicker. It is that of the process itself, without what a subclass adds."""
        return self._kernel(self._scaled(features), self._points)[0] @ self._coefficients * self._scale + self._shift

    def explained_variance(self) -> float:
        """The share of the observations' variance that is explained when each is predicted from the others."""
        errors = self._coefficients / self._inverse.diagonal()
        return 1 - float(np.mean(errors**2) / self._targets.var()) if self._targets.any() else 0.0

    @property
    def noise(self) -> float:
        """The standard deviation of an observation around the function."""
        return self._noise**0.5 * self._scale

    def _scaled(self, features: np.ndarray) -> np.ndarray:
        return (features - self._center) * self._weights**0.5

    def _kernel(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariance, whose constant stands for an unknown mean, and its two other parts."""
        products = left @ right.T
        interactions = products - (left**2).sum(axis=1)[:, None] / 2
        interactions -= (right**2).sum(axis=1) / 2
        np.exp(interactions, out=interactions)
        interactions *= self._interactions
        products *= self._additive
        return products + interactions + 1, products, interactions

    def _condition(self, points: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take `targets` as observed at `points`. Returns the additive and the interaction part of the covariance."""
        covariance, additive, interactions = self._kernel(points, points)
        covariance.flat[:: len(points) + 1] += self._noise
        self._points = points
        self._targets = targets
        self._inverse = np.linalg.inv(covariance)
        self._coefficients = self._inverse @ targets
        return additive, interactions

    def _prior(self) -> Normal:
        """That of the logarithms of the hyperparameters."""
        return default_prior(self.encoding, _RELEVANCE_SPREAD)

    def _mode(self, prior: Normal, functions: list[Evidence]) -> np.ndarray:
        """The logarithms of the most probable hyperparameters, if all of these functions share them."""

        def gradient(logs: np.ndarray) -> np.ndarray:
            self._set_hyperparameters(logs)
            return np.sum([self._likelihood_gradient(*evidence) for evidence in functions], axis=0)

        return posterior_mode(gradient, prior.mean, prior.spread, _STEPS)

    def _likelihood_gradient(self, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The gradient of the log marginal likelihood by the logarithms of the hyperparameters."""
        points = features * self._weights**0.5
        additive, interactions = self._condition(points, targets)
        by_covariance = (np.outer(self._coefficients, self._coefficients) - self._inverse) / 2
        by_interaction = by_covariance * interactions
        by_column = (points * ((self._additive * by_covariance + by_interaction) @ points)).sum(axis=0)
        by_column -= by_interaction.sum(axis=1) @ points**2
        by_variances = [
            (by_covariance * additive).sum(),
            by_interaction.sum(),
            by_covariance.trace() * (self._noise - _MIN_NOISE),
        ]
        by_length_scales = np.bincount(self.encoding.genes_summed() > 1, by_column, 2)
        by_relevances = np.bincount(self.encoding.blocks(), by_column)
        return np.concatenate([by_variances, by_length_scales, by_relevances])

    def _set_hyperparameters(self, logs: np.ndarray) -> None:
        """`logs` has the logarithms of those in `_PRIOR`, and then of each block's relevance."""
        self._additive, self._interactions, noise, own, pooled = np.exp(logs[: len(_PRIOR)])
        self._noise = noise + _MIN_NOISE
        relevances = np.exp(logs[len(_PRIOR) :])
        genes_summed = self.encoding.genes_summed()
        sharpness = np.where(genes_summed > 1, pooled * genes_summed, own)
        self._weights = sharpness / max(len(self.encoding.genes), 1) * relevances[self.encoding.blocks()]


_TABLE_END = 25  # in standard deviations


class _NormalTable(NamedTuple):
    """Two functions of the standard normal distribution at the points `z`, to interpolate in: NumPy has no `erf`."""

    z: np.ndarray
    log_cdf: np.ndarray
    log_improvement: np.ndarray


@functools.cache
def _normal_table() -> _NormalTable:
    z = np.linspace(-_TABLE_END, _TABLE_END, 2001)
    cdf = np.array([math.erfc(-each / 2**0.5) / 2 for each in z])
    density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return _NormalTable(z, np.log(cdf), np.log(z * cdf + density))


def log_cdf(z: np.ndarray) -> np.ndarray:
    """The logarithm of the standard normal distribution function. It keeps its slope far into the tail."""
    table = _normal_table()
    return np.interp(z, table.z, table.log_cdf) + np.minimum(z + _TABLE_END, 0)


def log_improvement(mean: np.ndarray, deviation: np.ndarray, best: np.ndarray | float) -> np.ndarray:
    """The logarithm of the expected improvement of a normal variable over `best`."""
    table = _normal_table()
    z = (mean - best) / deviation
    log_scale = np.log(deviation * np.maximum(z / _TABLE_END, 1))  # above the table, the improvement grows as z does
    return np.interp(z, table.z, table.log_improvement) + log_scale + np.minimum(z + _TABLE_END, 0)


@functools.cache
def _thread_pools() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_thread() -> AbstractContextManager[object]:
    """Keep BLAS to one thread. These matrices are small, and its threads would spin against the trials'."""
    return _thread_pools().limit(limits=1, user_api='blas')
