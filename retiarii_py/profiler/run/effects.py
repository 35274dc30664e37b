"""A run's other effects on its process: what it prints and logs, and the threads that it starts."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from ..._util.calls import Function
from ..._util.state import Patch, patched
from .device import HostOnlyMode
from .recorder import RunRecorder
from .scope import Scope

_PREFETCHER = 'another thread moves data to the GPU. Only the batch in use is counted, and none that it holds ready'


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


def thread_patch(recorder: RunRecorder) -> Patch:
    """Threads that the run starts are kept from files and the GPU too, but not recorded."""

    def on_transfer() -> None:
        recorder.moves_inputs = True
        recorder.note(_PREFETCHER)

    def start(original: Function, thread: threading.Thread) -> None:
        run = thread.run

        def run_on_host() -> None:
            with HostOnlyMode(on_transfer):
                run()

        recorder.scope.include(thread)
        vars(thread)['run'] = run_on_host
        thread.daemon = True  # the run may be left while a prefetcher waits for it
        original(thread)

    return recorder.scope.wrap(threading.Thread, 'start', start, all_threads=True)
