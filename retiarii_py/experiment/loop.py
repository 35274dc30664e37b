"""The search itself: ask, score, run, tell. It owns the budget, and wakes only when something has happened.

A candidate is proposed in `_advance`, gets its verdict in `_judge`, goes to the engine in `_start`, and comes back as
events in `_handle`, the last of which leads to `_end`.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import queue
import random
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, closing

from ..cost.hardware import costs_by_gpu
from ..cost.verdict import Filters, Verdict
from ..engines.base import Broken, Event, Finished, Intermediate, Job, Notice, Outcome, Scored, Slow, Started
from ..errors import StoreError
from ..space.decision import Sample
from ..store.causes import fault_of_run
from ..store.schema import trial_directory
from ..strategy import Strategy
from ..strategy.scheduler import Resume
from ..trial import Trial, awaits_cost, was_interrupted
from . import services
from .active_run import ActiveRun
from .config import limits_of, seconds
from .console import TrialProgress
from .endings import OUT_OF_TIME, Ending, FailureWatch
from .learning import EarlierRun, steer, take_in
from .pacing import Pacing
from .proposals import Candidate, next_candidate
from .scoring import scorer_of
from .weights import WeightsCheck

_logger = logging.getLogger(__name__)


def search(run: ActiveRun, earlier_runs: Iterable[EarlierRun] = ()) -> Ending:
    """Run trials until the budget is met or the run is stopped."""
    progress = TrialProgress(run.console, run.log, run.config.max_trial_number, run.config.max_total_steps)
    with closing(progress):
        with ExitStack() as resources:
            loop = _Loop(run, earlier_runs, progress, resources)
            try:
                ending = loop.run()
            except Exception:
                resources.close()
                loop.save_what_finished()
                raise
        loop.collect_last_results()
        loop.settle_unfinished()
    return ending


class _Loop:
    def __init__(
        self, run: ActiveRun, earlier_runs: Iterable[EarlierRun], progress: TrialProgress, resources: ExitStack
    ) -> None:
        self._run = run
        self._config = run.config
        self._log = run.log
        self._progress = progress
        self._filters = Filters(run.strategy.model_filter, run.config.cost_filter)
        self._weights_check = WeightsCheck(run.space)

        # A candidate passes through these in turn.
        self._scoring: dict[int, Candidate] = {}
        self._admitted: deque[tuple[Candidate, Verdict]] = deque()
        self._running: dict[int, Trial] = {}
        self._paused: dict[int, Trial] = {}

        self._tickets = itertools.count()
        self._slow_tickets: set[int] = set()
        self._awaited: dict[int, Verdict | None] = {}
        """By ticket: the verdicts on trials of earlier runs, which do not go on to train."""

        # Stored trials that come before any new candidate.
        self._interrupted: deque[Trial] = deque()
        self._unscored: deque[Trial] = deque()

        engine_class = services.engine_class(run.config)
        emit = self._handle_now if engine_class.in_process else run.events.put
        self._engine = resources.enter_context(closing(engine_class(services.setup_of(run), emit)))
        run.on_signal = self._engine.interrupt
        scorer = scorer_of(run, self._engine.largest_gpu, self._engine.hardware)
        if scorer is not None:
            run.scorers = services.start_scorers(run, scorer, self._engine, emit)

        limits = scorer.limits if scorer else limits_of(run.config)
        run.store_limits(limits)
        run.store_latencies()
        for earlier in earlier_runs:
            take_in(run, earlier, scorer.names if scorer else set(), self._await_verdict)
        self._watch = FailureWatch(run.config, run.log, limits)
        # If nothing hears of a result and nothing slow precedes the next trial, the two can share a commit.
        hears_results = type(run.strategy).tell is not Strategy.tell or run.strategy._named_objectives()
        self._shares_commits = not (hears_results or scorer or run.strategy.model_filter)
        self._scores_alone = bool(scorer and scorer.timed_devices)
        run.strategy._begin(run.space, run.seed, limits.upper, len(run.stored), limits.lower, run.config.measures)
        self._pacing = Pacing(run)
        steer(run)
        self._recall()

    def _await_verdict(self, sample: Sample) -> Verdict | None:
        """Have a candidate scored, and wait for that. `None` if the run is stopped first."""
        assert self._run.scorers is not None
        if self._stopped():
            return None
        ticket = next(self._tickets)
        self._awaited[ticket] = None
        self._run.scorers.submit(ticket, sample)
        while self._awaited[ticket] is None:
            self._take_events(timeout=self._run.time_left)
            if self._stopped():
                return None
        self._slow_tickets.discard(ticket)
        return self._awaited.pop(ticket)

    def _recall(self) -> None:
        """Bring the strategy, the stopping rule and the log to where the stored trials left them."""
        for trial in self._run.stored:
            if trial.status == 'paused' or was_interrupted(trial) or awaits_cost(trial):
                self._recall_unfinished(trial)
            else:
                self._pacing.recall(trial)
                self._log.recall(trial)
                self._run.strategy._ended(trial)
        self._run.stored = []  # a long run's trials need not stay in memory

    def _recall_unfinished(self, trial: Trial) -> None:
        self._run.strategy._proposed(trial.sample)
        if awaits_cost(trial):
            self._unscored.append(trial)
        elif trial.status == 'paused' and self._pacing.scheduler:
            self._paused[trial.id] = trial
            self._watch.paused()
            self._pacing.scheduler.paused(trial)
        else:
            self._interrupted.append(trial)

    def run(self) -> Ending:
        if not self._engine.in_process:
            self._progress.show_bar()
        ending = self._search()
        self._commit()
        return self._run.interruption or dataclasses.replace(ending, diagnosis=self._watch.diagnosis())

    def _search(self) -> Ending:
        while True:
            if ending := self._stopped():
                return ending
            if self._advance():
                self._take_events(timeout=0)
                continue
            if ending := self._finished():
                return ending
            self._commit()
            self._progress.update_bar(len(self._running))
            self._take_events(timeout=self._run.time_left)

    def _stopped(self) -> Ending | None:
        """Why the run must end now, whatever is in flight."""
        if self._run.interruption:
            return self._run.interruption
        return OUT_OF_TIME if self._run.time_left <= 0 else None

    def _finished(self) -> Ending | None:
        """Why the run is over, when nothing could be started. `None` if there is something to wait for."""
        if self._running:
            return None
        if self._pacing.steps_left <= 0:
            return Ending(f'Reached max_total_steps ({self._config.max_total_steps}).')
        if self._trials_left <= 0:
            return Ending(f'Reached max_trial_number ({self._config.max_trial_number}).')
        if self._watch.hopeless:
            return self._watch.hopeless
        if self._scoring or self._run.open_ended:
            return None
        scheduler = self._pacing.scheduler
        if self._paused or (scheduler and self._pacing.steps_left < (scheduler.max_steps or 0)):
            return Ending('No new candidate and no paused trial is worth what is left of the budget.')
        return Ending('The space is exhausted: the strategy has no new candidate to propose.')

    @property
    def _trials_left(self) -> float:
        """How many more trials the budget allows to start."""
        started = self._log.trained + len(self._running) + len(self._paused)
        return (self._config.max_trial_number or math.inf) - started

    def _advance(self) -> bool:
        """Start one trial, or send one candidate on its way to becoming one. Returns whether there was one."""
        idle = self._engine.capacity - len(self._running)
        if idle <= 0 or self._pacing.steps_left <= 0:
            return False
        room = 0 if self._watch.hopeless else min(idle, self._trials_left)
        if room <= 0:
            return bool(self._paused) and self._propose(may_be_new=False)
        if self._interrupted:
            self._restart(self._interrupted.popleft())
            return True
        if self._scores_alone:
            return self._advance_in_turns(room)
        if self._admitted:
            return self._start_admitted()
        return not self._waits_for_scores(room) and self._propose()

    def _advance_in_turns(self, room: float) -> bool:
        """For measures that time a candidate: score a round of them, one by one, and then train that round."""
        if self._scoring:
            return False
        if not self._running and len(self._admitted) < room and self._propose():
            return True
        return bool(self._admitted) and self._start_admitted()

    def _waits_for_scores(self, room: float) -> bool:
        # With one trial at a time nothing overtakes a slow candidate, so that the run depends on its seed alone.
        overtaken = len(self._slow_tickets) if self._engine.capacity > 1 else 0
        return len(self._scoring) - overtaken >= room or len(self._scoring) > self._engine.capacity

    def _propose(self, may_be_new: bool = True) -> bool:
        """Send the next candidate to be scored, or go on with a paused trial. Returns whether there was either."""
        if scheduler := self._pacing.scheduler:
            unclaimed = self._trials_left - len(self._scoring) - len(self._admitted)
            scheduler.trials_left = max(0, unclaimed) if may_be_new else 0
            scheduler.seconds_left = self._run.time_left
            may_be_new = may_be_new and not scheduler.is_finishing()
        if self._unscored and may_be_new:
            self._score(Candidate.of_stored(self._unscored.popleft(), self._run.space))
            return True
        proposed = next_candidate(self._run, may_be_new)
        if isinstance(proposed, Resume):
            self._restart(self._paused.pop(proposed.trial_id))
        elif proposed is not None:
            self._score(proposed)
        return proposed is not None

    def _start_admitted(self) -> bool:
        self._start(self._log.new_trial(*self._admitted.popleft()))
        return True

    def _score(self, candidate: Candidate) -> None:
        """Have the candidate judged: at once, or when its scorer answers with `Scored`."""
        if refusal := self._filters.before_scoring(candidate.model):
            self._judge(candidate, refusal)
        elif self._run.scorers is None:
            self._judge(candidate, Verdict())
        else:
            ticket = next(self._tickets)
            self._scoring[ticket] = candidate
            self._run.scorers.submit(ticket, candidate.sample)

    def _judge(self, candidate: Candidate, verdict: Verdict) -> None:
        self._run.console.warn_of(verdict)
        verdict = self._filters.after_scoring(verdict)
        if verdict.refusal is None:
            self._admitted.append((candidate, verdict))
        else:
            self._end(self._log.new_trial(candidate, verdict), Outcome('rejected', error=verdict.refusal))

    def _restart(self, trial: Trial) -> None:
        trial.status = 'running'
        trial.metric = trial.error = trial.finished = None
        trial.details.pop('interrupted', None)
        self._start(trial)

    def _start(self, trial: Trial) -> None:
        trial.started = time.time()
        self._running[trial.id] = trial
        self._log.put(trial)
        self._commit()  # before its folder exists, which a later trial with this id must not inherit
        run_directory = self._run.store.directory
        job = Job(
            trial.id,
            trial.sample,
            trial_directory(run_directory, trial.id),
            seed=random.Random(f'{self._run.seed}/{trial.id}').getrandbits(31),
            run_id=run_directory.name,
            cost=trial.cost,
            costs_by_gpu=costs_by_gpu(trial.details),
            plan=trial.checkpoint_plan,
            timeout=self._trial_timeout(),
            awaits_answers=self._pacing.answers,
            optimize_mode=self._run.strategy.optimize_mode if self._run.strategy._has_direction else None,
            ranked_entry=self._log.ranking.entry,
        )
        self._engine.submit(job)

    def _trial_timeout(self) -> float | None:
        timeout = seconds(self._config.max_trial_duration)
        left = self._run.time_left
        if self._engine.in_process and left < (timeout or math.inf):
            return max(left, 0.001)  # the loop cannot look at the clock while such a trial runs
        return timeout

    def _take_events(self, timeout: float) -> None:
        """Handle what has happened, after waiting up to `timeout` seconds for something to."""
        events = self._run.events
        try:
            # On Python 3.10, a blocking `get` with a timeout of 0 may never return.
            first = events.get(block=timeout > 0, timeout=None if timeout == math.inf else max(0, timeout))
        except queue.Empty:
            return
        waiting = events.qsize()  # no more than these, or a talkative trial would keep the loop here
        self._handle(first)
        for _ in range(waiting):
            self._handle(events.get())

    def _handle_now(self, event: Event) -> None:
        """For an engine that trains in this thread, during which the loop cannot commit."""
        self._handle(event)
        if isinstance(event, Intermediate):
            self._commit()

    def _handle(self, event: Event | None) -> None:
        _logger.debug('%s', event)
        match event:
            case Scored(ticket, verdict) if ticket in self._awaited:
                self._run.console.warn_of(verdict)
                self._awaited[ticket] = self._filters.after_scoring(verdict)
            case Scored(ticket, verdict):
                self._slow_tickets.discard(ticket)
                self._judge(self._scoring.pop(ticket), verdict)
            case Slow(ticket):
                self._slow_tickets.add(ticket)
            case Started(trial_id, details):
                trial = self._running[trial_id]
                trial.started = time.time()
                trial.details.update(details)
                trial.cost = costs_by_gpu(trial.details).get(details.get('gpu_kind', ''), trial.cost)
                self._pacing.started(trial)
            case Intermediate(trial_id, value):
                should_stop = self._pacing.should_stop(self._running[trial_id], value)
                if self._pacing.answers:
                    self._engine.answer(trial_id, should_stop)
            case Finished(trial_id, outcome):
                # What stops the run may be what failed the trial, which then runs again on a resume.
                if not (outcome.status == 'failed' and self._stopped()):
                    self._left_worker(self._running.pop(trial_id), outcome)
            case Notice(text):
                self._run.console.warn(text, once=False)
            case Broken(error):
                raise error

    def _left_worker(self, trial: Trial, outcome: Outcome) -> None:
        outcome = self._pacing.finished(trial, outcome)
        if outcome.status == 'paused':
            self._pause(trial, outcome)
        elif 'interrupted' in outcome.details:
            self._cut_short(trial, outcome)
        else:
            self._end(trial, outcome)

    def _pause(self, trial: Trial, outcome: Outcome) -> None:
        scheduler = self._pacing.scheduler
        assert scheduler is not None
        _settle(trial, outcome)
        stretch = time.time() - trial.started if trial.started else 0.0
        trial.details.setdefault('pauses', []).append({'step': len(trial.intermediate_metrics), 'seconds': stretch})
        self._paused[trial.id] = trial
        self._log.put(trial)
        self._watch.paused()
        self._progress.show(trial)
        scheduler.paused(trial)
        for trial_id in list(scheduler.given_up()):
            self._end(self._paused.pop(trial_id), Outcome('pruned'))

    def _cut_short(self, trial: Trial, outcome: Outcome) -> None:
        _settle(trial, outcome)
        self._log.cut_short(trial)

    def _end(self, trial: Trial, outcome: Outcome) -> None:
        if outcome.status == 'failed' and (fault := fault_of_run(self._run.store.directory)):
            raise StoreError(fault)  # the trial is not to blame, and a resume runs it again
        _settle(trial, outcome)
        self._weights_check.ended(trial)
        self._log.ended(trial)
        if trial.status == 'rejected':  # nothing is lost with a rejection, so it waits for the next commit
            self._progress.show(trial)
        elif not self._shares_commits:
            self._commit()
        self._watch.ended(trial)
        self._run.strategy._ended(trial)

    def _commit(self) -> None:
        """Make the results so far durable, and only then show them."""
        for trial in self._log.commit():
            if trial.status != 'rejected':
                self._progress.show(trial)
        self._run.store.check()

    def collect_last_results(self) -> None:
        """Once the engine is closed: keep what finished meanwhile."""
        while not self._run.events.empty():
            event = self._run.events.get()
            if isinstance(event, Started | Intermediate | Finished):
                self._handle(event)
        self._commit()

    def save_what_finished(self) -> None:
        """As `collect_last_results`, when the run has failed. What failed it may fail again, and must not hide it."""
        for _ in range(self._run.events.qsize() + 1):
            try:
                return self.collect_last_results()
            except Exception:
                _logger.debug('A last result could not be kept.', exc_info=True)

    def settle_unfinished(self) -> None:
        """Count the trials that wait, and mark those that were running when the time limit came."""
        for trial in self._paused.values():
            self._log.count(trial)
        if self._run.interruption:
            return
        outcome = Outcome('pruned', error='Cut short by max_experiment_duration.', details={'interrupted': True})
        for trial in self._running.values():
            self._cut_short(trial, outcome)


def _settle(trial: Trial, outcome: Outcome) -> None:
    """Give `trial` its outcome."""
    trial.status = outcome.status
    trial.metric = outcome.metric
    trial.metrics = dict(outcome.metrics)
    trial.error = outcome.error
    trial.finished = time.time()
    trial.details.update(outcome.details)
    if trial.status in ('pruned', 'paused'):
        trial.metric = next(filter(math.isfinite, reversed(trial.intermediate_metrics)), None)
