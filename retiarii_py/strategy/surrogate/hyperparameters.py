"""The hyperparameters of a Gaussian process."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def posterior_mode(
    likelihood_gradient: Callable[[np.ndarray], np.ndarray],
    prior_mean: np.ndarray,
    prior_spread: np.ndarray,
    steps: int,
) -> np.ndarray:
    """Climb the posterior, under a normal prior, by the signs of its gradient (Rprop), which needs no line search."""
    point = prior_mean.copy()
    step_sizes = prior_spread / 2
    previous = np.zeros(len(point))
    for _ in range(steps):
        gradient = likelihood_gradient(point) - (point - prior_mean) / prior_spread**2
        overshot = gradient * previous < 0
        step_sizes = np.minimum(step_sizes * np.where(overshot, 0.5, 1.2), 1.0)
        point += step_sizes * np.sign(gradient)
        previous = gradient
    return point
