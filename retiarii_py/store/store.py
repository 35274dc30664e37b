"""The database of a run."""

from __future__ import annotations

import json
import logging
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from typing_extensions import Self

from ..errors import StoreError
from ..space.decision import Sample
from ..trial import Ranking, Trial
from . import schema
from .causes import MAKE_ROOM, fault_of_folder, fault_of_run, is_locked, lack_of_locks
from .lock import Busy, DriverLock
from .schema import STORE_FILE, Write
from .spool import SPOOL_FILE, Spool, read_spool

_logger = logging.getLogger(__name__)

_RESERVE_FILE = 'reserve'
_RESERVE_BYTES = 256 * 1024
_WAIT_MILLISECONDS = 2_000  # for a lock. It is enough for our own readers; after it the spool takes a commit
_READ_ATTEMPTS = 60
_TICK_NANOSECONDS = 20_000_000
_RUN = 0  # the `trial_id` of an attachment that belongs to the whole run


class Store:
    """One run's results. Its rules:

    - Any number of processes may read at once, during the run too. One may write: see `create` and `take`.
    - Writes wait in memory until `commit`, which stores all of them durably or none. A read sees only what has
      been committed, in the writing process too.
    - No other program can hold up a commit. While one has the database locked, commits go to a spool file beside it,
      which readers take into account.
    - Every value is JSON. Reading runs none of the user's code.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Open a run for reading."""
        self.directory = Path(directory).expanduser().absolute()
        self._lock: DriverLock | None = None
        self._spool: Spool | None = None
        self._pending: list[Write] = []
        self._fault: StoreError | None = None
        self.notify: Callable[[str], None] = _logger.warning
        """Tells the user that the database is locked."""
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
        """Start a run in `directory`, which may exist. The run appears whole, with its `files`, or not at all."""
        exists = directory.exists()
        partial = (directory if exists else directory.parent) / f'.{directory.name[:100]}.{secrets.token_hex(4)}'
        try:
            partial.mkdir(parents=True)
            if fault := lack_of_locks(partial.parent):
                raise StoreError(fault)
            for name, content in (files or {}).items():
                (partial / name).write_bytes(content)
            with closing(_connect((partial / STORE_FILE).absolute().as_uri())) as db:
                db.execute('PRAGMA synchronous = OFF')  # there is nothing to lose yet, and the next commit syncs
                db.executescript(f'PRAGMA journal_mode = TRUNCATE; BEGIN; {schema.SCHEMA}')
                _apply(db, [('set', (key, schema.dumps(value))) for key, value in meta.items()])
                db.execute('COMMIT')
            if exists:
                _move_in(partial, [*(files or {}), STORE_FILE])
            else:
                partial.rename(directory)
        except (Busy, OSError, sqlite3.Error) as error:
            fault = fault_of_folder(partial.parent) if partial.parent.is_dir() else None
            raise StoreError(f'A run cannot be created in {partial.parent}: {fault or error}') from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return cls.take(directory)

    @classmethod
    def take(cls, directory: str | os.PathLike[str]) -> Self:
        """Open a run for writing. Raises `StoreError` if another driver has it."""
        store = cls(directory)
        try:
            store._lock = DriverLock(store.directory)
            store._db.execute('PRAGMA journal_mode = TRUNCATE')  # WAL does not work on network file systems
            with store._reading():
                store._spool = Spool(store.directory)
        except StoreError:
            store.close()
            raise
        except (Busy, OSError, sqlite3.Error) as error:
            store.close()
            if isinstance(error, Busy):
                raise StoreError(
                    f'{store.directory} is in use: another driver ({error}) is already running it.'
                ) from None
            cause = fault_of_run(store.directory) or f'{store.directory} cannot be written: {error}'
            raise StoreError(cause) from error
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
        return status.st_mtime_ns, status.st_size, _spooled_bytes(directory), now if just_changed else 0

    def _check(self) -> None:
        with self._reading(), self._db:
            if fault := lack_of_locks(self.directory):  # SQLite would wait for them
                raise StoreError(fault)
            self._begin_reading()
            [(application,)] = self._db.execute('PRAGMA application_id')
            [(version,)] = self._db.execute('PRAGMA user_version')
            if application != schema.APPLICATION_ID:
                raise sqlite3.DatabaseError('it is empty, or the database of another program')
            if version > schema.FORMAT:
                raise StoreError(
                    f'{self.directory} was written by a newer version of retiarii-py (store format {version}; this '
                    f'version reads up to {schema.FORMAT}). Upgrade to open it.'
                )
            [(integrity,)] = self._db.execute('PRAGMA quick_check(1)')
            if integrity != 'ok':
                raise sqlite3.DatabaseError(integrity)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        file = self.directory / STORE_FILE
        try:
            yield
        except (sqlite3.Error, ValueError, KeyError, TypeError, AttributeError) as error:
            if is_locked(error):
                raise StoreError(f'The store {file} cannot be read: another program keeps it locked.') from error
            if any(word in str(error) for word in ('unable to open', 'readonly', 'I/O')):
                cause = fault_of_run(self.directory) or f'{error}.'
                raise StoreError(f'The store {file} cannot be opened: {cause}') from error
            raise StoreError(f'The store {file} is damaged: {error}. It has been left untouched.') from error

    @contextmanager
    def _snapshot(self) -> Iterator[sqlite3.Connection]:
        """All that has been committed, as of one moment."""
        with self._db:
            self._begin_reading()  # its lock keeps the spool from being merged
            spooled = read_spool(self.directory)
            if not spooled:
                yield self._db
                return
            with closing(sqlite3.connect(':memory:')) as copy:
                self._db.backup(copy)
                _apply(copy, spooled)
                yield copy

    def _begin_reading(self) -> None:
        """Begin a transaction that keeps writers out. One long wait in SQLite would be silent, and deaf to signals."""
        self._db.execute('BEGIN')
        for attempt in range(1, _READ_ATTEMPTS + 1):
            try:
                self._db.execute('SELECT count(*) FROM sqlite_master').fetchall()
                return
            except sqlite3.Error as error:
                if attempt == _READ_ATTEMPTS or not is_locked(error):
                    raise
            if attempt == 1:
                self.notify(f'Waiting to read {self.directory / STORE_FILE}, which another program has locked.')

    def _select(self, query: str, *arguments: object) -> list[schema.Row]:
        with self._snapshot() as db:
            return db.execute(query, arguments).fetchall()

    def get(self, key: str, default: Any = None) -> Any:
        """A fact about the run."""
        with self._reading():
            found = self._select('SELECT value FROM meta WHERE key = ?', key)
            return json.loads(found[0][0]) if found else default

    def ranking(self) -> Ranking:
        """What makes one of this run's trials the best."""
        return Ranking.of(self.get('optimize_mode', 'maximize'), dict(self.get('objectives', [])))

    def trials(self) -> list[Trial]:
        """Every trial, in id order, as of one moment."""
        with self._reading():
            with self._snapshot() as db:
                found = db.execute('SELECT * FROM trials ORDER BY id').fetchall()
                points = db.execute('SELECT trial_id, value FROM intermediates ORDER BY trial_id, step').fetchall()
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
        self._write('set', key, schema.dumps(value))

    def put(self, trial: Trial) -> None:
        """Write a trial, new or changed, apart from its intermediate results."""
        self._write('put', *schema.row_of(trial))

    def put_intermediate(self, trial_id: int, step: int, value: float) -> None:
        """Write one point of a learning curve."""
        self._write('put_intermediate', trial_id, step, value)

    def drop_intermediates(self, trial_id: int, first_step: int) -> None:
        """Forget the end of a learning curve."""
        self._write('drop_intermediates', trial_id, first_step)

    def attach(self, name: str, value: object, trial_id: int = _RUN) -> None:
        """Write JSON that belongs to a trial, or to the run."""
        self._write('attach', name, trial_id, schema.dumps(value))

    def _write(self, name: str, *arguments: object) -> None:
        if self._spool is None:
            raise StoreError(f'{self.directory} is open for reading only.')
        self._pending.append((name, arguments))

    def commit(self) -> None:
        """Make the writes so far durable, or raise `StoreError`.

        If the database fails but the writes can be saved all the same, it returns, so that the caller can act on
        them. `check` then raises, and so does the next commit.
        """
        self.check()
        spool = self._spool
        if spool is None or not (self._pending or spool.writes):
            return
        writes, self._pending = self._pending, []
        try:
            self._commit(writes, spool)
        except (OSError, sqlite3.Error) as error:
            _logger.debug('A commit of %d writes failed.', len(writes), exc_info=True)
            cause = fault_of_run(self.directory) or f'The store in {self.directory} cannot be written. {MAKE_ROOM}'
            self._fault = StoreError(f'{cause} ({error})')
            self._free_reserve()
            try:
                spool.append(writes)
            except OSError:
                self.check()

    def check(self) -> None:
        """Raise the `StoreError` of a commit that could only just be saved."""
        fault, self._fault = self._fault, None
        if fault is not None:
            raise fault

    def _commit(self, writes: list[Write], spool: Spool) -> None:
        if spool.writes:
            if writes:
                spool.append(writes)  # first, so that the spool is never behind the database
            if self._transact(spool.writes, wait_milliseconds=0):
                spool.clear()
        elif not self._transact(writes, _WAIT_MILLISECONDS):
            spool.append(writes)
            self.notify(
                f'Another program, such as a database browser, has {self.directory / STORE_FILE} locked. The search '
                f'goes on, and its results wait safely in {SPOOL_FILE} until that program lets go.'
            )

    def _transact(self, writes: list[Write], wait_milliseconds: int) -> bool:
        """Apply `writes` to the database. Returns false if another program has it locked."""
        self._db.execute(f'PRAGMA busy_timeout = {wait_milliseconds}')
        try:
            self._db.execute('BEGIN EXCLUSIVE')
            _apply(self._db, writes)
            self._db.execute('COMMIT')
        except sqlite3.Error as error:
            if not is_locked(error):
                raise
            return False
        finally:
            self._db.rollback()
            self._db.execute(f'PRAGMA busy_timeout = {_WAIT_MILLISECONDS}')
        return True

    def _free_reserve(self) -> None:
        with suppress(OSError):
            (self.directory / _RESERVE_FILE).unlink()

    def close(self) -> None:
        """Commit, and let the next driver in."""
        try:
            self.commit()
            self.check()
        finally:
            self._db.close()
            if self._spool is not None:
                self._spool.close()
                self._spool = None
            if self._lock is not None:
                self._free_reserve()
                self._lock.release()
                self._lock = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri, uri=True, timeout=_WAIT_MILLISECONDS / 1000, isolation_level=None, check_same_thread=False
    )


def _apply(db: sqlite3.Connection, writes: Iterable[Write]) -> None:
    for name, arguments in writes:
        db.execute(schema.WRITES[name], arguments)


def _move_in(partial: Path, names: list[str]) -> None:
    """Move a new run's files up into the folder that holds `partial`, unless another driver has just done so."""
    lock = DriverLock(partial.parent)
    try:
        for name in (STORE_FILE, 'trials'):
            if (partial.parent / name).exists():
                raise FileExistsError(f'it already has {name!r}, which a run would overwrite')
        for name in names:
            (partial / name).replace(partial.parent / name)
    finally:
        lock.release()


def _spooled_bytes(directory: Path) -> int:
    try:
        return (directory / SPOOL_FILE).stat().st_size
    except OSError:
        return 0


def _no_run(directory: Path) -> str:
    if not directory.exists():
        return f'There is no run at {directory}: it does not exist.'
    if directory.is_file():
        return f"{directory} is a file. Name the run's folder, which holds {STORE_FILE}."
    runs = sorted(directory.glob(f'*/{STORE_FILE}'), key=lambda file: file.stat().st_mtime)
    hint = f' Of the runs inside it, the latest is {runs[-1].parent}.' if runs else ''
    return f'{directory} is not the folder of a run: it has no {STORE_FILE}.{hint}'
