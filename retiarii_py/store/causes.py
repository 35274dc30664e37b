"""What is really wrong with a run's folder. SQLite says "disk I/O error" or "readonly database" for nearly anything."""

from __future__ import annotations

import errno
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

from .schema import STORE_FILE

MAKE_ROOM = 'Is the disk full? Finished trials are kept: make room, then resume.'

_FULL_DISK_BYTES = 64 * 1024
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


def is_locked(error: Exception) -> bool:
    """Whether SQLite gave up waiting for another program. Only from Python 3.11 does the error have a code."""
    return isinstance(error, sqlite3.OperationalError) and 'is locked' in str(error)


def fault_of_run(directory: Path) -> str | None:
    """Why the run in `directory` cannot be written and what to do about it, or `None` if nothing seems wrong."""
    file = directory / STORE_FILE
    if not file.exists():
        return (
            f'{file} is gone: it or its folder was deleted or renamed during the search. If the folder was renamed, '
            'it has the results so far: resume it under its new name.'
        )
    if not os.access(file, os.W_OK):
        return f'{file} is read-only. Make it writable, or copy the run to where it is, then resume.'
    return fault_of_folder(directory)


def fault_of_folder(directory: Path) -> str | None:
    """Why no store can be written in the existing `directory`, or `None`."""
    usage = shutil.disk_usage(directory)
    if usage.total and usage.free < _FULL_DISK_BYTES:  # some file systems give no sizes, only zeros
        return f'{directory} has no room left. {MAKE_ROOM}'
    try:
        _try_file(directory)
    except OSError as error:
        if error.errno in _READ_ONLY:
            return f'{directory} is read-only ({error.strerror}). Make it writable, or put the run elsewhere.'
        return _without_locks(directory, error) or f'No file can be written in {directory} ({error.strerror}).'
    return None


def lack_of_locks(directory: Path) -> str | None:
    """What to do if the file system of `directory` has no locks, which SQLite takes for a lock that is held."""
    try:
        _try_file(directory)
    except OSError as error:
        return _without_locks(directory, error)
    return None


def _without_locks(directory: Path, error: OSError) -> str | None:
    if error.errno not in _NO_LOCKS:
        return None
    return (
        f'The file system of {directory} has no file locks ({error.strerror}), which SQLite needs. Put the run on '
        "another, such as a local disk, or have this one mounted with locks (Lustre's `flock`, NFS without `nolock`)."
    )


def _try_file(directory: Path) -> None:
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        if hasattr(os, 'lockf'):  # not on Windows
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        file.write(b'.')
