"""The small parent of a template or a worker, which ends it and all its descendants with the driver.

The driver holds one end of a socket, the lifeline. However the driver dies, that end closes. The guardian answers on
it with the exit code of the process that it guards.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Under the sharing strategy 'file_system', this process of torch's empties /dev/shm two seconds after its last client.
_CLEANER = 'torch_shm_manag'
_CLEANER_SECONDS = 5


def split_off_guardian(channel: int, lifeline: int, spare_descendants: bool = False) -> None:
    """Fork. This returns in the child, and the parent guards it.

    Args:
        channel: The child's socket to the driver.
        lifeline: The guardian's socket to the driver.
        spare_descendants: Whether they live on after the child has died, until the lifeline closes.
    """
    adopt_orphans()
    if child := os.fork():
        os.close(channel)
        _guard(child, lifeline, spare_descendants)
    os.close(lifeline)
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Have descendants that lose their parent come to this process, even from another session. Only Linux can."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == 'linux':
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _guard(child: int, lifeline: int, spare_descendants: bool) -> NoReturn:
    """Wait for the child to end, or kill it when the lifeline closes. Then end all that it started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    has_ended = threading.Event()

    def watch() -> None:
        with suppress(OSError):
            os.read(lifeline, 1)
        if not has_ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    ended, status = os.wait()
    while ended != child:  # an orphan that came to us
        ended, status = os.wait()
    has_ended.set()
    with suppress(ProcessLookupError, PermissionError):  # where no orphan is adopted, only this finds them
        os.killpg(child, signal.SIGKILL)
    if not spare_descendants:
        _kill_descendants()
    with suppress(OSError):  # the driver is gone
        os.write(lifeline, b'%d' % os.waitstatus_to_exitcode(status))
    if spare_descendants:
        watcher.join()
        _kill_descendants()
    os._exit(0)


def _kill_descendants() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            os.waitpid(-1, os.WNOHANG)  # usually raises, which saves looking through all processes
            kill_children()


def kill_children(but: Collection[int] = ()) -> None:
    """Kill this process's children, `but` for those ids, and their descendants. Return when none is left."""
    import psutil

    while children := [child for child in psutil.Process().children() if child.pid not in but]:
        others = [child for child in children if not _is_cleaner(child)]
        doomed = others or psutil.wait_procs(children, _CLEANER_SECONDS)[1]
        for child in doomed:
            with suppress(psutil.Error):
                child.kill()
        for child in doomed:  # their own children come to us, for the next round
            with suppress(ChildProcessError):
                os.waitpid(child.pid, 0)


def _is_cleaner(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.Error):
        return process.name().startswith(_CLEANER)
    return False
