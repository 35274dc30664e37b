"""Strategies that Optuna's samplers drive."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial
from .base import Strategy
from .surrogate.encoding import UNUSED
from .surrogate.observations import Observations


class _OptunaStrategy(Strategy):
    """Shows a sampler the results as a study with one parameter for each gene.

    The study is a view of the guide's results, made again when the genes or the objectives change. A gene that a
    candidate does not use has a random value there, since Optuna models jointly only what all trials have. What the
    sampler asks for is amended if it is a duplicate or is likely to be rejected.
    """

    def _sampler(self, seed: int) -> Any:
        raise NotImplementedError

    def _attributes(self, number: int) -> dict[str, Any]:
        """What the sampler would have noted on result `number`, had it proposed it."""
        return {}

    def _warmup(self) -> int:
        """How many results the sampler needs before it is any better than chance."""
        raise NotImplementedError

    def reset(self) -> None:
        self._guide = Observations(self)
        self._shape: tuple[int, bool] | None = None

    def tell(self, trial: Trial) -> None:
        self._guide.tell(trial)

    def ask(self) -> Sample | None:
        guide = self._guide
        if len(guide.rows) < self._warmup():
            return guide.random_sample()
        import optuna

        self._catch_up(optuna)
        asked = self._study.ask(self._distributions)
        ranks = [asked.params[name] for name in self._distributions]
        self._study.tell(asked, state=optuna.trial.TrialState.FAIL)  # what is really tried is added with its result
        genes = guide.encoding.genes
        row = [rank if gene.order is None else gene.order[rank] for gene, rank in zip(genes, ranks, strict=True)]
        return guide.amend(guide.encoding.decode(np.array(row)))

    def _catch_up(self, optuna: Any) -> None:
        guide, genes = self._guide, self._guide.encoding.genes
        priced = not all(map(math.isnan, guide.costs))
        if self._shape != (guide.encoding.version, priced):
            self._shape, self._shown = (guide.encoding.version, priced), 0
            self._study = _quiet_study(optuna, self._sampler(self.rng.getrandbits(32)), priced)
            kinds = optuna.distributions
            self._distributions = {
                str(gene.column): kinds.CategoricalDistribution(range(len(gene.values)))
                if gene.order is None
                else kinds.IntDistribution(0, len(gene.values) - 1)
                for gene in genes
            }
        scores = guide.scores()
        for number, row in enumerate(guide.encoding.stack(guide.rows[self._shown :]).tolist(), self._shown):
            params = {
                str(gene.column): self.rng.randrange(len(gene.values)) if code == UNUSED else int(gene.ranks[code])
                for gene, code in zip(genes, row, strict=True)
            }
            values = [scores[number]]
            if priced:
                values.append(np.nanmax(guide.costs) if math.isnan(guide.costs[number]) else guide.costs[number])
            self._study.add_trial(
                optuna.trial.create_trial(
                    params=params,
                    distributions=self._distributions,
                    values=[float(each) for each in values],
                    system_attrs=self._attributes(number),
                )
            )
        self._shown = len(guide.rows)


def _quiet_study(optuna: Any, sampler: Any, priced: bool) -> Any:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, directions=['maximize', 'minimize'][: 1 + priced])
    finally:
        optuna.logging.set_verbosity(verbosity)


class TPE(_OptunaStrategy):
    """Optuna's tree-structured Parzen estimator (Bergstra et al., 2011).

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        startup_trials: How many results are collected at random before the estimator takes over.
        **options: Those of `Strategy`.
    """

    def __init__(self, optimize_mode: OptimizeMode | None = None, startup_trials: int = 10, **options: Any) -> None:
        super().__init__(optimize_mode=optimize_mode, **options)
        self.startup_trials = at_least(1, startup_trials=startup_trials)

    def _warmup(self) -> int:
        return self.startup_trials

    def _sampler(self, seed: int) -> Any:
        from optuna.samplers import TPESampler

        return TPESampler(seed=seed, n_startup_trials=self.startup_trials)


class NSGA2(_OptunaStrategy):
    """Optuna's NSGA-II (Deb et al., 2002): a genetic search for the best trade-offs between the metric and a cost.

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        population_size: How many results make a generation.
        minimize_cost: The second objective. By default `'peak_reserved'`, or none in a run without costs.
        **options: Those of `Strategy`.
    """

    def __init__(
        self,
        optimize_mode: OptimizeMode | None = None,
        population_size: int = 16,
        minimize_cost: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimize_mode=optimize_mode, minimize_cost=minimize_cost or 'peak_reserved', **options)
        self._needs_cost = minimize_cost is not None
        self.population_size = at_least(2, population_size=population_size)

    def _warmup(self) -> int:
        return self.population_size

    def _sampler(self, seed: int) -> Any:
        from optuna.samplers import NSGAIISampler

        return NSGAIISampler(seed=seed, population_size=self.population_size)

    def _attributes(self, number: int) -> dict[str, Any]:
        # Optuna has no public way to put a result that it did not propose into a generation.
        return {self._study.sampler._get_generation_key(): number // self.population_size}


TPEStrategy = TPE
"""NNI's older name."""
