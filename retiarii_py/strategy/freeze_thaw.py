"""Freeze-thaw Bayesian optimization (Swersky, Snoek and Adams, 2014), with a curve model of our own."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial, sign_of
from .objectives import METRIC
from .pause_clock import PauseClock
from .scheduler import Resume, Scheduler
from .surrogate.encoding import Rows
from .surrogate.gaussian_process import log_cdf, log_improvement, one_thread
from .surrogate.learning_curves import CurveModel
from .surrogate.observations import Observations

_State: TypeAlias = Literal['running', 'paused', 'finished', 'stopped']
_Source: TypeAlias = Literal['model', 'random']

_MAX_MODELLED = 90  # curves
_MAX_PAUSED = 20  # each has a saved state on disk
_PARENTS = 8  # the most promising curves, of which new candidates are mutants
_POOL = 30  # of each kind of mutant
_GROWTH = 1.4  # of a curve between two looks at whether it should pause
_HOPELESS = math.log(0.05)  # the chance of ending as the best, below which a trial is not worth finishing
_MODEL_SHARE = 0.5  # of new candidates, at most. A random one that shows no promise costs only a step
_GOOD_STARTS = 5  # a first result is a find if it is among so many of the best


@dataclass
class _Curve:
    """A trial, as far as it has trained."""

    row: Rows
    scores: list[float]
    state: _State = 'running'
    next_look: int = 0
    """The length at which the model is next asked about it."""

    @property
    def has_diverged(self) -> bool:
        return self.scores[-2:] == [-math.inf] * 2


class _Outlook(NamedTuple):
    """What the model says now. Improvements and chances are logarithms."""

    improvement: dict[int, float]
    """The expected one of each trial over the best result so far, by id."""
    chance: dict[int, float]
    """That each trial ends above that result."""
    new_rows: Rows
    """Untried candidates, the most promising first."""
    new_improvement: float


class FreezeThaw(Scheduler):
    """Trains many candidates a little, and goes on with those whose curves promise the best end, old or new.

    One model of the choices and the learning curves predicts each trial's last intermediate result. Whatever has the
    largest expected improvement trains next, and the others wait as `paused`. That needs an evaluator that loops over
    `resumable`; with any other, hopeless trials are stopped. Enough of `config.max_total_steps` is kept to finish the
    best trial.

    Args:
        max_steps: How many intermediate results a whole trial reports.
        optimize_mode: Whether a larger or a smaller metric is better.
        startup_trials: How many candidates are drawn at random before the model takes over.
        **options: Those of `Strategy`, but for `minimize_cost` and `objectives`.
    """

    def __init__(
        self, max_steps: int, optimize_mode: OptimizeMode | None = None, startup_trials: int = 10, **options: Any
    ) -> None:
        super().__init__(optimize_mode=optimize_mode, **options)
        if self._named_objectives().keys() - {METRIC}:
            raise ValueError('FreezeThaw has one objective, the metric. Put a limit on the cost instead.')
        self.max_steps = at_least(2, max_steps=max_steps)
        self.startup_trials = at_least(2, startup_trials=startup_trials)

    def reset(self) -> None:
        self._observations = Observations(self)
        self._model = CurveModel(self._observations.encoding, self.max_steps)
        self._clock = PauseClock()
        self._curves: dict[int, _Curve] = {}
        self._outlook: _Outlook | None = None
        self._sources: dict[bytes, _Source] = {}
        self._finds: Counter[tuple[_Source, bool]] = Counter()

    # ---- What it hears ----

    def tell(self, trial: Trial) -> None:
        self._observations.tell(trial)
        self._clock.left_worker(trial.id)
        if trial.intermediate_metrics:
            self._note(trial, 'finished' if trial.status == 'succeeded' else 'stopped')
        elif trial.status == 'succeeded':  # an evaluator that reports no curve
            self._note(trial, 'finished').scores = [self.score(trial) or 0.0] * self.max_steps
            self._outlook = None

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        self._observations.steer(results)

    def paused(self, trial: Trial) -> None:
        self._clock.left_worker(trial.id)
        self._note(trial, 'paused')

    def _note(self, trial: Trial, state: _State) -> _Curve:
        sign = sign_of(self.optimize_mode)
        scores = [sign * value if math.isfinite(value) else -math.inf for value in trial.intermediate_metrics]
        if trial.id not in self._curves:
            self._credit_source(trial.sample, scores)
            self._curves[trial.id] = _Curve(self._observations.encoding.encode(trial.sample), [])
        curve = self._curves[trial.id]
        if scores != curve.scores:
            self._outlook = None
        curve.scores = scores
        curve.state = state
        return curve

    def _credit_source(self, sample: Sample, scores: list[float]) -> None:
        """Count whether a new candidate's first result is a find. One that only equals an earlier result is none."""
        source = self._sources.pop(self.space.key(sample), None)
        if source and scores:
            starts = {curve.scores[0] for curve in self._curves.values()}
            is_find = scores[0] not in starts and sum(start > scores[0] for start in starts) < _GOOD_STARTS
            self._finds[source, is_find] += 1

    # ---- What it decides ----

    def should_pause(self, trial: Trial) -> bool:
        self._clock.reported(trial.id)
        should_pause = self._gives_way(trial.id, self._note(trial, 'running'))
        if should_pause:
            self._clock.pausing(trial.id)
        return should_pause

    def _gives_way(self, trial_id: int, curve: _Curve) -> bool:
        if self._remaining(trial_id) <= 0:
            return False
        leader = self._leader()
        if self._must_finish(leader):
            return trial_id != leader
        if leader not in (None, trial_id) and self._remaining(trial_id) > self._steps_for_others():
            return True  # should it take the lead, it could not be finished
        if len(curve.scores) < curve.next_look:
            return False
        curve.next_look = math.ceil(len(curve.scores) * _GROWTH)
        if curve.has_diverged:
            return True
        if not self.can_resume or not self._clock.is_worth_pausing(trial_id, self._remaining(trial_id)):
            return trial_id != leader and self._is_hopeless(trial_id)
        if self._is_starting():
            return True
        outlook = self._look()
        rivals = [outlook.improvement[each] for each in self._resumable()]
        if self._may_start():
            rivals.append(outlook.new_improvement)
        return max(rivals, default=-math.inf) > outlook.improvement[trial_id]

    def ask(self) -> Sample | Resume | None:  # type: ignore[override]
        leader = self._leader()
        if self._must_finish(leader):
            return self._resume(leader)
        if self._may_start() and (sample := self._observations.suggested()) is not None:
            return sample
        if self._is_starting() and (sample := self._observations.random_sample()) is not None:
            return sample
        if not self._curves:
            return None
        outlook = self._look()
        rival = max(self._resumable(), key=outlook.improvement.__getitem__, default=None)
        if self._may_start() and len(outlook.new_rows):
            if rival is not None and outlook.improvement[rival] > outlook.new_improvement:
                return self._resume(rival)
            return self._new_candidate(outlook.new_rows) or self._resume(rival)
        if self._may_start() and (sample := self._observations.random_sample()) is not None:
            return sample
        return self._resume(leader if rival is None or self._is_hopeless(rival) else rival)

    def _new_candidate(self, rows: Rows) -> Sample | None:
        """The model's choice or a random one, by which has made more finds (Thompson sampling).

        Where most curves are flat, the model is drawn to the best of the flat ones, and only chance leads away.
        """

        def luck(source: _Source) -> float:
            return self.rng.betavariate(1 + self._finds[source, True], 5 + self._finds[source, False])

        source: _Source = 'model' if self.rng.random() < _MODEL_SHARE and luck('model') > luck('random') else 'random'
        decoded = map(self._observations.encoding.decode, rows) if source == 'model' else ()
        sample = next(filter(self._observations.allows, decoded), None) or self._observations.random_sample()
        if sample is not None:
            self._sources[self.space.key(sample)] = source
        return sample

    def _resume(self, trial_id: int | None) -> Resume | None:
        if trial_id is None or self._curves[trial_id].state != 'paused':
            return None
        self._curves[trial_id].state = 'running'
        self._clock.resuming(trial_id)
        return Resume(trial_id)

    def given_up(self) -> list[int]:
        paused = self._in_state('paused')
        diverged = [each for each in paused if self._curves[each].has_diverged]
        if diverged or len(paused) <= _MAX_PAUSED:
            return diverged
        leader = self._leader()
        return [min((each for each in paused if each != leader), key=self._look().improvement.__getitem__)]

    # ---- The budget ----

    def _in_state(self, *states: _State) -> list[int]:
        return [trial_id for trial_id, curve in self._curves.items() if curve.state in states]

    def _remaining(self, trial_id: int) -> int:
        return self.max_steps - len(self._curves[trial_id].scores)

    def _steps_to_spare(self) -> float:
        """The steps that are left, less one for each trial in flight, which reports before it can be paused."""
        return self.steps_left - (len(self.pending) - len(self._in_state('paused')))

    def _steps_for_others(self) -> float:
        """Those to spare, less what the leader will use if it is training meanwhile."""
        leader = self._leader()
        return self._steps_to_spare() - (
            self._remaining(leader) if leader in self._in_state('running') and leader else 0
        )

    def _leader(self) -> int | None:
        """Of the trials that can still be finished, the one with the best latest result, if that beats the finished."""
        unfinished = [each for each in self._in_state('running', 'paused') if self._remaining(each) <= self.steps_left]
        best = max(
            [*self._in_state('finished'), *unfinished], key=lambda each: self._curves[each].scores[-1], default=None
        )
        return best if best in unfinished else None

    def _must_finish(self, leader: int | None) -> bool:
        return leader is not None and self._steps_to_spare() <= self._remaining(leader)

    def _may_start(self) -> bool:
        is_first = not (self.pending or self._curves)
        return self.trials_left > 0 and (is_first or self._steps_for_others() >= self.max_steps)

    def _is_starting(self) -> bool:
        return len(self._curves) < self.startup_trials and self._may_start()

    def _resumable(self) -> list[int]:
        spare = self._steps_for_others()
        return [each for each in self._in_state('paused') if self._remaining(each) <= spare]

    # ---- The model ----

    def _is_hopeless(self, trial_id: int) -> bool:
        return len(self._curves) > 2 and self._look().chance[trial_id] < _HOPELESS

    def _look(self) -> _Outlook:
        if self._outlook is None:
            with one_thread():
                self._outlook = self._predict()
        return self._outlook

    def _predict(self) -> _Outlook:
        ids = self._modelled()
        rows = self._observations.encoding.stack([self._curves[each].row for each in ids])
        self._model.fit(rows, [self._curves[each].scores for each in ids])
        means, deviations = self._model.ends()
        best = self._model.best_so_far
        return _Outlook(
            dict(zip(ids, log_improvement(means, deviations, best).tolist(), strict=True)),
            dict(zip(ids, log_cdf((means - best) / deviations).tolist(), strict=True)),
            *self._best_untried(rows[np.argsort(-means, kind='stable')[:_PARENTS]]),
        )

    def _modelled(self) -> list[int]:
        """Of too many curves: those that can still grow, and of the others the best and the latest."""
        if len(self._curves) <= _MAX_MODELLED:
            return list(self._curves)
        over = self._in_state('finished', 'stopped')
        best = sorted(over, key=lambda each: self._curves[each].scores[-1])[-_MAX_MODELLED // 3 :]
        return sorted({*self._in_state('running', 'paused'), *best, *over[-_MAX_MODELLED // 3 :]})

    def _best_untried(self, parents: Rows) -> tuple[Rows, float]:
        """Mutants of `parents` by their predicted end, and the logarithm of the first one's expected improvement."""
        encoding = self._observations.encoding
        far = encoding.mutants(parents, _POOL, changes=1 + parents.shape[1] * 0.7)
        near = encoding.mutants(parents, _POOL, changes=2)
        candidates = self._observations.unseen(np.vstack([far, near]), self._observations.taken())
        if not len(candidates):
            return candidates, -math.inf
        features = encoding.features(candidates)
        means, deviations = self._model.ends_of_new(features)
        order = np.argsort(self._observations.penalty(features) - means, kind='stable')[: _PARENTS // 2]
        return candidates[order], float(log_improvement(means[order[0]], deviations[order[0]], self._model.best_so_far))
