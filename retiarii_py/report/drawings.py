"""Which candidates are drawn in full when a search ends, where that happens, and how long it may take."""

from __future__ import annotations

import io
import math
import queue
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from .._util.state import preserved_random_state
from ..cost.scorer import Scorer
from ..engines.base import Broken
from ..engines.inline import TimeUp, alarm, turn
from ..engines.workers.payload import Preamble, pack
from ..engines.workers.process import WorkerDied
from ..engines.workers.thread import Task, WorkerThread
from ..errors import WorkerError
from ..experiment.config import RetiariiExeConfig, seconds
from ..mutators import SearchSpace
from ..store.store import Store
from ..trial import Trial, best_trials, pareto_front
from .gallery import Gallery, Picture
from .lineage import ancestry, inherited, no_such_trial

if TYPE_CHECKING:
    from ..engines.workers.worker import Worker

Step: TypeAlias = tuple[Trial, int]
"""The network after that many mutations of the trial's history."""
Draw: TypeAlias = Callable[[tuple[Any, ...], float], Picture]
"""Takes the arguments of `picture_of` that follow the scorer, and the seconds after which to give up."""

_BEST = 3
_MOST_TRIALS = 400
_TRIALS_SECONDS = 60.0
_STEPS_SECONDS = 5.0, 120.0  # between these, the steps get a share of the time that the search took
_STEPS_SHARE = 0.05
_PICTURE_SECONDS = 10.0, 30.0  # the least that one picture is given, and the default
_START_SECONDS = 120.0


def store_drawings(
    store: Store,
    space: SearchSpace,
    config: RetiariiExeConfig,
    trials: Iterable[int] | None = None,
    scorers: Any = None,
) -> None:
    """Store graphs and memory timelines for `trials` and their ancestors: by default the best and the Pareto front.

    By default it keeps to a time budget and never raises. `scorers` are the search's, whose warm process it borrows.
    """
    if config.profiler is None and not getattr(space.evaluator, 'knows_its_step', False):
        if trials is not None:
            warnings.warn('No graph can be drawn without example inputs: set config.profiler.', stacklevel=3)
        return
    if trials is None:
        with suppress(Exception, KeyboardInterrupt):  # the results are safe, and the report does without pictures
            stored, mode = store.trials(), store.get('optimize_mode')
            best = best_trials(stored, mode)[:_BEST]
            steps = _steps([*best, *pareto_front(stored, mode)], {each.id: each for each in stored}, _MOST_TRIALS)
            _draw(store, space, config, scorers, zip(steps, (_TRIALS_SECONDS, _time_for_steps(stored)), strict=True))
        return
    by_id = {each.id: each for each in store.trials()}
    for trial_id in (wanted := list(trials)):
        if trial_id not in by_id:
            raise ValueError(no_such_trial(trial_id, by_id))
    steps = _steps([by_id[trial_id] for trial_id in wanted], by_id, None)
    try:
        _draw(store, space, config, scorers, [(each, math.inf) for each in steps])
    except (TimeoutError, WorkerDied, WorkerError) as error:
        warnings.warn(f'Not every graph could be drawn. {error}', stacklevel=3)


def _steps(wanted: list[Trial], trials: Mapping[int, Trial], most: int | None) -> tuple[list[Step], list[Step]]:
    """The networks of `wanted` and their ancestors, and those on the way between them. The more useful come first."""
    ancestors = [each for trial in wanted for each in reversed(ancestry(trial, trials))]
    ends = list({trial.id: trial for trial in [*wanted, *ancestors]}.values())[:most]
    drawn = {trial.id for trial in ends}
    between = [
        (trial, count)
        for trial in {trial.id: trial for trial in ancestors if trial.id in drawn}.values()
        for count in reversed(range(inherited(trial, trials) + bool(trial.parent_id), len(trial.history)))
    ]
    return [(trial, len(trial.history)) for trial in ends], between


def _time_for_steps(trials: list[Trial]) -> float:
    spans = [(trial.started, trial.finished) for trial in trials if trial.started and trial.finished]
    elapsed = max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0
    least, most = _STEPS_SECONDS
    return min(max(least, _STEPS_SHARE * elapsed), most)


def _draw(
    store: Store,
    space: SearchSpace,
    config: RetiariiExeConfig,
    scorers: Any,
    rounds: Iterable[tuple[list[Step], float]],
) -> None:
    """Draw what is missing of each round's steps, for as many seconds as the round has."""
    gallery = Gallery(store)
    missing = [([step for step in steps if not gallery.has(*step)], budget) for steps, budget in rounds]
    if not any(steps for steps, _ in missing):
        return
    least, default = _PICTURE_SECONDS
    most = seconds(config.max_scoring_duration) or default
    try:
        with _studio(store, Scorer(space, config.profiler, {}, False), config, scorers) as draw:
            for steps, budget in missing:
                deadline = time.monotonic() + budget
                for trial, count in steps:
                    if (left := deadline - time.monotonic()) < 0:
                        break
                    whole = count == len(trial.history)
                    decided = trial.sample if whole else {each.label: each.value for each in trial.history[:count]}
                    arguments = decided, set(gallery.samples), trial.details if whole else None
                    gallery.add(trial, count, draw(arguments, max(least, min(left, most))))
    finally:
        gallery.save(store)


@contextmanager
def _studio(store: Store, scorer: Scorer, config: RetiariiExeConfig, scorers: Any) -> Iterator[Draw]:
    """A way to run the user's code that gives up on it after a while."""
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    if config.training_service.platform == 'inline' or store.attachment('oneshot'):  # the search itself ran here
        yield lambda arguments, timeout: _draw_here(scorer, arguments, timeout)
    elif lend := getattr(scorers, 'lend', None):
        yield lambda arguments, timeout: _draw_there(lend, replies, arguments, timeout, patience=timeout + 1)
    else:
        tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        payload = Preamble.of_this_process(), pack(scorer)
        slot = WorkerThread(store.directory, {'OMP_NUM_THREADS': '1'}, payload, tasks, replies.put)
        try:
            yield lambda arguments, timeout: _draw_there(
                tasks.put, replies, arguments, timeout, timeout + _START_SECONDS
            )
        finally:
            WorkerThread.close_all([slot])


def _too_slow(timeout: float) -> TimeoutError:
    return TimeoutError(f'One took more than {timeout:g} s; config.max_scoring_duration allows more.')


def _draw_here(scorer: Scorer, arguments: tuple[Any, ...], timeout: float) -> Picture:
    from .dataflow import picture_of

    try:
        with turn, preserved_random_state(), redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter('ignore')
            with alarm(timeout):
                return picture_of(scorer, *arguments)
    except TimeUp:
        raise _too_slow(timeout) from None


def _draw_there(
    lend: Callable[[Task], None],
    replies: queue.SimpleQueue[Any],
    arguments: tuple[Any, ...],
    timeout: float,
    patience: float,
) -> Picture:
    def task(slot: WorkerThread) -> None:
        worker = slot.worker()
        worker.request(_answer, arguments)
        try:
            replies.put(worker.receive(timeout))
        except (TimeoutError, WorkerDied) as error:
            slot.discard()
            replies.put(Broken(error if isinstance(error, WorkerDied) else _too_slow(timeout)))

    lend(task)
    try:
        reply = replies.get(timeout=patience)
    except queue.Empty:
        raise _too_slow(timeout) from None
    if isinstance(reply, Broken):
        raise reply.error
    return reply


def _answer(worker: Worker, arguments: tuple[Any, ...]) -> Picture:
    from .dataflow import picture_of

    return picture_of(worker.shared, *arguments)
