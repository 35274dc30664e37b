"""A model of the results that builds on those of other runs, as far as they prove to agree."""

from __future__ import annotations

import numpy as np

from .earlier import SourceRun
from .encoding import Encoding, Rows
from .gaussian_process import GaussianProcess, Normal, default_prior
from .observations import warp

_ROWS = 200  # results of one source that are modelled
_FEWEST_ROWS = 8
_LEAST_EXPLAINED = 0.25  # a source whose results predict less of each other's variance is noise
_WEIGHT = 1.0  # of all sources together, before any result of this run
_WEIGHT_SPREAD = 1.0
_RELEVANCE_SPREAD = 1.0  # wider than in a cold start, as the sources show which labels matter


class TransferProcess(GaussianProcess):
    """A Gaussian process around a weighted sum of what each source predicts. Without sources it is a plain one.

    The weights are fitted to this run's results, so that of a misleading source falls to zero, or below. As long
    as they are uncertain, so are the candidates on which the sources disagree. The hyperparameters start from those
    that suit the sources.
    """

    def __init__(self, encoding: Encoding, sources: list[SourceRun]) -> None:
        super().__init__(encoding)
        self._sources = sources
        self._guides: list[GaussianProcess] = []
        self._guides_key = (0, 0)
        """The number of sources and the version of the encoding for which the guides were fitted."""
        self._learned_prior: Normal | None = None

    def guides(self) -> list[GaussianProcess]:
        """A model of each source that has something to teach."""
        key = len(self._sources), self.encoding.version
        if key != self._guides_key:
            self._guides_key = key
            models = [self._model_of(source) for source in self._sources if len(source.rows) >= _FEWEST_ROWS]
            self._guides = [model for model in models if model.explained_variance() >= _LEAST_EXPLAINED]
            self._learned_prior = None
        return self._guides

    def follows_guides(self) -> bool:
        """Whether there are guides, and the results of the last fit agree with them on the whole."""
        return bool(self._guides) and self._guide_weights.sum() > 0

    def _prior(self) -> Normal:
        if not self.guides():
            return super()._prior()
        if self._learned_prior is None:
            prior = default_prior(self.encoding, _RELEVANCE_SPREAD)
            self._learned_prior = prior._replace(mean=self._mode(prior, [guide.evidence for guide in self._guides]))
        return self._learned_prior

    def _model_of(self, source: SourceRun) -> GaussianProcess:
        """Of too many results, it has the best and an even spread of the rest."""
        chosen = np.arange(len(source.rows))
        if len(chosen) > _ROWS:
            chosen = np.union1d(chosen[: _ROWS // 2], np.linspace(_ROWS // 2, chosen[-1], _ROWS // 2).astype(int))
        model = GaussianProcess(self.encoding)
        rows = self.encoding.stack([source.rows[index] for index in chosen])
        model.fit(rows, warp(source.scores[chosen]), len(chosen))
        return model

    def fit(self, rows: Rows, targets: np.ndarray, total: int) -> None:
        super().fit(rows, targets, total)
        count = len(self.guides())
        if not count:
            return
        advice = self._advice(self.encoding.features(rows))
        self._advice_center = advice.mean(axis=0)
        advice -= self._advice_center
        # Generalized least squares, under a normal prior.
        prior_precision = count / _WEIGHT_SPREAD**2
        self._whitened = self._inverse @ advice
        self._weight_covariance = np.linalg.inv(advice.T @ self._whitened + prior_precision * np.eye(count))
        pull = self._whitened.T @ self._targets + prior_precision * _WEIGHT / count
        self._guide_weights = self._weight_covariance @ pull
        self._condition(self._points, self._targets - advice @ self._guide_weights)

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = super().predict(features)
        if not self._guides:
            return mean, deviation
        advice = self._advice(features) - self._advice_center
        results = self._points[: len(self._whitened)]  # without the trials in flight
        untested = advice - self._kernel(self._scaled(features), results)[0] @ self._whitened
        doubt = (untested @ self._weight_covariance * untested).sum(axis=1) ** 0.5
        return mean + advice @ self._guide_weights * self._scale, np.hypot(deviation, doubt * self._scale)

    def _advice(self, features: np.ndarray) -> np.ndarray:
        """A column for each guide."""
        return np.column_stack([guide.mean(features) for guide in self._guides])
