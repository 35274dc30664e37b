"""A thread that keeps one worker process warm, and replaces it when it is lost."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

from ...errors import WorkerError
from ..base import Broken, Emit
from .payload import Preamble
from .process import WorkerDied, WorkerProcess

Task: TypeAlias = Callable[['WorkerThread'], None]

_START_ATTEMPTS = 5


class _Closed(Exception):
    pass


class WorkerThread:
    """Runs the tasks of a queue, which several slots may share, one at a time."""

    def __init__(
        self,
        directory: Path,
        environment: Mapping[str, str],
        payload: tuple[Preamble, bytes],
        tasks: queue.SimpleQueue[Task | None],
        emit: Emit,
    ) -> None:
        self._directory, self._environment, self._payload = directory, environment, payload
        self.tasks, self._emit = tasks, emit
        self._process: WorkerProcess | None = None
        self._busy = True
        self._lock = threading.Lock()
        self.closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name='retiarii worker', daemon=True)
        self._thread.start()

    def worker(self) -> WorkerProcess:
        """The warm worker, started first if there is none. For tasks to call."""
        if self._process is not None and self._process.is_alive():
            return self._process
        for _ in range(_START_ATTEMPTS):
            self.discard()
            with self._lock:
                if self.closing.is_set():
                    raise _Closed
                self._process = process = WorkerProcess(self._directory, self._environment)
            try:
                process.load(*self._payload)
                return process
            except WorkerDied as error:
                failure = f'No worker could be started. {error}\n{process.last_output()}'
        raise WorkerError(failure)

    def discard(self) -> None:
        """End the worker, so that the next task gets a new one. For tasks to call."""
        if self._process is not None:
            self._process.kill()
            self._process.close()
            self._process = None

    def use_environment(self, environment: Mapping[str, str]) -> None:
        """Have the next worker be one that was started with `environment`. For tasks to call."""
        if environment != self._environment:
            self._environment = environment
            self.discard()

    @property
    def has_worked(self) -> bool:
        """Whether there is a worker that has had a request."""
        return (process := self._process) is not None and process.has_worked and process.is_alive()

    def evict(self) -> None:
        """Kill the worker if it is idle, from any thread. The next task gets a new one."""
        with self._lock:
            if not self._busy and (process := self._process) is not None:
                process.kill()

    def _serve(self) -> None:
        try:
            self.worker()
            while self._become(busy=False) and (task := self.tasks.get()) and self._become(busy=True):
                task(self)
        except Exception as error:
            if not self.closing.is_set():
                self._emit(Broken(error))
        finally:
            if self._process is not None:
                self._process.close()

    def _become(self, busy: bool) -> bool:
        with self._lock:
            self._busy = busy
            return not self.closing.is_set()

    def rest(self) -> None:
        """Say that the task is done with the worker, which then gets to exit in peace. For tasks to call."""
        self._become(busy=False)

    def stop(self) -> None:
        """Begin to close: a worker that is busy is killed."""
        with self._lock:
            self.closing.set()
            if self._busy and (process := self._process) is not None:
                process.kill()

    @staticmethod
    def close_all(slots: list[WorkerThread]) -> None:
        """Close `slots` together, and wait until their processes are gone."""
        for slot in slots:
            slot.stop()
        for slot in slots:
            slot.tasks.put(None)
        for slot in slots:
            slot._thread.join()
