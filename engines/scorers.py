"""Where candidates are scored: in processes of their own, so that one that hangs or crashes stops nothing else."""

from __future__ import annotations

import functools
import queue
import signal
import threading
from pathlib import Path

from .._util.state import preserved_random_state
from ..cost.scorer import Scorer
from ..cost.verdict import Verdict
from ..errors import SpaceError
from ..space.decision import Sample
from .base import Emit, Scored, Slow
from .gpu.cards import VISIBLE
from .inline import TimeUp, alarm
from .workers.lifeline import WorkerDied
from .workers.payload import Payload, pack_for_worker
from .workers.process import WorkerProcess
from .workers.template import Template
from .workers.thread import Task, WorkerThread
from .workers.worker import Worker

ONE_THREAD = {'OMP_NUM_THREADS': '1'}
NO_GPU = {VISIBLE: ''}
"""Even an optimizer's step on weightless tensors would take a CUDA context, where trials have their memory planned."""

_SLOW_SECONDS = 2.0
_ATTEMPTS = 2


class InlineScorers:
    """Scores inside `submit`, for at most `timeout` seconds a candidate."""

    def __init__(self, scorer: Scorer, emit: Emit, timeout: float | None = None) -> None:
        self.scorer = scorer
        self._emit = emit
        self._timeout = timeout

    def submit(self, ticket: int, sample: Sample) -> None:
        """Score `sample`, and emit `Scored` with the same `ticket`."""
        if self._timeout is not None and self.scorer.profiles:
            _warm_up()
        try:
            with alarm(self._timeout):
                verdict = self.scorer.score(sample)
        except TimeUp:
            verdict = self._timed_out()
        self._emit(Scored(ticket, verdict))

    def _timed_out(self) -> Verdict:
        return self.scorer.unknown(f'Timed out: scoring it ran past max_scoring_duration ({self._timeout:g} s).')

    def close(self) -> None:
        """End all scoring."""


class ScorerProcesses(InlineScorers):
    """Scores in worker processes. One does for a whole run, but while all are slow, another starts.

    Args:
        scorer: What each process gets a copy of.
        emit: Takes `Scored` and `Slow`, from any thread.
        directory: The run's folder, for the processes' log.
        max_processes: How many there may be.
        timeout: The seconds after which a candidate's cost counts as unknown, and its process is replaced.
        template: One that has loaded the scorer's space, if the engine has one here.
    """

    _timeout: float

    def __init__(
        self, scorer: Scorer, emit: Emit, directory: Path, max_processes: int, timeout: float, template: Template | None
    ) -> None:
        super().__init__(scorer, emit, timeout)
        self._max_processes = max_processes
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._uses_gpu = any(device.startswith('cuda') for device in scorer.timed_devices)
        environment = ONE_THREAD if self._uses_gpu else ONE_THREAD | NO_GPU
        packed = pack_for_worker(_WarmedUp(scorer), known=scorer.space)
        if template is None or self._uses_gpu:  # the engine's sees only a trial's GPUs
            template = Template(Payload.of(scorer.space), directory, environment)
        else:
            template.hold()
        self._template = template
        self._new_thread = functools.partial(WorkerThread, template, environment, self._tasks, emit, packed=packed)
        self._threads = [self._new_thread()]
        self._slow_tickets: set[int] = set()
        self._lock = threading.Lock()

    def submit(self, ticket: int, sample: Sample) -> None:
        self._tasks.put(functools.partial(self._run, ticket, sample))

    def lend(self, task: Task) -> None:
        """Run other work in a scorer's warm process."""
        self._tasks.put(task)

    def close(self) -> None:
        with self._lock:
            self._max_processes = 0  # so that none starts while the others close
        WorkerThread.close_all(self._threads)
        self._template.close()

    def _run(self, ticket: int, sample: Sample, thread: WorkerThread) -> None:
        try:
            verdict = self._verdict(ticket, sample, thread)
        finally:
            self._slow_tickets.discard(ticket)
        if self._uses_gpu:  # its CUDA context must be gone before trials go on
            thread.discard()
        if isinstance(verdict, SpaceError):
            raise verdict
        if verdict is not None:
            self._emit(Scored(ticket, verdict))

    def _verdict(self, ticket: int, sample: Sample, thread: WorkerThread) -> Verdict | SpaceError | None:
        """Score `sample`, and once more if the process dies meanwhile. `None` if the run is ending."""
        for _ in range(_ATTEMPTS):
            worker = thread.worker()
            worker.request(_score, sample)
            try:
                return self._wait_for(ticket, worker)
            except TimeoutError:
                thread.discard()
                return self._timed_out()
            except WorkerDied as death:
                # A scheduler's signal to all processes may still be on its way to the driver.
                if thread.closing.wait(_SLOW_SECONDS if death.signal_number == signal.SIGTERM else 0):
                    return None
                reason = f'{self._template.last_output()}\nScoring it crashed twice. {death}'
        return self.scorer.unknown(reason.lstrip())

    def _wait_for(self, ticket: int, worker: WorkerProcess) -> Verdict | SpaceError:
        try:
            return worker.receive(min(_SLOW_SECONDS, self._timeout))
        except TimeoutError:
            self._mark_slow(ticket)
        return worker.receive(self._timeout - _SLOW_SECONDS)

    def _mark_slow(self, ticket: int) -> None:
        with self._lock:
            self._slow_tickets.add(ticket)
            all_are_slow = len(self._slow_tickets) == len(self._threads)
            if all_are_slow and len(self._threads) < self._max_processes:
                self._threads.append(self._new_thread())
        self._emit(Slow(ticket))


class _WarmedUp:
    """Unpickles as the scorer, in a process that is warmed up."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def __reduce__(self) -> tuple[object, ...]:
        return _once_warm, (self._scorer,)


def _once_warm(scorer: Scorer) -> Scorer:
    if scorer.profiles:
        _warm_up()
    return scorer


@functools.cache
def _warm_up() -> None:
    """Do the profiler's imports, which must not count as a candidate's time."""
    import torch

    from ..profiler import profile

    with preserved_random_state():
        profile(torch.nn.Linear(1, 1), torch.empty(1, 1))


def _score(worker: Worker, sample: Sample) -> Verdict | SpaceError:
    """The request that a scoring process answers. A fault of the whole space is for the driver to raise."""
    try:
        return worker.shared.score(sample)
    except SpaceError as error:
        return error
