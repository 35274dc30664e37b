"""Trials in warm worker processes on this machine."""

from __future__ import annotations

import functools
import queue
import signal
from typing import Any

from .base import Emit, Engine, Finished, Job, Notice, Outcome, Setup, Started
from .gpu.cards import VISIBLE, Card, allowed_cards
from .gpu.pool import GpuPool, Runner
from .workers.attempt import Attempt
from .workers.payload import Preamble, pack
from .workers.process import WorkerProcess, thread_limits
from .workers.thread import Task, WorkerThread

_SIGNAL_SPREAD = 1.0  # seconds that a scheduler's SIGTERM may take to reach the driver after it reached a worker


class LocalEngine(Engine):
    """One worker for each trial in flight."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        cards = _cards_to_place_on(setup, emit)
        payload = Preamble.of_this_process(), pack(setup.space)
        environment = thread_limits(self.capacity) | ({VISIBLE: ''} if setup.gpus_per_trial == 0 else {})
        self._running: dict[int, WorkerProcess] = {}
        self._pool: GpuPool | _PlainPool
        if cards:
            self._pool = GpuPool(setup, cards, environment, payload, self._run, emit)
            self.largest_gpu = self._pool.largest_gpu
        else:
            self._pool = _PlainPool(setup, environment, payload, self._run, emit)

    def submit(self, job: Job) -> None:
        self._pool.submit(job)

    def answer(self, trial_id: int, stop: bool) -> None:
        if worker := self._running.get(trial_id):
            worker.send(stop)

    def close(self) -> None:
        self._pool.close()

    def _run(self, job: Job, slot: WorkerThread, details: dict[str, Any], tries: int = 3) -> Outcome | None:
        """Run `job` on the slot's worker. `None` if the engine was closed meanwhile."""
        self._running[job.id] = worker = slot.worker()
        try:
            attempt = Attempt(job, worker)
            self.emit(Started(job.id, details))
            while not isinstance(message := attempt.next(), Outcome):
                self.emit(message)
        finally:
            del self._running[job.id]
        if message.spoils_worker:
            slot.discard()
            if slot.closing.wait(_SIGNAL_SPREAD if attempt.signal_number == signal.SIGTERM else 0):
                return None
        if worker.unheard and tries > 1:  # it died while idle, which is no fault of this trial
            return self._run(job, slot, details, tries - 1)
        return message


class _PlainPool:
    """Workers that are all alike: a job goes to the first that is free."""

    def __init__(
        self, setup: Setup, environment: dict[str, str], payload: tuple[Preamble, bytes], run: Runner, emit: Emit
    ) -> None:
        self._run, self._emit = run, emit
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._slots = [
            WorkerThread(setup.directory, environment, payload, self._tasks, emit) for _ in range(setup.concurrency)
        ]

    def submit(self, job: Job) -> None:
        self._tasks.put(functools.partial(self._serve, job))

    def close(self) -> None:
        WorkerThread.close_all(self._slots)

    def _serve(self, job: Job, slot: WorkerThread) -> None:
        if outcome := self._run(job, slot, {}):
            slot.rest()
            self._emit(Finished(job.id, outcome))


def _cards_to_place_on(setup: Setup, emit: Emit) -> list[Card]:
    """The GPUs among which trials are placed. With none, workers see what the driver sees."""
    import torch

    indices = setup.resources.gpu_indices
    if setup.gpus_per_trial == 0:
        return []
    if setup.gpus_per_trial is None and not indices:
        has_choices = setup.concurrency > 1 or setup.profiled or setup.resources.use_active_gpu is False
        if not has_choices or not torch.backends.cuda.is_built():
            return []
    cards = allowed_cards(indices, setup.gpus_per_trial)
    if missing := sorted(set(indices or ()) - {card.index for card in cards}):
        emit(Notice(f'Of gpu_indices, {missing} are not visible. Trials use {[card.index for card in cards]}.'))
    return cards
