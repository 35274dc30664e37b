"""The search itself: ask, score, run, tell. It owns the budget, and wakes only when something has happened."""

from __future__ import annotations

import dataclasses
import itertools
import math
import queue
import random
import shutil
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from typing import Any

from ..cost.scorer import Verdict
from ..engines.base import Broken, Finished, Intermediate, Job, Notice, Outcome, Started
from ..engines.scorers import Scored, Slow
from ..errors import StoreError
from ..store.schema import trial_directory
from ..strategy import Strategy
from ..trial import Trial, sign_of
from . import services
from .active_run import ActiveRun
from .config import limits_of, seconds
from .endings import Endings
from .proposals import Candidate, next_candidate
from .weights import KeptWeights

_FULL_DISK_BYTES = 64 * 1024


def search(run: ActiveRun) -> str:
    """Run trials until the budget is met or the run is stopped. Returns why it ended."""
    with ExitStack() as resources:
        loop = _Loop(run, resources)
        reason = loop.run()
    loop.collect_last_results()
    return reason


def was_interrupted(trial: Trial) -> bool:
    """Whether a resumed run trains this stored trial again."""
    return trial.status == 'running' or 'interrupted' in trial.details


class _Loop:
    def __init__(self, run: ActiveRun, resources: ExitStack) -> None:
        self._run, self._config, self._store, self._progress = run, run.config, run.store, run.progress
        engine_class = services.engine_class(run.config)
        emit = self._handle_now if engine_class.in_process else run.events.put
        self._engine = resources.enter_context(closing(engine_class(services.setup_of(run), emit)))
        run.on_signal = self._engine.interrupt
        if scorer := services.scorer_of(run, self._engine.largest_gpu):
            run.scorers = services.start_scorers(run, scorer, self._engine, emit)
        limits = scorer.limits if scorer else limits_of(run.config)
        if self._store.get('limits', limits) != limits and any(each.status == 'rejected' for each in run.stored):
            run.progress.warn('The limits have changed. Candidates that this run has rejected stay rejected.')
        self._store.set('limits', dict(limits))

        self._tickets = itertools.count()
        self._scoring: dict[int, Candidate] = {}
        self._slow: set[int] = set()
        self._admitted: deque[tuple[Candidate, Verdict]] = deque()
        self._again: deque[Trial] = deque()
        self._running: dict[int, Trial] = {}
        self._ids = itertools.count(run.stored[-1].id + 1 if run.stored else 1)
        self._sign = sign_of(run.strategy.optimize_mode)
        self._weights = KeptWeights(run.config.keep_weights, run.strategy.optimize_mode)
        self._endings = Endings(run.config, run.progress, limits)
        # If nothing hears of a result and nothing slow precedes the next trial, the two can share a commit.
        hears = type(run.strategy).tell is not Strategy.tell
        self._shares_commits = not (hears or scorer or run.strategy.model_filter)
        self._uncommitted: list[Trial] = []
        run.strategy._begin(run.space, run.seed, limits, len(run.stored))
        self._recall()

    def _recall(self) -> None:
        """Bring the strategy, the stopping rule and the counts to where the stored trials left them."""
        if rule := self._config.early_stopping:
            rule.reset()
        for trial in self._run.stored:
            if was_interrupted(trial):
                self._run.strategy._proposed(trial.sample)
                self._again.append(trial)
                continue
            for step, value in enumerate(trial.intermediate_metrics if rule else ()):
                self._should_stop(trial.id, step, value)
            self._progress.count([trial])
            self._weights.ended(trial)
            self._run.strategy._ended(trial)
        self._run.stored = []

    def run(self) -> str:
        if not self._engine.in_process:
            self._progress.animate()
        while not (reason := self._run.stop_reason or self._out_of_time()):
            if self._advance():
                self._take_event(timeout=0)
            elif reason := self._finished():
                break
            else:
                self._commit()
                self._progress.running(len(self._running))
                self._take_event(timeout=self._run.time_left)
        self._commit()
        return reason if self._run.stop_reason else self._endings.explained(reason)

    def _out_of_time(self) -> str | None:
        return None if self._run.time_left > 0 else 'Reached max_experiment_duration.'

    @property
    def _budget_left(self) -> float:
        return (self._config.max_trial_number or math.inf) - self._progress.trained - len(self._running)

    def _finished(self) -> str | None:
        """Why the run is over, when nothing could be started. `None` if there is something to wait for."""
        if self._running:
            return None
        if self._budget_left <= 0:
            return f'Reached max_trial_number ({self._config.max_trial_number}).'
        if self._endings.hopeless or self._scoring or self._run.open_ended:
            return self._endings.hopeless
        return 'The space is exhausted: the strategy has no new candidate to propose.'

    def _advance(self) -> bool:
        """Start one trial, or send one candidate on its way to becoming one. Returns whether there was one."""
        room = min(self._engine.capacity - len(self._running), self._budget_left)
        if room <= 0 or self._endings.hopeless:
            return False
        if self._again:
            self._restart(self._again.popleft())
        elif self._admitted:
            self._start(self._new_trial(*self._admitted.popleft()))
        elif self._waits_for_scores(room) or (candidate := next_candidate(self._run)) is None:
            return False
        elif (accepts := self._run.strategy.model_filter) and not accepts(candidate.model):
            self._judge(candidate, Verdict(refusal="The strategy's model_filter refused it."))
        elif self._run.scorers is None:
            self._judge(candidate, Verdict())
        else:
            self._scoring[ticket := next(self._tickets)] = candidate
            self._run.scorers.submit(ticket, candidate.sample)
        return True

    def _waits_for_scores(self, room: float) -> bool:
        # With one trial at a time nothing overtakes a slow candidate, so that the run depends on its seed alone.
        overtaken = len(self._slow) if self._engine.capacity > 1 else 0
        return len(self._scoring) - overtaken >= room or len(self._scoring) > self._engine.capacity

    def _judge(self, candidate: Candidate, score: Verdict) -> None:
        if score.warning:
            self._progress.warn(score.warning)
        accepts = self._config.cost_filter
        if score.refusal is None and score.cost and accepts and not accepts(score.cost):
            score = dataclasses.replace(score, refusal=f'config.cost_filter refused its cost: {score.cost}.')
        if score.refusal is None:
            self._admitted.append((candidate, score))
        else:
            self._end(self._new_trial(candidate, score), Outcome('rejected', error=score.refusal))

    def _new_trial(self, candidate: Candidate, score: Verdict) -> Trial:
        id = next(self._ids)
        trial = Trial(id, 'running', candidate.sample, candidate.history(id), candidate.parent_id, cost=score.cost)
        trial.details, trial.directory = dict(score.details), trial_directory(self._store.directory, id)
        return trial

    def _restart(self, trial: Trial) -> None:
        trial.status, trial.metric, trial.error, trial.finished = 'running', None, None, None
        trial.details.pop('interrupted', None)
        self._start(trial)

    def _start(self, trial: Trial) -> None:
        trial.started = time.time()
        self._running[trial.id] = trial
        self._store.put(trial)
        self._commit()  # before its folder exists, which a later trial with this id must not inherit
        job = Job(
            trial.id,
            trial.sample,
            trial_directory(self._store.directory, trial.id),
            seed=random.Random(f'{self._run.seed}/{trial.id}').getrandbits(31),
            run_id=self._store.directory.name,
            cost=trial.cost,
            plan=trial.details.get('checkpoint_plan'),
            timeout=self._trial_timeout(),
            awaits_answers=self._config.early_stopping is not None,
        )
        self._engine.submit(job)

    def _trial_timeout(self) -> float | None:
        timeout = seconds(self._config.max_trial_duration)
        if self._engine.in_process and (left := self._run.time_left) < (timeout or math.inf):
            return max(left, 0.001)  # the loop cannot look at the clock while such a trial runs
        return timeout

    def _take_event(self, timeout: float) -> None:
        """Handle what has happened, after waiting up to `timeout` seconds for something to."""
        with suppress(queue.Empty):
            event = self._run.events.get(timeout=None if timeout == math.inf else max(0, timeout))
            for _ in range(self._run.events.qsize()):
                self._handle(event)
                event = self._run.events.get()
            self._handle(event)

    def _handle_now(self, event: Any) -> None:
        self._handle(event)
        if isinstance(event, Intermediate):
            self._store.commit()

    def _handle(self, event: Any) -> None:
        match event:
            case Started(trial_id, details):
                trial = self._running[trial_id]
                trial.started = time.time()
                trial.details.update(details)
                if trial.intermediate_metrics:
                    trial.intermediate_metrics.clear()
                    self._store.drop_intermediates(trial_id)
            case Intermediate(trial_id, value):
                curve = self._running[trial_id].intermediate_metrics
                self._store.put_intermediate(trial_id, len(curve), value)
                curve.append(value)
                if self._config.early_stopping is not None:
                    self._engine.answer(trial_id, self._should_stop(trial_id, len(curve) - 1, value))
            case Finished(trial_id, outcome):
                # What stops the run may be what failed the trial, which then runs again on a resume.
                if not (outcome.status == 'failed' and (self._run.stop_reason or self._out_of_time())):
                    self._end(self._running.pop(trial_id), outcome)
            case Scored(ticket, score):
                self._slow.discard(ticket)
                self._judge(self._scoring.pop(ticket), score)
            case Slow(ticket):
                self._slow.add(ticket)
            case Notice(text):
                self._progress.warn(text, once=False)
            case Broken(error):
                raise error

    def _should_stop(self, trial_id: int, step: int, value: float) -> bool:
        assert self._config.early_stopping is not None
        return bool(self._config.early_stopping.should_stop(trial_id, step, self._sign * value))

    def _end(self, trial: Trial, outcome: Outcome) -> None:
        if outcome.status == 'failed' and shutil.disk_usage(self._store.directory).free < _FULL_DISK_BYTES:
            raise StoreError(f'The disk of {self._store.directory} is full. Make room, then resume.')
        _settle(trial, outcome)
        self._store.put(trial)
        self._progress.count([trial])
        if trial.status == 'rejected':  # nothing is lost with a rejection, so it waits for the next commit
            self._progress.show(trial)
        else:
            self._uncommitted.append(trial)
            if not self._shares_commits:
                self._commit()
        self._endings.ended(trial)
        self._run.strategy._ended(trial)

    def _commit(self) -> None:
        """Make the results so far durable, and only then act on them."""
        self._store.commit()
        for trial in self._uncommitted:
            self._weights.ended(trial)
            self._progress.show(trial)
        self._uncommitted.clear()

    def collect_last_results(self) -> None:
        """Once the engine is closed: keep what finished meanwhile, and mark what the time limit cut short."""
        while not self._run.events.empty():
            if isinstance(event := self._run.events.get(), (Started, Intermediate, Finished)):
                self._handle(event)
        self._commit()
        for trial in () if self._run.stop_reason else self._running.values():
            _settle(
                trial, Outcome('pruned', error='Cut short by max_experiment_duration.', details={'interrupted': True})
            )
            self._store.put(trial)
            self._progress.count([trial])


def _settle(trial: Trial, outcome: Outcome) -> None:
    trial.status, trial.metric, trial.metrics = outcome.status, outcome.metric, outcome.metrics
    trial.error, trial.finished = outcome.error, time.time()
    trial.details.update(outcome.details)
    if trial.status == 'pruned':
        trial.metric = next(filter(math.isfinite, reversed(trial.intermediate_metrics)), None)
