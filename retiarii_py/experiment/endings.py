"""Why a search ends: the record of it, and the watch for a search that should give up before its budget."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..cost.limits import Limits
from ..trial import Trial, cause, known_values
from .config import RetiariiExeConfig
from .tables import format_sample
from .trial_log import TrialLog


@dataclass(frozen=True)
class Ending:
    """Why a loop returned."""

    reason: str
    diagnosis: str | None = None
    """What went wrong, if the search gave up or has nothing to show."""
    interrupted: bool = False
    """Whether a signal or `stop` ended it, with work left to do."""

    def __str__(self) -> str:
        return f'{self.reason}\n{self.diagnosis}' if self.diagnosis else self.reason


OUT_OF_TIME = Ending('Reached max_experiment_duration.')


class FailureWatch:
    """Follows the failures and rejections since `run` or `resume` was called."""

    def __init__(self, config: RetiariiExeConfig, log: TrialLog, limits: Limits) -> None:
        self._config = config
        self._log = log
        self._limits = limits
        self._has_paused = False
        self._failures = 0
        self._rejections_in_a_row = 0
        self._last_failed: Trial | None = None
        self._smallest_rejected: Trial | None = None

    def paused(self) -> None:
        """Hear that a trial has trained far enough to be paused."""
        self._break_the_row()
        self._has_paused = True

    def ended(self, trial: Trial) -> None:
        """Hear of a trial that has ended."""
        if trial.status == 'rejected':
            self._rejections_in_a_row += 1
            self._smallest_rejected = min(self._smallest_rejected or trial, trial, key=self._excess)
            return
        self._break_the_row()
        if trial.status == 'failed':
            self._failures += 1
            self._last_failed = trial

    def _break_the_row(self) -> None:
        # A search that has given up still finishes its best paused trials, and those are no new hope.
        if not (self._has_paused and self.hopeless):
            self._rejections_in_a_row = 0

    def _excess(self, trial: Trial) -> tuple[bool, float]:
        """How far a rejected candidate is from the limits. One of which nothing is known is the furthest."""
        values = known_values(trial.cost, trial.details)
        return not values, self._limits.excess(values) or values.get('peak_reserved', math.inf)

    @property
    def _nothing_worked(self) -> bool:
        return not (self._log.counts['succeeded'] or self._log.counts['pruned'] or self._has_paused)

    @property
    def hopeless(self) -> Ending | None:
        """Why no further candidate should be tried, if that is so."""
        most = self._config.max_initial_failures
        if most is not None and self._failures >= most and self._nothing_worked:
            return Ending(f'Stopped early: the first {most} trials all failed (config.max_initial_failures).')
        most = self._config.max_rejections
        if self._rejections_in_a_row >= most:
            return Ending(f'Stopped: {most} candidates in a row were rejected (config.max_rejections).')
        return None

    def diagnosis(self) -> str | None:
        """What went wrong, if the search has nothing to show or gave up."""
        if self._nothing_worked and self._last_failed:
            return f'Every trial failed. The last error was:\n{self._last_failed.error}'
        trial = self._smallest_rejected
        if trial is None or not (self._nothing_worked or self.hopeless):
            return None
        if not known_values(trial.cost, trial.details):
            example = f'Trial {trial.id}, for one:\n{trial.error}'
        else:
            cost = f'{trial.cost}; ' if trial.cost else ''
            smallest = f'trial {trial.id} ({cost}{format_sample(trial.sample)})'
            example = f'The smallest rejected candidate was {smallest}. {cause(trial)}'
        return example if self._log.trained else f'Every candidate was rejected.\n{example}'
