"""Trials in warm actors on a Ray cluster that the user has started."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import threading
import time
import uuid
from contextlib import ExitStack

from ...errors import WorkerError
from ..base import Broken, Emit, Engine, Event, Finished, Job, Notice, Outcome, Setup, Started
from ..gpu.cards import VISIBLE
from ..gpu.placement import Demand
from ..workers.payload import Payload
from ..workers.process import THREAD_VARIABLES
from ..workers.sources import local_modules
from .actor import ActorHandle, PendingJob, actor_class
from .cluster import (
    Share,
    autoscaler_limits,
    check_some_node_has,
    connected,
    describe,
    has_working_dir,
    live_nodes,
    ray,
)
from .host import TOKEN_FILE, HostSetup
from .nodes import Survey, share_for

_MOST_LOSSES = 3  # of one trial, which by then is the likely cause
_MOST_FAILED_STARTS = 5  # in a row, for each actor that the run asks for
_PATIENCE_SECONDS = 10.0
_SURVEY_SECONDS = 120.0
_LOOK_SECONDS = 5.0  # between two looks for nodes that have joined
_UNKNOWN_GPUS = (
    "The cluster's GPUs are unknown, so costs are predicted for the profiler's `gpu`, by default an L40S, and trials "
    'are not packed by them.'
)


def _gpus_in_cluster() -> float:
    return sum(node['Resources'].get('GPU', 0) for node in live_nodes())


class RayEngine(Engine):
    """Keeps up to `capacity` actors. An actor's resources are fixed, so a job gets one that suits it or a new one."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, functools.partial(self._emit_with_kind, emit))
        self._lock = threading.RLock()
        self._actors: list[ActorHandle] = []
        self._leaving: list[ActorHandle] = []
        self._waiting: list[PendingJob] = []
        self._explained: set[str] = set()
        self._failed_starts = 0
        self._closed = False
        self._survey: Survey | None = None
        self._awaits_gpus = False
        """Whether the user should hear of GPUs that join, which this run hides from its trials."""
        self._next_look = -math.inf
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
        """Settle how many GPUs a trial takes, and learn their kinds."""
        resources = self.setup.resources
        asked = self.setup.gpus_per_trial
        total = _gpus_in_cluster()
        self._gpus = min(1, int(total)) if asked is None else asked
        check_some_node_has(self._resources_of(Share(self._gpus)))
        if self._gpus:
            self._survey_gpus()
        elif asked is None:
            self._awaits_gpus = True
            if autoscaler_limits().get('GPU'):
                self._explain_hidden_gpus('The cluster has no GPU now, though its autoscaler could bring some')
        even = math.ceil(self.capacity / total) if asked is None and total else 1
        self._blind_per_gpu = resources.max_trial_number_per_gpu or even
        if resources.gpu_indices is not None or resources.use_active_gpu is False:
            self.emit(Notice('gpu_indices and use_active_gpu have no effect on Ray, which hands out its own GPUs.'))

    def _survey_gpus(self) -> None:
        self._survey = Survey(self._gpus, self.emit)
        self._survey.update(_SURVEY_SECONDS)
        faults = [gpus.fault for gpus in self._survey.nodes.values()]
        self.hardware = self._survey.hardware()
        if faults and all(faults):
            if self.setup.gpus_per_trial:
                raise WorkerError(
                    f'No node of the Ray cluster has GPUs that trials can use. {faults[0]}\n'
                    'To train on the CPU, set config.trial_gpu_number = 0.'
                )
            self._gpus = 0
            self._survey = None
            self.emit(Notice('Trials run on the CPU.'))
        elif self.hardware:
            self.largest_gpu = self.hardware.kinds[0].room
        elif self.setup.profiled:
            self.emit(Notice(_UNKNOWN_GPUS))

    def _look_for_new_nodes(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if self._survey:
            self._survey.update(timeout=0)
        elif self._awaits_gpus and _gpus_in_cluster():
            self._explain_hidden_gpus('GPUs have joined the cluster, which had none when this run began')

    def _explain_hidden_gpus(self, cause: str) -> None:
        self._awaits_gpus = False
        self.emit(Notice(f'{cause}. Trials run on the CPU: to give each a GPU, set config.trial_gpu_number = 1.'))

    def _emit_with_kind(self, emit: Emit, event: Event) -> None:
        """Add to `Started` the kind of GPU that its node has."""
        if isinstance(event, Started) and self._survey:
            gpus = self._survey.nodes.get(event.details.get('node_id', ''))
            if gpus and gpus.kind:
                event.details['gpu_kind'] = gpus.kind
        emit(event)

    def _make_host_setup(self) -> HostSetup:
        payload = ray.put((Payload.of(self.setup.space, shares_files=False), local_modules()))
        token = uuid.uuid4().hex
        (self.setup.directory / TOKEN_FILE).write_text(token)
        environment = dict.fromkeys(THREAD_VARIABLES, str(self._cpus))
        if not self._gpus:
            environment[VISIBLE] = ''
        elif self._gpus > 1:
            environment['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'
        working_directory = os.curdir if has_working_dir() else os.getcwd()
        return HostSetup(payload, self.setup.directory, token, working_directory, environment, self.setup.reuse_workers)

    def _resources_of(self, share: Share) -> dict[str, float]:
        return {'CPU': self._cpus, 'GPU': share.gpus} if share.gpus else {'CPU': self._cpus}

    def _pending(self, job: Job, alone: bool = False) -> PendingJob:
        demand = dataclasses.replace(Demand.of(job, self._gpus), alone=alone)
        return PendingJob(job, demand, self._share_for(demand))

    def _share_for(self, demand: Demand) -> Share:
        if self._survey is None:
            return Share()
        if self.hardware is None:  # its cost is for a GPU that the cluster may not have
            demand = dataclasses.replace(demand, reserved=None)
        most_per_gpu = self.setup.resources.max_trial_number_per_gpu
        return share_for(demand, self._survey.nodes, most_per_gpu, self._blind_per_gpu)

    def submit(self, job: Job) -> None:
        with self._lock:
            self._look_for_new_nodes()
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
