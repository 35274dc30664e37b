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
from ..base import Broken, Emit, Finished, Job, Notice, Outcome, Setup
from ..workers.attempt import Questions, run_job
from ..workers.template import Template
from ..workers.thread import WorkerThread
from .cards import Card, pinned_to
from .health import CardHealth
from .occupancy import Occupancy, reason_to_wait_for_others, reason_to_wait_for_trials
from .placement import CONTEXT_BYTES, Demand, Device, PlacementRules, has_more_room, place, possible_devices, unclaimed

_POLL_SECONDS = 1.0  # NVML cannot tell us when another program frees memory
_NOTICE_SECONDS = 600.0
_NO_CLAIMS = (
    'No trial has used CUDA, so trials no longer wait for GPU memory. If they use it in other processes, set '
    'config.trial_gpu_number = 1.'
)
_CPU_HINT = ' If trials need no GPU, set config.trial_gpu_number = 0.'


class _WaitingJob(NamedTuple):
    job: Job
    demand: Demand
    failed_on: tuple[int, ...] = ()
    """The GPUs on which it has failed, perhaps by their fault."""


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
        self, setup: Setup, cards: list[Card], environment: Mapping[str, str], template: Template, emit: Emit
    ) -> None:
        self._setup = setup
        self._environment = environment
        self._template = template
        self._emit = emit
        self._gpus_per_trial = setup.gpus_per_trial or 1
        self._rules = _placement_rules(setup, cards)
        self._empty = {card.index: Device(card.index, card.memory, kind=card.kind) for card in cards}
        """Each GPU as it would be with nothing on it."""
        self.largest_gpu = sorted(card.memory for card in cards)[-self._gpus_per_trial] - CONTEXT_BYTES
        self.questions = Questions()

        self._changed = threading.Condition()  # guards all that follows
        self._occupancy = {card.index: Occupancy(card, self._rules) for card in cards}
        self._health = CardHealth(self._empty)
        self._workers: list[_PinnedWorker] = []
        self._waiting: list[_WaitingJob] = []
        self._closed = False
        self._has_explained_queue = False
        self._uses_cuda: bool | None = None
        """Whether any trial has used it. `None` until one has, or one has succeeded without."""
        self._next_notice = -math.inf

        self._start_first_workers()
        self._poller = threading.Thread(target=self._poll, name='retiarii gpus', daemon=True)
        self._poller.start()

    def submit(self, job: Job) -> None:
        """Start `job` as soon as there is room."""
        with self._changed:
            self._waiting.append(_WaitingJob(job, self._demand_of(job)))
            self._dispatch()
            self._changed.notify()

    def close(self) -> None:
        """End all workers."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._poller.join()
        WorkerThread.close_all([worker.thread for worker in self._workers])

    def _demand_of(self, job: Job) -> Demand:
        if self._claims_nothing:
            return Demand(None)
        demand = Demand.of(job, self._gpus_per_trial)
        # A resumed trial may have been scored for another machine's GPUs.
        return demand if self._is_possible(demand) else Demand(job.reserved, self._gpus_per_trial)

    @property
    def _claims_nothing(self) -> bool:
        """Whether trials asked for no GPU and have used none, so that their costs need not hold them back."""
        return self._rules.optional and self._uses_cuda is False

    def _note_use_of_cuda(self, job: Job, outcome: Outcome) -> None:
        if outcome.used_gpu:
            self._uses_cuda = True
        elif self._uses_cuda is None and outcome.status == 'succeeded' and job.reserved is not None:
            self._uses_cuda = False
            if self._claims_nothing:
                self._waiting = [each._replace(demand=Demand(None)) for each in self._waiting]
                self._emit(Notice(_NO_CLAIMS))

    def _is_possible(self, demand: Demand) -> bool:
        return len(possible_devices(demand, list(self._empty.values()), self._rules)) >= demand.gpus

    def _off_bad_cards(self, demand: Demand) -> Demand:
        """`demand`, kept off the cards that are set aside, unless it needs them."""
        careful = dataclasses.replace(demand, avoids=demand.avoids | self._health.set_aside)
        return careful if self._is_possible(careful) else demand

    def _dispatch(self) -> None:
        """Start the waiting jobs that have room now."""
        if self._closed or not self._waiting:
            return
        devices = self._read_devices()
        places = place([self._off_bad_cards(each.demand) for each in self._waiting], devices, self._rules)
        decisions = list(zip(self._waiting, places, strict=True))
        self._waiting = [each for each, gpus in decisions if not gpus]
        starting = [(each, self._claim_worker(each.demand, gpus)) for each, gpus in decisions if gpus]
        for device in devices:
            self._note_sharing(device)
            self._evict_surplus(device)
        for each, worker in starting:
            worker.thread.tasks.put(functools.partial(self._run, each, worker))
        if self._waiting:
            self._handle_stall(devices)

    def _run(self, waiting: _WaitingJob, worker: _PinnedWorker, thread: WorkerThread) -> None:
        """In the worker's thread: run `job`, then emit its outcome or queue it again."""
        job, demand, failed_on = waiting
        thread.use_environment(self._environment_for(worker.gpus))
        details: TrialDetails = {'gpus': list(worker.gpus), 'gpu_kind': self._empty[worker.gpus[0]].kind}
        if failed_on:
            details['failed_on_gpus'] = list(failed_on)
        if demand.alone:
            details['retried_alone'] = True
        outcome = run_job(job, thread, self._emit, self.questions, details)
        if outcome is None:
            return
        if outcome.used_gpu and demand.gpus > 1:  # a process that has used CUDA cannot fork the next trial's ranks
            thread.discard()
        thread.mark_idle()
        with self._changed:
            worker.demand = None
            worker.has_context = thread.has_worked and (worker.has_context or outcome.used_gpu)
            self._note_use_of_cuda(job, outcome)
            again = self._run_again(waiting, worker, outcome)
            for index in self._health.ended(worker.gpus, outcome, failed_on):
                self._emit(Notice(f'GPU {index} is set aside: trials keep failing on it that succeed elsewhere.'))
            if again:
                self._waiting.insert(0, again)
            else:
                self._emit(Finished(job.id, outcome))
            self._dispatch()
            self._changed.notify()

    def _run_again(self, waiting: _WaitingJob, worker: _PinnedWorker, outcome: Outcome) -> _WaitingJob | None:
        """The next attempt at a job that may have failed for where it ran. The user is told of it."""
        job, demand, failed_on = waiting
        gpus = ', '.join(map(str, worker.gpus))
        if outcome.out_of_memory and not demand.alone:
            alone = dataclasses.replace(demand, alone=True)
            if self._has_larger_gpus(alone, worker.gpus):
                self._emit(Notice(f'Trial {job.id} ran out of memory on GPU {gpus}. It will run on a larger one.'))
                return _WaitingJob(job, alone, failed_on + worker.gpus)
            if worker.has_shared:
                self._emit(Notice(f'Trial {job.id} ran out of memory on a shared GPU. It will run again alone.'))
                return _WaitingJob(job, alone, failed_on)
        elsewhere = dataclasses.replace(demand, avoids=demand.avoids.union(worker.gpus, self._health.set_aside))
        if self._health.suspects(worker.gpus, outcome, failed_on) and self._is_possible(elsewhere):
            self._emit(Notice(f'Trial {job.id} failed on GPU {gpus}, perhaps by its fault. It will run on another.'))
            return _WaitingJob(job, elsewhere, failed_on + worker.gpus)
        return None

    def _has_larger_gpus(self, alone: Demand, gpus: tuple[int, ...]) -> bool:
        roomiest = possible_devices(self._off_bad_cards(alone), list(self._empty.values()), self._rules)
        smallest = min(self._empty[index].memory for index in gpus)
        return all(has_more_room(device.memory, than=smallest) for device in roomiest)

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
        thread = WorkerThread(self._template, environment, queue.SimpleQueue(), self._emit, self._setup.reuse_workers)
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
        job = self._waiting[0].job
        demand = self._off_bad_cards(self._waiting[0].demand)
        hint = _CPU_HINT if self._setup.gpus_per_trial is None else ''
        reason = reason_to_wait_for_others(demand, devices, self._rules)
        if reason is None:
            if not self._has_explained_queue:
                self._has_explained_queue = True
                reason = reason_to_wait_for_trials(demand, self._rules)
                self._emit(Notice(f'Trial {job.id} is waiting for {reason}{hint}'))
            return
        if not any(worker.demand for worker in self._workers):  # what looks like another program may be an idle worker
            for worker in self._workers:
                worker.evict()
        if time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_SECONDS
            self._emit(Notice(f'Trial {job.id} is waiting for {reason}{hint}'))
