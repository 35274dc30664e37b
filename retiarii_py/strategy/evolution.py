"""Regularized evolution (Real et al., 2019)."""

from __future__ import annotations

from collections import deque
from typing import Any, Literal, NamedTuple

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial
from .base import ModelFilter, Proposal, Strategy
from .surrogate.encoding import UNUSED, Rows
from .surrogate.observations import LIKELY, Observations, ran_its_course

_MUTANTS_AT_ONCE = 25


class _Individual(NamedTuple):
    """A trial of the population, and the number of its result among the observations."""

    trial_id: int
    result: int
    sample: Sample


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
        model_filter: ModelFilter | None = None,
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
        self.mutation_prob = mutation_prob
        self.on_failure = on_failure

    def reset(self) -> None:
        self._observations = Observations(self)
        self._population: deque[_Individual | None] = deque(maxlen=self.population_size)
        """Oldest first. `None` is a failure."""
        self._born = 0

    def tell(self, trial: Trial) -> None:
        has_result = self._observations.tell(trial)
        if has_result:
            self._population.append(_Individual(trial.id, len(self._observations.rows) - 1, trial.sample))
            self._born += 1
        elif self.on_failure == 'worst' and ran_its_course(trial):
            self._population.append(None)
            self._born += 1

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        self._observations.steer(results)

    def ask(self) -> Sample | Proposal | None:
        observations = self._observations
        begun = self._born + len(self.pending)
        if begun >= self.cycles:
            return None
        if suggested := observations.suggested():
            return suggested
        if begun < self.population_size or not any(self._population):
            return observations.random_sample()
        parent, row = self._breed()
        observations.encoding.encode(parent.sample)  # so that the child inherits its ranges' exact numbers
        child = observations.amend(observations.encoding.decode(row))
        return None if child is None else Proposal(child, parent.trial_id)

    def _breed(self) -> tuple[_Individual, Rows]:
        """A parent and a mutant of it that is new and likely to be trained; failing that, the parent's own row."""
        observations = self._observations
        encoding = observations.encoding
        taken = observations.taken()
        for _ in range(max(1, self.dedup_retries // _MUTANTS_AT_ONCE)):
            parent = self._tournament()
            parent_rows = encoding.stack([observations.rows[parent.result]])
            changes = 1 + self.mutation_prob * int((parent_rows != UNUSED).sum())
            children = observations.unseen(encoding.mutants(parent_rows, _MUTANTS_AT_ONCE, changes), taken)
            children = children[observations.log_chance(children) >= LIKELY]
            if len(children):
                return parent, children[0]  # they are in the order drawn, so this is one random mutation
        return parent, parent_rows[0]

    def _tournament(self) -> _Individual:
        """The fittest of `sample_size` random individuals."""
        drawn = self.rng.sample(list(self._population), min(self.sample_size, len(self._population)))
        rivals = [each for each in drawn if each is not None]
        if not rivals:
            rivals = [self.rng.choice([each for each in self._population if each is not None])]
        fitness = self._observations.fitness(np.array([rival.result for rival in rivals]))
        return rivals[int(fitness.argmax())]
