"""Where a picture is drawn: in this process or in a worker. Either gives up on the user's code after a while."""

from __future__ import annotations

import io
import queue
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..._util.state import preserved_random_state
from ...cost.scorer import Scorer
from ...engines.base import Broken
from ...engines.inline import TimeUp, alarm, turn
from ...engines.scorers import NO_GPU, ONE_THREAD, InlineScorers, ScorerProcesses
from ...engines.workers.lifeline import WorkerDied
from ...engines.workers.payload import Payload
from ...engines.workers.template import HAS_WORKERS, Template
from ...engines.workers.thread import Task, WorkerThread
from ...mutators import SearchSpace
from ...space.decision import Sample
from ...store.pictures import Picture
from ...store.store import Store
from ...trial import Cost, PlanJson
from ..config import RetiariiExeConfig
from ..scoring import profiler_of

if TYPE_CHECKING:
    from ...engines.workers.worker import Worker

_WARM_WAIT_SECONDS = 1.0
_START_SECONDS = 120.0
_LONGEST_PROBLEM = 300


@dataclass(frozen=True)
class PictureRequest:
    """One network to draw."""

    decided: Sample
    """The candidate nearest to these choices is drawn."""
    known: Collection[bytes] = ()
    """The keys of the samples that need not be drawn again."""
    plan: PlanJson | None = None
    """The checkpointing plan, as JSON, that the timeline follows."""


@dataclass(frozen=True)
class Drawing:
    """The answer to a `PictureRequest`. Of a sample that is known it has only the key."""

    key: bytes
    picture: Picture = field(default_factory=Picture)
    cost: Cost | None = None
    traceback: str | None = None
    """Of the error that left it without a graph. A worker hands it to the driver, which logs it."""


def _draw(scorer: Scorer, request: PictureRequest) -> Drawing:
    """An error in the user's code ends up in the picture."""
    key = scorer.space.key(request.decided)
    try:
        sample = scorer.space.nearest(request.decided)
        key = scorer.space.key(sample)
        if key in request.known:
            return Drawing(key)
        cost, picture = scorer.draw(sample, request.plan)
    except Exception as error:
        problem = f'{type(error).__name__}: {error}'[:_LONGEST_PROBLEM]
        return Drawing(key, Picture(problem=problem), traceback=traceback.format_exc())
    return Drawing(key, picture, cost)


class InlineDrawer:
    """Draws in this process, without printing or using up random numbers."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def draw(self, request: PictureRequest, timeout: float) -> Drawing:
        """The picture, or `TimeoutError` after `timeout` seconds."""
        try:
            with turn, preserved_random_state(), redirect_stdout(io.StringIO()), warnings.catch_warnings():
                warnings.simplefilter('ignore')
                with alarm(timeout):
                    return _draw(self._scorer, request)
        except TimeUp as error:
            raise _too_slow(timeout) from error  # its traceback shows where the code hung


class WorkerDrawer:
    """Draws in a worker process that holds a `Scorer`.

    Args:
        submit: Hands a task to the worker's thread.
        replies: Gets the pictures, and a `Broken` if the worker or its thread fails.
        extra_seconds: How long the worker may take to get to a picture.
    """

    def __init__(
        self, submit: Callable[[Task], None], replies: queue.SimpleQueue[object], extra_seconds: float
    ) -> None:
        self._submit = submit
        self._replies = replies
        self._extra_seconds = extra_seconds

    def draw(self, request: PictureRequest, timeout: float) -> Drawing:
        """The picture, or `TimeoutError` after `timeout` seconds, or `WorkerDied`."""
        self._submit(lambda thread: self._replies.put(_ask_worker(thread, request, timeout)))
        try:
            reply = self._replies.get(timeout=timeout + self._extra_seconds)
        except queue.Empty:
            raise _too_slow(timeout) from None
        if isinstance(reply, Broken):
            raise reply.error
        assert isinstance(reply, Drawing)
        return reply


@contextmanager
def open_drawer(
    store: Store, space: SearchSpace, config: RetiariiExeConfig, scorers: InlineScorers | None
) -> Iterator[InlineDrawer | WorkerDrawer]:
    """A drawer in this process if the search itself ran here, else in a process of `scorers` or a new one."""
    scorer = Scorer(space, config.profiler if store.attachment('oneshot') else profiler_of(config, space))
    if config.training_service.platform == 'inline' or store.attachment('oneshot') or not HAS_WORKERS:
        yield InlineDrawer(scorer)
        return
    replies: queue.SimpleQueue[object] = queue.SimpleQueue()
    if isinstance(scorers, ScorerProcesses):
        yield WorkerDrawer(scorers.lend, replies, _WARM_WAIT_SECONDS)
        return
    tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    with closing(Template(Payload.of(scorer), store.directory, ONE_THREAD | NO_GPU)) as template:
        thread = WorkerThread(template, {}, tasks, replies.put)
        try:
            yield WorkerDrawer(tasks.put, replies, _START_SECONDS)
        finally:
            WorkerThread.close_all([thread])


def _ask_worker(thread: WorkerThread, request: PictureRequest, timeout: float) -> Drawing | Broken:
    """Runs in the worker's thread."""
    worker = thread.worker()
    worker.request(_draw_in_worker, request)
    try:
        return worker.receive(timeout)
    except (TimeoutError, WorkerDied) as error:
        thread.discard()
        return Broken(error if isinstance(error, WorkerDied) else _too_slow(timeout))


def _draw_in_worker(worker: Worker, request: PictureRequest) -> Drawing:
    return _draw(worker.shared, request)


def _too_slow(timeout: float) -> TimeoutError:
    return TimeoutError(f'One took more than {timeout:g} s; config.max_scoring_duration allows more.')
