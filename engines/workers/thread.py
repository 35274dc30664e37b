"""A thread that keeps one worker process warm, and replaces it when it is lost."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

from ...errors import WorkerError
from ..base import Broken, Emit
from .payload import Payload
from .process import WorkerDied, WorkerProcess

Task: TypeAlias = Callable[['WorkerThread'], None]
"""Work for a worker. It is called in a `WorkerThread`, and gets the process from that thread's `worker()`."""

_START_ATTEMPTS = 5

_logger = logging.getLogger(__name__)


class _ThreadClosed(Exception):
    """Ends a task that asks for a worker while its thread is closing."""


class WorkerThread:
    """Starts a worker process at once, and runs tasks with it one at a time.

    Args:
        directory: The run's folder, for the worker's log.
        environment: Variables that the worker has on top of the driver's.
        payload: What the worker loads.
        tasks: Where tasks come from. Several threads may share one queue.
        emit: Takes `Broken` if no worker starts or a task raises. The thread then ends.
    """

    def __init__(
        self,
        directory: Path,
        environment: Mapping[str, str],
        payload: Payload,
        tasks: queue.SimpleQueue[Task | None],
        emit: Emit,
    ) -> None:
        self.tasks = tasks
        self._directory = directory
        self._environment = environment
        self._payload = payload
        self._emit = emit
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
                    raise _ThreadClosed
                process = WorkerProcess(self._directory, self._environment)
                self._process = process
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
        process = self._process  # read once, since its own thread may discard it
        return process is not None and process.has_worked and process.is_alive()

    def evict(self) -> None:
        """Kill the worker if it is idle, from any thread. The next task gets a new one."""
        with self._lock:
            if not self._busy and (process := self._process) is not None:
                process.kill()

    def _serve(self) -> None:
        try:
            self.worker()
            while task := self._next_task():
                task(self)
        except Exception as error:
            if self.closing.is_set():
                _logger.debug('A task ended because its worker was closed.', exc_info=True)
            else:
                self._emit(Broken(error))
        finally:
            if self._process is not None:
                self._process.close()

    def _next_task(self) -> Task | None:
        """Wait for a task. `None` once the thread is closing."""
        self.mark_idle()
        if self.closing.is_set():
            return None
        task = self.tasks.get()
        with self._lock:
            if task is None or self.closing.is_set():
                return None
            self._busy = True
        return task

    def mark_idle(self) -> None:
        """Say that the task is done with the worker, which then gets to exit in peace. For tasks to call."""
        with self._lock:
            self._busy = False

    def stop(self) -> None:
        """Begin to close: a worker that is busy is killed."""
        with self._lock:
            self.closing.set()
            if self._busy and (process := self._process) is not None:
                process.kill()

    @staticmethod
    def close_all(threads: list[WorkerThread]) -> None:
        """Close `threads` together, and wait until their processes are gone."""
        for thread in threads:
            thread.stop()
        for thread in threads:
            thread.tasks.put(None)
        for thread in threads:
            thread._thread.join()
