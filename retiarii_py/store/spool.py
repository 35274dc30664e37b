"""Commits that the database could not take, kept durably beside it until it can."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

from .schema import Write, dumps

SPOOL_FILE = 'run.db-pending'


def read_spool(directory: Path) -> list[Write]:
    """The writes that wait in a run's folder. Applying them twice does no harm."""
    try:
        content = (directory / SPOOL_FILE).read_bytes()
    except FileNotFoundError:
        return []
    *commits, _torn = content.split(b'\n')
    return [(name, tuple(arguments)) for line in commits for name, arguments in json.loads(line)]


class Spool:
    """The writer's end: a line of JSON for each commit. It stays open, so it works in a folder that was renamed."""

    def __init__(self, directory: Path) -> None:
        self.writes = read_spool(directory)
        self._path = directory / SPOOL_FILE
        self._file = self._path.open('ab', buffering=0)
        self._size = self._path.read_bytes().rfind(b'\n') + 1

    def append(self, writes: list[Write]) -> None:
        """Keep one commit, or raise `OSError`."""
        line = f'{dumps(writes)}\n'.encode()
        self._file.truncate(self._size)  # drops a line that a crash or a full disk tore
        written = 0
        while written < len(line):
            written += self._file.write(line[written:])
        os.fsync(self._file.fileno())
        self._size += len(line)
        self.writes += writes

    def clear(self) -> None:
        """Forget the writes, once the database has them."""
        self._file.truncate(0)
        os.fsync(self._file.fileno())  # or after a power cut they could overwrite later ones
        self._size = 0
        self.writes = []

    def close(self) -> None:
        """Leave the file only if something waits in it."""
        self._file.close()
        if not self.writes:
            with suppress(OSError):
                self._path.unlink()
