"""A model for a metric that changes smoothly along ranges, with which a search can close in on an optimum."""

from __future__ import annotations

import numpy as np

from .encoding import Rows
from .gaussian_process import GaussianProcess, Normal, default_prior

_SHARED_PRIOR = ((0.15, 1.5), (1.2, 0.7), (0.001, 2.0), (0.8, 0.6), (0.7, 0.6))  # as `default_prior` takes them
_RELEVANCE_SPREAD = 1.0
_WIDEST_GAP = 20  # to the best result, in median gaps. A result that is further off counts as this far
_LEAST_EXPLAINED = 0.7


class SmoothProcess(GaussianProcess):
    """Expects less noise than the plain process, and lets the results say more about which labels matter."""

    is_trusted = False
    """Whether the results bear it out. On a rugged metric its small steps would only refine chance."""

    def fit(self, rows: Rows, targets: np.ndarray, total: int) -> None:
        super().fit(rows, targets, total)
        self.is_trusted = self.explained_variance() >= _LEAST_EXPLAINED

    def _prior(self) -> Normal:
        return default_prior(self.encoding, _RELEVANCE_SPREAD, _SHARED_PRIOR)


def gentle_warp(scores: np.ndarray) -> np.ndarray:
    """Scores as that model sees them. Results crowd round the best, where ranks would turn a hill into a spike."""
    gaps = scores.max() - scores
    typical = np.median(gaps) or gaps.mean() or 1.0
    return -np.log1p(np.minimum(gaps, _WIDEST_GAP * typical) / typical)
