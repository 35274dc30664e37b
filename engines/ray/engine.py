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
from .actor import ActorHandle, PendingJob, actor_class
from .cluster import Share, check_some_node_has, connected, describe, gpu_sizes, live_nodes, ray, share_for
from .host import TOKEN_FILE, HostSetup
from .shipping import local_modules

_MOST_LOSSES = 3  # of one trial, which by then is the likely cause
_MOST_FAILED_STARTS = 5  # in a row, for each actor that the run asks for
_PATIENCE_SECONDS = 10.0


class RayEngine(Engine):
    """Keeps up to `capacity` actors. An actor's resources are fixed, so a job gets one that suits it or a new one."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        self._lock = threading.RLock()
        self._actors: list[ActorHandle] = []
        self._leaving: list[ActorHandle] = []
        self._waiting: list[PendingJob] = []
        self._explained: set[str] = set()
        self._failed_starts = 0
        self._closed = False
        self._cpus = setup.resources.trial_cpu_number
        with ExitStack() as cleanup:
            cleanup.enter_context(connected(setup.resources.address))
            self._survey_cluster()
            self._host_setup = self._make_host_setup()
            self._actor_class = actor_class()
            cleanup.callback((setup.directory / TOKEN_FILE).unlink, missing_ok=True)
            self._cleanup = cleanup.pop_all()
        with self._lock:
            if not self._gpus:  # with GPUs, the shares wait for the costs
                for _ in range(self.capacity):
                    self._start_actor(Share())

    def _survey_cluster(self) -> None:
        """Settle how many GPUs a trial takes, and learn their sizes."""
        resources = self.setup.resources
        asked = self.setup.gpus_per_trial
        total = sum(node['Resources'].get('GPU', 0) for node in live_nodes())
        self._gpus = min(1, int(total)) if asked is None else asked
        check_some_node_has(self._resources_of(Share(self._gpus)))
        self._sizes = gpu_sizes() if self._gpus else {}
        if self._sizes:
            self.largest_gpu = max(self._sizes.values()) - CONTEXT_BYTES
        elif self._gpus == 1 and self.setup.profiled:
            self.emit(Notice("The memory of the cluster's GPUs is unknown, so trials are not packed by their cost."))
        even = math.ceil(self.capacity / total) if asked is None and total else 1
        self._blind_per_gpu = resources.max_trial_number_per_gpu or even
        if resources.gpu_indices is not None or resources.use_active_gpu is False:
            self.emit(Notice('gpu_indices and use_active_gpu have no effect on Ray, which hands out its own GPUs.'))

    def _make_host_setup(self) -> HostSetup:
        import numpy

        packed = numpy.frombuffer(pack(self.setup.space), numpy.uint8)  # an array is read from the store in place
        payload = ray.put((Preamble.of_this_process(), local_modules(), packed))
        token = uuid.uuid4().hex
        (self.setup.directory / TOKEN_FILE).write_text(token)
        environment = dict.fromkeys(THREAD_VARIABLES, str(self._cpus))
        if not self._gpus:
            environment[VISIBLE] = ''
        elif self._gpus > 1:
            environment['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'
        return HostSetup(payload, self.setup.directory, token, os.getcwd(), environment)

    def _resources_of(self, share: Share) -> dict[str, float]:
        return {'CPU': self._cpus, 'GPU': share.gpus} if share.gpus else {'CPU': self._cpus}

    def _pending(self, job: Job, alone: bool = False) -> PendingJob:
        demand = Demand(job.reserved, self._gpus, alone)
        if not self._gpus:
            return PendingJob(job, demand, Share())
        most_per_gpu = self.setup.resources.max_trial_number_per_gpu
        return PendingJob(job, demand, share_for(demand, self._sizes, most_per_gpu, self._blind_per_gpu))

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(self._pending(job))
            self.dispatch()

    def answer(self, trial_id: int, stop: bool) -> None:
        with self._lock:
            for actor in self._actors:
                if actor.pending and actor.pending.job.id == trial_id:
                    actor.answers.put(stop)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for actor in list(self._actors):
                self._retire(actor)
        with self._cleanup:
            for actor in self._leaving:
                actor.thread.join()

    def dispatch(self) -> None:
        """Give each waiting job, oldest first, an idle actor, or else see that one is on its way."""
        with self._lock:
            if self._closed:
                return
            spare = [actor for actor in self._actors if actor.pending is None]
            cluster_is_full = False
            for pending in list(self._waiting):
                actor = self._claim_actor(pending.share, spare)
                if actor.ready:
                    self._waiting.remove(pending)
                    actor.assign(pending)
                elif not actor.placed:
                    cluster_is_full = True
                    if time.monotonic() - pending.since > _PATIENCE_SECONDS:
                        self._explain_wait(pending)
                        if self._could_starve(pending):
                            break
            if cluster_is_full and self._gpus:  # the shares of idle actors may be what it lacks
                for actor in spare:
                    self._retire(actor)

    def _claim_actor(self, share: Share, spare: list[ActorHandle]) -> ActorHandle:
        """Take a suitable actor out of `spare`, or start one, which at capacity replaces one of those."""
        suitable = [actor for actor in spare if actor.share.suits(share)]
        if suitable:
            actor = max(suitable, key=lambda each: (each.ready, each.placed, -each.share.gpus))
            spare.remove(actor)
            return actor
        if len(self._actors) >= self.capacity:
            unwanted = min(spare, key=lambda each: each.placed)
            spare.remove(unwanted)
            self._retire(unwanted)
        return self._start_actor(share)

    def _explain_wait(self, pending: PendingJob) -> None:
        """Say what a job has long been waiting for: once for whole GPUs, and once for anything less."""
        kind = 'whole' if pending.share.gpus >= 1 else 'part'
        if kind in self._explained:
            return
        self._explained.add(kind)
        resources = self._resources_of(pending.share)
        available = ray.available_resources()
        wanted = describe(resources)
        free = describe({name: available.get(name, 0) for name in resources})
        self.emit(
            Notice(f'Trial {pending.job.id} is waiting for a Ray actor with {wanted}. The cluster has {free} free.')
        )

    def _could_starve(self, pending: PendingJob) -> bool:
        """Whether jobs with other shares could keep taking the room that running trials are about to leave."""
        others_differ = any(not other.share.suits(pending.share) for other in self._waiting)
        return others_differ and any(actor.pending for actor in self._actors)

    def _start_actor(self, share: Share) -> ActorHandle:
        create = self._actor_class.options(num_cpus=self._cpus, **share.options()).remote
        actor = ActorHandle(self, create, self._host_setup, share)
        self._actors.append(actor)
        return actor

    def _retire(self, actor: ActorHandle) -> None:
        self._actors.remove(actor)
        self._leaving = [*(each for each in self._leaving if each.thread.is_alive()), actor]
        actor.retire()

    def finished(self, actor: ActorHandle, outcome: Outcome, killed: bool) -> None:
        """Take a job's outcome, or queue the job again if that says nothing about its candidate."""
        with self._lock:
            pending = actor.pending
            actor.pending = None
            assert pending is not None
            self._failed_starts = 0
            if killed:
                self._retry(pending, outcome)
            elif outcome.out_of_memory and 0 < actor.share.gpus < 1 and not pending.demand.alone:
                self.emit(Notice(f'Trial {pending.job.id} ran out of memory on a shared GPU. It will run again alone.'))
                self._waiting.insert(0, self._pending(pending.job, alone=True))
            else:
                self.emit(Finished(pending.job.id, outcome))
            self.dispatch()

    def lost(self, actor: ActorHandle, cause: str) -> None:
        """Forget an actor that is gone, and queue its job again."""
        with self._lock:
            if actor not in self._actors:
                return
            self._retire(actor)
            if actor.pending is not None:
                self._retry(actor.pending, Outcome('failed', error=f'Its Ray actor was lost: {cause}'))
            else:
                self._failed_starts += 1
            if self._failed_starts >= _MOST_FAILED_STARTS * self.capacity:
                self._closed = True
                self.emit(Broken(WorkerError(f'No worker could be started on the Ray cluster. {cause}')))
            self.dispatch()

    def _retry(self, pending: PendingJob, failure: Outcome) -> None:
        pending.losses += 1
        pending.since = time.monotonic()
        if pending.losses < _MOST_LOSSES:
            self.emit(Notice(f'Trial {pending.job.id} lost its worker or its node. It will run again.'))
            self._waiting.insert(0, pending)
        else:
            error = f'It lost its worker {pending.losses} times. {failure.error}'
            self.emit(Finished(pending.job.id, dataclasses.replace(failure, error=error)))
