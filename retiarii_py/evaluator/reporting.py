"""What an evaluator can call while its trial runs. Outside a trial, results are only checked and logged."""

from __future__ import annotations

import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import MetricError
from ..mutators.search_space import PRETRAINED
from ..space.context import ContextStack
from ..space.decision import Sample
from ..space.values import stable_repr
from ..trial import WEIGHTS_FILE, OptimizeMode

if TYPE_CHECKING:
    import torch

_LONGEST_SHOWN = 80
_OTHER_RESULTS_FILE = 'intermediate_results.jsonl'

_logger = logging.getLogger('retiarii_py')


class TrialPruned(BaseException):
    """Raised by `report_intermediate_result` to stop a trial early. `except Exception` lets it through."""


class ReportedMetric(NamedTuple):
    """A result that has been checked."""

    number: float
    """What is optimized."""
    entries: dict[str, Any]
    """Of a dict result, all entries, as JSON can hold them: NaN, the infinities and other objects are text."""


@dataclass
class RunningTrial:
    """The trial that an evaluator is running, as `current_trial` returns it.

    Attributes:
        id: Its number in the run.
        sample: The value that each label has in this candidate.
        directory: For the trial's files. A trial that runs again after an interruption gets the same one.
        seed: What the generators of Python, NumPy and torch were seeded with.
        run_id: The name of the run's folder.
        profiling: True while `RunProfiler` follows the evaluator without training.
    """

    id: int
    sample: Sample
    directory: Path
    seed: int
    run_id: str
    _on_intermediate: Callable[[float], bool] = field(repr=False)
    _final: ReportedMetric | None = field(default=None, repr=False)
    _loops: int = field(default=0, repr=False)
    """How many `resumable` loops it has begun."""
    profiling: bool = False
    _pretrained: dict[str, str] = field(default_factory=dict, repr=False)
    """The digest of each tensor of the candidate that its constructor took from a file, by name."""
    _saves_whole: bool = field(default=True, repr=False)
    """The default of `save_weights`. Programs read the file of a space that is a class as a `state_dict`."""
    _optimize_mode: OptimizeMode | None = field(default=None, repr=False)
    """The direction that the user gave the strategy, if any."""
    _ranked_entry: str | None = field(default=None, repr=False)
    """The objective that is the metric of a dict result without a `'default'`."""
    _unsaved: list[str] = field(default_factory=list, repr=False)
    """The variables that its `resumable` loops change and do not save."""

    @property
    def tags(self) -> dict[str, object]:
        """Its `trial_id` and a `sample.LABEL` for each choice, as plain values for a CSV row or a tracker."""
        tags: dict[str, object] = {'trial_id': self.id}
        for label, value in self.sample.items():
            tags[f'sample.{label}'] = value if type(value) in (bool, int, float, str) else stable_repr(value)
        return tags

    def _report_intermediate(self, value: float) -> None:
        """Pass a point of the learning curve to the engine, and end the trial if that is the answer."""
        should_stop = self._on_intermediate(value)
        if should_stop:
            raise TrialPruned

    def _report_final(self, result: ReportedMetric) -> None:
        """Keep the result, which the engine reads when the evaluator has returned."""
        self._final = result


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
        with ContextStack(PRETRAINED, None if trial.profiling else trial._pretrained):
            yield
    finally:
        _running[:] = [each for each in _running if each is not trial]
        _current.reset(token)


def _number(value: Any) -> float | None:
    """A real number, or an array or tensor with one element, as a float. `None` for anything else."""
    if hasattr(value, 'item') and hasattr(value, 'shape') and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _entry(value: Any) -> Any:
    """`value` as plain data. Arrays and tensors become lists."""
    number = _number(value)
    if number is not None:
        return number if math.isfinite(number) else str(number)
    return _as_json(value)


def _as_json(value: Any) -> Any:
    if hasattr(value, 'tolist') and hasattr(value, 'shape'):
        value = value.tolist()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    return str(value)


def read_metric(metric: object, ranked_entry: str | None = None) -> ReportedMetric:
    """Check what an evaluator has reported or returned. Raises `MetricError` if it is no result.

    Of a dict without a `'default'`, the metric is `ranked_entry`.
    """
    entries = {}
    if isinstance(metric, Mapping):
        name = 'default' if 'default' in metric or ranked_entry is None else ranked_entry
        if name not in metric:
            raise MetricError(f'A dict result needs a {name!r} key, which is optimized. It has {list(metric)}.')
        entries = {str(key): _entry(value) for key, value in metric.items()}
        metric = metric[name]
    number = _number(metric)
    if number is None:
        shown = repr(metric) if len(repr(metric)) < _LONGEST_SHOWN else f'a {type(metric).__name__}'
        raise MetricError(f"A result must be a number, a 0-dim tensor or a dict with a 'default' key, not {shown}.")
    return ReportedMetric(number, entries)


def report_intermediate_result(metric: object) -> None:
    """Record a point of the learning curve. If an early-stopping rule ends the trial, this call does not return.

    Args:
        metric: A number, a 0-dim tensor, or a dict whose `default` entry is one. Any other dict is no point of the
            curve, and becomes a line of `intermediate_results.jsonl` in the trial's directory.

    Raises:
        MetricError: If `metric` is none of these.
    """
    if isinstance(metric, Mapping) and 'default' not in metric:
        _keep_beside_the_curve(metric)
        return
    result = read_metric(metric)
    trial = current_trial()
    if trial is None:
        _logger.info('Intermediate result: %s', metric)
    else:
        trial._report_intermediate(result.number)


def _keep_beside_the_curve(entries: Mapping[object, object]) -> None:
    trial = current_trial()
    if trial is None:
        _logger.info('Intermediate result: %s', entries)
        return
    file = trial.directory / _OTHER_RESULTS_FILE
    if not file.exists():
        warnings.warn(
            f"An intermediate result has no 'default' key, so the learning curve and early stopping do not see it. "
            f'Such results are kept in {file}.',
            stacklevel=3,
        )
    trial.directory.mkdir(parents=True, exist_ok=True)
    with file.open('a', encoding='utf-8') as lines:
        lines.write(json.dumps(_as_json(entries)) + '\n')


def report_final_result(metric: object) -> None:
    """Set the trial's result. The last call counts, and goes before what the evaluator returns.

    Args:
        metric: A number, a 0-dim tensor, or a dict whose `default` entry is optimized. The dict's entries become
            the trial's `metrics`. It needs no `default` if the strategy's `objectives` name other entries in its place.

    Raises:
        MetricError: If `metric` is none of these.

    Example:
        >>> report_final_result({'default': 0.93, 'recall': 0.88})
    """
    trial = current_trial()
    if trial is not None and trial.profiling and isinstance(metric, Mapping):
        metric = {'default': 0.0, **metric}  # which entries it needs is known only to a real trial
    result = read_metric(metric, trial._ranked_entry if trial else None)
    if trial is None:
        _logger.info('Final result: %s', metric)
    else:
        trial._report_final(result)


def save_weights(model: torch.nn.Module | Mapping[str, Any], whole: bool | None = None) -> None:
    """Keep trained weights for `export_top_models(formatter='instance')`. Outside a trial, this does nothing.

    Args:
        model: The trained candidate, or its `state_dict`. It may be compiled, averaged, wrapped for data parallelism
            or held by a Lightning module.
        whole: `True` saves a `state_dict`. `False` leaves out the pretrained tensors that the trial has not changed,
            if they are at least half of the weights; only the export and `load_weights` read such a file. By default
            `True` if the space is a class, and `False` if it is a function.

    Raises:
        StoreError: The file cannot be written, as on a full disk.
    """
    trial = current_trial()
    if trial is None:
        return
    from .unchanged import packed, without_unchanged
    from .weights import state_of, write_state

    if whole is None:
        whole = trial._saves_whole
    state = state_of(model)
    write_state(state if whole else packed(without_unchanged(state, trial._pretrained)), trial.directory / WEIGHTS_FILE)


def load_weights(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Give a candidate the weights that its trial saved, whether those are all or only the ones that it changed.

    Args:
        model: The candidate, newly built under `fixed_arch(trial.sample)`.
        directory: The trial's.

    Raises:
        StoreError: The file is damaged, or `model` lacks the pretrained weights that the trial left out.
    """
    from .weights import load_into

    load_into(model, Path(directory, WEIGHTS_FILE))
