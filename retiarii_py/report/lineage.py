"""A trial's ancestors, and the part of its history that each of them added."""

from __future__ import annotations

from collections.abc import Mapping

from ..trial import Trial


def ancestry(trial: Trial, trials: Mapping[int, Trial]) -> list[Trial]:
    """The trials from the first ancestor down to `trial`."""
    line = [trial]
    while (parent := trials.get(line[-1].parent_id or 0)) and parent.id < line[-1].id:
        line.append(parent)
    return line[::-1]


def inherited(trial: Trial, trials: Mapping[int, Trial]) -> int:
    """How many mutations of the trial's history are its ancestors'."""
    parent = trials.get(trial.parent_id or 0)
    return len(parent.history) if parent and parent.id < trial.id else 0


def no_such_trial(trial_id: object, trials: Mapping[int, Trial]) -> str:
    """What to tell someone who asks for a trial that is not there."""
    has = f'Its trials are {min(trials)} to {max(trials)}.' if trials else 'It has no trials.'
    return f'This run has no trial {trial_id!r}. {has}'
