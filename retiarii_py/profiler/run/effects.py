"""A run's other effects on its process: what it prints and logs, its threads, and what it leaves to be called later."""

from __future__ import annotations

import atexit
import contextlib
import logging
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from ..._util.calls import Function
from ..._util.frames import is_installed
from ..._util.state import Patch, patched
from .device import HostOnlyMode
from .recorder import RunRecorder
from .scope import Scope

_PREFETCHER = 'another thread moves data to the GPU. Only the batch in use is counted, and none that it holds ready'
_STILL_BUSY = 'a thread of the run was still at work when the run ended. What it does from then on is not intercepted'
_THREAD_SECONDS = 5  # that the end of a run waits for its threads
_POLL_SECONDS = 0.02
_WAITING = ('wait', '_wait_for_tstate_lock', 'join', 'select', '_worker')  # Python's functions in which threads idle


class _Muted:
    """A stream that drops what the run writes. Whoever keeps it afterwards writes to the real one."""

    def __init__(self, stream: TextIO, scope: Scope, dropped: deque[str]) -> None:
        self._stream = stream
        self._dropped = dropped
        self._scope = scope

    def write(self, text: str) -> int:
        if not self._scope.applies():
            return self._stream.write(text)
        self._dropped.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def silenced(scope: Scope) -> Iterator[None]:
    """Drop the run's output and log records, whose numbers are made up, and take off the handlers that it adds."""
    with contextlib.ExitStack() as stack:

        def add_handler(original: Function, logger: logging.Logger, handler: logging.Handler) -> None:
            original(logger, handler)
            stack.callback(logger.removeHandler, handler)
            stack.callback(handler.close)

        patches = [
            (sys, 'stdout', _Muted(sys.stdout, scope, deque(maxlen=0))),
            (sys, 'stderr', _Muted(sys.stderr, scope, scope.muted_errors)),
            scope.answer(logging.Logger, 'callHandlers'),
            scope.wrap(logging.Logger, 'addHandler', add_handler),
        ]
        stack.callback(logging.root.setLevel, logging.root.level)
        stack.enter_context(patched(patches))
        yield


def exit_handler_patches(scope: Scope, undo: contextlib.ExitStack) -> list[Patch]:
    """Keep the run from leaving a handler that would save its made-up weights at exit, or on a signal."""

    def register(original: Function, function: Function, /, *args: object, **kwargs: object) -> object:
        is_for_a_library = is_installed(sys._getframe(2).f_code.co_filename)
        return original(function, *args, **kwargs) if is_for_a_library else function

    def set_handler(original: Function, signalnum: int, handler: object) -> object:
        previous = original(signalnum, handler)
        if previous is not None:  # else it was not set from Python, and cannot be put back
            undo.callback(original, signalnum, previous)
        return previous

    return [scope.wrap(atexit, 'register', register, all_threads=True), scope.wrap(signal, 'signal', set_handler)]


class Threads:
    """Threads that the run starts are kept from files and the GPU too, but not recorded."""

    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder = recorder
        self._awaited: list[threading.Thread] = []  # those that Python would wait for at its exit

    def patch(self) -> Patch:
        """The replacement for `Thread.start`."""
        return self._recorder.scope.wrap(threading.Thread, 'start', self._start, all_threads=True)

    def _start(self, original: Function, thread: threading.Thread) -> None:
        run = thread.run

        def run_on_host() -> None:
            with HostOnlyMode(self._on_transfer):
                run()

        self._recorder.scope.include(thread)
        vars(thread)['run'] = run_on_host
        if not thread.daemon:
            self._awaited.append(thread)
        thread.daemon = True  # the run may be left while a prefetcher waits for it
        original(thread)

    def _on_transfer(self) -> None:
        self._recorder.moves_inputs = True
        self._recorder.note(_PREFETCHER)

    def wait(self) -> None:
        """Let them finish their work, such as saving a checkpoint, while that still goes to the scratch folder."""
        deadline = time.monotonic() + _THREAD_SECONDS
        while any(thread.is_alive() for thread in self._awaited):
            time.sleep(_POLL_SECONDS)  # before the first look too: one that was just given work has yet to wake up
            if not any(map(_is_busy, self._awaited)):
                return
            if time.monotonic() > deadline:
                self._recorder.note(_STILL_BUSY)
                return


def _is_busy(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and not (frame.f_code.co_name in _WAITING and is_installed(frame.f_code.co_filename))
