"""The functions of `nni` itself. Outside a trial of this package, an installed NNI's own still answer."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from .. import space
from ..evaluator import reporting

_T = TypeVar('_T')

_originals: dict[str, Callable[..., Any]] = {}
"""The functions of an installed NNI that these have replaced."""


def attach(nni: ModuleType) -> None:
    """Put these functions into `nni`."""
    functions = (
        trace,
        report_final_result,
        report_intermediate_result,
        get_current_parameter,
        get_next_parameter,
        get_experiment_id,
        get_trial_id,
        get_sequence_id,
    )
    for function in functions:
        if function.__name__ in vars(nni):
            _originals.setdefault(function.__name__, vars(nni)[function.__name__])
        setattr(nni, function.__name__, function)


def trace(cls_or_func: Any = None, **options: object) -> Any:
    """`retiarii_py.trace`. NNI's `kw_only` and `inheritable` concerned its serializer, and have no effect."""
    # An installed NNI decorates its own classes through this name, and needs its own records on them.
    if 'trace' in _originals and sys._getframe(1).f_globals.get('__name__', '').startswith('nni.'):
        return _originals['trace'](cls_or_func, **options)
    lightning = sys.modules.get('pytorch_lightning')
    if lightning is not None and cls_or_func is lightning.Trainer:
        from ..evaluator.lightning import Trainer

        return Trainer  # NNI's was no more than this, and ours takes the arguments of Lightning 1.x
    return space.trace if cls_or_func is None else space.trace(cls_or_func)


def _outside_a_trial(name: str, default: _T, *arguments: object) -> _T:
    """What NNI's own function answers, or `default` where NNI is not installed."""
    return _originals[name](*arguments) if name in _originals else default


def _report(function: Callable[[Any], None], kind: str, metric: object) -> None:
    if reporting.current_trial() is not None:
        function(metric)
    elif function.__name__ in _originals:
        _originals[function.__name__](metric)
    else:
        logging.getLogger('nni').info('%s result: %s', kind, metric)


def report_final_result(metric: object) -> None:
    """Set the trial's result: `metric` is a number, or a dict with one under `'default'`."""
    _report(reporting.report_final_result, 'Final', metric)


def report_intermediate_result(metric: object) -> None:
    """Record a point of the trial's learning curve."""
    _report(reporting.report_intermediate_result, 'Intermediate', metric)


def get_current_parameter(tag: str | None = None) -> Any:
    """A dict with the trial's sample under `'mutation'` and `'mutation_summary'`, or its entry `tag`."""
    trial = reporting.current_trial()
    if trial is None:
        return _outside_a_trial('get_current_parameter', None, tag)
    parameters = {'mutation': dict(trial.sample), 'mutation_summary': dict(trial.sample)}
    return parameters if tag is None else parameters[tag]


def get_next_parameter() -> object:
    """In a trial, the same as `get_current_parameter()`."""
    return get_current_parameter() if reporting.current_trial() else _outside_a_trial('get_next_parameter', {})


def get_experiment_id() -> str:
    """The name of the run's folder."""
    trial = reporting.current_trial()
    return trial.run_id if trial else _outside_a_trial('get_experiment_id', 'STANDALONE')


def get_trial_id() -> str:
    """The trial's id, as a string."""
    trial = reporting.current_trial()
    return str(trial.id) if trial else _outside_a_trial('get_trial_id', 'STANDALONE')


def get_sequence_id() -> int:
    """The trial's number, counted from 0."""
    trial = reporting.current_trial()
    return trial.id - 1 if trial else _outside_a_trial('get_sequence_id', 0)
