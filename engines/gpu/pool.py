"""Local workers that are pinned to GPUs, and the jobs that wait for room on them."""

from __future__ import annotations

import dataclasses
import functools
import math
import queue
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...trial import TrialDetails
from ..base import Broken, Emit, Finished, Job, Notice, Setup
from ..workers.attempt import run_job
from ..workers.payload import Payload
from ..workers.process import WorkerProcess
from ..workers.thread import WorkerThread
from .cards import Card, pinned_to
from .occupancy import Occupancy, reason_to_wait_for_others, reason_to_wait_for_trials
from .placement import CONTEXT_BYTES, Demand, Device, PlacementRules, place, unclaimed

_POLL_SECONDS = 1.0  # NVML cannot tell us when another program frees memory
_NOTICE_SECONDS = 600.0


class _WaitingJob(NamedTuple):
    job: Job
    demand: Demand


@dataclass(eq=False)
class _PinnedWorker:
    """A worker's thread, and the GPUs that its process sees."""

    thread: WorkerThread
    gpus: tuple[int, ...]
    demand: Demand | None = None
    """That of its trial. `None` while it is idle."""
    has_shared: bool = False
    """Whether its trial has had another trial or program beside it."""
    has_context: bool = False
    """Whether its process holds a CUDA context, which takes memory even while it is idle."""

    def evict(self) -> None:
        """Kill its process if that is idle, to free the context."""
        self.has_context = False
        self.thread.evict()


def _placement_rules(setup: Setup, cards: list[Card]) -> PlacementRules:
    if any(card.exclusive for card in cards):
        return PlacementRules(use_active=False, most_per_gpu=1)
    most_per_gpu = setup.resources.max_trial_number_per_gpu
    optional = setup.gpus_per_trial is None
    blind_per_gpu = most_per_gpu or (setup.concurrency if optional else 1)
    return PlacementRules(setup.resources.use_active_gpu, most_per_gpu, blind_per_gpu, optional)


class GpuPool:
    """Gives each job a worker that sees only the GPUs that `place` chose for it.

    Waiting jobs are looked at when one is submitted, when one ends, and every second while any waits.
    """

    def __init__(
        self, setup: Setup, cards: list[Card], environment: Mapping[str, str], payload: Payload, emit: Emit
    ) -> None:
        self._setup = setup
        self._environment = environment
        self._payload = payload
        self._emit = emit
        self._gpus_per_trial = setup.gpus_per_trial or 1
        self._rules = _placement_rules(setup, cards)
        self.largest_gpu = sorted(card.memory for card in cards)[-self._gpus_per_trial] - CONTEXT_BYTES
        self.running: dict[int, WorkerProcess] = {}
        """The worker of each trial that is under way."""

        self._changed = threading.Condition()  # guards all that follows
        self._occupancy = {card.index: Occupancy(card, self._rules) for card in cards}
        self._workers: list[_PinnedWorker] = []
        self._waiting: list[_WaitingJob] = []
        self._closed = False
        self._has_explained_queue = False
        self._next_notice = -math.inf

        self._start_first_workers()
        self._poller = threading.Thread(target=self._poll, name='retiarii gpus', daemon=True)
        self._poller.start()

    def submit(self, job: Job) -> None:
        """Start `job` as soon as there is room."""
        with self._changed:
            self._waiting.append(_WaitingJob(job, Demand(job.reserved, self._gpus_per_trial)))
            self._dispatch()
            self._changed.notify()

    def close(self) -> None:
        """End all workers."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._poller.join()
        WorkerThread.close_all([worker.thread for worker in self._workers])

    def _dispatch(self) -> None:
        """Start the waiting jobs that have room now."""
        if self._closed or not self._waiting:
            return
        devices = self._read_devices()
        places = place([each.demand for each in self._waiting], devices, self._rules)
        decisions = list(zip(self._waiting, places, strict=True))
        self._waiting = [each for each, gpus in decisions if not gpus]
        starting = [(each.job, self._claim_worker(each.demand, gpus)) for each, gpus in decisions if gpus]
        for device in devices:
            self._note_sharing(device)
            self._evict_surplus(device)
        for job, worker in starting:
            worker.thread.tasks.put(functools.partial(self._run, job, worker))
        if self._waiting:
            self._handle_stall(devices)

    def _run(self, job: Job, worker: _PinnedWorker, thread: WorkerThread) -> None:
        """In the worker's thread: run `job`, then emit its outcome or queue it again."""
        demand = worker.demand
        assert demand is not None
        thread.use_environment(self._environment_for(worker.gpus))
        details: TrialDetails = {'gpus': list(worker.gpus)}
        if demand.alone:
            details['retried_alone'] = True
        outcome = run_job(job, thread, self._emit, self.running, details)
        if outcome is None:
            return
        if outcome.used_gpu and demand.gpus > 1:  # a process that has used CUDA cannot fork the next trial's ranks
            thread.discard()
        thread.mark_idle()
        with self._changed:
            worker.demand = None
            worker.has_context = thread.has_worked and (worker.has_context or outcome.used_gpu)
            if outcome.out_of_memory and worker.has_shared and not demand.alone:
                self._emit(Notice(f'Trial {job.id} ran out of memory on a shared GPU. It will run again alone.'))
                self._waiting.insert(0, _WaitingJob(job, dataclasses.replace(demand, alone=True)))
            else:
                self._emit(Finished(job.id, outcome))
            self._dispatch()
            self._changed.notify()

    def _poll(self) -> None:
        try:
            with self._changed:
                while not self._closed:
                    was_notified = self._changed.wait(_POLL_SECONDS if self._waiting else None)
                    if not was_notified:
                        self._dispatch()
        except Exception as error:
            self._emit(Broken(error))

    def _start_first_workers(self) -> None:
        """Start workers where the first trials are likely to go, to import torch while those are being scored."""
        demands = [Demand(0, self._gpus_per_trial)] * self._setup.concurrency
        places = [gpus for gpus in place(demands, self._read_devices(), self._rules) if gpus]
        if not self._setup.profiled:  # then no more trials than this can run at once
            places = places[: len(self._occupancy) * self._rules.blind_per_gpu]
        for gpus in places:
            self._add_worker(gpus)

    def _claim_worker(self, demand: Demand, gpus: tuple[int, ...]) -> _PinnedWorker:
        """An idle worker on `gpus`, else a new one, which at capacity replaces one that idles elsewhere."""
        idle = [worker for worker in self._workers if not worker.demand]
        if warm := [worker for worker in idle if worker.gpus == gpus]:
            worker = max(warm, key=lambda each: (each.has_context, each.thread.has_worked))
        elif len(self._workers) < self._setup.concurrency:
            worker = self._add_worker(gpus)
        else:
            worker = max(idle, key=lambda each: sum(other.gpus == each.gpus for other in idle))
            worker.evict()
            worker.gpus = gpus
        worker.demand = demand
        worker.has_shared = False
        return worker

    def _add_worker(self, gpus: tuple[int, ...]) -> _PinnedWorker:
        environment = self._environment_for(gpus)
        thread = WorkerThread(self._setup.directory, environment, self._payload, queue.SimpleQueue(), self._emit)
        worker = _PinnedWorker(thread, gpus)
        self._workers.append(worker)
        return worker

    def _environment_for(self, gpus: tuple[int, ...]) -> dict[str, str]:
        return {**self._environment, **pinned_to([self._occupancy[index].card for index in gpus])}

    def _demands_on(self, index: int) -> tuple[Demand, ...]:
        return tuple(worker.demand for worker in self._workers if index in worker.gpus and worker.demand)

    def _idle_on(self, index: int) -> list[_PinnedWorker]:
        return [worker for worker in self._workers if index in worker.gpus and not worker.demand]

    def _read_devices(self) -> list[Device]:
        devices = []
        for index, occupancy in self._occupancy.items():
            idle = self._idle_on(index)
            idle_contexts = sum(worker.has_context for worker in idle)
            devices.append(occupancy.read(self._demands_on(index), idle_contexts, warm=bool(idle)))
        return devices

    def _note_sharing(self, device: Device) -> None:
        """Remember which trials have had company, since only those are run again when they run out of memory."""
        busy = [worker for worker in self._workers if device.index in worker.gpus and worker.demand]
        if len(busy) > 1 or device.active:
            for worker in busy:
                worker.has_shared = True

    def _evict_surplus(self, device: Device) -> None:
        """End the idle workers whose contexts take room that trials claim."""
        device = dataclasses.replace(device, running=self._demands_on(device.index))
        contexts_that_fit = max(0, unclaimed(device, self._rules)) // CONTEXT_BYTES
        with_context = [worker for worker in self._idle_on(device.index) if worker.has_context]
        for worker in with_context[contexts_that_fit:]:
            worker.evict()

    def _handle_stall(self, devices: list[Device]) -> None:
        """Tell the user what the oldest job is waiting for, and make sure that it is not our own idle workers."""
        job, demand = self._waiting[0]
        reason = reason_to_wait_for_others(demand, devices, self._rules)
        if reason is None:
            if not self._has_explained_queue:
                self._has_explained_queue = True
                self._emit(Notice(f'Trial {job.id} is waiting for {reason_to_wait_for_trials(demand, self._rules)}'))
            return
        if not any(worker.demand for worker in self._workers):  # what looks like another program may be an idle worker
            for worker in self._workers:
                worker.evict()
        if time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_SECONDS
            self._emit(Notice(f'Trial {job.id} is waiting for {reason}'))
