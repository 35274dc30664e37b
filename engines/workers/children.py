"""Processes that a trial starts with `multiprocessing`, such as its data-parallel ranks.

A spawned process imports what it is sent by name, but a worker has no script to import. So in a worker, the user's
classes and functions go to it by value. Spawned or forked, it reports to the trial through a relay in the worker.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

from ...evaluator.reporting import RunningTrial, current_trial, running
from ...space.fixing import fixed_arch
from .payload import Preamble, pack, unpack

_for_life = ExitStack()  # what a spawned process stays inside


class Relay:
    """The worker's end: a thread that takes what the trial's processes report."""

    def __init__(self) -> None:
        self._inside, self.door = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._owner: int | None = os.getpid()
        self._trial: SharedTrial | None = None
        self._report: Callable[[float], bool]
        threading.Thread(target=self._serve, name='retiarii relay', daemon=True).start()
        reduction.dump = functools.partial(_dump, self)

    def __getstate__(self) -> dict[str, Any]:
        return {'door': self.door, '_owner': None}

    @contextmanager
    def trial(self, *fields: Any, report: Callable[[float], bool]) -> Iterator[SharedTrial]:
        """A trial with these fields of `RunningTrial`, whose processes may all report while the block lasts."""
        self._report, self._trial = report, SharedTrial(self, *fields)
        try:
            yield self._trial
        finally:
            self._trial = None

    def tell(self, trial_id: int, kind: str, value: Any) -> bool:
        """Pass a report on, from whichever process. Returns whether the trial is to stop."""
        if self._owner == os.getpid():
            return self._take(trial_id, kind, value)
        distributed = sys.modules.get('torch.distributed')
        if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
            return False  # rank 0 speaks for all
        ours, theirs = Pipe()  # a line of its own, so that no other process can take the answer
        with ours:
            with theirs:
                socket.send_fds(self.door, [b'.'], [theirs.fileno()])
            ours.send((trial_id, kind, value))
            return bool(ours.recv())

    def _take(self, trial_id: int, kind: str, value: Any) -> bool:
        if (trial := self._trial) is None or trial.id != trial_id:  # from something that an earlier trial left running
            return True
        if kind == 'final':
            vars(trial)['_final'] = value
            return False
        stop = self._report(value)
        trial.told_to_stop |= stop
        return stop

    def _serve(self) -> None:
        while True:
            for descriptor in socket.recv_fds(self._inside, 1, 1)[1]:
                with Connection(descriptor) as line, suppress(EOFError, OSError):
                    line.send(self._take(*line.recv()))


class SharedTrial(RunningTrial):
    """A running trial whose reports reach the worker from any of its processes."""

    told_to_stop = False

    def __init__(self, relay: Relay, *fields: Any) -> None:
        self._relay, self._fields = relay, fields
        super().__init__(*fields, functools.partial(relay.tell, fields[0], 'intermediate'))  # type: ignore[call-arg]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == '_final' and value is not None:
            self._relay.tell(self.id, 'final', value)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedTrial, (self._relay, *self._fields)


class _Call:
    """Unpickles as what `function(*arguments)` returns."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _dump(relay: Relay, value: object, file: IO[bytes], protocol: int | None = None) -> None:
    """In place of `multiprocessing.reduction.dump`, which pickles what a spawned process starts from."""
    pickler = reduction.ForkingPickler(file, protocol)
    if isinstance(value, BaseProcess):
        reducers = dict(pickler.dispatch_table)  # for queues, sockets and tensors in shared memory
        start = _Call(
            _start, Preamble.of_this_process(), pack((relay, current_trial()), reducers), pack(value, reducers)
        )
        pickler.dump(start)
    else:
        pickler.dump(value)


def _start(preamble: Preamble, context: bytes, process: bytes) -> BaseProcess:
    preamble.apply()
    relay, trial = unpack(context)
    reduction.dump = functools.partial(_dump, relay)
    if trial is not None:
        _for_life.enter_context(running(trial))
        _for_life.enter_context(fixed_arch(trial.sample, verbose=False))
    return unpack(process)
