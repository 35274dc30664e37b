"""Local workers that are pinned to GPUs, and the jobs that wait for room on them."""

from __future__ import annotations

import dataclasses
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..base import Broken, Emit, Finished, Job, Notice, Outcome, Setup
from ..workers.payload import Preamble
from ..workers.thread import WorkerThread
from .cards import Card, pinned_to
from .occupancy import Occupancy, wait_for_others, wait_for_trials
from .placement import CONTEXT_BYTES, Demand, Device, PlacementRules, place, unclaimed

Runner: TypeAlias = Callable[[Job, WorkerThread, dict[str, Any]], Outcome | None]

_POLL_SECONDS = 1.0  # NVML cannot tell us when another program frees memory
_NOTICE_SECONDS = 600.0


@dataclass(eq=False)
class _Seat:
    """A slot, and where its worker is pinned."""

    slot: WorkerThread
    gpus: tuple[int, ...]
    demand: Demand | None = None
    """That of its trial, while it has one."""
    shared: bool = False
    """Whether its trial has had company."""
    has_context: bool = False


def _policy(setup: Setup, cards: list[Card]) -> PlacementRules:
    if any(card.exclusive for card in cards):
        return PlacementRules(use_active=False, most_per_gpu=1)
    most, optional = setup.resources.max_trial_number_per_gpu, setup.gpus_per_trial is None
    return PlacementRules(
        setup.resources.use_active_gpu, most, most or (setup.concurrency if optional else 1), optional
    )


class GpuPool:
    """Gives each job a worker that sees only the GPUs that `place` chose for it."""

    def __init__(
        self,
        setup: Setup,
        cards: list[Card],
        environment: Mapping[str, str],
        payload: tuple[Preamble, bytes],
        run: Runner,
        emit: Emit,
    ) -> None:
        self._environment, self._run, self._emit = environment, run, emit
        self._per_trial, self._policy = setup.gpus_per_trial or 1, _policy(setup, cards)
        self._ledgers = {card.index: Occupancy(card, self._policy) for card in cards}
        self.largest_gpu = sorted(card.memory for card in cards)[-self._per_trial] - CONTEXT_BYTES
        self._new_slot = functools.partial(WorkerThread, setup.directory, payload=payload, emit=emit)
        self._capacity = setup.concurrency
        self._seats: list[_Seat] = []
        self._waiting: list[tuple[Job, Demand]] = []
        self._changed = threading.Condition()
        self._closed = self._explained_queue = False
        self._next_notice = -math.inf
        # Workers start now, where the first trials are likely to go, and import torch while those are being scored.
        for gpus in filter(None, place([Demand(0, self._per_trial)] * self._capacity, self._read(), self._policy)):
            self._add_seat(gpus)
            if len(self._seats) == len(cards) * self._policy.blind_per_gpu and not setup.profiled:
                break
        self._poller = threading.Thread(target=self._poll, name='retiarii gpus', daemon=True)
        self._poller.start()

    def submit(self, job: Job) -> None:
        """Start `job` as soon as there is room."""
        with self._changed:
            self._waiting.append((job, Demand(job.reserved, self._per_trial)))
            self._dispatch()
            self._changed.notify()

    def close(self) -> None:
        """End all workers."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._poller.join()
        WorkerThread.close_all([seat.slot for seat in self._seats])

    def _poll(self) -> None:
        try:
            with self._changed:
                while not self._closed:
                    if not self._changed.wait(_POLL_SECONDS if self._waiting else None):
                        self._dispatch()
        except Exception as error:
            self._emit(Broken(error))

    def _on(self, index: int) -> list[_Seat]:
        return [seat for seat in self._seats if index in seat.gpus]

    def _read(self) -> list[Device]:
        devices = []
        for index, ledger in self._ledgers.items():
            running = tuple(seat.demand for seat in self._on(index) if seat.demand)
            idle = [seat for seat in self._on(index) if not seat.demand]
            devices.append(ledger.read(running, sum(seat.has_context for seat in idle), warm=bool(idle)))
        return devices

    def _dispatch(self) -> None:
        if self._closed or not self._waiting:
            return
        devices = self._read()
        places = place([demand for _, demand in self._waiting], devices, self._policy)
        entries = list(zip(self._waiting, places, strict=True))
        self._waiting = [entry for entry, gpus in entries if not gpus]
        starting = [(job, self._seat(demand, gpus)) for (job, demand), gpus in entries if gpus]
        for device in devices:
            self._settle(device)
        for job, seat in starting:
            seat.slot.tasks.put(functools.partial(self._serve, job, seat))
        if self._waiting:
            self._explain(devices)

    def _seat(self, demand: Demand, gpus: tuple[int, ...]) -> _Seat:
        """An idle worker on `gpus`, else a new one, which at capacity replaces one that idles elsewhere."""
        idle = [seat for seat in self._seats if not seat.demand]
        if warm := [seat for seat in idle if seat.gpus == gpus]:
            seat = max(warm, key=lambda seat: (seat.has_context, seat.slot.has_worked))
        elif len(self._seats) < self._capacity:
            seat = self._add_seat(gpus)
        else:
            seat = max(idle, key=lambda seat: sum(other.gpus == seat.gpus for other in idle))
            self._evict(seat)
            seat.gpus = gpus
        seat.demand, seat.shared = demand, False
        return seat

    def _add_seat(self, gpus: tuple[int, ...]) -> _Seat:
        self._seats.append(_Seat(self._new_slot(environment=self._pinned(gpus), tasks=queue.SimpleQueue()), gpus))
        return self._seats[-1]

    def _pinned(self, gpus: tuple[int, ...]) -> dict[str, str]:
        return {**self._environment, **pinned_to([self._ledgers[index].card for index in gpus])}

    def _settle(self, device: Device) -> None:
        """Note which trials have company, and end the idle workers whose contexts take room that trials claim."""
        busy = [seat for seat in self._on(device.index) if seat.demand]
        for seat in busy:
            seat.shared |= len(busy) > 1 or device.active
        running = tuple(seat.demand for seat in busy if seat.demand)
        spare = max(0, unclaimed(dataclasses.replace(device, running=running), self._policy)) // CONTEXT_BYTES
        for seat in [seat for seat in self._on(device.index) if not seat.demand and seat.has_context][spare:]:
            self._evict(seat)

    @staticmethod
    def _evict(seat: _Seat) -> None:
        seat.has_context = False
        seat.slot.evict()

    def _explain(self, devices: list[Device]) -> None:
        job, demand = self._waiting[0]
        if (reason := wait_for_others(demand, devices, self._policy)) is None:
            if not self._explained_queue:
                self._explained_queue = True
                self._emit(Notice(f'Trial {job.id} is waiting for {wait_for_trials(demand, self._policy)}'))
            return
        if not any(seat.demand for seat in self._seats):  # what looks like another program may be an idle worker
            for seat in self._seats:
                self._evict(seat)
        if time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_SECONDS
            self._emit(Notice(f'Trial {job.id} is waiting for {reason}'))

    def _serve(self, job: Job, seat: _Seat, slot: WorkerThread) -> None:
        demand = seat.demand
        assert demand is not None
        slot.use_environment(self._pinned(seat.gpus))
        details = {'gpus': list(seat.gpus), **({'retried_alone': True} if demand.alone else {})}
        if (outcome := self._run(job, slot, details)) is None:
            return
        if outcome.used_gpu and demand.gpus > 1:  # a process that has used CUDA cannot fork the next trial's ranks
            slot.discard()
        slot.rest()
        with self._changed:
            seat.demand, seat.has_context = None, slot.has_worked and (seat.has_context or outcome.used_gpu)
            if outcome.out_of_memory and seat.shared and not demand.alone:
                self._emit(Notice(f'Trial {job.id} ran out of memory on a shared GPU. It will run again alone.'))
                self._waiting.insert(0, (job, dataclasses.replace(demand, alone=True)))
            else:
                self._emit(Finished(job.id, outcome))
            self._dispatch()
            self._changed.notify()
