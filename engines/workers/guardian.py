"""The start of a worker: it splits off a small parent that ends the worker and all its descendants with the driver.

The driver holds the only writing end of a pipe, the lifeline. However the driver dies, the pipe closes.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
SIGNALLED = 128
"""The guardian's exit code is the worker's, or this plus the signal that killed the worker."""


def main(channel: int, lifeline: int) -> NoReturn:
    """Fork, and serve the driver on the socket `channel` from the child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # descendants that lose their parent come to us, even from another session
    if worker := os.fork():
        os.close(channel)
        _guard(worker, lifeline)
    os.close(lifeline)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    from .worker import serve

    serve(channel)


def _prctl(option: int, value: int) -> None:
    if sys.platform == 'linux':
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _guard(worker: int, lifeline: int) -> NoReturn:
    """Wait for the worker to end, or kill it when the lifeline closes. Then end all that it started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        os.read(lifeline, 1)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    ended, status = os.wait()
    while ended != worker:  # an orphan that came to us
        ended, status = os.wait()
    _kill_descendants()
    code = os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else SIGNALLED - code)


def _kill_descendants() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            os.waitpid(-1, os.WNOHANG)  # usually raises, which saves the import
            import psutil

            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()
