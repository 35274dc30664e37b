"""Strategies that also decide how long each trial trains."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..space.decision import Sample
from ..trial import Trial
from .base import Proposal, Strategy


@dataclass(frozen=True)
class Resume:
    """What a scheduler's `ask` returns to have a paused trial train on."""

    trial_id: int


class Scheduler(Strategy):
    """Hears each intermediate result, and may pause the trial in favour of another, old or new.

    A paused trial has saved its state and holds no worker, and can go on later. A stopped one is over: it is what
    pausing comes to if the evaluator saves no state. `tell` is called only for trials that are over.
    """

    max_steps: int | None = None
    """How many intermediate results it takes a whole trial to report, if it has to know."""
    steps_left: float = math.inf
    """What remains of `config.max_total_steps`. The loop keeps this and the next three current."""
    seconds_left: float = math.inf
    """What remains of `config.max_experiment_duration`."""
    trials_left: float = math.inf
    """How many more new trials `config.max_trial_number` allows. At 0, `ask` must return a `Resume` or `None`."""
    can_resume: bool | None = None
    """Whether the evaluator saves its state. `None` until a trial has shown that."""

    def ask(self) -> Sample | Proposal | Resume | None:  # type: ignore[override]
        """A new candidate, a paused trial to go on with, or `None` for neither now."""
        raise NotImplementedError(f'{type(self).__name__} must implement ask().')

    def should_pause(self, trial: Trial) -> bool:
        """Whether to pause a running trial, whose `intermediate_metrics` have just grown by one."""
        raise NotImplementedError(f'{type(self).__name__} must implement should_pause().')

    def is_finishing(self) -> bool:
        """Whether what is left of the budget is kept for trials that have begun, so that even enqueued ones wait."""
        return False

    def paused(self, trial: Trial) -> None:
        """Hear that a trial now waits. A resumed run tells of each stored one that does."""

    def given_up(self) -> Iterable[int]:
        """The paused trials that it will never resume. They end as pruned, and their states are deleted."""
        return ()
