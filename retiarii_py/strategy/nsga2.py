"""NSGA-II, a genetic search with several objectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._util.checks import at_least
from ..trial import OptimizeMode
from .optuna_strategy import OptunaStrategy

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


class NSGA2(OptunaStrategy):
    """Optuna's NSGA-II (Deb et al., 2002): a genetic search for the best trade-offs between the metric and a cost.

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        population_size: How many results make a generation.
        minimize_cost: The second objective. Without it or `objectives`: `'peak_reserved'`, if the run has costs.
        **options: Those of `Strategy`.
    """

    def __init__(
        self,
        optimize_mode: OptimizeMode | None = None,
        population_size: int = 16,
        minimize_cost: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimize_mode=optimize_mode, minimize_cost=minimize_cost, **options)
        if not self._named_objectives():
            self.minimize_cost = 'peak_reserved'
            self._needs_cost = False
        self.population_size = at_least(2, population_size=population_size)

    def _startup_results(self) -> int:
        return self.population_size

    def _make_sampler(self, seed: int) -> BaseSampler:
        from optuna.samplers import NSGAIISampler

        return NSGAIISampler(seed=seed, population_size=self.population_size)

    def _system_attrs(self, number: int) -> dict[str, int]:
        from optuna.samplers import NSGAIISampler

        # Optuna has no public way to put a result that it did not propose into a generation.
        return {NSGAIISampler._get_generation_key(): number // self.population_size}
