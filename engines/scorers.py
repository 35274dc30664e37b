"""Where candidates are scored: in processes of their own, so that one that hangs or crashes stops nothing else."""

from __future__ import annotations

import functools
import queue
import threading
from pathlib import Path

from .._util.state import preserved_random_state
from ..cost.scorer import Scorer, Verdict
from ..errors import SpaceError
from ..space.decision import Sample
from .base import Emit, Scored, Slow
from .inline import TimeUp, alarm
from .workers.payload import Preamble, pack
from .workers.process import WorkerDied
from .workers.thread import Task, WorkerThread
from .workers.worker import Worker

_SLOW_SECONDS = 2.0


class InlineScorers:
    """Scores inside `submit`."""

    def __init__(self, scorer: Scorer, emit: Emit, timeout: float | None = None) -> None:
        self.scorer, self._emit, self._timeout = scorer, emit, timeout

    def submit(self, ticket: int, sample: Sample) -> None:
        """Score `sample`, and emit `Scored`."""
        if self._timeout is not None:
            _warm_up()
        try:
            with alarm(self._timeout):
                score = self.scorer.score(sample)
        except TimeUp:
            score = self._timed_out()
        self._emit(Scored(ticket, score))

    def _timed_out(self) -> Verdict:
        return Verdict(refusal=f'Timed out: scoring it ran past max_scoring_duration ({self._timeout:g} s).')

    def close(self) -> None:
        """End all scoring."""


class ScorerProcesses(InlineScorers):
    """One process does for a whole run. While all are slow, another starts, up to `most`."""

    _timeout: float

    def __init__(self, scorer: Scorer, emit: Emit, directory: Path, most: int, timeout: float) -> None:
        super().__init__(scorer, emit, timeout)
        self._most = most
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        payload = Preamble.of_this_process(), pack(_WarmedUp(scorer))
        self._new_slot = functools.partial(
            WorkerThread, directory, {'OMP_NUM_THREADS': '1'}, payload, self._tasks, emit
        )
        self._slots = [self._new_slot()]
        self._slow: set[int] = set()
        self._lock = threading.Lock()

    def submit(self, ticket: int, sample: Sample) -> None:
        self._tasks.put(functools.partial(self._run, ticket, sample))

    def lend(self, task: Task) -> None:
        """Run other work in a scorer's warm process."""
        self._tasks.put(task)

    def close(self) -> None:
        with self._lock:
            self._most = 0
        WorkerThread.close_all(self._slots)

    def _run(self, ticket: int, sample: Sample, slot: WorkerThread) -> None:
        worker = slot.worker()
        worker.request(_score, sample)
        try:
            try:
                score = worker.receive(min(_SLOW_SECONDS, self._timeout))
            except TimeoutError:
                self._set_aside(ticket)
                score = worker.receive(self._timeout - _SLOW_SECONDS)
        except TimeoutError:
            slot.discard()
            score = self._timed_out()
        except WorkerDied as death:
            if slot.closing.wait(_SLOW_SECONDS):  # the signal that ended the process may be on its way to the driver
                return
            score = Verdict(refusal=f'{worker.last_output()}\nScoring it crashed. {death}'.lstrip())
        finally:
            self._slow.discard(ticket)
        if isinstance(score, SpaceError):
            raise score
        self._emit(Scored(ticket, score))

    def _set_aside(self, ticket: int) -> None:
        with self._lock:
            self._slow.add(ticket)
            if len(self._slow) == len(self._slots) < self._most:
                self._slots.append(self._new_slot())
        self._emit(Slow(ticket))


class _WarmedUp:
    """Unpickles as the scorer, in a process that is warmed up."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def __reduce__(self) -> tuple[object, ...]:
        return _once_warm, (self._scorer,)


def _once_warm(scorer: Scorer) -> Scorer:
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
    try:
        return worker.shared.score(sample)
    except SpaceError as error:
        return error
