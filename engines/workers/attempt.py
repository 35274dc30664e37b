"""One job in one worker process, as seen from outside that process."""

from __future__ import annotations

import math
import time

from ..base import LOG_FILE, Intermediate, Job, Outcome, timed_out
from .process import WorkerDied, WorkerProcess, tail
from .worker import train


class Attempt:
    """Starts `job` in a ready worker. A timeout and a crash become outcomes like any other."""

    def __init__(self, job: Job, worker: WorkerProcess) -> None:
        self.job, self.worker = job, worker
        self.signal_number: int | None = None
        """What killed the worker, if anything did."""
        worker.request(train, job)
        self._deadline = time.monotonic() + (job.timeout or math.inf)

    def next(self, patience: float = math.inf) -> Intermediate | Outcome | None:
        """The trial's next message, or `None` if there is none within `patience` seconds."""
        left = self._deadline - time.monotonic()
        try:
            message = self.worker.receive(None if min(left, patience) == math.inf else min(left, patience))
            if left > 0 or isinstance(message, Outcome):
                return message
        except TimeoutError:
            if patience < left:
                return None
        except WorkerDied as death:
            self.signal_number = death.signal_number
            return self._failure(str(death))
        self.worker.kill()
        self.worker.close()
        return self._failure(str(timed_out(self.job).error))

    def _failure(self, cause: str) -> Outcome:
        """A failure that left no traceback of its own: the end of the log says where it was."""
        log = tail(self.job.directory / LOG_FILE)
        return Outcome('failed', error=f'The end of its log:\n{log}\n{cause}' if log else cause, spoils_worker=True)
