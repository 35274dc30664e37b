"""One driver per run."""

from __future__ import annotations

import errno
import os
import socket
import sqlite3
import threading
from contextlib import closing, suppress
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


class _PosixLock:
    """A lock on the whole file, which also says who holds it."""

    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(self._descriptor, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in _TAKEN:  # any other error means a file system without locks, which the store reports
                holder = os.read(self._descriptor, 200).decode(errors='replace').strip()
                self.close()
                raise Busy(holder or 'another process') from None
        with suppress(OSError):
            os.pwrite(self._descriptor, f'process {os.getpid()} on {socket.gethostname()}'.ljust(200).encode(), 0)

    def close(self) -> None:
        os.close(self._descriptor)

    @staticmethod
    def is_taken(file: Path) -> bool:
        try:
            with file.open('rb') as opened:
                os.lockf(opened.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _TAKEN and os.access(file, os.R_OK)
        return False


class _SqliteLock:
    """An open transaction on the file as an empty database. SQLite knows how to lock on every system."""

    def __init__(self, file: Path) -> None:
        file.write_bytes(b'')  # a run that came from a POSIX system names its last holder here
        # The wait is for a reader that is just asking `is_taken`.
        self._db = sqlite3.connect(file, timeout=1, isolation_level=None, check_same_thread=False)
        try:
            self._db.executescript('PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE')
        except sqlite3.Error as error:
            self.close()
            if 'locked' in str(error):
                raise Busy('another process') from None
            raise

    def close(self) -> None:
        self._db.close()

    @staticmethod
    def is_taken(file: Path) -> bool:
        try:
            with closing(sqlite3.connect(f'{file.absolute().as_uri()}?mode=ro', uri=True, timeout=0)) as db:
                db.execute('PRAGMA schema_version')
        except sqlite3.Error as error:
            return 'locked' in str(error)
        return False


_FileLock: type[_PosixLock | _SqliteLock] = _PosixLock if hasattr(os, 'lockf') else _SqliteLock


class DriverLock:
    """Held from construction until `release`, or until the process ends."""

    def __init__(self, directory: Path) -> None:
        file = directory / _FILE
        with _turn:
            if _identity(file) in _held:
                raise Busy('this process')
            self._lock = _FileLock(file)
            self._identity = _identity(file)
            if self._identity is not None:
                _held.add(self._identity)

    def release(self) -> None:
        """Let another driver in."""
        with _turn:
            _held.discard(self._identity)
            self._lock.close()


def is_live(directory: Path) -> bool:
    """Whether a driver is running the search in `directory`."""
    file = directory / _FILE
    with _turn:
        return _identity(file) in _held or _FileLock.is_taken(file)
