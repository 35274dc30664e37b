"""Mirroring a trial's folder to another machine, a bounded piece at a time."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ...trial import LOG_FILE

_BATCH_BYTES = 16 * 1024**2
_SETTLED_SECONDS = 1.0


@dataclass(frozen=True)
class Piece:
    """One step of a mirror. A file's `chunk`s collect out of sight, until `file` puts it in place whole."""

    kind: Literal['folder', 'link', 'chunk', 'file', 'log', 'gone']
    name: str
    data: bytes = b''
    offset: int = 0
    mode: int = 0o644


class _Stamp(NamedTuple):
    """What changes when a file does. All folders have the default."""

    inode: int = 0
    size: int = 0
    modified: int = 0


def _stamp(status: os.stat_result) -> _Stamp:
    return _Stamp() if stat.S_ISDIR(status.st_mode) else _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _entries(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Everything under `root`, parents first. Links are not followed."""
    for parent, folders, files in os.walk(root):
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            with suppress(OSError):  # the trial has just removed it
                yield os.path.relpath(path, root), os.lstat(path)


class Sender:
    """Reads what has changed in a folder. With `known`, the other side has what is there now."""

    def __init__(self, root: Path, known: bool = False) -> None:
        self._root = root
        self._sent = {name: _stamp(status) for name, status in _entries(root)} if known else {}

    def batches(self, settled_only: bool = False) -> Iterator[list[Piece]]:
        """The changes, in lists of bounded size. `settled_only` leaves out files that may still be being written."""
        batch: list[Piece] = []
        size = 0
        for piece in self._changes(settled_only):
            batch.append(piece)
            size += len(piece.data)
            if size >= _BATCH_BYTES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _changes(self, settled_only: bool) -> Iterator[Piece]:
        entries = dict(_entries(self._root))
        for name, status in entries.items():
            if self._sent.get(name) == _stamp(status):
                continue
            fresh = stat.S_ISREG(status.st_mode) and 0 <= time.time() - status.st_mtime < _SETTLED_SECONDS
            if settled_only and fresh and name != LOG_FILE:
                continue
            with suppress(FileNotFoundError, PermissionError):
                yield from self._read(name, status)
        # An old checkpoint stays on the other side until the one that replaces it has arrived.
        if not settled_only or all(name in self._sent for name in entries):
            for name in self._sent.keys() - entries.keys():
                del self._sent[name]
                yield Piece('gone', name)

    def _read(self, name: str, status: os.stat_result) -> Iterator[Piece]:
        path = self._root / name
        if stat.S_ISDIR(status.st_mode):
            yield Piece('folder', name)
        elif stat.S_ISLNK(status.st_mode):
            target = os.readlink(path)
            inside = os.path.isabs(target) and Path(target).is_relative_to(self._root)
            yield Piece('link', name, os.fsencode(os.path.relpath(target, path.parent) if inside else target))
        elif stat.S_ISREG(status.st_mode):
            sent_bytes = self._sent.get(name, _Stamp()).size
            if name == LOG_FILE and sent_bytes <= status.st_size:  # a log grows, so only its end is news
                yield from self._chunks('log', name, sent_bytes, status.st_size)
            else:
                yield from self._chunks('chunk', name, 0, status.st_size)
                if _stamp(path.lstat()) != _stamp(status):  # it changed on the way, and goes again next time
                    yield Piece('gone', _partial(Path(name)).as_posix())
                    return
                yield Piece('file', name, mode=stat.S_IMODE(status.st_mode))
        self._sent[name] = _stamp(status)

    def _chunks(self, kind: Literal['chunk', 'log'], name: str, start: int, end: int) -> Iterator[Piece]:
        """That range of a file, in at least one piece, so that an empty file arrives too."""
        with (self._root / name).open('rb') as file:
            file.seek(start)
            for offset in range(start, max(end, start + 1), _BATCH_BYTES):
                yield Piece(kind, name, file.read(min(_BATCH_BYTES, end - offset)), offset)


def _partial(path: Path) -> Path:
    return path.with_name(f'.{path.name[:200]}.arriving')


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def receive(root: Path, pieces: Iterable[Piece]) -> None:
    """Apply a sender's pieces to the folder `root`."""
    root.mkdir(parents=True, exist_ok=True)
    for piece in pieces:
        path = root / piece.name
        match piece.kind:
            case 'folder' if path.is_symlink() or not path.is_dir():
                _remove(path)
                path.mkdir()
            case 'link':
                _remove(path)
                path.symlink_to(os.fsdecode(piece.data))
            case 'chunk' | 'log':
                with (path if piece.kind == 'log' else _partial(path)).open('ab') as file:
                    file.truncate(piece.offset)
                    file.write(piece.data)
            case 'file':
                with _partial(path).open('rb') as file:
                    os.fsync(file.fileno())  # the trial's result is about to be committed
                _partial(path).chmod(piece.mode)
                if path.is_dir():
                    _remove(path)
                _partial(path).replace(path)
            case 'gone':
                _remove(path)
