"""Trials in warm worker processes on this machine."""

from __future__ import annotations

import functools
import queue
from collections.abc import Mapping

from .base import Emit, Engine, Finished, Job, Notice, Setup
from .gpu.cards import VISIBLE, Card, allowed_cards
from .gpu.pool import GpuPool
from .workers.attempt import run_job
from .workers.payload import Payload, Preamble, pack
from .workers.process import WorkerProcess, thread_limits
from .workers.thread import Task, WorkerThread


class LocalEngine(Engine):
    """One worker process for each trial in flight: from a `GpuPool` if trials are placed, else from a `PlainPool`."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        cards = _cards_to_place_on(setup, emit)
        payload = Preamble.of_this_process(), pack(setup.space)
        environment = thread_limits(self.capacity)
        if setup.gpus_per_trial == 0:
            environment[VISIBLE] = ''
        self._pool: GpuPool | PlainPool
        if cards:
            self._pool = GpuPool(setup, cards, environment, payload, emit)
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


def _cards_to_place_on(setup: Setup, emit: Emit) -> list[Card]:
    """The GPUs among which trials are placed. With none, workers see what the driver sees."""
    import torch

    if setup.gpus_per_trial == 0:
        return []
    indices = setup.resources.gpu_indices
    if setup.gpus_per_trial is None and not indices:
        placement_matters = setup.concurrency > 1 or setup.profiled or setup.resources.use_active_gpu is False
        if not placement_matters or not torch.backends.cuda.is_built():
            return []
    cards = allowed_cards(indices, setup.gpus_per_trial)
    found = [card.index for card in cards]
    if missing := sorted(set(indices or ()) - set(found)):
        emit(Notice(f'Of gpu_indices, {missing} are not visible. Trials use {found}.'))
    return cards
