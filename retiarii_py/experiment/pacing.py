"""How far each trial trains: its learning curve, the budget of steps, early stopping and pausing."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ..engines.base import Outcome
from ..strategy.scheduler import Scheduler
from ..trial import Trial, has_saved_state, sign_of
from .active_run import ActiveRun

_OUT_OF_STEPS = Outcome('pruned', error='Cut short by max_total_steps.', details={'interrupted': True})
_TRIALS_TO_WARN = 3  # whole trials, none of which reported as many steps as expected


@dataclass
class _Stint:
    """A trial's present stay in a worker."""

    reports: int = 0
    """A trial that runs again reports its curve from the start, so this can be less than the stored curve's length."""
    is_pausing: bool = False
    is_out_of_steps: bool = False


class Pacing:
    """Takes the intermediate results of a run's trials, and says after each whether its trial is to stop."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._rule = run.config.early_stopping
        self._sign = sign_of(run.strategy.optimize_mode)
        self._stints: dict[int, _Stint] = {}
        self._succeeded = 0
        self._longest = 0
        """Of the curves of the trials that have succeeded."""
        self.scheduler = run.strategy if isinstance(run.strategy, Scheduler) else None
        if self._rule is not None:
            self._rule.reset()
        if self.scheduler:
            self.scheduler.steps_left = self.steps_left
            self.scheduler.can_resume = True if any(trial.status == 'paused' for trial in run.stored) else None

    @property
    def steps_left(self) -> float:
        """Of `max_total_steps`."""
        return (self._run.config.max_total_steps or math.inf) - self._run.log.steps

    @property
    def answers(self) -> bool:
        """Whether a trial has to wait for an answer to each intermediate result."""
        return self._rule is not None or self.scheduler is not None or self._run.config.max_total_steps is not None

    def recall(self, trial: Trial) -> None:
        """Show the stopping rule the curve of a stored trial."""
        for step, value in enumerate(trial.intermediate_metrics):
            self._rule_stops(trial, step, value)

    def started(self, trial: Trial) -> None:
        """Hear that a worker has begun the trial, perhaps not for the first time."""
        self._stints[trial.id] = _Stint()

    def should_stop(self, trial: Trial, value: float) -> bool:
        """Record an intermediate result, and answer it."""
        stint = self._stints[trial.id]
        step = stint.reports
        is_new = step == len(trial.intermediate_metrics)
        if is_new and self.steps_left <= 0:
            stint.is_out_of_steps = True
            return True
        stint.reports += 1
        self._run.log.put_intermediate(trial, step, value)
        if is_new:
            self._spend_step()
        if self.scheduler is None:
            return self._rule_stops(trial, step, value)
        if self.scheduler.can_resume is None and has_saved_state(trial.directory):
            self.scheduler.can_resume = True
        if is_new and not stint.is_pausing:
            self.scheduler.seconds_left = self._run.time_left
            stint.is_pausing = self.scheduler.should_pause(trial)
        return stint.is_pausing

    def finished(self, trial: Trial, outcome: Outcome) -> Outcome:
        """The outcome of a trial that has left its worker, given why it was told to stop."""
        stint = self._stints.pop(trial.id, _Stint())
        self._run.log.truncate_intermediates(trial, stint.reports)
        if unsaved := outcome.details.get('unsaved'):
            self._run.console.warn(
                f'The loop over resumable() changes {", ".join(unsaved)}, which a trial that is paused or preempted '
                'would lose. Give resumable() every model, optimizer, scheduler and list, and keep numbers in a dict '
                'that you give it.'
            )
        if outcome.status == 'succeeded':
            self._check_length(trial)
        if outcome.status != 'pruned':
            return outcome
        was_stopped = stint.is_pausing or stint.is_out_of_steps
        if self.scheduler and was_stopped and stint.reports and has_saved_state(trial.directory):
            self.scheduler.can_resume = True
            return dataclasses.replace(outcome, status='paused')
        if self.scheduler and stint.is_pausing and not self.scheduler.can_resume:
            self.scheduler.can_resume = False
            self._run.console.warn(
                f'The evaluator saves no state, so {type(self.scheduler).__name__} can only stop trials, not pause '
                'them. To let it, loop over resumable(range(epochs), model, optimizer).'
            )
        return _OUT_OF_STEPS if stint.is_out_of_steps else outcome

    def _check_length(self, trial: Trial) -> None:
        """Warn if whole trials report another number of steps than the budget or the scheduler counts on."""
        self._succeeded += 1
        self._longest = max(self._longest, len(trial.intermediate_metrics))
        is_settled = self._succeeded == _TRIALS_TO_WARN
        if is_settled and not self._longest and (self.scheduler or self._run.config.max_total_steps):
            self._run.console.warn(
                'The trials report no intermediate results, so none can be paused, and none counts towards '
                'max_total_steps. Call report_intermediate_result() after each epoch.'
            )
            return
        expected = self.scheduler.max_steps if self.scheduler else None
        if expected and (self._longest > expected or (is_settled and self._longest < expected)):
            self._run.console.warn(
                f'{type(self.scheduler).__name__} has max_steps={expected}, but the longest trial reported '
                f'{self._longest} intermediate results. It shares out the budget best if the two agree.',
                topic='max_steps',
            )

    def _spend_step(self) -> None:
        self._run.log.steps += 1
        if self.scheduler:
            self.scheduler.steps_left = self.steps_left

    def _rule_stops(self, trial: Trial, step: int, value: float) -> bool:
        return self._rule is not None and bool(self._rule.should_stop(trial.id, step, self._sign * value))
