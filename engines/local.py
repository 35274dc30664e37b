"""Trials in warm worker processes on this machine."""

from __future__ import annotations

import functools
import queue
from collections.abc import Mapping

from .base import Emit, Engine, Finished, Job, Setup
from .gpu.pool import GpuPool
from .gpu.selection import select_gpus
from .workers.attempt import run_job
from .workers.payload import Payload, Preamble, pack
from .workers.process import WorkerProcess, thread_limits
from .workers.thread import Task, WorkerThread


class LocalEngine(Engine):
    """One worker process for each trial in flight: from a `GpuPool` if trials are placed, else from a `PlainPool`."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        gpus = select_gpus(setup, emit)
        self.hardware = gpus.hardware
        payload = Preamble.of_this_process(), pack(setup.space)
        environment = thread_limits(self.capacity) | gpus.environment
        self._pool: GpuPool | PlainPool
        if gpus.cards:
            self._pool = GpuPool(setup, gpus.cards, environment, payload, emit)
            self.largest_gpu = self._pool.largest_gpu
        else:
            self._pool = PlainPool(setup, environment, payload, emit)

    def submit(self, job: Job) -> None:
        self._pool.submit(job)

    def answer(self, trial_id: int, stop: bool) -> None:
        if worker := self._pool.running.get(trial_id):
            worker.send(stop)

    def close(self) -> None:
        self._pool.close()


class PlainPool:
    """Workers that are all alike: a job goes to the first that is free."""

    def __init__(self, setup: Setup, environment: Mapping[str, str], payload: Payload, emit: Emit) -> None:
        self.running: dict[int, WorkerProcess] = {}
        """The worker of each trial that is under way."""
        self._emit = emit
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._threads = [
            WorkerThread(setup.directory, environment, payload, self._tasks, emit) for _ in range(setup.concurrency)
        ]

    def submit(self, job: Job) -> None:
        """Queue `job` for the next free worker."""
        self._tasks.put(functools.partial(self._run, job))

    def close(self) -> None:
        """End all workers."""
        WorkerThread.close_all(self._threads)

    def _run(self, job: Job, thread: WorkerThread) -> None:
        outcome = run_job(job, thread, self._emit, self.running, details={})
        if outcome is not None:
            thread.mark_idle()
            self._emit(Finished(job.id, outcome))
