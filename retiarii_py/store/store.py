"""The database of a run."""

from __future__ import annotations

import json
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from typing_extensions import Self

from ..errors import StoreError
from ..space.decision import Sample
from ..trial import Trial
from . import schema
from .lock import Busy, DriverLock

_logger = logging.getLogger(__name__)

STORE_FILE = 'run.db'

_RESERVE_FILE = 'reserve'
_RESERVE_BYTES = 256 * 1024
_WAIT_SECONDS = 120
_TICK_NANOSECONDS = 20_000_000
_RUN = 0  # the `trial_id` of an attachment that belongs to the whole run


class Store:
    """One run's results. Its rules:

    - Any number of processes may read at once, during the run too. One may write: see `create` and `take`.
    - Writes wait in memory until `commit`, which stores all of them durably or none. A read sees only what has
      been committed, in the writing process too.
    - Every value is JSON. Reading runs none of the user's code.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Open a run for reading."""
        self.directory = Path(directory).expanduser().absolute()
        self._lock: DriverLock | None = None
        self._pending: list[tuple[str, schema.Row]] = []
        file = self.directory / STORE_FILE
        if not file.is_file():
            raise StoreError(_no_run(self.directory))
        with self._reading():
            # Not read-only: a reader must be able to roll back the journal that a crash has left.
            self._db = _connect(f'{file.as_uri()}?mode=rw')
        try:
            self._check()
        except BaseException:
            self._db.close()
            raise

    @classmethod
    def create(cls, directory: Path, meta: Mapping[str, object], files: Mapping[str, bytes] | None = None) -> Self:
        """Start a run in a new folder, which appears whole, with its `files`, or not at all."""
        partial = directory.with_name(f'.{directory.name}')
        try:
            partial.mkdir(parents=True)
            for name, content in (files or {}).items():
                (partial / name).write_bytes(content)
            with closing(_connect((partial / STORE_FILE).absolute().as_uri())) as db:
                db.execute('PRAGMA synchronous = OFF')  # there is nothing to lose yet, and the next commit syncs
                db.executescript(f'PRAGMA journal_mode = TRUNCATE; BEGIN; {schema.SCHEMA}')
                db.executemany('INSERT INTO meta VALUES (?, ?)', [(key, schema.dumps(meta[key])) for key in meta])
                db.execute('COMMIT')
            partial.rename(directory)
        except (OSError, sqlite3.Error) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise StoreError(f'A run cannot be created in {directory.parent}: {error}') from error
        return cls.take(directory)

    @classmethod
    def take(cls, directory: str | os.PathLike[str]) -> Self:
        """Open a run for writing. Raises `StoreError` if another driver has it."""
        store = cls(directory)
        try:
            store._lock = DriverLock(store.directory)
            store._db.execute('PRAGMA journal_mode = TRUNCATE')  # WAL does not work on network file systems
        except (Busy, OSError, sqlite3.Error) as error:
            store.close()
            if isinstance(error, Busy):
                raise StoreError(
                    f'{store.directory} is in use: another driver ({error}) is already running it.'
                ) from None
            raise StoreError(f'{store.directory} cannot be written: {error}') from error
        with suppress(OSError):  # room for the last results, should the disk fill up
            (store.directory / _RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))
        return store

    @staticmethod
    def stamp(directory: Path) -> tuple[int, ...] | None:
        """Something that differs after each commit to the run in `directory`, and is cheap to read."""
        # The file is not opened: closing it would drop the locks that SQLite holds in this process. File times are
        # coarse, so a file that changed a moment ago may change again under the same time.
        try:
            status = (directory / STORE_FILE).stat()
        except OSError:
            return None
        now = time.time_ns()
        just_changed = abs(now - status.st_mtime_ns) < _TICK_NANOSECONDS
        return status.st_mtime_ns, status.st_size, now if just_changed else 0

    def _check(self) -> None:
        with self._reading():
            [(application,)] = self._select('PRAGMA application_id')
            [(version,)] = self._select('PRAGMA user_version')
            if application != schema.APPLICATION_ID:
                raise sqlite3.DatabaseError('it is empty, or the database of another program')
            if version > schema.FORMAT:
                raise StoreError(
                    f'{self.directory} was written by a newer version of retiarii-py (store format {version}; this '
                    f'version reads up to {schema.FORMAT}). Upgrade to open it.'
                )
            [(integrity,)] = self._select('PRAGMA quick_check(1)')
            if integrity != 'ok':
                raise sqlite3.DatabaseError(integrity)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        file = self.directory / STORE_FILE
        try:
            yield
        except (sqlite3.Error, ValueError, KeyError, TypeError, AttributeError) as error:
            if getattr(error, 'sqlite_errorname', '').startswith(('SQLITE_BUSY', 'SQLITE_CANTOPEN', 'SQLITE_READONLY')):
                raise StoreError(f'The store {file} cannot be opened: {error}.') from error
            raise StoreError(f'The store {file} is damaged: {error}. It has been left untouched.') from error

    def _select(self, query: str, *arguments: object) -> list[schema.Row]:
        return self._db.execute(query, arguments).fetchall()

    def get(self, key: str, default: Any = None) -> Any:
        """A fact about the run."""
        with self._reading():
            found = self._select('SELECT value FROM meta WHERE key = ?', key)
            return json.loads(found[0][0]) if found else default

    def trials(self) -> list[Trial]:
        """Every trial, in id order, as of one moment."""
        with self._reading():
            with self._db:
                self._db.execute('BEGIN')
                found = self._select('SELECT * FROM trials ORDER BY id')
                points = self._select('SELECT trial_id, value FROM intermediates ORDER BY trial_id, step')
            return schema.trials_of(found, points, self.directory)

    def sample_of(self, trial_id: int) -> Sample | None:
        """The sample of one trial, if there is such a trial."""
        with self._reading():
            found = schema.trials_of(self._select('SELECT * FROM trials WHERE id = ?', trial_id), [], self.directory)
            return found[0].sample if found else None

    def attachment(self, name: str, trial_id: int = _RUN) -> Any:
        """What `attach` stored, or `None`."""
        with self._reading():
            found = self._select('SELECT value FROM attachments WHERE name = ? AND trial_id = ?', name, trial_id)
            return json.loads(found[0][0]) if found else None

    def attachments(self, name: str) -> dict[int, Any]:
        """Every attachment called `name`, by trial id."""
        with self._reading():
            found = self._select('SELECT trial_id, value FROM attachments WHERE name = ? ORDER BY trial_id', name)
            return {trial_id: json.loads(value) for trial_id, value in found}

    def set(self, key: str, value: object) -> None:
        """Write a fact about the run."""
        self._write('INSERT OR REPLACE INTO meta VALUES (?, ?)', key, schema.dumps(value))

    def put(self, trial: Trial) -> None:
        """Write a trial, new or changed, apart from its intermediate results."""
        self._write(schema.PUT_TRIAL, *schema.row_of(trial))

    def put_intermediate(self, trial_id: int, step: int, value: float) -> None:
        """Write one point of a learning curve."""
        self._write('INSERT OR REPLACE INTO intermediates VALUES (?, ?, ?)', trial_id, step, value)

    def drop_intermediates(self, trial_id: int) -> None:
        """Forget the learning curve of a trial that starts again."""
        self._write('DELETE FROM intermediates WHERE trial_id = ?', trial_id)

    def attach(self, name: str, value: object, trial_id: int = _RUN) -> None:
        """Write JSON that belongs to a trial, or to the run."""
        self._write('INSERT OR REPLACE INTO attachments VALUES (?, ?, ?)', name, trial_id, schema.dumps(value))

    def _write(self, statement: str, *arguments: object) -> None:
        if self._lock is None:
            raise StoreError(f'{self.directory} is open for reading only.')
        self._pending.append((statement, arguments))

    def commit(self) -> None:
        """Make the writes so far durable. On a full disk the reserve takes them, and `StoreError` is raised."""
        if not self._pending:
            return
        try:
            self._transact()
        except sqlite3.Error as error:
            _logger.debug('A commit of %d writes failed.', len(self._pending), exc_info=True)
            self._free_reserve()
            with suppress(sqlite3.Error):
                self._transact()
            self._pending.clear()
            raise StoreError(
                f'The store in {self.directory} cannot be written ({error}). Is the disk full? '
                'Finished trials are kept: make room, then resume.'
            ) from error

    def _transact(self) -> None:
        with self._db:
            self._db.execute('BEGIN IMMEDIATE')
            for statement, arguments in self._pending:
                self._db.execute(statement, arguments)
        self._pending.clear()

    def _free_reserve(self) -> None:
        with suppress(OSError):
            (self.directory / _RESERVE_FILE).unlink()

    def close(self) -> None:
        """Commit, and let the next driver in."""
        try:
            self.commit()
        finally:
            self._db.close()
            if self._lock is not None:
                self._free_reserve()
                self._lock.release()
                self._lock = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False)


def _no_run(directory: Path) -> str:
    if not directory.exists():
        return f'There is no run at {directory}: it does not exist.'
    runs = sorted(directory.glob(f'*/{STORE_FILE}'), key=lambda file: file.stat().st_mtime)
    hint = f' It holds {len(runs)} runs; the latest is {runs[-1].parent}.' if runs else ''
    return f'{directory} is not the folder of a run: it has no {STORE_FILE}.{hint}'
