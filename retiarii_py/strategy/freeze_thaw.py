"""Freeze-thaw search (Swersky, Snoek and Adams, 2014), within the quotas of successive halving."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial, is_own, sign_of
from .objectives import METRIC
from .pause_clock import PauseClock
from .scheduler import Resume, Scheduler
from .surrogate.choices import ChoicesModel
from .surrogate.learning_curves import LearningCurves
from .surrogate.observations import Observations

_MAX_PAUSED = 20  # each has a saved state on disk
_KEPT_TRIALS = 2  # whole trials' worth of steps at the end of the budget, in which no new one starts
_TIME_MARGIN = 2.0  # times the usual time is kept for finishing, since some candidates are slower than others
_UNPAUSED_PROMISE = 0.7  # that a trial needs to go on, where it cannot wait for its turn
_CHOICES_WEIGHT = 0.1  # of what the choices predict, in normal scores, beside the promise of the curve
_RANDOM_SHARE = 0.3  # of new candidates. One that shows no promise costs only a few steps
_UNJUDGED_SHARE = 0.4  # of the steps, at most, for trials that train to their end however they start


@dataclass
class _OpenTrial:
    """A trial that is running or paused."""

    scores: list[float]
    goal: int
    """The number of the rung that it trains to before anything is decided about it."""
    is_paused: bool = False

    @property
    def has_diverged(self) -> bool:
        return self.scores[-2:] == [-math.inf] * 2


class FreezeThaw(Scheduler):
    """Trains many candidates a little, and goes on with those whose curves promise the best end, old or new.

    Half of the trials that reach a length train on to twice that length, and the others wait as `paused`. Who goes on
    is decided by a forecast of each curve, and by a model of the choices, which also proposes the new
    candidates. That needs an evaluator that loops over `resumable`; with any other, trials that lag are stopped.
    While quick starters prove to end worse, a model of the ends proposes some candidates, which train to theirs.
    Enough of the budget, in steps or in time, is kept to finish the best trial.

    Args:
        max_steps: How many intermediate results a whole trial reports.
        optimize_mode: Whether a larger or a smaller metric is better.
        startup_trials: How many candidates are drawn at random, and trained for about a tenth of `max_steps`, before
            the model takes over.
        **options: Those of `Strategy`, but for `minimize_cost` and `objectives`.
    """

    max_steps: int

    def __init__(
        self, max_steps: int, optimize_mode: OptimizeMode | None = None, startup_trials: int = 8, **options: Any
    ) -> None:
        super().__init__(optimize_mode=optimize_mode, **options)
        if self._named_objectives().keys() - {METRIC}:
            raise ValueError('FreezeThaw has one objective, the metric. Put a limit on the cost instead.')
        self.max_steps = at_least(2, max_steps=max_steps)
        self.startup_trials = at_least(2, startup_trials=startup_trials)

    def reset(self) -> None:
        self._observations = Observations(self)
        self._curves = LearningCurves(self.max_steps)
        self._model = ChoicesModel(self._observations, self._curves)
        self._clock = PauseClock()
        self._open: dict[int, _OpenTrial] = {}
        self._best_finished = -math.inf
        self._whole_length = self.max_steps
        """Of a trial, which is more than `max_steps` if one has reported more."""
        self._outside_quota: Counter[int] = Counter()
        """By rung, the trials that another run or another strategy took there."""
        self._is_exhausted = False
        self._unjudged: set[bytes] = set()
        """The keys of the candidates in flight that train to their end however they start."""
        self._unjudged_count = 0
        """Of such trials, ended or not. Without `dedup`, several may have one key."""
        self._steps_heard = 0

    # ---- What it hears ----

    def tell(self, trial: Trial) -> None:
        self._observations.tell(trial)
        self._clock.left_worker(trial.id)
        if (key := self.space.key(trial.sample)) in self._unjudged:
            self._unjudged.remove(key)
            if trial.status == 'rejected':
                self._unjudged_count -= 1
        was_open = self._open.pop(trial.id, None) is not None
        scores = self._scores_of(trial.intermediate_metrics)
        if scores:
            self._record(trial, scores)
            if not (was_open or (is_own(trial) and 'pauses' in trial.details)):
                self._outside_quota.update(range(self._curves.rung_of(trial.id) + 1))
        if trial.status != 'succeeded':
            return
        if scores:
            self._best_finished = max(self._best_finished, scores[-1])
        elif (score := self.score(trial)) is not None:
            self._best_finished = max(self._best_finished, score)
            self._curves.add_result(trial.id, score)
            self._model.add(trial)

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        self._observations.steer(results)

    def paused(self, trial: Trial) -> None:
        self._clock.left_worker(trial.id)
        self._note(trial).is_paused = True

    def _note(self, trial: Trial) -> _OpenTrial:
        if trial.id not in self._open:
            self._open[trial.id] = _OpenTrial([], self._first_goal(trial))
            self._observations.began(trial)
        scores = self._open[trial.id].scores
        del scores[len(trial.intermediate_metrics) :]
        scores += self._scores_of(trial.intermediate_metrics[len(scores) :])
        self._record(trial, scores)
        return self._open[trial.id]

    def _first_goal(self, trial: Trial) -> int:
        if self.space.key(trial.sample) in self._unjudged:
            return len(self._curves.rungs) - 1
        return self._curves.trusted_rung if self._is_startup() else self._curves.first_telling_rung()

    def _scores_of(self, values: list[float]) -> list[float]:
        sign = sign_of(self.optimize_mode)
        return [sign * value if math.isfinite(value) else -math.inf for value in values]

    def _record(self, trial: Trial, scores: list[float]) -> None:
        self._curves.add(trial.id, scores)
        self._model.add(trial)
        if is_own(trial):
            self._whole_length = max(self._whole_length, len(scores))

    def _is_startup(self) -> bool:
        return self._curves.count_at(0) < self.startup_trials

    # ---- What it decides ----

    def should_pause(self, trial: Trial) -> bool:
        self._steps_heard += 1
        self._clock.reported(trial.id)
        should_pause = self._gives_way(trial.id, self._note(trial))
        if should_pause:
            self._clock.pausing(trial.id)
        return should_pause

    def _gives_way(self, trial_id: int, trial: _OpenTrial) -> bool:
        if len(trial.scores) == self._whole_length:
            return False
        leader = self._leader()
        if self._must_finish(leader):
            return trial_id != leader
        if leader not in (None, trial_id) and self._remaining(trial_id) > self._steps_for_others() + 1:
            return True  # should it take the lead, it could not be finished
        if trial.has_diverged:
            return True
        rung = self._curves.rung_of(trial_id)
        if rung < trial.goal or len(trial.scores) >= self.max_steps:
            return False
        trial.goal = rung
        if not self._goes_on(trial_id, leader):
            return True
        trial.goal += 1
        return False

    def _goes_on(self, trial_id: int, leader: int | None) -> bool:
        """Whether a trial that has reached its goal trains on to the next rung."""
        is_ahead = trial_id == leader or self._curves.promise(trial_id) >= _UNPAUSED_PROMISE
        if not self.can_resume:
            return is_ahead
        remaining = self._remaining(trial_id)
        if self._clock.is_worth_pausing(trial_id, remaining):
            return self._next_of([*self._resumable(), trial_id]) == trial_id
        # Only a trial that may never be resumed is set aside.
        return is_ahead or self._next_of([trial_id]) == trial_id or self._clock.is_quicker_to_finish(remaining)

    def is_finishing(self) -> bool:
        return self._must_finish(self._leader())

    def ask(self) -> Sample | Resume | None:  # type: ignore[override]
        leader = self._leader()
        if self._must_finish(leader):
            return self._resume(leader)
        if self._may_start() and (sample := self._slow_starter()) is not None:
            return sample
        if resume := self._resume(self._next_of(self._resumable())):
            return resume
        if self._may_start():
            if (sample := self._new_candidate()) is not None:
                return sample
            self._is_exhausted = True
        return self._resume(self._best_of(self._resumable()))

    def _next_of(self, waiting: list[int]) -> int | None:
        """Which of those waiting trains next. `None` for a new candidate, or for nobody."""
        if not self._may_start():
            return self._best_of(waiting)
        if self._is_startup():
            return None
        due = filter(self._is_due, waiting)
        return max(due, key=lambda each: (self._curves.rung_of(each), self._promise(each)), default=None)

    def _is_due(self, trial_id: int) -> bool:
        if self._curves.is_dark_horse(trial_id):
            return True
        return self._curves.promise(trial_id) >= 0.5 and self._has_room_above(trial_id)

    def _has_room_above(self, trial_id: int) -> bool:
        """Whether it could go on, with no more than half of the trials at its rung doing so."""
        rung = self._curves.rung_of(trial_id)
        if rung == len(self._curves.rungs) - 1:
            return True
        on_their_way = sum(
            trial.goal > rung >= self._curves.rung_of(each) for each, trial in self._open.items() if not trial.is_paused
        )
        return self._taken_to(rung + 1) + on_their_way + 1 <= self._taken_to(rung) / 2

    def _taken_to(self, rung: int) -> int:
        return self._curves.count_at(rung) - self._outside_quota[rung]

    def _best_of(self, waiting: list[int]) -> int | None:
        """Once no new trial starts: the best standing in the better half of a rung, and at last the leader."""
        hopeful = [each for each in waiting if self._curves.promise(each) >= 0.5]
        if hopeful:
            return max(hopeful, key=self._curves.standings().__getitem__)
        leader = self._leader()
        return leader if leader in waiting else None

    def _promise(self, trial_id: int) -> float:
        return self._curves.promise(trial_id) + _CHOICES_WEIGHT * self._model.expected(trial_id)

    def _new_candidate(self) -> Sample | None:
        if (sample := self._observations.suggested()) is not None:
            return sample
        if self._curves.count >= self.startup_trials and self.rng.random() >= _RANDOM_SHARE:
            sample = self._model.propose()
        return self._observations.random_sample() if sample is None else sample

    def _slow_starter(self) -> Sample | None:
        """A candidate to train unjudged, if one is due. Halving never gets to see the ends of the slowest starters."""
        has_had_its_share = self._unjudged_count * self.max_steps > _UNJUDGED_SHARE * self._steps_heard
        if has_had_its_share or not self._curves.starts_mislead:
            return None
        unfinished = [sample for key, sample in self.pending.items() if key in self._unjudged]
        sample = self._model.propose_by_ends(unfinished)
        if sample is not None:
            self._unjudged.add(self.space.key(sample))
            self._unjudged_count += 1
        return sample

    def _resume(self, trial_id: int | None) -> Resume | None:
        if trial_id is None or not self._open[trial_id].is_paused:
            return None
        self._open[trial_id].is_paused = False
        self._open[trial_id].goal = self._curves.rung_of(trial_id) + 1
        self._clock.resuming(trial_id)
        return Resume(trial_id)

    def given_up(self) -> list[int]:
        paused = self._paused()
        diverged = [each for each in paused if self._open[each].has_diverged]
        if diverged or len(paused) <= _MAX_PAUSED:
            return diverged
        leader = self._leader()
        return [min((each for each in paused if each != leader), key=self._worth_keeping)]

    def _worth_keeping(self, trial_id: int) -> float:
        """A long curve has outlasted more rivals than its place at its rung shows."""
        return self._curves.promise(trial_id) + self._curves.rung_of(trial_id) / len(self._curves.rungs)

    # ---- The budget ----

    def _paused(self) -> list[int]:
        return [trial_id for trial_id, trial in self._open.items() if trial.is_paused]

    def _remaining(self, trial_id: int) -> int:
        return max(1, self._whole_length - len(self._open[trial_id].scores))

    def _steps_to_spare(self) -> float:
        """The steps that are left, less one for each trial in flight, which reports before it can be paused."""
        begun = max(len(self.pending), len(self._open))  # without `dedup`, equal candidates are pending as one
        return self.steps_left - (begun - len(self._paused()))

    def _steps_for_others(self) -> float:
        """Those to spare, less what the leader will use if it is training meanwhile."""
        leader = self._leader()
        if leader is None or self._open[leader].is_paused:
            return self._steps_to_spare()
        return self._steps_to_spare() - self._remaining(leader)

    def _leader(self) -> int | None:
        """Of the trials that can still be finished, the one with the best latest result, if that beats the finished."""
        latest = {each: trial.scores[-1] for each, trial in self._open.items() if self._can_finish(each)}
        best = max(latest, key=latest.__getitem__, default=None)
        return best if best is not None and latest[best] > self._best_finished else None

    def _can_finish(self, trial_id: int) -> bool:
        steps = self._remaining(trial_id)
        return steps <= self.steps_left and self._has_time_for(steps)

    def _has_time_for(self, steps: int, margin: float = 1.0) -> bool:
        return self.seconds_left == math.inf or margin * self._clock.seconds_for(steps) <= self.seconds_left

    def _must_finish(self, leader: int | None) -> bool:
        if leader is None:
            return False
        steps = self._remaining(leader)
        return self._steps_to_spare() <= steps or not self._has_time_for(steps, _TIME_MARGIN)

    def _may_start(self) -> bool:
        if self.trials_left <= 0 or self._is_exhausted:
            return False
        if not (self.pending or self._curves.count_at(0)):
            return True
        if self.can_resume and not self._is_startup():
            kept = self._whole_length * _KEPT_TRIALS
            return self._steps_to_spare() >= kept and self._has_time_for(kept)
        return self._steps_for_others() >= self._whole_length

    def _resumable(self) -> list[int]:
        spare = self._steps_for_others()
        return [each for each in self._paused() if self._remaining(each) <= spare and self._can_finish(each)]
