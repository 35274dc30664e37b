"""One driver per run."""

from __future__ import annotations

import errno
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

_FILE = 'driver.lock'

# The system drops a POSIX lock when its process dies, also over NFS, but equally when that process closes any
# descriptor of the file. So a file that this process holds is never opened again.
_held: set[tuple[int, int]] = set()
_turn = threading.Lock()
_TAKEN = (errno.EACCES, errno.EAGAIN)


def _identity(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Busy(Exception):
    """Another driver has the run. The message says which."""


class DriverLock:
    """Held from construction until `release`, or until the process ends."""

    def __init__(self, directory: Path) -> None:
        file = directory / _FILE
        with _turn:
            if _identity(file) in _held:
                raise Busy('this process')
            self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                os.lockf(self._descriptor, os.F_TLOCK, 0)
            except OSError as error:
                if error.errno in _TAKEN:  # any other error means a file system without locks
                    holder = os.read(self._descriptor, 200).decode(errors='replace').strip()
                    os.close(self._descriptor)
                    raise Busy(holder or 'another process') from None
            status = os.fstat(self._descriptor)
            self._identity = status.st_dev, status.st_ino
            _held.add(self._identity)
        with suppress(OSError):
            os.pwrite(self._descriptor, f'process {os.getpid()} on {socket.gethostname()}'.ljust(200).encode(), 0)

    def release(self) -> None:
        """Let another driver in."""
        with _turn:
            _held.discard(self._identity)
            os.close(self._descriptor)


def is_live(directory: Path) -> bool:
    """Whether a driver is running the search in `directory`."""
    file = directory / _FILE
    with _turn:
        if _identity(file) in _held:
            return True
        try:
            with file.open('rb') as opened:
                os.lockf(opened.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _TAKEN and os.access(file, os.R_OK)
    return False
