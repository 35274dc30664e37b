"""Inside a worker process: answer the driver's requests.

A request is `(function, arguments)`, answered with `function(worker, *arguments)`.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import io
import logging
import multiprocessing.util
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
from ..._util.state import collector_paused
from ..._util.switches import preserved_globals
from ...errors import WorkerError
from ..base import Intermediate, Job, Outcome
from ..execution import failure, release_gpu_memory, run_trial, running_trial
from .children import Relay
from .forking import Inheritance
from .handles import flush_at_the_end, flush_handles, open_files
from .payload import MappedPayload, unpack
from .tensor_transfer import move_to_gpu

_IN_WORKER = 'RETIARII_WORKER'
_serving = False


class Worker:
    """What a request finds in this process: the line to the driver, and the object that the driver packed."""

    def __init__(self, connection: Connection, payload: MappedPayload, packed: bytes | None) -> None:
        self.connection = connection
        self.relay = Relay()
        self.payload = payload
        self.shared: Any = payload.value if packed is None else unpack(packed)
        """The driver's object, the same one for every request."""
        self._is_touched = False

    def fresh(self) -> Any:
        """The template's object as no request has touched it. Only a worker that is reused needs a copy for that."""
        if self._is_touched:
            return self.payload.copy()
        self._is_touched = True
        return self.payload.value


def become_worker() -> None:
    """Set this process up to run the user's code, before any of that is imported."""
    global _serving
    _serving = True
    os.environ[_IN_WORKER] = '1'
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors='backslashreplace')


def import_libraries() -> None:
    """Import what nearly every trial needs, which takes seconds."""
    with collector_paused():  # it would take a quarter of that time, and find nothing
        import numpy.random  # noqa: F401

        from ..._util.torch_compat import import_compiler

        import_compiler()  # an optimizer's constructor does
        gc.freeze()


def serve(channel: int, payload: MappedPayload, inheritance: Inheritance | None) -> NoReturn:
    """Answer on the socket `channel` until the driver closes it. Without `inheritance`, nothing is loaded yet."""
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    with suppress(EOFError, ConnectionError):
        os.environ.update(connection.recv())
        if inheritance is None:
            import_libraries()
        packed = connection.recv()
        try:
            if inheritance is None:
                payload.load()
                flush_at_the_end(*open_files())
                gc.freeze()
            else:
                inheritance.take_up()
            worker = Worker(connection, payload, packed)
        except BaseException as error:
            connection.send(describe_error(error))
        else:
            connection.send(None)
            while True:
                function, arguments = connection.recv()
                connection.send(function(worker, *arguments))
    flush_at_the_end(*open_files())
    threading._shutdown()  # type: ignore[attr-defined]  # waits for threads, as the end of a script does
    exit_process()


def exit_process() -> NoReturn:
    """End as Python does, but without tearing torch down, which would take longer than many a trial."""
    try:
        atexit._run_exitfuncs()
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]  # a fork has dropped this exit handler
        flush_handles()
        logging.shutdown()  # and this one
    finally:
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


def train(worker: Worker, job: Job, reuse: bool) -> Outcome:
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
            outcome = _run_and_tidy(worker, job, report) if reuse else _run(worker, job, report)
    except (Exception, KeyboardInterrupt) as error:  # it could not start, or interrupted itself: Ctrl-C never gets here
        outcome = failure(job, error)
    with reporting:
        over = True
    return outcome


def _run(worker: Worker, job: Job, report: Callable[[float], bool]) -> Outcome:
    space = worker.fresh()
    worker.payload.cuda.apply()
    move_to_gpu()
    with worker.relay.sharing(running_trial(space, job, report)) as trial:
        outcome = run_trial(space, job, trial)
    if trial.told_to_stop and outcome.status == 'failed':  # a rank that is stopped early takes the others down
        return Outcome('pruned', spoils_worker=True)
    return outcome


def _run_and_tidy(worker: Worker, job: Job, report: Callable[[float], bool]) -> Outcome:
    """For a worker that goes on to other trials."""
    with preserved_globals():
        outcome = _run(worker, job, report)
    gc.collect()  # a model and its trainer often form a cycle. It is quick, as all that was imported is frozen
    release_gpu_memory()
    return outcome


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
        flush_handles()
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
