"""Inside the template: load torch and the user's objects once, then fork a worker whenever the driver asks.

A cold template loads nothing, and each of its workers does so for itself. That is for where a fork would be unsafe.
"""

from __future__ import annotations

import os
import socket
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from ..._util.frames import describe_error
from . import worker
from .forking import Hazard, Inheritance, fork_hazard, kept_forkable
from .guardian import adopt_orphans, kill_children, split_off_guardian
from .payload import MappedPayload

_REAP_SECONDS = 0.5


@dataclass(frozen=True)
class Readiness:
    """The template's one message to the driver. With neither field, it takes requests from now on."""

    error: str | None = None
    """What loading raised."""
    hazard: Hazard | None = None
    """Why it cannot be forked."""


def main(control: int, lifeline: int, payload_file: int, warm: int) -> NoReturn:
    """Serve the driver on the socket `control` until it closes."""
    split_off_guardian(control, lifeline, spare_descendants=True)  # the template's death is no reason to lose a trial
    adopt_orphans()
    for descriptor in (control, payload_file):
        os.set_inheritable(descriptor, False)
    worker.become_worker()
    connection = Connection(control)
    payload = MappedPayload(payload_file)
    readiness = Readiness()
    inheritance = None
    if warm:
        try:
            with kept_forkable() as threads:
                worker.import_libraries()
                payload.load()
            readiness = Readiness(hazard=fork_hazard(control))
            inheritance = Inheritance(threads)
        except BaseException as error:
            readiness = Readiness(error=describe_error(error))
    connection.send(readiness)
    if readiness == Readiness():
        _serve(socket.socket(fileno=control), payload, inheritance)
    worker.exit_process()


def _serve(control: socket.socket, payload: MappedPayload, inheritance: Inheritance | None) -> None:
    import psutil

    users_children = {child.pid for child in psutil.Process().children()}
    guardians: set[int] = set()
    while True:
        if wait([control], _REAP_SECONDS if guardians else None):
            message, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=2)
            if not message:
                return
            channel, lifeline = descriptors
            guardian = os.fork()
            if not guardian:
                control.close()
                _start_worker(channel, lifeline, payload, inheritance)
            guardians.add(guardian)
            os.close(channel)
            os.close(lifeline)
        if _reap(guardians):
            kill_children(but=guardians | users_children)


def _reap(guardians: set[int]) -> bool:
    """Take those that have ended out of `guardians`. Returns whether one was killed, and has left us its orphans."""
    was_killed = False
    for guardian in list(guardians):
        ended, status = os.waitpid(guardian, os.WNOHANG)
        if ended:
            guardians.remove(guardian)
            was_killed |= status != 0
    return was_killed


def _start_worker(channel: int, lifeline: int, payload: MappedPayload, inheritance: Inheritance | None) -> NoReturn:
    """In a new fork, which must never return into the template's loop."""
    try:
        os.setsid()
        split_off_guardian(channel, lifeline)
        worker.serve(channel, payload, inheritance)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
