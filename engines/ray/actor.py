"""The driver's end of one Ray actor: a thread that starts it, gives it jobs and follows them."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from ...errors import StoreError, WorkerError
from ..base import Broken, Emit, Job, Notice, Outcome, Started
from ..gpu.placement import Demand
from .cluster import Share, library_loader
from .folders import Sender, receive
from .host import HostFacts, HostSetup, Update

_LOOK_SECONDS = 0.25
_FAREWELL_SECONDS = 10.0

_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class PendingJob:
    """A job, until it has an outcome."""

    job: Job
    demand: Demand
    share: Share
    since: float = field(default_factory=time.monotonic)
    """When it began to wait."""
    losses: int = 0
    """How often it has lost its worker or its node."""


class ActorListener(Protocol):
    """What an `ActorHandle` tells its engine, from its own thread."""

    emit: Emit

    def dispatch(self) -> None:
        """An actor has changed its state, or is still waiting for resources."""

    def finished(self, actor: ActorHandle, outcome: Outcome, killed: bool) -> None:
        """The actor's job has ended, perhaps because its worker was `killed`."""

    def lost(self, actor: ActorHandle, cause: str) -> None:
        """The actor is gone."""


def actor_class() -> Any:
    """The actor. It travels by value, so that it can say what is wrong on a node that lacks this package."""
    load = library_loader()

    class RetiariiWorker:
        def placed(self) -> None:
            load()

        def open(self, host_setup: HostSetup) -> None:
            from retiarii_py.engines.ray.host import Host

            self.host = Host(host_setup)

        def call(self, method: str, *arguments: object) -> object:
            return getattr(self.host, method)(*arguments)

    # Task events would send the cluster's head a record of every call.
    return ray.remote(enable_task_events=False)(RetiariiWorker)  # type: ignore[call-overload]


class _ActorRetired(Exception):
    """Ends the thread of an actor that is no longer wanted."""


class ActorHandle:
    """One actor with a fixed share of the cluster. The engine's lock guards `pending`."""

    def __init__(self, listener: ActorListener, create: Callable[[], Any], host_setup: HostSetup, share: Share) -> None:
        self._listener = listener
        self._create = create
        self._host_setup = host_setup
        self.share = share
        self.placed = False
        """Whether Ray has found room for it."""
        self.ready = False
        """Whether its worker is warm."""
        self.pending: PendingJob | None = None
        self.answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._jobs: queue.SimpleQueue[PendingJob | None] = queue.SimpleQueue()
        self._retired = threading.Event()
        self._actor: Any = None
        self.thread = threading.Thread(target=self._serve, name='retiarii actor', daemon=True)
        self.thread.start()

    def assign(self, pending: PendingJob) -> None:
        """Run a job. The actor must be ready and idle."""
        self.pending = pending
        self._jobs.put(pending)

    def retire(self) -> None:
        """Begin to end the actor. The files of a trial under way are still brought back."""
        self._retired.set()
        self._jobs.put(None)
        self.answers.put(False)

    def _serve(self) -> None:
        try:
            self._actor = self._create()
            self._get(self._actor.placed.remote(), meanwhile=self._listener.dispatch)
            self.placed = True
            self._get(self._actor.open.remote(self._host_setup))
            self._run_jobs()
        except _ActorRetired:
            pass
        except Exception as error:
            self._report(error)
        finally:
            self._kill()

    def _run_jobs(self) -> NoReturn:
        while True:
            if not self.ready:
                facts: HostFacts = self._get(self._call('prepare'))
                for text in facts.notices:
                    self._listener.emit(Notice(text))
                self.ready = True
                self._listener.dispatch()
            pending = self._jobs.get()
            if pending is None or self._retired.is_set():
                self._close()
            update = self._run(pending, facts)
            assert update.outcome is not None
            if update.outcome.store_error:
                raise StoreError(update.outcome.store_error)
            self.ready = not update.outcome.spoils_worker
            self._listener.finished(self, update.outcome, update.killed)

    def _run(self, pending: PendingJob, facts: HostFacts) -> Update:
        """Run a job, and return the update that has its outcome."""
        job = pending.job
        if not facts.shares_files:  # what an earlier attempt left, such as a checkpoint
            for pieces in Sender(job.directory).batches():
                self._get(self._call('receive_files', job.id, pieces))
        details = facts.details.copy()
        if self.share.gpus:
            details['gpu_share'] = self.share.gpus
        if pending.demand.alone:
            details['retried_alone'] = True
        self._listener.emit(Started(job.id, details))
        self.answers = queue.SimpleQueue()
        reference = self._call('begin', job)
        while True:
            try:
                update: Update = self._get(reference)
            except _ActorRetired:
                self._abandon(job, self._get_last(reference))
            self._pass_on(job, update)
            if update.outcome is not None:
                return update
            needs_answer = update.points and job.awaits_answers and not self._retired.is_set()
            reference = self._call('update', self.answers.get() if needs_answer else None)

    def _pass_on(self, job: Job, update: Update) -> None:
        if update.pieces:
            try:
                receive(job.directory, update.pieces)
            except OSError as error:
                raise StoreError(
                    f'The files of trial {job.id} cannot be kept: {error}. Mend that, then resume.'
                ) from error
        for point in update.points:
            self._listener.emit(point)

    def _abandon(self, job: Job, update: Update) -> NoReturn:
        """Bring back the files of a trial that is being stopped, and its outcome if it ended by itself."""
        self._pass_on(job, update)
        while update.outcome is None:
            update = self._get_last(self._call('abandon'))
            self._pass_on(job, update)
        if not update.killed and not update.outcome.store_error:
            self._listener.finished(self, update.outcome, killed=False)
        self._close()

    def _close(self) -> NoReturn:
        self._get_last(self._call('close'))
        raise _ActorRetired

    def _report(self, error: Exception) -> None:
        """Tell the engine whether only this actor is lost, or the run cannot go on."""
        if isinstance(error, RayTaskError):
            if isinstance(error.cause, WorkerError | ImportError):
                self._listener.emit(Broken(WorkerError(str(error.cause))))
            elif isinstance(error.cause, OSError | RayError):  # that node's trouble, such as a full disk
                self._listener.lost(self, f'{type(error.cause).__name__}: {error.cause}')
            else:
                self._listener.emit(Broken(error))
        elif isinstance(error, RayError):
            self._listener.lost(self, str(error))
        else:
            self._listener.emit(Broken(error))

    def _kill(self) -> None:
        if self._actor is None:
            return
        try:
            ray.kill(self._actor)
        except Exception:  # the cluster or the connection to it is gone, which Ray says in many ways
            _logger.debug('A Ray actor could not be killed.', exc_info=True)

    def _call(self, method: str, *arguments: object) -> ray.ObjectRef:
        """Begin a call of that method of the actor's `Host`."""
        return self._actor.call.remote(method, *arguments)

    def _get(self, reference: ray.ObjectRef, meanwhile: Callable[[], None] | None = None) -> Any:
        """Wait for the result of a call, unless the actor is retired first."""
        while not self._retired.is_set():
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=_LOOK_SECONDS)
            if meanwhile:
                meanwhile()
        raise _ActorRetired

    @staticmethod
    def _get_last(reference: ray.ObjectRef) -> Any:
        """The result of a call to an actor that is retiring, and is not waited for long."""
        try:
            return ray.get(reference, timeout=_FAREWELL_SECONDS)
        except RayError:
            raise _ActorRetired from None
