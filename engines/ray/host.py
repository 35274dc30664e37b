"""Inside a Ray actor: the same template and workers that a local search uses, and the folder of its trial.

The actor runs none of the user's code, so it outlives a trial's crash and can say what happened.
"""

from __future__ import annotations

import dataclasses
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...errors import WorkerError
from ...trial import TrialDetails
from ..base import Intermediate, Job, Outcome
from ..gpu.cards import VISIBLE
from ..workers.attempt import Attempt
from ..workers.lifeline import WorkerDied
from ..workers.process import WorkerProcess
from ..workers.template import Template
from .folders import Piece, Sender, receive
from .shipping import install

if TYPE_CHECKING:
    import ray

TOKEN_FILE = 'ray.token'

_REPLY_SECONDS = 0.5
_SYNC_SECONDS = 1.0
_MOST_POINTS = 1000
# Removes a folder when its input closes, as that does however the actor ends.
_JANITOR = 'exec 3<&0; (cat <&3; sleep 1; rm -rf "$0") >/dev/null 2>&1 &'
# Ray kills the direct children of an actor that exits. The guardian must outlive that, to end the trial's processes.
_SHIELD = ('sh', '-c', '"$@"; exit $?', 'sh')


@dataclass(frozen=True)
class HostSetup:
    """What every actor of a run is told."""

    payload: ray.ObjectRef
    """The object store's reference to the `Payload` and the user's modules."""
    directory: Path
    token: str
    """What `TOKEN_FILE` holds. A node that reads it there shares the run's file system."""
    working_directory: str
    environment: dict[str, str]
    reuse_workers: bool


class HostFacts(NamedTuple):
    """What the driver learns of an actor whose worker is ready."""

    details: TrialDetails
    """Those of each trial that runs there."""
    shares_files: bool
    """Whether it sees the run's folder. If not, trials' files are mirrored."""
    notices: list[str]
    """What the user should read, and has not been told yet."""


@dataclass
class Update:
    """What has happened to the trial since the last update."""

    points: list[Intermediate] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    outcome: Outcome | None = None
    killed: bool = False
    """Whether a signal from outside ended the worker."""


class Host:
    """Runs one job at a time for the driver, which calls `begin` and then `update` until it has the outcome."""

    def __init__(self, setup: HostSetup) -> None:
        self._setup = setup
        self._scratch = Path(tempfile.mkdtemp(prefix='retiarii-'))
        self._janitor = subprocess.Popen(
            ['sh', '-c', _JANITOR, self._scratch], stdin=subprocess.PIPE, start_new_session=True
        )
        self._shares_files = _can_write_to_run(setup)
        os.chdir(setup.working_directory if os.path.isdir(setup.working_directory) else self._scratch)
        self._worker: WorkerProcess | None = None
        self._spare: WorkerProcess | None = None
        self._template: Template | None = None
        self._notices: list[str] = []
        self._updates: Iterator[Update] = iter(())

    def prepare(self) -> HostFacts:
        """Have a worker ready."""
        import ray

        if self._worker is None or not self._worker.is_alive():
            self._start_worker()
        context = ray.get_runtime_context()
        details: TrialDetails = {'node': socket.gethostname(), 'node_id': context.get_node_id()}
        if gpus := context.get_accelerator_ids().get('GPU'):
            details['gpus'] = [int(gpu) if gpu.isdigit() else gpu for gpu in gpus]
        notices = self._notices.copy()
        self._notices.clear()
        return HostFacts(details, self._shares_files, notices)

    def _start_worker(self) -> None:
        self._discard()
        template = self._template or self._start_template()
        self._template = template
        spare = self._spare
        self._spare = None
        try:
            self._worker = spare or template.fork({})
            self._worker.load()
        except WorkerDied as death:
            raise ChildProcessError(f'{death}\n{template.last_output()}') from None
        except WorkerError as error:
            raise WorkerError(f'{error}\nThis was on the Ray node {socket.gethostname()}.') from None
        if not self._setup.reuse_workers:
            self._spare = template.fork_spare({})

    def _start_template(self) -> Template:
        import ray

        payload, modules = ray.get(self._setup.payload)
        path = install(modules, self._scratch / 'modules')
        logs = self._setup.directory if self._shares_files else self._scratch
        return Template(payload, logs, self._setup.environment, self._notices.append, path, _SHIELD)

    def _folder(self, trial_id: int) -> Path:
        return self._scratch / 'trials' / str(trial_id)

    def receive_files(self, trial_id: int, pieces: list[Piece]) -> None:
        """Receive files that an earlier attempt at a trial left."""
        receive(self._folder(trial_id), pieces)

    def begin(self, job: Job) -> Update:
        """Start `job`, and return the first update."""
        if self._worker is None or not self._worker.is_alive():
            self._start_worker()
        assert self._worker is not None
        sender = None
        if not self._shares_files:
            job = dataclasses.replace(job, directory=self._folder(job.id))
            sender = Sender(job.directory, known=True)
        self._updates = self._follow(Attempt(job, self._worker, self._setup.reuse_workers), sender)
        return next(self._updates)

    def update(self, stop: bool | None = None) -> Update:
        """The next update. `stop` answers the last point of a job that awaits answers."""
        if stop is not None and self._worker is not None:
            self._worker.send(stop)
        return next(self._updates)

    def abandon(self) -> Update:
        """Kill the worker. The remaining updates bring what the trial has written."""
        if self._worker is not None:
            self._worker.kill()
        return next(self._updates)

    def close(self) -> None:
        """End the worker and its children, and remove this actor's files."""
        self._discard()
        if self._template is not None:
            self._template.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _discard(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _follow(self, attempt: Attempt, sender: Sender | None) -> Iterator[Update]:
        synced = time.monotonic()
        while (update := _listen(attempt)).outcome is None:
            if sender and time.monotonic() - synced >= _SYNC_SECONDS:
                yield from (Update(pieces=batch) for batch in sender.batches(settled_only=True))
                synced = time.monotonic()
            yield update
        has_several_gpus = ',' in os.getenv(VISIBLE, '')  # a process that has used CUDA cannot fork the next ranks
        if update.outcome.spoils_worker or (update.outcome.used_gpu and has_several_gpus):
            update.outcome = dataclasses.replace(update.outcome, spoils_worker=True)
            attempt.worker.kill()
            self._discard()
        elif not self._setup.reuse_workers:
            self._discard()
        if sender:
            for batch in sender.batches():  # the last one travels with the outcome
                if update.pieces:
                    yield Update(pieces=update.pieces)
                update.pieces = batch
            shutil.rmtree(attempt.job.directory, ignore_errors=True)
        yield update


def _can_write_to_run(setup: HostSetup) -> bool:
    try:
        is_same_folder = (setup.directory / TOKEN_FILE).read_text() == setup.token
    except OSError:
        return False
    return is_same_folder and os.access(setup.directory, os.W_OK)


def _listen(attempt: Attempt) -> Update:
    """Wait a short while for a message, and take with it those that are already behind it."""
    update = Update()
    message = attempt.next(_REPLY_SECONDS)
    while isinstance(message, Intermediate):
        update.points.append(message)
        if attempt.job.awaits_answers or len(update.points) == _MOST_POINTS:
            return update
        message = attempt.next(0)
    update.outcome = message
    update.killed = attempt.signal_number in (signal.SIGKILL, signal.SIGTERM)
    return update
