"""Trials in the caller's process, one at a time, where a debugger can follow them."""

from __future__ import annotations

import copy
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

from .._util.state import preserved_random_state
from .._util.switches import preserved_globals
from ..errors import StoreError
from ..mutators import SearchSpace
from .base import Emit, Engine, Finished, Intermediate, Job, Notice, Setup, Started, timed_out
from .execution import Abandoned, release_gpu_memory, run_trial, running_trial

turn = threading.RLock()  # a trial owns the process's seeds and streams, so searches in other threads wait
_HAS_ALARM = hasattr(signal, 'SIGALRM')


class TimeUp(Abandoned):
    """Raised by `alarm`."""


class _Tee:
    """A stream that also writes to the trial's log, for as long as that is open."""

    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream = stream
        self._log = log

    def write(self, text: str) -> int:
        if not self._log.closed:
            self._log.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class InlineEngine(Engine):
    """Runs each job inside `submit`."""

    in_process = True

    def __init__(self, setup: Setup, emit: Emit) -> None:
        super().__init__(setup, emit)
        self.capacity = 1
        self._stop = False
        self._in_trial = False
        self._has_warned = False
        self._loop_error: Exception | None = None

    def submit(self, job: Job) -> None:
        job.directory.mkdir(parents=True, exist_ok=True)
        if job.timeout is not None and not _HAS_ALARM and not self._has_warned:
            self._has_warned = True
            self.emit(Notice('On this system, a time limit cannot end an inline trial that is under way.'))
        self.emit(Started(job.id))
        try:
            with turn, _logged(job), preserved_random_state(), preserved_globals(), alarm(job.timeout):
                self._stop = False
                self._in_trial = True
                trial = running_trial(self.setup.space, job, functools.partial(self._report, job))
                outcome = run_trial(_with_fresh_evaluator(self.setup.space), job, trial)
        except TimeUp:
            outcome = timed_out(job)
        except Abandoned:
            if self._loop_error:
                raise self._loop_error from None
            return
        finally:
            self._in_trial = False
        release_gpu_memory()
        if outcome.store_error:
            raise StoreError(outcome.store_error)
        self.emit(Finished(job.id, outcome))

    def _report(self, job: Job, value: float) -> bool:
        """The loop handles the event, and calls `answer`, before `emit` returns."""
        try:
            self.emit(Intermediate(job.id, value))
        except Exception as error:  # the run's fault, which must not pass for the trial's
            self._loop_error = error
            raise Abandoned from None
        return self._stop

    def answer(self, trial_id: int, stop: bool) -> None:
        self._stop = stop

    def interrupt(self) -> None:
        if self._in_trial:
            raise Abandoned


def _with_fresh_evaluator(space: SearchSpace) -> SearchSpace:
    """A copy of `space`, so that what a trial does to its evaluator does not reach the next."""
    space = copy.copy(space)
    try:
        space.evaluator = copy.deepcopy(space.evaluator)
    except (TypeError, RuntimeError, copy.Error):  # it holds a lock or an open file, which only this engine can share
        space.evaluator = copy.copy(space.evaluator)
    return space


@contextmanager
def _logged(job: Job) -> Iterator[None]:
    """Copy what is printed to the trial's log."""
    with (
        open(job.log, 'a', buffering=1, encoding='utf-8', errors='backslashreplace') as log,
        redirect_stdout(_Tee(sys.stdout, log)),  # type: ignore[type-var]
        redirect_stderr(_Tee(sys.stderr, log)),  # type: ignore[type-var]
    ):
        yield


@contextmanager
def alarm(seconds: float | None) -> Iterator[None]:
    """Raise `TimeUp` after `seconds`. Only the main thread can be interrupted, and on Windows not even that."""
    if seconds is None or not _HAS_ALARM or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> None:
        raise TimeUp

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
