"""A thread that has one worker process ready, and replaces it when it is used up or lost."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from typing import TypeAlias

from ...errors import WorkerError
from ..base import Broken, Emit
from .lifeline import WorkerDied
from .process import WorkerProcess
from .template import Cancelled, Template

Task: TypeAlias = Callable[['WorkerThread'], None]
"""Work for a worker. It is called in a `WorkerThread`, and gets the process from that thread's `worker()`."""

_START_ATTEMPTS = 5

_logger = logging.getLogger(__name__)


class WorkerThread:
    """Starts a worker process at once, and runs tasks with it one at a time.

    Args:
        template: What its workers are forked from.
        environment: Variables that they have on top of the template's.
        tasks: Where tasks come from. Several threads may share one queue.
        emit: Takes `Broken` if no worker starts or a task raises. The thread then ends.
        reuse: Whether a worker runs more than one trial. If not, the next is started while one is at work.
        packed: What its workers load in place of the template's object, from `pack_for_worker`.
    """

    def __init__(
        self,
        template: Template,
        environment: Mapping[str, str],
        tasks: queue.SimpleQueue[Task | None],
        emit: Emit,
        reuse: bool = True,
        packed: bytes | None = None,
    ) -> None:
        self.tasks = tasks
        self.reuse = reuse
        self._template = template
        self._environment = environment
        self._packed = packed
        self._emit = emit
        self._process: WorkerProcess | None = None
        self._spare: WorkerProcess | None = None
        self._busy = True
        self._lock = threading.Lock()
        self.closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name='retiarii worker', daemon=True)
        self._thread.start()

    def worker(self) -> WorkerProcess:
        """The worker, started first if there is none. For tasks to call."""
        if self._process is not None and self._process.is_alive():
            return self._process
        for _ in range(_START_ATTEMPTS):
            self.discard()
            try:
                return self._start_worker()
            except WorkerDied as error:
                failure = f'No worker could be started. {error}\n{self._template.last_output()}'
        raise WorkerError(failure)

    def _start_worker(self) -> WorkerProcess:
        process = self._spare or self._template.fork(self._environment, self.closing)
        self._spare = None
        with self._lock:
            self._process = process
            if self.closing.is_set():
                raise Cancelled
        process.load(self._packed)
        if not self.reuse:
            self._spare = self._template.fork_spare(self._environment)
        return process

    def release(self) -> None:
        """Let the worker exit, and wait until it has. The next task gets a new one. For tasks to call."""
        if self._process is not None:
            self._process.close()
            self._process = None

    def discard(self) -> None:
        """The same, but kill it."""
        if self._process is not None:
            self._process.kill()
        self.release()

    def use_environment(self, environment: Mapping[str, str]) -> None:
        """Have the next worker be one that was started with `environment`. For tasks to call."""
        if environment != self._environment:
            self._environment = environment
            self.discard()
            self._discard_spare()

    def _discard_spare(self) -> None:
        if self._spare is not None:
            self._spare.kill()
            self._spare.close()
            self._spare = None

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
            self._discard_spare()
            self.release()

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
