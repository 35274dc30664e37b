"""Trials in worker processes on this machine, which are forks of one warm template."""

from __future__ import annotations

import functools
import queue
from contextlib import ExitStack

from .base import Emit, Engine, Finished, Job, Notice, Setup
from .gpu.cards import pinned_to
from .gpu.pool import GpuPool
from .gpu.selection import select_gpus
from .workers.attempt import Questions, run_job
from .workers.payload import Payload
from .workers.process import thread_limits
from .workers.template import Template
from .workers.thread import Task, WorkerThread


class LocalEngine(Engine):
    """One worker process for each trial in flight: from a `GpuPool` if trials are placed, else from a `PlainPool`."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        gpus = select_gpus(setup, emit)
        self.hardware = gpus.hardware
        environment = thread_limits(self.capacity) | gpus.environment
        # A module that counts the GPUs when it is imported must find as many as a trial has.
        like_a_trial = pinned_to(gpus.cards[: setup.gpus_per_trial or 1]) if gpus.cards else {}
        payload = Payload.of(setup.space)
        self.template = Template(payload, setup.directory, environment | like_a_trial, lambda text: emit(Notice(text)))
        self._pool: GpuPool | PlainPool
        with ExitStack() as cleanup:
            cleanup.callback(self.template.close)
            if gpus.cards:
                self._pool = GpuPool(setup, gpus.cards, environment, self.template, emit)
                self.largest_gpu = self._pool.largest_gpu
            else:
                self._pool = PlainPool(setup, self.template, emit)
            cleanup.callback(self._pool.close)
            self._cleanup = cleanup.pop_all()

    def submit(self, job: Job) -> None:
        self._pool.submit(job)

    def answer(self, trial_id: int, stop: bool) -> None:
        self._pool.questions.answer(trial_id, stop)

    def close(self) -> None:
        self._cleanup.close()


class PlainPool:
    """Workers that are all alike: a job goes to the first that is free."""

    def __init__(self, setup: Setup, template: Template, emit: Emit) -> None:
        self.questions = Questions()
        self._emit = emit
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._threads = [
            WorkerThread(template, {}, self._tasks, emit, setup.reuse_workers) for _ in range(setup.concurrency)
        ]

    def submit(self, job: Job) -> None:
        """Queue `job` for the next free worker."""
        self._tasks.put(functools.partial(self._run, job))

    def close(self) -> None:
        """End all workers."""
        WorkerThread.close_all(self._threads)

    def _run(self, job: Job, thread: WorkerThread) -> None:
        outcome = run_job(job, thread, self._emit, self.questions, details={})
        if outcome is not None:
            thread.mark_idle()
            self._emit(Finished(job.id, outcome))
