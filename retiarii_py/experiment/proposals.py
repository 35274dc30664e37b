"""From what a strategy asks for to a candidate with a history."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ..mutators import Model, Mutation
from ..space.decision import Sample
from ..strategy import Proposal
from .active_run import ActiveRun

_MOST_REPEATS = 1000


@dataclass(frozen=True)
class Candidate:
    """A checked sample that has no trial yet."""

    sample: Sample
    model: Model
    mutations: list[Mutation]
    """What leads to it from its parent, or from the space."""
    parent_id: int | None = None

    def history(self, trial_id: int) -> list[Mutation]:
        """The mutations, as those of a trial."""
        return [dataclasses.replace(mutation, trial_id=trial_id) for mutation in self.mutations]


def next_candidate(run: ActiveRun) -> Candidate | None:
    """The next enqueued sample or else the strategy's next proposal, passing over those that have been tried."""
    strategy = run.strategy
    for _ in range(_MOST_REPEATS):
        enqueued = bool(run.enqueued)
        if (asked := run.enqueued.popleft() if enqueued else strategy.ask()) is None:
            return None
        proposal = asked if isinstance(asked, Proposal) else Proposal(asked)
        if not isinstance(proposal.sample, Mapping):
            raise TypeError(f'{type(strategy).__name__}.ask() must return a sample, a Proposal or None, not {asked!r}.')
        sample, model = run.space.mutate(proposal.sample)
        if strategy.is_new(sample) or not (strategy.dedup or enqueued):
            strategy._proposed(sample)
            return Candidate(sample, model, _changes(run, model, sample, proposal.parent_id), proposal.parent_id)
    return None


def _changes(run: ActiveRun, model: Model, sample: Sample, parent_id: int | None) -> list[Mutation]:
    if parent_id is None:
        return model.history
    if (parent := run.store.sample_of(parent_id)) is None:
        raise ValueError(f'{type(run.strategy).__name__} proposed a child of trial {parent_id}, which does not exist.')
    # By repr, since 1, 1.0 and True are different candidates.
    return [each for each in model.history if repr(parent.get(each.label, ...)) != repr(sample[each.label])]
