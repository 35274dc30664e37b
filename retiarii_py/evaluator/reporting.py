"""What an evaluator can call while its trial runs. Outside a trial, results are only checked and logged."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import MetricError
from ..space.decision import Sample

if TYPE_CHECKING:
    import torch

WEIGHTS_FILE = 'weights.pt'

_logger = logging.getLogger('retiarii_py')


class TrialPruned(BaseException):
    """Raised by `report_intermediate_result` to stop a trial early. `except Exception` lets it through."""


@dataclass
class RunningTrial:
    """The trial that an evaluator is running."""

    id: int
    sample: Sample
    directory: Path
    """For the trial's files. A trial that runs again after an interruption gets the same one."""
    seed: int
    run_id: str
    _on_intermediate: Callable[[float], bool] = field(repr=False)
    _final: tuple[float, dict[str, Any]] | None = field(default=None, repr=False)


_current: ContextVar[RunningTrial | None] = ContextVar('retiarii_py.trial', default=None)
_running: list[RunningTrial] = []  # for threads that the evaluator starts, which inherit no context


def current_trial() -> RunningTrial | None:
    """The trial that is running, or `None` outside one."""
    return _current.get() or (_running[-1] if _running else None)


@contextmanager
def running(trial: RunningTrial) -> Iterator[None]:
    """Make `trial` the one that results are reported to."""
    token = _current.set(trial)
    _running.append(trial)
    try:
        yield
    finally:
        _running[:] = [each for each in _running if each is not trial]
        _current.reset(token)


def _number(value: Any) -> float | None:
    if hasattr(value, 'item') and math.prod(getattr(value, 'shape', (0,))) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def read_metric(metric: Any) -> tuple[float, dict[str, Any]]:
    """The number to optimize and, of a dict, all entries as JSON."""
    entries = {}
    if isinstance(metric, Mapping):
        if 'default' not in metric:
            raise MetricError(f"A dict result needs a 'default' key, which is optimized. It has {list(metric)}.")
        for key, value in metric.items():
            number = _number(value)
            entries[str(key)] = number if number is not None and math.isfinite(number) else str(value)
        metric = metric['default']
    if (number := _number(metric)) is None:
        shown = repr(metric) if len(repr(metric)) < 80 else f'a {type(metric).__name__}'
        raise MetricError(f"A result must be a number, a 0-dim tensor or a dict with a 'default' key, not {shown}.")
    return number, entries


def report_intermediate_result(metric: Any) -> None:
    """Record a point of the learning curve. If an early-stopping rule ends the trial, this call does not return."""
    number, _ = read_metric(metric)
    if (trial := current_trial()) is None:
        _logger.info('Intermediate result: %s', metric)
    elif trial._on_intermediate(number):
        raise TrialPruned


def report_final_result(metric: Any) -> None:
    """Set the trial's result: a number, a 0-dim tensor, or a dict whose `default` entry is optimized."""
    result = read_metric(metric)
    if (trial := current_trial()) is None:
        _logger.info('Final result: %s', metric)
    else:
        trial._final = result


def save_weights(model: torch.nn.Module | Mapping[str, Any]) -> None:
    """Keep a trained candidate, or its `state_dict`, for `export_top_models(formatter='instance')`."""
    import torch

    if (trial := current_trial()) is None:
        return
    wrappers = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(model, wrappers) or hasattr(model, '_orig_mod'):  # the latter comes from torch.compile
        model = model.module if isinstance(model, wrappers) else model._orig_mod  # type: ignore[union-attr, assignment]
    partial = trial.directory / f'{WEIGHTS_FILE}.{os.getpid()}.partial'
    try:
        with partial.open('wb') as file:
            torch.save(dict(model) if isinstance(model, Mapping) else model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(trial.directory / WEIGHTS_FILE)
    finally:
        partial.unlink(missing_ok=True)
