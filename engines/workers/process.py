"""The driver's end of one worker process."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ...errors import WorkerError
from .deadline import Deadline
from .lifeline import Lifeline, WorkerDied

THREAD_VARIABLES = ('OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'OPENBLAS_NUM_THREADS')
_EXIT_SECONDS = 10  # for exit handlers, and for threads that are still writing a checkpoint
_TAIL_BYTES = 3000
_TAIL_LINES = 25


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
    """A fork of the template, as `Template.fork` gives it.

    One thread talks to it. Any thread may `kill` it, and then that thread's calls raise `WorkerDied`.

    Args:
        template: The socket on which the template takes requests.
        environment: Variables that it has on top of the template's.
    """

    def __init__(self, template: socket.socket, environment: Mapping[str, str]) -> None:
        self._lifeline = Lifeline()
        self._replied = False
        self._is_loading = False
        self.has_worked = False
        """Whether it has had a request."""
        self.missed_request = False
        """Whether the worker died before it had read the last request."""
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs, self._lifeline.far_end as watched, suppress(OSError):  # the template is dead, as `load` will say
            socket.send_fds(template, [b'.'], [theirs.fileno(), watched.fileno()])
        self.send(dict(environment))

    def begin_loading(self, packed: bytes | None = None) -> None:
        """Let it load while this thread does something else. `packed` takes the place of the template's object."""
        if not self._is_loading:
            self._is_loading = True
            self.send(packed)

    def load(self, packed: bytes | None = None) -> None:
        """The same, and wait until the worker is ready."""
        self.begin_loading(packed)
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
        deadline = Deadline(timeout)
        while not wait([self._connection, self._lifeline], deadline.turn()):  # type: ignore[list-item]
            if not deadline.left():
                raise TimeoutError
        if not self._connection.poll():  # it is dead, and a child that it forked still has its socket
            raise WorkerDied(self.close())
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
        return self._lifeline.holds()

    def kill(self) -> None:
        """End the worker and its descendants, without waiting."""
        self._lifeline.cut()

    def close(self) -> int:
        """Let an idle worker exit, kill any other, and wait until nothing of it is left. Returns the exit code."""
        if not self._connection.closed:
            # Closing would not do: a fork of the driver may have a copy of the socket.
            with socket.socket(fileno=os.dup(self._connection.fileno())) as line, suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            self._connection.close()
            self._lifeline.has_ended(_EXIT_SECONDS)
        return self._lifeline.close()
