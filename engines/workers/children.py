"""Processes that a trial starts with `multiprocessing`, such as its data-parallel ranks.

A spawned process imports what it is sent by name, but a worker has no script to import. So in a worker, the user's
classes and functions go to it by value. Spawned or forked, it reports to the trial through a relay in the worker.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

from ..._util.ranks import own_rank
from ...evaluator.reporting import ReportedMetric, RunningTrial, current_trial, running
from ...space.fixing import fixed_arch
from .payload import Preamble, Reducers, pack_for_child, unpack

_until_exit = ExitStack()  # the contexts that a spawned process stays inside


class Relay:
    """Carries reports from any process of a trial to the worker, where a thread takes them.

    The worker makes one. Forks inherit it, and spawned processes are sent it.
    """

    def __init__(self) -> None:
        self._receiver, self._sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._worker_pid: int | None = os.getpid()
        self._trial: SharedTrial | None = None
        self._on_intermediate: Callable[[float], bool]
        threading.Thread(target=self._serve, name='retiarii relay', daemon=True).start()
        reduction.dump = functools.partial(_dump, self)

    def __getstate__(self) -> dict[str, object]:
        return {'_sender': self._sender, '_worker_pid': None}

    @contextmanager
    def sharing(self, trial: RunningTrial) -> Iterator[SharedTrial]:
        """A stand-in for `trial`, to which all its processes may report while the block lasts."""
        self._on_intermediate = trial._on_intermediate
        self._trial = SharedTrial(self, _settings_of(trial))
        try:
            yield self._trial
        finally:
            self._trial = None

    def send(self, trial_id: int, result: float | ReportedMetric) -> bool:
        """Pass on an intermediate result (a float) or the final one. Returns whether the trial is to stop."""
        if self._worker_pid == os.getpid():
            return self._take(trial_id, result)
        if own_rank() != 0:  # rank 0 speaks for all
            return False
        ours, theirs = Pipe()  # a line of its own, so that no other process can take the answer
        with ours:
            with theirs:
                socket.send_fds(self._sender, [b'.'], [theirs.fileno()])
            ours.send((trial_id, result))
            return bool(ours.recv())

    def _take(self, trial_id: int, result: float | ReportedMetric) -> bool:
        trial = self._trial
        if trial is None or trial.id != trial_id:  # from something that an earlier trial left running
            return True
        if isinstance(result, ReportedMetric):
            trial._final = result
            return False
        stop = self._on_intermediate(result)
        trial.told_to_stop |= stop
        return stop

    def _serve(self) -> None:
        while True:
            _, descriptors, _, _ = socket.recv_fds(self._receiver, bufsize=1, maxfds=1)
            for descriptor in descriptors:
                with Connection(descriptor) as line, suppress(EOFError, OSError):  # its sender has died
                    line.send(self._take(*line.recv()))


def _settings_of(trial: RunningTrial) -> dict[str, Any]:
    """The fields of `trial` that are the same in each of its processes."""
    names = (field.name for field in dataclasses.fields(trial))
    return {name: getattr(trial, name) for name in names if name not in ('_on_intermediate', '_final', '_loops')}


class SharedTrial(RunningTrial):
    """A running trial whose reports reach the worker from any of its processes."""

    def __init__(self, relay: Relay, settings: dict[str, Any]) -> None:
        super().__init__(**settings, _on_intermediate=functools.partial(relay.send, settings['id']))
        self._relay = relay
        self.told_to_stop = False
        """In the worker: whether any process of the trial has had that answer."""

    def _report_final(self, result: ReportedMetric) -> None:
        super()._report_final(result)
        self._relay.send(self.id, result)

    def __reduce__(self) -> tuple[object, ...]:
        return SharedTrial, (self._relay, _settings_of(self))


class _PackedProcess:
    """Unpickles as `process`, in an interpreter that has been made like this one and is inside the same trial."""

    def __init__(self, relay: Relay, process: BaseProcess, reducers: Reducers) -> None:
        self._preamble = Preamble.of_this_process()
        self._context = pack_for_child((relay, current_trial()), reducers)
        self._process = pack_for_child(process, reducers)

    def __reduce__(self) -> tuple[object, ...]:
        return _start, (self._preamble, self._context, self._process)


def _dump(relay: Relay, value: object, file: IO[bytes], protocol: int | None = None) -> None:
    """In place of `multiprocessing.reduction.dump`, which pickles what a spawned process starts from."""
    pickler = reduction.ForkingPickler(file, protocol)
    if isinstance(value, BaseProcess):
        reducers = dict(pickler.dispatch_table)  # for queues, sockets and tensors in shared memory
        value = _PackedProcess(relay, value, reducers)
    pickler.dump(value)


def _start(preamble: Preamble, context: bytes, process: bytes) -> BaseProcess:
    preamble.apply()
    preamble.cuda.apply()
    relay, trial = unpack(context)
    reduction.dump = functools.partial(_dump, relay)
    if trial is not None:
        _until_exit.enter_context(running(trial))
        _until_exit.enter_context(fixed_arch(trial.sample, verbose=False))
    unpacked = unpack(process)
    preamble.apply_logging()
    return unpacked
