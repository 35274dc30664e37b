"""The driver's end of one worker process."""

from __future__ import annotations

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...errors import WorkerError
from .guardian import SIGNALLED
from .payload import Preamble

WORKERS_LOG = 'workers.log'

# A program of its own: multiprocessing would import the user's script again.
_PROGRAM = (
    'import sys; sys.path[:] = sys.argv[3:]; from retiarii_py.engines.workers.guardian import main; '
    'main(int(sys.argv[1]), int(sys.argv[2]))'
)
THREAD_VARIABLES = ('OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'OPENBLAS_NUM_THREADS')
_EXIT_SECONDS = 3
_TAIL_BYTES = 3000
_TAIL_LINES = 25
_lifelines: set[int] = set()  # the writing ends of the pipes that guardians watch


def _drop_lifelines() -> None:
    """A fork of the driver must not keep its workers alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class WorkerDied(Exception):
    """The process has ended. `signal_number` is what killed it, if anything."""

    def __init__(self, code: int) -> None:
        number = -code if code < 0 else code - SIGNALLED
        self.signal_number = signal.Signals(number) if number in set(signal.Signals) else None
        how = f'was killed by {self.signal_number.name}' if self.signal_number else f'exited with code {code}'
        hint = ', as happens when the machine runs out of memory' if self.signal_number == signal.SIGKILL else ''
        super().__init__(f'The worker process {how}{hint}.')


def tail(path: Path) -> str:
    """The last lines of a log, or nothing if it cannot be read."""
    try:
        with path.open('rb') as file:
            file.seek(max(0, path.stat().st_size - 10 * _TAIL_BYTES))
            text = file.read().decode(errors='replace')
    except OSError:
        return ''
    lines = [line for line in text.splitlines() if line and not line.startswith('Extension modules:')]
    return '\n'.join(lines[-_TAIL_LINES:])[-_TAIL_BYTES:]


def thread_limits(workers: int) -> dict[str, str]:
    """The environment that divides this process's cores among `workers`."""
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = Path('/sys/fs/cgroup/cpu.max').read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    threads = max(1, min(torch.get_num_threads(), cores // workers))
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


class WorkerProcess:
    """A warm Python process with the driver's working directory and `sys.path`.

    One thread talks to it. Any thread may `kill` it, and then that thread's calls raise `WorkerDied`.

    Args:
        directory: Where its output outside trials is logged.
        environment: Variables that it has on top of this process's.
        first_on_path: Folders that go before this process's `sys.path`.
        launcher: A command that its own is appended to.
    """

    def __init__(
        self,
        directory: Path,
        environment: Mapping[str, str],
        first_on_path: Sequence[str] = (),
        launcher: Sequence[str] = (),
    ) -> None:
        self._log = directory / WORKERS_LOG
        self._kill_lock = threading.Lock()
        ours, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        self._killed = False
        self._replied = False
        self.has_worked = False
        """Whether it has had a request."""
        self.missed_request = False
        """Whether the worker died before it had read the last request."""
        self._connection = Connection(ours.detach())
        library_home = Path(sys.modules['retiarii_py'].__path__[0]).parent
        path = [*first_on_path, *map(str, sys.path), str(library_home)]
        try:
            with theirs, self._log.open('ab') as log:
                self._process = subprocess.Popen(
                    [*launcher, sys.executable, '-c', _PROGRAM, str(theirs.fileno()), str(watched), *path],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=(theirs.fileno(), watched),
                    env={**os.environ, **environment},
                    start_new_session=True,  # Ctrl-C is for the driver alone
                )
        except BaseException:
            self.kill()
            raise
        finally:
            os.close(watched)

    def load(self, preamble: Preamble, payload: bytes | memoryview) -> None:
        """Hand over the user's objects, and wait until the worker is ready."""
        self.send(preamble)
        with suppress(OSError):  # it is dead, as `receive` will say
            self._connection.send_bytes(payload)
        if (error := self.receive()) is not None:
            raise WorkerError(f'A worker could not load the space and the evaluator:\n{error}')

    def request(self, function: Callable[..., object], *arguments: object) -> None:
        """Have the worker call `function(worker, *arguments)`. `receive` gives the result."""
        self.has_worked, self._replied = True, False
        try:
            self._connection.send((function, arguments))
        except OSError:
            self.missed_request = True

    def send(self, message: object) -> None:
        """Send a message. If the worker is dead, the next `receive` says so."""
        with suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises `TimeoutError` or `WorkerDied`."""
        if timeout is not None and not self._connection.poll(max(0, timeout)):
            raise TimeoutError
        try:
            message = self._connection.recv()
        except (EOFError, OSError) as error:
            # A socket that closes with data unread resets its peer.
            self.missed_request |= isinstance(error, ConnectionResetError) and not self._replied
            raise WorkerDied(self.close()) from None
        self._replied = True
        return message

    def is_alive(self) -> bool:
        """Whether an idle worker is still there."""
        return not self._killed and self._process.poll() is None

    def last_output(self) -> str:
        """The end of what workers have printed outside trials."""
        return tail(self._log)

    def kill(self) -> None:
        """End the worker and its descendants, without waiting."""
        with self._kill_lock:
            if not self._killed:
                self._killed = True
                _lifelines.discard(self._lifeline)
                os.close(self._lifeline)

    def close(self) -> int:
        """Let an idle worker exit, kill any other, and wait until nothing of it is left. Returns the exit code."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):  # what is left if the guardian itself was killed
            os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()
