"""Trials in warm worker processes on this machine."""

from __future__ import annotations

import functools
import queue
import signal
import time

from .base import LOG_FILE, Emit, Engine, Finished, Intermediate, Job, Outcome, Setup, Started, timed_out
from .payload import Preamble, pack
from .process import WorkerDied, WorkerProcess, tail, thread_limits
from .slot import Slot, Task
from .worker import train

_SIGNAL_SPREAD = 1.0  # seconds that a scheduler's SIGTERM may take to reach the driver after it reached a worker


class LocalEngine(Engine):
    """One worker for each trial in flight."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        payload = Preamble.of_this_process(), pack(setup.space)
        environment = thread_limits(self.capacity)
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._running: dict[int, WorkerProcess] = {}
        self._slots = [Slot(setup.directory, environment, payload, self._tasks, emit) for _ in range(self.capacity)]

    def submit(self, job: Job) -> None:
        self._tasks.put(functools.partial(self._run, job))

    def answer(self, trial_id: int, stop: bool) -> None:
        if worker := self._running.get(trial_id):
            worker.send(stop)

    def close(self) -> None:
        Slot.close_all(self._slots)

    def _run(self, job: Job, slot: Slot) -> None:
        self._running[job.id] = worker = slot.worker()
        try:
            outcome = self._follow(job, worker)
        except TimeoutError:
            slot.discard()
            outcome = _with_log(job, str(timed_out(job).error))
        except WorkerDied as death:
            if slot.closing.wait(_SIGNAL_SPREAD if death.signal_number == signal.SIGTERM else 0):
                return
            outcome = _with_log(job, str(death))
        finally:
            del self._running[job.id]
        if outcome.spoils_worker:
            slot.discard()
        slot.rest()
        self.emit(Finished(job.id, outcome))

    def _follow(self, job: Job, worker: WorkerProcess) -> Outcome:
        worker.request(train, job)
        deadline = job.timeout and time.monotonic() + job.timeout
        self.emit(Started(job.id))
        while isinstance(message := worker.receive(deadline and deadline - time.monotonic()), Intermediate):
            self.emit(message)
            if deadline and time.monotonic() > deadline:
                raise TimeoutError
        return message


def _with_log(job: Job, cause: str) -> Outcome:
    """A failure that left no traceback of its own: the end of the log says where it was."""
    log = tail(job.directory / LOG_FILE)
    return Outcome('failed', error=f'The end of its log:\n{log}\n{cause}' if log else cause)
