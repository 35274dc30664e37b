"""Trials in warm actors on a Ray cluster that the user has started."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
import time
import uuid
from contextlib import ExitStack

from ...errors import WorkerError
from ..base import Broken, Emit, Engine, Finished, Job, Notice, Outcome, Setup
from ..gpu.cards import VISIBLE
from ..gpu.placement import CONTEXT_BYTES, Demand
from ..workers.payload import Preamble, pack
from ..workers.process import THREAD_VARIABLES
from .actor import ActorHandle, Ticket, actor_class
from .cluster import Share, check_some_node_has, connected, describe, gpu_sizes, live_nodes, ray, share_for
from .host import TOKEN_FILE, Brief
from .shipping import local_modules

_MOST_LOSSES = 3  # of one trial, which by then is the likely cause
_MOST_FAILED_STARTS = 5  # in a row, for each actor that the run asks for
_PATIENCE_SECONDS = 10.0


class RayEngine(Engine):
    """Keeps up to `capacity` actors. An actor's resources are fixed, so a job gets one that suits it or a new one."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        self._lock = threading.RLock()
        self._members: list[ActorHandle] = []
        self._leaving: list[ActorHandle] = []
        self._waiting: list[Ticket] = []
        self._said: set[str] = set()
        self._failed_starts = 0
        self._closed = False
        self._cpus = setup.resources.trial_cpu_number
        with ExitStack() as resources:
            resources.enter_context(connected(setup.resources.address))
            self._survey()
            self._brief, self._actor_class = self._make_brief(), actor_class()
            resources.callback((setup.directory / TOKEN_FILE).unlink, missing_ok=True)
            self._resources = resources.pop_all()
        with self._lock:
            for _ in range(0 if self._gpus else self.capacity):  # with GPUs, the shares wait for the costs
                self._hire(Share())

    def _survey(self) -> None:
        service, asked = self.setup.resources, self.setup.gpus_per_trial
        total = sum(node['Resources'].get('GPU', 0) for node in live_nodes())
        self._gpus = min(1, int(total)) if asked is None else asked
        check_some_node_has(self._resources_of(Share(self._gpus)))
        self._sizes = gpu_sizes() if self._gpus else {}
        if self._sizes:
            self.largest_gpu = max(self._sizes.values()) - CONTEXT_BYTES
        elif self._gpus == 1 and self.setup.profiled:
            self.emit(Notice("The memory of the cluster's GPUs is unknown, so trials are not packed by their cost."))
        even = math.ceil(self.capacity / total) if asked is None and total else 1
        self._blind_per_gpu = service.max_trial_number_per_gpu or even
        if service.gpu_indices is not None or service.use_active_gpu is False:
            self.emit(Notice('gpu_indices and use_active_gpu have no effect on Ray, which hands out its own GPUs.'))

    def _make_brief(self) -> Brief:
        import numpy

        packed = numpy.frombuffer(pack(self.setup.space), numpy.uint8)  # an array is read from the store in place
        payload = ray.put((Preamble.of_this_process(), local_modules(), packed))
        (self.setup.directory / TOKEN_FILE).write_text(token := uuid.uuid4().hex)
        environment = dict.fromkeys(THREAD_VARIABLES, str(self._cpus))
        if not self._gpus:
            environment[VISIBLE] = ''
        elif self._gpus > 1:
            environment['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'
        return Brief(payload, self.setup.directory, token, os.getcwd(), environment)

    def _resources_of(self, share: Share) -> dict[str, float]:
        return {'CPU': self._cpus, **({'GPU': share.gpus} if share.gpus else {})}

    def _ticket(self, job: Job, alone: bool = False) -> Ticket:
        demand = Demand(job.reserved, self._gpus, alone)
        most = self.setup.resources.max_trial_number_per_gpu
        return Ticket(job, demand, share_for(demand, self._sizes, most, self._blind_per_gpu) if self._gpus else Share())

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(self._ticket(job))
            self.look_again()

    def answer(self, trial_id: int, stop: bool) -> None:
        with self._lock:
            for member in self._members:
                if member.ticket and member.ticket.job.id == trial_id:
                    member.answers.put(stop)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for member in list(self._members):
                self._retire(member)
        with self._resources:
            for member in self._leaving:
                member.thread.join()

    def look_again(self) -> None:
        """Give each waiting job, oldest first, an idle actor, or else see that one is on its way."""
        with self._lock:
            spare = [member for member in self._members if member.ticket is None]
            short = False
            for ticket in () if self._closed else list(self._waiting):
                suitable = [member for member in spare if member.share.suits(ticket.share)]
                if suitable:
                    spare.remove(member := max(suitable, key=lambda each: (each.ready, each.placed, -each.share.gpus)))
                else:
                    if len(self._members) >= self.capacity:
                        spare.remove(unwanted := min(spare, key=lambda each: each.placed))
                        self._retire(unwanted)
                    member = self._hire(ticket.share)
                if member.ready:
                    self._waiting.remove(ticket)
                    member.assign(ticket)
                elif not member.placed:
                    short = True
                    if time.monotonic() - ticket.since > _PATIENCE_SECONDS and self._holds_the_line(ticket):
                        break
            for member in spare if short and self._gpus else ():  # their shares may be what the cluster lacks
                self._retire(member)

    def _holds_the_line(self, ticket: Ticket) -> bool:
        """Say what a job has long been waiting for. Returns whether later ones, which could starve it, must wait."""
        wanted = describe(resources := self._resources_of(ticket.share))
        if (kind := 'whole' if ticket.share.gpus >= 1 else 'part') not in self._said:
            self._said.add(kind)
            available = ray.available_resources()
            free = describe({name: available.get(name, 0) for name in resources})
            self.emit(
                Notice(f'Trial {ticket.job.id} is waiting for a Ray actor with {wanted}. The cluster has {free} free.')
            )
        differs = any(not other.share.suits(ticket.share) for other in self._waiting)
        return differs and any(member.ticket for member in self._members)

    def _hire(self, share: Share) -> ActorHandle:
        create = self._actor_class.options(num_cpus=self._cpus, **share.options()).remote
        self._members.append(member := ActorHandle(self, create, self._brief, share))
        return member

    def _retire(self, member: ActorHandle) -> None:
        self._members.remove(member)
        self._leaving = [*(each for each in self._leaving if each.thread.is_alive()), member]
        member.retire()

    def finished(self, member: ActorHandle, outcome: Outcome, killed: bool) -> None:
        """Take a job's outcome, or queue the job again if that says nothing about its candidate."""
        with self._lock:
            ticket, member.ticket = member.ticket, None
            assert ticket is not None
            self._failed_starts = 0
            if killed:
                self._again(ticket, outcome)
            elif outcome.out_of_memory and 0 < member.share.gpus < 1 and not ticket.demand.alone:
                self.emit(Notice(f'Trial {ticket.job.id} ran out of memory on a shared GPU. It will run again alone.'))
                self._waiting.insert(0, self._ticket(ticket.job, alone=True))
            else:
                self.emit(Finished(ticket.job.id, outcome))
            self.look_again()

    def lost(self, member: ActorHandle, cause: str) -> None:
        """Forget an actor that is gone, and queue its job again."""
        with self._lock:
            if member not in self._members:
                return
            self._retire(member)
            if member.ticket is not None:
                self._again(member.ticket, Outcome('failed', error=f'Its Ray actor was lost: {cause}'))
            else:
                self._failed_starts += 1
            if self._failed_starts >= _MOST_FAILED_STARTS * self.capacity:
                self._closed = True
                self.emit(Broken(WorkerError(f'No worker could be started on the Ray cluster. {cause}')))
            self.look_again()

    def _again(self, ticket: Ticket, failure: Outcome) -> None:
        ticket.losses, ticket.since = ticket.losses + 1, time.monotonic()
        if ticket.losses < _MOST_LOSSES:
            self.emit(Notice(f'Trial {ticket.job.id} lost its worker or its node. It will run again.'))
            self._waiting.insert(0, ticket)
        else:
            error = f'It lost its worker {ticket.losses} times. {failure.error}'
            self.emit(Finished(ticket.job.id, dataclasses.replace(failure, error=error)))
