"""The driver's end of the template: the process from which all workers of a run are forked."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ...errors import WorkerError
from .fork_server import Readiness
from .forking import Hazard
from .lifeline import Lifeline, WorkerDied
from .payload import Payload
from .process import WorkerProcess, tail

WORKERS_LOG = 'workers.log'
HAS_WORKERS = hasattr(os, 'fork')
"""Whether this system can have worker processes."""

# A program of its own: multiprocessing would import the user's script again.
_PROGRAM = (
    'import sys; sys.path[:] = sys.argv[5:]; from retiarii_py.engines.workers.fork_server import main; '
    'main(*map(int, sys.argv[1:5]))'
)
_LOOK_SECONDS = 0.02
_EXIT_SECONDS = 3
_START_ATTEMPTS = 3


class Cancelled(Exception):
    """Ends the wait for a worker that is no longer wanted."""


class Template:
    """Starts a process with this one's working directory and `sys.path`, and starts it again if it dies.

    Any thread may call any method.

    Args:
        payload: What it loads.
        directory: Where its output, and that of workers outside trials, is logged.
        environment: Variables that it has on top of this process's, with `OMP_NUM_THREADS` among them.
        notify: Takes what the user should read.
        first_on_path: Folders that go before this process's `sys.path`.
        launcher: A command that its own is appended to.
    """

    def __init__(
        self,
        payload: Payload,
        directory: Path,
        environment: Mapping[str, str],
        notify: Callable[[str], object] | None = None,
        first_on_path: Sequence[str] = (),
        launcher: Sequence[str] = (),
    ) -> None:
        if not HAS_WORKERS:
            raise WorkerError(
                "Worker processes need Linux or macOS. Here, run with RetiariiExeConfig('inline'), or inside WSL."
            )
        self._log = directory / WORKERS_LOG
        self._environment = {**os.environ, **environment}
        self._notify = notify
        self._launcher = launcher
        library_home = Path(sys.modules['retiarii_py'].__path__[0]).parent
        self._path = [*first_on_path, *map(str, sys.path), str(library_home)]
        self._payload_file = payload.written()

        self._lock = threading.Lock()  # guards all that follows
        self._holders = 1
        self._failed_starts = 0
        self._warm = sys.platform == 'linux'  # macOS's own libraries, MPS among them, do not survive a fork
        self._hazard: Hazard | None = None
        self._servers: list[_Server] = []  # the last is in use, and the others' workers may still be
        self._start()

    def fork(self, environment: Mapping[str, str], cancelled: threading.Event | None = None) -> WorkerProcess:
        """A new worker, which has yet to `load`. Raises `WorkerDied` if the template dies while it starts.

        Args:
            environment: Variables that the worker has on top of the template's.
            cancelled: Once it is set, the wait for the template ends with `Cancelled`.
        """
        cancelled = cancelled or threading.Event()
        while True:
            with self._lock:
                if self._is_ready():
                    return WorkerProcess(self._servers[-1].control, environment)
            if cancelled.wait(_LOOK_SECONDS):
                raise Cancelled

    def fork_spare(self, environment: Mapping[str, str]) -> WorkerProcess | None:
        """A worker that gets ready while another is at work, or `None` if that would mean waiting for the template."""
        with self._lock:
            server = self._servers[-1]
            if not server.takes_requests():
                return None
            spare = WorkerProcess(server.control, environment)
            if self._hazard is None or not self._hazard.holds_gpu:  # else it only imports torch until it is needed
                spare.begin_loading()
            return spare

    def last_output(self) -> str:
        """The end of what workers have printed outside trials."""
        return tail(self._log)

    def hold(self) -> None:
        """Keep it open until `close` has been called once more."""
        with self._lock:
            self._holders += 1

    def close(self) -> None:
        """End it, with all workers, unless someone else holds it."""
        with self._lock:
            self._holders -= 1
            if not self._holders:
                for server in self._servers:
                    server.close()
                self._payload_file.close()

    def _is_ready(self) -> bool:
        """Whether it takes requests. If it never will, another is started."""
        server = self._servers[-1]
        try:
            readiness = server.readiness()
        except WorkerDied:
            self._failed_starts += 1
            if self._failed_starts < _START_ATTEMPTS:  # after that, all who ask hear of this death at once
                self._start()
            raise
        if readiness is None:
            return False
        self._failed_starts = 0
        if readiness.error:
            raise WorkerError(f'A worker could not load the space and the evaluator:\n{readiness.error}')
        if readiness.hazard:
            self._go_cold(readiness.hazard)
        elif server.takes_requests():
            return True
        else:
            self._start()
        return False

    def _go_cold(self, hazard: Hazard) -> None:
        self._servers.pop().close()
        self._hazard = hazard
        self._warm = False
        self._start()
        if self._notify:
            self._notify(
                f'Importing your modules {hazard.cause}, so each worker has to import torch and those modules for '
                'itself. Trials start sooner if that happens inside a function, or with config.reuse_workers = True.'
            )

    def _start(self) -> None:
        command = [*self._launcher, sys.executable, '-c', _PROGRAM]
        descriptor = self._payload_file.fileno()
        self._servers.append(_Server(command, descriptor, self._warm, self._path, self._environment, self._log))


class _Server:
    """One process that runs `fork_server.main`."""

    def __init__(
        self, command: list[str], payload: int, warm: bool, path: list[str], environment: dict[str, str], log: Path
    ) -> None:
        self.control, theirs = socket.socketpair()
        self.lifeline = Lifeline()
        self._readiness: Readiness | None = None
        with theirs, self.lifeline.far_end as watched, log.open('ab') as output:
            descriptors = [theirs.fileno(), watched.fileno(), payload]
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors), str(int(warm)), *path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver alone
            )

    def readiness(self) -> Readiness | None:
        """Its message, or `None` while it is loading. Raises `WorkerDied` if it ended without one."""
        if self._readiness is None:
            with Connection(os.dup(self.control.fileno())) as connection:
                try:
                    self._readiness = connection.recv() if connection.poll() else None
                except (EOFError, OSError):
                    raise WorkerDied(self.lifeline.exit_code()) from None
        return self._readiness

    def takes_requests(self) -> bool:
        """Whether it has said so, and is still there."""
        return self._readiness == Readiness() and self.lifeline.holds()

    def close(self) -> None:
        """Let it exit if it has loaded, and wait until nothing of it is left."""
        with suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)
        if self._readiness is not None:
            self.lifeline.has_ended(_EXIT_SECONDS)
        self.lifeline.close()
        self.control.close()
        self._process.wait()
