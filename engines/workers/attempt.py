"""Running one job in a worker process, as seen from outside that process. `worker.train` is the other end."""

from __future__ import annotations

import math
import signal

from ...errors import StoreError
from ...trial import TrialDetails, has_saved_state
from ..base import Emit, Intermediate, Job, Notice, Outcome, Started, timed_out
from .deadline import Deadline
from .lifeline import WorkerDied
from .process import WorkerProcess, tail
from .thread import WorkerThread
from .worker import train

_MOST_ATTEMPTS = 3
_SIGNAL_SPREAD = 1.0  # seconds that a scheduler's SIGTERM may take to reach the driver after it reached a worker


class Questions:
    """The workers that wait for an answer. One may die meanwhile, and its trial's next must not get that answer."""

    def __init__(self) -> None:
        self._open: list[tuple[int, WorkerProcess]] = []

    def add(self, trial_id: int, worker: WorkerProcess) -> None:
        """Note that `worker` has reported an intermediate result. Any thread may call this."""
        self._open.append((trial_id, worker))

    def answer(self, trial_id: int, stop: bool) -> None:
        """Reply to the trial's oldest report that has no answer yet."""
        for position, (asking_id, worker) in enumerate(self._open):
            if asking_id == trial_id:
                del self._open[position]
                worker.send(stop)
                return


def run_job(job: Job, thread: WorkerThread, emit: Emit, questions: Questions, details: TrialDetails) -> Outcome | None:
    """Run a job to its end in a local worker. A trial that is killed from outside goes on, if it has saved a state.

    Args:
        job: The trial to run.
        thread: The calling thread, whose worker runs it.
        emit: Takes every event but `Finished`. That is left to the caller, which may run the job again.
        questions: Hears of each intermediate result that awaits an answer.
        details: Where the trial runs, for `Started`.

    Returns:
        The outcome, or `None` if the engine was closed meanwhile.

    Raises:
        StoreError: The trial could not write its files. It has no outcome, so a resume runs it again.
    """
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        worker = thread.worker()
        attempt = Attempt(job, worker, thread.reuse)
        emit(Started(job.id, details))
        outcome = attempt.follow(emit, questions)
        if outcome.spoils_worker:
            thread.discard()
            if thread.closing.wait(_SIGNAL_SPREAD if attempt.signal_number == signal.SIGTERM else 0):
                return None
        elif not thread.reuse:
            thread.release()
        if worker.missed_request:  # one that died while idle is no fault of this trial
            continue
        was_killed = attempt.signal_number in (signal.SIGKILL, signal.SIGTERM)
        if not (was_killed and attempts_left and has_saved_state(job.directory)):
            break
        emit(Notice(f'The worker of trial {job.id} was killed. The trial goes on from its last saved step.'))
    if outcome.store_error:
        raise StoreError(outcome.store_error)
    return outcome


class Attempt:
    """Starts `job` in a ready worker. A timeout and a crash become outcomes like any other."""

    def __init__(self, job: Job, worker: WorkerProcess, reuse: bool) -> None:
        self.job = job
        self.worker = worker
        self.signal_number: int | None = None
        """What killed the worker, if anything did."""
        worker.request(train, job, reuse)
        self._deadline = Deadline(job.timeout)

    def follow(self, emit: Emit, questions: Questions) -> Outcome:
        """Emit the trial's intermediate results until it ends."""
        while True:
            message = self.next()
            if isinstance(message, Outcome):
                return message
            if message is not None:
                if self.job.awaits_answers:
                    questions.add(self.job.id, self.worker)
                emit(message)

    def next(self, patience: float = math.inf) -> Intermediate | Outcome | None:
        """The trial's next message, or `None` if there is none within `patience` seconds."""
        waiting = Deadline(patience)
        while True:
            turns = [turn for turn in (self._deadline.turn(), waiting.turn()) if turn is not None]
            try:
                message: Intermediate | Outcome = self.worker.receive(min(turns, default=None))
            except TimeoutError:
                if not self._deadline.left():
                    return self._time_out()
                if not waiting.left():
                    return None
            except WorkerDied as death:
                self.signal_number = death.signal_number
                return self._failure(str(death))
            else:
                is_overdue = isinstance(message, Intermediate) and not self._deadline.left()
                return self._time_out() if is_overdue else message  # reporting must not keep a trial alive

    def _time_out(self) -> Outcome:
        self.worker.kill()
        self.worker.close()
        return self._failure(str(timed_out(self.job).error))

    def _failure(self, cause: str) -> Outcome:
        """A failure that left no traceback of its own: the end of the log says where it was."""
        log = tail(self.job.log)
        return Outcome('failed', error=f'The end of its log:\n{log}\n{cause}' if log else cause, spoils_worker=True)
