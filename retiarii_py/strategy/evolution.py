"""Regularized evolution (Real et al., 2019)."""

from __future__ import annotations

from collections import deque
from typing import Any, Literal

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial
from .base import Proposal, Strategy
from .surrogate.observations import LIKELY, Observations

_BROOD = 25


class RegularizedEvolution(Strategy):
    """Mutates the winner of a tournament, and lets the oldest of the population die. A child records its parent.

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        population_size: How many of the latest results can be parents. By default 20, or four times `sample_size`.
        sample_size: How many of them meet in a tournament. By default a quarter.
        cycles: The search ends after this many results.
        mutation_prob: One label of a child always changes; each of the others does with this probability.
        dedup: Whether a candidate is tried at most once.
        dedup_retries: How many mutations are looked at for one that is new and within the limits, before a child may
            differ from its parent in more.
        on_failure: `'worst'` gives a failed trial a place in the population, where it loses every tournament.
        model_filter, **options: Those of `Strategy`.
    """

    def __init__(
        self,
        optimize_mode: OptimizeMode | None = None,
        population_size: int | None = None,
        sample_size: int | None = None,
        cycles: int = 20000,
        mutation_prob: float = 0.05,
        dedup: bool = True,
        dedup_retries: int = 500,
        on_failure: Literal['ignore', 'worst'] = 'ignore',
        model_filter: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(optimize_mode=optimize_mode, dedup=dedup, model_filter=model_filter, **options)
        if population_size is None:
            population_size = 20 if sample_size is None else max(20, 4 * at_least(1, sample_size=sample_size))
        self.population_size = at_least(1, population_size=population_size)
        if sample_size is None:
            sample_size = min(population_size, max(2, population_size // 4))
        self.sample_size = at_least(1, sample_size=sample_size)
        if sample_size > population_size:
            raise ValueError(f'sample_size ({sample_size}) cannot exceed population_size ({population_size}).')
        if not 0 <= mutation_prob <= 1:
            raise ValueError(f'mutation_prob must be from 0 to 1, not {mutation_prob}.')
        if on_failure not in ('ignore', 'worst'):
            raise ValueError(f"on_failure must be 'ignore' or 'worst', not {on_failure!r}.")
        self.cycles = at_least(1, cycles=cycles)
        self.dedup_retries = at_least(0, dedup_retries=dedup_retries)
        self.mutation_prob, self.on_failure = mutation_prob, on_failure

    def reset(self) -> None:
        self._guide = Observations(self)
        self._population: deque[tuple[int, int] | None] = deque(maxlen=self.population_size)
        """Trial ids with their places among the guide's results; `None` for a failure."""
        self._born = 0

    def tell(self, trial: Trial) -> None:
        if self._guide.tell(trial):
            self._population.append((trial.id, len(self._guide.rows) - 1))
        elif self.on_failure == 'worst' and trial.status != 'rejected' and not trial.details.get('interrupted'):
            self._population.append(None)
        else:
            return
        self._born += 1

    def ask(self) -> Sample | Proposal | None:
        guide, encoding = self._guide, self._guide.encoding
        begun = self._born + len(self.pending)
        if begun >= self.cycles:
            return None
        if begun < self.population_size or not any(self._population):
            return guide.random_sample()
        taken = guide.taken()
        for _ in range(max(1, self.dedup_retries // _BROOD)):
            parent_id, place = self._tournament()
            parent = encoding.stack([guide.rows[place]])
            changes = 1 + self.mutation_prob * int((parent >= 0).sum())
            children = guide.unseen(encoding.mutants(parent, _BROOD, changes), taken)
            if len(children := children[guide.log_chance(children) >= LIKELY]):
                # The brood is ordered, so its first stands for one random mutation.
                parent = children
                break
        child = guide.amend(encoding.decode(parent[0]))
        return None if child is None else Proposal(child, parent_id)

    def _tournament(self) -> tuple[int, int]:
        met = self.rng.sample(list(self._population), min(self.sample_size, len(self._population)))
        rivals = [each for each in met if each] or [self.rng.choice([each for each in self._population if each])]
        return rivals[int(self._guide.fitness(np.array([place for _, place in rivals])).argmax())]
