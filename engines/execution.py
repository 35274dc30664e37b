"""Running one trial in this process. Every engine ends up here."""

from __future__ import annotations

import dataclasses
import errno
import gc
import math
import os
from collections.abc import Callable
from contextlib import suppress

from .._util.frames import describe_error
from .._util.switches import seed_everything
from ..cost.factory import CandidateFactory
from ..errors import InvalidMutation, MetricError, StoreError
from ..evaluator.reporting import RunningTrial, TrialPruned, read_metric, running
from ..mutators import SearchSpace
from ..space.fixing import fixed_arch
from ..trial import MeasuredPeaks
from .base import Job, Outcome

# Looked for in the text of an error, which is all that arrives from a rank or a loader's worker.
_NO_ROOM = ('No space left on device', 'Disk quota exceeded', f'{StoreError.__module__}.StoreError: Could not write')


class Abandoned(BaseException):
    """Raised into a trial from outside, to end it with no outcome."""


def running_trial(space: SearchSpace, job: Job, on_intermediate: Callable[[float], bool]) -> RunningTrial:
    """What `current_trial` returns during `job`. `on_intermediate` takes a result, and says whether to stop."""
    sample = space.revived(job.sample)
    return RunningTrial(
        job.id,
        sample,
        job.directory,
        job.seed,
        job.run_id,
        on_intermediate,
        _saves_whole=space.source._saves_whole,
        _optimize_mode=job.optimize_mode,
        _ranked_entry=job.ranked_entry,
    )


def run_trial(space: SearchSpace, job: Job, trial: RunningTrial) -> Outcome:
    """Train the job's candidate with the space's evaluator, which reports to `trial`.

    Whatever the evaluator raises becomes the outcome, except `Abandoned` and `KeyboardInterrupt`.
    """
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with running(trial):
        os.environ['NNI_OUTPUT_DIR'] = str(job.directory)
        seed_everything(job.seed)
        try:
            outcome = evaluate(space, job, trial)
        except TrialPruned:
            outcome = Outcome('pruned')
        except InvalidMutation as error:
            outcome = Outcome('rejected', error=f'InvalidMutation: {error}')
        except (Abandoned, KeyboardInterrupt):
            raise
        except BaseException as error:
            outcome = failure(job, error)
    if outcome.status == 'failed':
        with suppress(OSError), open(job.log, 'a', errors='backslashreplace') as log:
            print(outcome.error, file=log)
    if trial._unsaved:
        outcome = dataclasses.replace(outcome, details={'unsaved': trial._unsaved})
    return _with_gpu_peaks(outcome)


def evaluate(space: SearchSpace, job: Job, trial: RunningTrial) -> Outcome:
    """Call the evaluator and read its result. Unlike `run_trial`, this lets every error through."""
    returned = None
    evaluator = space.evaluator_for(job.sample)
    try:
        with fixed_arch(trial.sample, verbose=False):
            returned = evaluator.evaluate(CandidateFactory(space, job.sample, job.plan))
    except SystemExit as error:  # a script may report its result and then exit
        if error.code or trial._final is None:
            raise
    if trial._final is None and returned is None:
        raise MetricError('The evaluator reported no result: call report_final_result(metric), or return the metric.')
    metric, entries = trial._final or read_metric(returned, job.ranked_entry)
    if not math.isfinite(metric):
        raise MetricError(f'The result is {"NaN" if math.isnan(metric) else metric}, not a finite number.')
    return Outcome('succeeded', metric, entries)


def failure(job: Job, error: BaseException) -> Outcome:
    """The outcome of a trial that raised `error`."""
    from .._util.torch_compat import breaks_cuda_context, is_out_of_memory

    out_of_memory = is_out_of_memory(error)
    return Outcome(
        'failed',
        error=describe_error(error),
        out_of_memory=out_of_memory,
        spoils_worker=out_of_memory or breaks_cuda_context(error),
        store_error=_store_error(job, error),
    )


def _store_error(job: Job, error: BaseException) -> str | None:
    """What to end the run with, if the fault behind `error` is the disk's and not the candidate's."""
    from .._util.torch_compat import is_failed_write

    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, StoreError) and isinstance(cause.__cause__, OSError):  # not about some other run
            return str(cause)
        lacks_room = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
        if lacks_room or is_failed_write(cause) or any(words in str(cause) for words in _NO_ROOM):
            gist = str(cause).strip().splitlines()[-1]
            return f'Trial {job.id} could not write its files ({gist}). Make room, then resume: it will run again.'
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None


def _with_gpu_peaks(outcome: Outcome) -> Outcome:
    """`outcome` with the memory that the trial really took, if it used a GPU that still answers."""
    import torch

    if outcome.spoils_worker or not torch.cuda.is_initialized():
        return outcome
    peak_allocated = torch.cuda.max_memory_allocated()
    if not peak_allocated:
        return outcome
    measured = MeasuredPeaks(
        peak_allocated=peak_allocated, peak_reserved=torch.cuda.max_memory_reserved(), gpu=torch.cuda.get_device_name()
    )
    return dataclasses.replace(outcome, details={**outcome.details, 'measured': measured}, used_gpu=True)


def release_gpu_memory() -> None:
    """Give back to the GPU all that the allocator keeps for tensors that are no longer used."""
    import torch

    from .._util.torch_compat import clear_cublas_workspaces

    if torch.cuda.is_initialized():
        gc.collect()  # a model and its optimizer or trainer often form a cycle
        with suppress(RuntimeError):  # the context is broken, and its worker about to be replaced
            clear_cublas_workspaces()  # each would pin the whole segment that it was cut from
            torch.cuda.empty_cache()
