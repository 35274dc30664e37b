"""Training the best candidates again, since one lucky seed often tops a search."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..mutators import SearchSpace
from ..space.decision import Sample
from ..store.store import Store
from ..strategy import Strategy
from ..trial import OptimizeMode, Ranking, Trial, sign_of
from .config import RetiariiExeConfig, copy_of


@dataclass(frozen=True)
class Retrained:
    """The results of one candidate over several seeds.

    Args:
        trial_id: Its trial in the search.
        sample: Its choices.
        metrics: The result of each repeat that did not fail: the metric, or the objective that ranks the run's trials.
    """

    trial_id: int
    sample: Sample
    metrics: list[float]

    @property
    def mean(self) -> float:
        """NaN if every repeat failed."""
        return statistics.fmean(self.metrics) if self.metrics else float('nan')

    @property
    def std(self) -> float:
        """The sample standard deviation; NaN with fewer than two results."""
        return statistics.stdev(self.metrics) if len(self.metrics) > 1 else float('nan')

    @property
    def _seeds_had_no_effect(self) -> bool:
        return len(self.metrics) > 1 and len(set(self.metrics)) == 1

    def __str__(self) -> str:
        if self._seeds_had_no_effect:
            return f'trial {self.trial_id}: {self.mean:.6g}, the same with each of {len(self.metrics)} seeds'
        return f'trial {self.trial_id}: {self.mean:.6g} ± {self.std:.2g} over {len(self.metrics)} seeds'


class Repeats(Strategy):
    """Proposes each of `samples`, `seeds` times over."""

    def __init__(self, samples: Iterable[Sample], seeds: int, optimize_mode: OptimizeMode, ranking: Ranking) -> None:
        objectives = {ranking.entry: ranking.optimize_mode} if ranking.entry else None
        super().__init__(optimize_mode=optimize_mode, dedup=False, objectives=objectives)
        self._samples = iter(list(samples) * seeds)

    def ask(self) -> Sample | None:
        return next(self._samples, None)


def best_distinct(trials: list[Trial], ranking: Ranking) -> list[Trial]:
    """The best trial of each candidate that succeeded, best first."""
    by_candidate: dict[bytes, Trial] = {}
    for trial in ranking.best(trials):
        by_candidate.setdefault(SearchSpace.key(trial.sample), trial)
    return list(by_candidate.values())


def repeats_config(config: RetiariiExeConfig, store: Store) -> RetiariiExeConfig:
    """`config` for the repeats of the run in `store`: with other seeds, and nothing that would cut them short."""
    config = copy_of(config)
    config.experiment_working_directory = store.directory / 'retrain'
    config.run_directory = None
    config.execution_engine = 'py'
    config.seed = abs(store.get('seed') + 1)  # a strategy's own may be negative
    config.max_trial_number = None
    config.max_total_steps = None
    config.max_experiment_duration = None
    config.early_stopping = None
    return config


def summarize(originals: list[Trial], repeats: list[Trial], ranking: Ranking) -> list[Retrained]:
    """One entry for each of `originals`, the best mean first."""
    metrics: dict[bytes, list[float]] = defaultdict(list)
    for trial in repeats:
        if trial.status == 'succeeded' and not math.isnan(ranking.value(trial)):
            metrics[SearchSpace.key(trial.sample)].append(ranking.value(trial))
    results = [Retrained(trial.id, trial.sample, metrics[SearchSpace.key(trial.sample)]) for trial in originals]
    sign = sign_of(ranking.optimize_mode)
    return sorted(results, key=lambda each: -sign * each.mean if each.metrics else float('inf'))
