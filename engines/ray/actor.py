"""The driver's end of one Ray actor: a thread that starts it, gives it jobs and follows them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from ...errors import WorkerError
from ..base import Broken, Emit, Job, Outcome, Started
from ..gpu.placement import Demand
from .cluster import Share, library_loader
from .folders import Sender, receive
from .host import Brief, Update

_LOOK_SECONDS = 0.25
_FAREWELL_SECONDS = 10.0


@dataclass(eq=False)
class Ticket:
    """A job, until it has an outcome."""

    job: Job
    demand: Demand
    share: Share
    since: float = field(default_factory=time.monotonic)
    losses: int = 0


class Owner(Protocol):
    """What a member tells its engine, from its own thread."""

    emit: Emit

    def look_again(self) -> None:
        """A member has changed its state, or is still waiting for resources."""

    def finished(self, member: ActorHandle, outcome: Outcome, killed: bool) -> None:
        """The member's job has ended, perhaps because its worker was `killed`."""

    def lost(self, member: ActorHandle, cause: str) -> None:
        """The member's actor is gone."""


def actor_class() -> Any:
    """The actor. It travels by value, so that it can say what is wrong on a node that lacks this package."""
    load = library_loader()

    class RetiariiWorker:
        def placed(self) -> None:
            load()

        def open(self, brief: Brief) -> None:
            from retiarii_py.engines.ray.host import Host

            self.host = Host(brief)

        def call(self, method: str, *arguments: Any) -> Any:
            return getattr(self.host, method)(*arguments)

    # Task events would send the cluster's head a record of every call.
    return ray.remote(enable_task_events=False)(RetiariiWorker)  # type: ignore[call-overload]


class _Retired(Exception):
    pass


class ActorHandle:
    """One actor with a fixed share of the cluster. The engine's lock guards `ticket`."""

    def __init__(self, owner: Owner, create: Callable[[], Any], brief: Brief, share: Share) -> None:
        self._owner, self._create, self._brief, self.share = owner, create, brief, share
        self.placed = False
        """Whether Ray has found room for it."""
        self.ready = False
        """Whether its worker is warm."""
        self.ticket: Ticket | None = None
        self.answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._tickets: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._retired = threading.Event()
        self._actor: Any = None
        self.thread = threading.Thread(target=self._serve, name='retiarii actor', daemon=True)
        self.thread.start()

    def assign(self, ticket: Ticket) -> None:
        """Run a job. The member must be ready and idle."""
        self.ticket = ticket
        self._tickets.put(ticket)

    def retire(self) -> None:
        """Begin to end the actor. The files of a trial under way are still brought back."""
        self._retired.set()
        self._tickets.put(None)
        self.answers.put(False)

    def _serve(self) -> None:
        try:
            self._actor = self._create()
            self._get(self._actor.placed.remote(), meanwhile=self._owner.look_again)
            self.placed = True
            self._get(self._actor.open.remote(self._brief))
            while True:
                details, shares_files = self._get(self._actor.call.remote('prepare'))
                self.ready = True
                self._owner.look_again()
                while self.ready:
                    if (ticket := self._tickets.get()) is None or self._retired.is_set():
                        self._last_call('close')
                        return
                    update = self._run(ticket, details, shares_files)
                    assert update.outcome is not None
                    self.ready = not update.outcome.spoils_worker
                    self._owner.finished(self, update.outcome, update.killed)
        except _Retired:
            pass
        except RayTaskError as error:
            if isinstance(error.cause, (WorkerError, ImportError)):
                self._owner.emit(Broken(WorkerError(str(error.cause))))
            elif isinstance(error.cause, (OSError, RayError)):  # that node's trouble, such as a full disk
                self._owner.lost(self, f'{type(error.cause).__name__}: {error.cause}')
            else:
                self._owner.emit(Broken(error))
        except RayError as error:
            self._owner.lost(self, str(error))
        except Exception as error:
            self._owner.emit(Broken(error))
        finally:
            if self._actor is not None:
                with suppress(Exception):
                    ray.kill(self._actor)

    def _get(self, reference: Any, meanwhile: Callable[[], None] | None = None) -> Any:
        while not self._retired.is_set():
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=_LOOK_SECONDS)
            if meanwhile:
                meanwhile()
        raise _Retired

    def _last_call(self, method: str) -> Any:
        return self._last(self._actor.call.remote(method))

    @staticmethod
    def _last(reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=_FAREWELL_SECONDS)
        except RayError:
            raise _Retired from None

    def _run(self, ticket: Ticket, details: dict[str, Any], shares_files: bool) -> Update:
        job, call = ticket.job, self._actor.call.remote
        for pieces in () if shares_files else Sender(job.directory).batches():
            self._get(call('take', job.id, pieces))
        if self.share.gpus:
            details = {**details, 'gpu_share': self.share.gpus}
        self._owner.emit(Started(job.id, {**details, **({'retried_alone': True} if ticket.demand.alone else {})}))
        self.answers = queue.SimpleQueue()
        reference = call('begin', job)
        while True:
            try:
                update = self._get(reference)
            except _Retired:
                return self._abandon(job, self._last(reference))
            self._take(job, update)
            if update.outcome is not None:
                return update
            asks = update.points and job.awaits_answers and not self._retired.is_set()
            reference = call('update', self.answers.get() if asks else None)

    def _take(self, job: Job, update: Update) -> None:
        if update.pieces:
            receive(job.directory, update.pieces)
        for point in update.points:
            self._owner.emit(point)

    def _abandon(self, job: Job, update: Update) -> Update:
        """Bring back the files of a trial that is being stopped, and its outcome if it ended by itself."""
        self._take(job, update)
        while update.outcome is None:
            self._take(job, update := self._last_call('abandon'))
        if update.killed:
            self._last_call('close')
            raise _Retired
        self._owner.finished(self, update.outcome, killed=False)
        self._last_call('close')
        raise _Retired
