"""The driver's end of the line to a guardian, and what it learns there of a process's death."""

from __future__ import annotations

import os
import signal
import socket
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import wait

_CODE_BYTES = 16
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _drop_lifelines() -> None:
    """A fork of the driver must not keep its workers alive."""
    for line in list(_sockets):
        line.close()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_drop_lifelines)


class WorkerDied(Exception):
    """The process has ended. `signal_number` is what killed it, if anything."""

    def __init__(self, code: int) -> None:
        self.signal_number = signal.Signals(-code) if -code in set(signal.Signals) else None
        how = f'was killed by {self.signal_number.name}' if self.signal_number else f'exited with code {code}'
        hint = ', as happens when the machine runs out of memory' if self.signal_number == signal.SIGKILL else ''
        super().__init__(f'The worker process {how}{hint}.')


class Lifeline:
    """A process lives until this is cut. One thread waits on it, and any thread may cut it."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair()
        _sockets.add(self._socket)
        self._lock = threading.Lock()
        self._code: int | None = None
        self._is_cut = False

    def fileno(self) -> int:
        """What becomes readable when the process has ended."""
        return self._socket.fileno()

    def cut(self) -> None:
        """Have the guardian kill the process and its descendants."""
        with self._lock, suppress(OSError):  # it is closed already
            self._is_cut = True
            self._socket.shutdown(socket.SHUT_WR)

    def holds(self) -> bool:
        """Whether it is uncut, and the process still there. Any thread may ask."""
        with self._lock:
            return not self._is_cut and not self.has_ended()

    def has_ended(self, patience: float = 0) -> bool:
        """Whether the process has ended, or does within `patience` seconds."""
        return self._code is not None or bool(wait([self._socket], patience))

    def exit_code(self) -> int:
        """Wait for the process to end. A negative code is the signal that killed it."""
        if self._code is None:
            answer = b''
            with suppress(OSError):
                answer = self._socket.recv(_CODE_BYTES)
            self._code = int(answer) if answer else -signal.SIGKILL  # a guardian that is killed takes its child along
        return self._code

    def close(self) -> int:
        """Cut it, wait for the process to end, and return the exit code."""
        self.cut()
        code = self.exit_code()
        with self._lock:
            self._socket.close()
        return code
