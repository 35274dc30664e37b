"""From what a strategy asks for to a candidate with a history."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..mutators import Model, Mutation, SearchSpace
from ..space.decision import Sample
from ..strategy import Proposal, Strategy
from ..strategy.scheduler import Resume
from ..trial import Trial

if TYPE_CHECKING:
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
    trial_id: int | None = None
    """The id that it has already, if it is a stored trial that is scored again."""

    @classmethod
    def of_stored(cls, trial: Trial, space: SearchSpace) -> Candidate:
        """The candidate of a stored trial."""
        sample, model = space.mutate(trial.sample)
        own_mutations = [mutation for mutation in trial.history if mutation.trial_id == trial.id]
        return cls(sample, model, own_mutations, trial.parent_id, trial.id)


def next_candidate(run: ActiveRun, may_be_new: bool = True) -> Candidate | Resume | None:
    """The next enqueued sample or else the strategy's next proposal, passing over those that have been tried.

    Unless it `may_be_new`, it can only be a paused trial.
    """
    strategy = run.strategy
    for _ in range(_MOST_REPEATS):
        is_enqueued = bool(run.enqueued) and may_be_new
        proposal = Proposal(run.enqueued.popleft()) if is_enqueued else _ask(strategy)
        if proposal is None or isinstance(proposal, Resume):
            return proposal
        if not may_be_new:
            return None
        sample, model = run.space.mutate(proposal.sample)
        may_repeat = not (strategy.dedup or is_enqueued)
        if may_repeat or strategy.is_new(sample):
            strategy._proposed(sample)
            return Candidate(sample, model, _changes(run, model, sample, proposal.parent_id), proposal.parent_id)
    return None


def _ask(strategy: Strategy) -> Proposal | Resume | None:
    asked = strategy.ask()
    if asked is None or isinstance(asked, Resume):
        return asked
    proposal = asked if isinstance(asked, Proposal) else Proposal(asked)
    if not isinstance(proposal.sample, Mapping):
        raise TypeError(f'{type(strategy).__name__}.ask() must return a sample, a Proposal or None, not {asked!r}.')
    return proposal


def _changes(run: ActiveRun, model: Model, sample: Sample, parent_id: int | None) -> list[Mutation]:
    """The mutations of `model` that its parent lacks."""
    if parent_id is None:
        return model.history
    parent = run.log.sample_of(parent_id)
    if parent is None:
        raise ValueError(f'{type(run.strategy).__name__} proposed a child of trial {parent_id}, which does not exist.')
    # By repr, since 1, 1.0 and True are different candidates.
    return [each for each in model.history if repr(parent.get(each.label, ...)) != repr(sample[each.label])]
