"""The tree-structured Parzen estimator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._util.checks import at_least
from ..trial import OptimizeMode
from .optuna_strategy import OptunaStrategy

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


class TPE(OptunaStrategy):
    """Optuna's tree-structured Parzen estimator (Bergstra et al., 2011).

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        startup_trials: How many results are collected at random before the estimator takes over.
        **options: Those of `Strategy`.
    """

    def __init__(self, optimize_mode: OptimizeMode | None = None, startup_trials: int = 10, **options: Any) -> None:
        super().__init__(optimize_mode=optimize_mode, **options)
        self.startup_trials = at_least(1, startup_trials=startup_trials)

    def _startup_results(self) -> int:
        return self.startup_trials

    def _make_sampler(self, seed: int) -> BaseSampler:
        from optuna.samplers import TPESampler

        return TPESampler(seed=seed, n_startup_trials=self.startup_trials)


TPEStrategy = TPE
"""NNI's older name."""
