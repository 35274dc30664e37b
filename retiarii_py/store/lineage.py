"""A trial's ancestors, and the part of its history that each of them added."""

from __future__ import annotations

from collections.abc import Mapping

from ..trial import Trial


def ancestry(trial: Trial, trials: Mapping[int, Trial]) -> list[Trial]:
    """The trials from the first ancestor down to `trial`."""
    line = [trial]
    while parent := _parent(line[-1], trials):
        line.append(parent)
    return line[::-1]


def inherited_mutations(trial: Trial, trials: Mapping[int, Trial]) -> int:
    """How many mutations of the trial's history are its ancestors'."""
    parent = _parent(trial, trials)
    return len(parent.history) if parent else 0


def _parent(trial: Trial, trials: Mapping[int, Trial]) -> Trial | None:
    """Only an earlier trial counts, so that a damaged run cannot send `ancestry` round in a circle."""
    if trial.parent_id is None or trial.parent_id >= trial.id:
        return None
    return trials.get(trial.parent_id)


def no_such_trial(trial_id: object, trials: Mapping[int, Trial]) -> str:
    """What to tell someone who asks for a trial that is not there."""
    has = f'Its trials are {min(trials)} to {max(trials)}.' if trials else 'It has no trials.'
    return f'This run has no trial {trial_id!r}. {has}'
