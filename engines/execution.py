"""Running one trial in this process. Every engine ends up here."""

from __future__ import annotations

import dataclasses
import gc
import math
import os
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidMutation, MetricError
from ..evaluator.reporting import RunningTrial, TrialPruned, read_metric, running
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..space.fixing import fixed_arch
from .base import LOG_FILE, Job, Outcome
from .switches import preserved_globals, seed_everything

if TYPE_CHECKING:
    import torch

_OUT_OF_MEMORY = ('out of memory', "can't allocate memory", 'alloc_failed')
_STICKY = ('cuda error', 'device-side assert', 'nccl error')  # the CUDA context stays broken after these
_LONGEST_ERROR = 20_000


class Abandoned(BaseException):
    """Raised into a trial from outside, to end it with no outcome."""


class CandidateFactory:
    """The `model_cls` that an evaluator gets: each call builds the candidate anew."""

    def __init__(self, space: SearchSpace, sample: Sample, plan: dict[str, Any] | None = None) -> None:
        self.space, self.sample, self.plan = space, sample, plan
        self.__name__ = space.source.cls.__name__

    def __call__(self, **overrides: Any) -> torch.nn.Module:
        model = self.space.build(self.sample, **overrides)
        if self.plan is None:
            return model
        from ..checkpoint import Plan, apply_plan

        return apply_plan(model, Plan.from_json(self.plan))

    def __getattr__(self, name: str) -> Any:
        """It stands for the user's class, so it has that class's constants and names."""
        if 'space' not in vars(self) or (name.startswith('__') and name != '__qualname__'):
            raise AttributeError(name)
        return getattr(self.space.source.cls, name)

    def __repr__(self) -> str:
        return f'<{self.__name__} for {self.sample}>'


def describe_error(error: BaseException) -> str:
    """The traceback, from the first frame that is the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get('__name__', '').partition('.')[0] == 'retiarii_py':
        frames = frames.tb_next
    text = ''.join(traceback.format_exception(type(error), error, frames)).rstrip()
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f'{text[:half]}\n...\n{text[-half:]}'


def trial_fields(space: SearchSpace, job: Job) -> tuple[int, Sample, Path, int, str]:
    """The public fields of the job's `RunningTrial`."""
    return job.id, space.revived(job.sample), job.directory, job.seed, job.run_id


def run_trial(space: SearchSpace, job: Job, trial: RunningTrial) -> Outcome:
    """Train the job's candidate with the space's evaluator, which reports to `trial`."""
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with preserved_globals(), running(trial):
        os.environ['NNI_OUTPUT_DIR'] = str(job.directory)
        seed_everything(job.seed)
        try:
            outcome = _evaluate(space, job, trial)
        except TrialPruned:
            outcome = Outcome('pruned')
        except InvalidMutation as error:
            outcome = Outcome('rejected', error=f'InvalidMutation: {error}')
        except (Abandoned, KeyboardInterrupt):
            raise
        except BaseException as error:
            outcome = _failure(error)
    if outcome.status == 'failed':
        with suppress(OSError), open(job.directory / LOG_FILE, 'a', errors='backslashreplace') as log:
            print(outcome.error, file=log)
    if torch.cuda.is_initialized() and not outcome.spoils_worker and (peak := torch.cuda.max_memory_allocated()):
        measured = {'peak_allocated': peak, 'peak_reserved': torch.cuda.max_memory_reserved()}
        details = {'measured': {**measured, 'gpu': torch.cuda.get_device_name()}}
        outcome = dataclasses.replace(outcome, details=details, used_gpu=True)
    return outcome


def release_gpu_memory() -> None:
    """Give back to the GPU all that the allocator keeps for tensors that are no longer used."""
    import torch

    if torch.cuda.is_initialized():
        gc.collect()  # a model and its optimizer or trainer often form a cycle
        with suppress(RuntimeError):  # the context is broken, and its worker about to be replaced
            torch._C._cuda_clearCublasWorkspaces()  # each would pin the whole segment that it was cut from
            torch.cuda.empty_cache()


def _evaluate(space: SearchSpace, job: Job, trial: RunningTrial) -> Outcome:
    returned = None
    evaluator = space.evaluator_for(job.sample)
    try:
        with fixed_arch(trial.sample, verbose=False):
            returned = evaluator.evaluate(CandidateFactory(space, job.sample, job.plan))
    except SystemExit as error:
        if error.code or trial._final is None:
            raise
    if trial._final is None and returned is None:
        raise MetricError('The evaluator reported no result: call report_final_result(metric), or return the metric.')
    metric, entries = trial._final or read_metric(returned)
    if not math.isfinite(metric):
        raise MetricError(f'The result is {"NaN" if math.isnan(metric) else metric}, not a finite number.')
    return Outcome('succeeded', metric, entries)


def _failure(error: BaseException) -> Outcome:
    text = describe_error(error)
    from_child = type(error).__name__ == 'ProcessRaisedException'  # torch.multiprocessing.spawn quotes the traceback
    message = f'{type(error).__name__}: {error}'.lower() if from_child or isinstance(error, RuntimeError) else ''
    out_of_memory = isinstance(error, MemoryError) or any(sign in message for sign in ('outofmemory', *_OUT_OF_MEMORY))
    spoils = out_of_memory or any(sign in message for sign in _STICKY)
    return Outcome('failed', error=text, out_of_memory=out_of_memory, spoils_worker=spoils)
