"""Where candidates are scored: in processes of their own, so that one that hangs or crashes stops nothing else."""

from __future__ import annotations

import functools
import queue
import threading
from dataclasses import dataclass
from pathlib import Path

from ..space.decision import Sample
from ..space.errors import SpaceError
from .base import Emit
from .payload import Preamble, pack
from .process import WorkerDied
from .scoring import Score, Scorer
from .slot import Slot, Task
from .worker import Worker

_SLOW_SECONDS = 2.0


@dataclass(frozen=True)
class Scored:
    """The event that answers `submit`."""

    ticket: int
    score: Score


@dataclass(frozen=True)
class Slow:
    """This candidate is taking long. Others need not wait for it."""

    ticket: int


class InlineScorers:
    """Scores inside `submit`."""

    def __init__(self, scorer: Scorer, emit: Emit) -> None:
        self.scorer, self._emit = scorer, emit

    def submit(self, ticket: int, sample: Sample) -> None:
        """Score `sample`, and emit `Scored`."""
        self._emit(Scored(ticket, self.scorer.score(sample)))

    def close(self) -> None:
        """End all scoring."""


class ScorerProcesses(InlineScorers):
    """One process does for a whole run. While all are slow, another starts, up to `most`."""

    def __init__(self, scorer: Scorer, emit: Emit, directory: Path, most: int, timeout: float) -> None:
        super().__init__(scorer, emit)
        self._most, self._timeout = most, timeout
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        payload = Preamble.of_this_process(), pack(_WarmedUp(scorer))
        self._new_slot = functools.partial(Slot, directory, {'OMP_NUM_THREADS': '1'}, payload, self._tasks, emit)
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
        Slot.close_all(self._slots)

    def _run(self, ticket: int, sample: Sample, slot: Slot) -> None:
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
            score = Score(refusal=f'Timed out: scoring it ran past max_scoring_duration ({self._timeout:g} s).')
        except WorkerDied as death:
            if slot.closing.wait(_SLOW_SECONDS):  # the signal that ended the process may be on its way to the driver
                return
            score = Score(refusal=f'{worker.last_output()}\nScoring it crashed. {death}'.lstrip())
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
    """Unpickles as the scorer, once the profiler's imports are done: they must not count as a candidate's time."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def __reduce__(self) -> tuple[object, ...]:
        return _warm_up, (self._scorer,)


def _warm_up(scorer: Scorer) -> Scorer:
    import torch

    from ..profiler import profile

    profile(torch.nn.Linear(1, 1), torch.empty(1, 1))
    return scorer


def _score(worker: Worker, sample: Sample) -> Score | SpaceError:
    try:
        return worker.shared.score(sample)
    except SpaceError as error:
        return error
