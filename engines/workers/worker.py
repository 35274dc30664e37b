"""Inside a worker process: load the user's objects once, then answer the driver's requests.

A request is `(function, arguments)`, answered with `function(worker, *arguments)`.
"""

from __future__ import annotations

import atexit
import faulthandler
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from ..._util.frames import describe_error
from ...errors import WorkerError
from ..base import Intermediate, Job, Outcome
from ..execution import release_gpu_memory, run_trial, running_trial
from .children import Relay
from .payload import unpack

_IN_WORKER = 'RETIARII_WORKER'
_serving = False


class Worker:
    """What a request finds in this process: the line to the driver, and the object that the driver packed."""

    def __init__(self, connection: Connection, payload: bytes) -> None:
        self.connection = connection
        self.relay = Relay()
        self._payload = payload
        self._loaded: Any = unpack(payload)

    @property
    def shared(self) -> Any:
        """The driver's object, the same one for every request."""
        return self._loaded

    def fresh(self) -> Any:
        """A copy of the driver's object that no request has touched."""
        loaded = self._loaded
        self._loaded = None
        return unpack(self._payload) if loaded is None else loaded


def serve(channel: int) -> NoReturn:
    """Answer on the socket `channel` until the driver closes it."""
    global _serving
    _serving = True
    os.environ[_IN_WORKER] = '1'
    os.set_inheritable(channel, False)
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors='backslashreplace')
    import torch  # noqa: F401 (the slow part, done while the driver is still packing)

    connection = Connection(channel)
    with suppress(EOFError, ConnectionError):
        try:
            connection.recv().apply()
            worker = Worker(connection, connection.recv_bytes())
        except BaseException as error:
            connection.send(describe_error(error))
        else:
            connection.send(None)
            while True:
                function, arguments = connection.recv()
                connection.send(function(worker, *arguments))
    atexit._run_exitfuncs()  # writers of logs flush here; tearing torch down would take longer than most trials
    _flush()
    os._exit(0)


def refuse_search_on_import() -> None:
    """Stop a script that a worker imports from starting its search again, and so on for ever."""
    if not _serving and _IN_WORKER in os.environ and 'LOCAL_RANK' in os.environ:
        raise WorkerError(
            f"A trial ran {sys.argv[0]} again to get a data-parallel process, as Lightning's strategy='ddp' does, and "
            "that would start a second search. Use strategy='ddp_spawn' or 'ddp_fork'."
        )
    frame: FrameType | None = sys._getframe() if _serving else None
    while frame is not None:
        if frame.f_code.co_name == '<module>' and (file := frame.f_globals.get('__file__')):
            raise WorkerError(
                f'A worker imported {file}, which starts a search when it is imported. '
                "Put that part under `if __name__ == '__main__':`."
            )
        frame = frame.f_back


def train(worker: Worker, job: Job) -> Outcome:
    """The request that runs a trial. Its intermediate results go to the driver before the reply."""
    reporting = threading.Lock()  # the trial's threads share one connection
    over = False

    def report(value: float) -> bool:
        with reporting:
            if over:  # from a thread that the trial left running
                return True
            worker.connection.send(Intermediate(job.id, value))
            return job.awaits_answers and worker.connection.recv()

    try:
        job.directory.mkdir(parents=True, exist_ok=True)
        with _output_to(job.log), _traceback_before(job.timeout):
            outcome = _run(worker, job, report)
    except OSError as error:
        outcome = Outcome('failed', error=f'The trial could not start: {error}')
    except KeyboardInterrupt as error:  # the trial's own, since Ctrl-C reaches only the driver
        outcome = Outcome('failed', error=describe_error(error))
    with reporting:
        over = True
    release_gpu_memory()
    return outcome


def _run(worker: Worker, job: Job, report: Callable[[float], bool]) -> Outcome:
    space = worker.fresh()
    with worker.relay.sharing(running_trial(space, job, report)) as trial:
        outcome = run_trial(space, job, trial)
    if trial.told_to_stop and outcome.status == 'failed':  # a rank that is stopped early takes the others down
        return Outcome('pruned', spoils_worker=True)
    return outcome


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Send the output of this process, of its C libraries and of its children to a file."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    earlier = os.dup(1)
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        yield
    finally:
        _flush()
        os.dup2(earlier, 1)
        os.dup2(earlier, 2)
        os.close(earlier)
        os.close(log)


@contextmanager
def _traceback_before(timeout: float | None) -> Iterator[None]:
    """Log where each thread stands just before the driver ends a trial that hangs."""
    if timeout is not None:
        faulthandler.dump_traceback_later(max(timeout - 0.1, timeout * 0.9), file=2)
    try:
        yield
    finally:
        if timeout is not None:
            faulthandler.cancel_dump_traceback_later()
