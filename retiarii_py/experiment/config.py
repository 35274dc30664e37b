"""The settings of a run."""

from __future__ import annotations

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from ..cost.limits import Limit, Limits
from ..cost.measures import Measure, check_measures, class_names
from ..strategy import StoppingRule
from ..trial import Cost, in_seconds
from ..units import parse_bytes, parse_count, parse_duration, small_size_warning
from . import fields
from .fields import Check, Checked, holds, one_of, optional, whole_number

if TYPE_CHECKING:
    from ..profiler import MemoryProfiler, RunProfiler

_CLUSTERS = ('remote', 'openpai', 'aml', 'kubeflow', 'frameworkcontroller', 'dlc', 'adl', 'hybrid')
_USE_RAY = "To run on several machines, start a Ray cluster and use RetiariiExeConfig('ray')."
_GONE_ENGINES = {
    'cgo': "Use 'py', which packs trials on a GPU by their predicted memory.",
    'benchmark': "Use 'py' with a FunctionalEvaluator that looks the sample up in the table.",
}
# These set up NNI's manager and its generated code. Neither exists here, so any value is as good as another.
_WITHOUT_EFFECT = (
    *('debug', 'nni_manager_ip', 'trial_code_directory', 'trial_command', 'search_space', 'use_annotation'),
    *('tuner_gpu_indices', 'dummy_input', 'experiment_type', 'shared_storage'),
)


def parse_gpu_indices(value: int | str | Iterable[int]) -> list[int]:
    """The indices in `0`, `'0,2'` or `[0, 2]`."""
    if isinstance(value, str):
        words = [word.strip() for word in value.split(',')]
    elif isinstance(value, Iterable):
        words = [str(index).strip() for index in value]
    else:
        words = [str(value)]
    if not words or not all(word.isascii() and word.isdigit() for word in words):
        raise ValueError(f"{value!r} is not a list of GPU indices such as [0, 2] or '0,2'")
    return list(dict.fromkeys(map(int, words)))


def _is_profiler(value: object) -> bool:
    from ..profiler import MemoryProfiler, RunProfiler

    return isinstance(value, MemoryProfiler | RunProfiler)


def _check_engine(value: object) -> None:
    if value == 'base':
        warnings.warn("The 'base' engine generated code and is gone: this search runs on 'py'.", stacklevel=3)
    else:
        one_of('py', 'oneshot', gone=_GONE_ENGINES)(value)


def _check_memory_limit(value: int | float | str) -> None:
    parse_bytes(value)
    if warning := small_size_warning('config.memory_limit', value):
        warnings.warn(warning, stacklevel=4)


def _check_limits(value: Mapping[str, Limit]) -> None:
    limits = Limits.parse(value)
    for name in ('peak_allocated', 'peak_reserved'):
        is_bare_number = isinstance(value.get(name), int | float) and limits.upper.get(name, 0) > 0
        if is_bare_number and (warning := small_size_warning(f'config.limits[{name!r}]', limits.upper[name])):
            warnings.warn(warning, stacklevel=3)


class TrainingService(Checked):
    """Where trials run: `config.training_service`."""

    platform: str = 'local'
    use_active_gpu: bool | None = None
    max_trial_number_per_gpu: int | None = None
    gpu_indices: int | str | list[int] | None = None
    address: str | None = None
    trial_cpu_number: int = 1

    _name = 'config.training_service'
    _checks: ClassVar[dict[str, Check]] = {
        'platform': one_of('local', 'inline', 'ray', gone=dict.fromkeys(_CLUSTERS, _USE_RAY)),
        'use_active_gpu': optional(fields.flag),
        'max_trial_number_per_gpu': optional(whole_number(1)),
        'gpu_indices': optional(parse_gpu_indices),
        'address': optional(fields.text),
        'trial_cpu_number': whole_number(1),
        'reuse_mode': fields.anything,  # NNI's switch for warm workers
    }

    def gpu_index_list(self) -> list[int] | None:
        """`gpu_indices`, however it was written."""
        return None if self.gpu_indices is None else parse_gpu_indices(self.gpu_indices)


class RetiariiExeConfig(Checked):
    """How to run a search. Set fields as attributes or keywords; each is checked at once.

    >>> config = RetiariiExeConfig('local', max_trial_number=20)
    >>> config.max_trial_duration = '30m'
    >>> config.max_trial_numbr = 50
    Traceback (most recent call last):
    AttributeError: config has no field 'max_trial_numbr'. Did you mean 'max_trial_number'?

    Args:
        training_service_platform: `'local'` (worker processes), `'inline'` (this process) or `'ray'`.
        execution_engine: `'py'`, or `'oneshot'` to insist on a one-shot strategy.
        **settings: Any of the fields below. `docs/guide.md` describes them.
    """

    training_service: TrainingService
    experiment_name: str | None = None
    experiment_working_directory: str | os.PathLike[str] = 'retiarii-runs'
    run_directory: str | os.PathLike[str] | None = None
    execution_engine: str = 'py'
    log_level: str | None = 'info'
    seed: int | None = None

    trial_concurrency: int = 1
    reuse_workers: bool = False
    trial_gpu_number: int | None = None
    max_trial_number: int | None = None
    max_total_steps: int | None = None
    max_experiment_duration: float | str | timedelta | None = None
    max_trial_duration: float | str | timedelta | None = None
    max_initial_failures: int | None = 10
    early_stopping: StoppingRule | None = None
    keep_weights: int | None = 3

    profiler: MemoryProfiler | RunProfiler | None = None
    memory_limit: int | str | None = None
    params_limit: int | str | None = None
    flops_limit: int | str | None = None
    measures: Mapping[str, Measure]
    limits: Mapping[str, Limit]
    cost_filter: Callable[[Cost], bool] | None = None
    unknown_cost: str = 'reject'
    over_memory: str = 'reject'
    max_recomputation: float = 0.5
    max_rejections: int = 1000
    max_scoring_duration: float | str | timedelta | None = None

    _name = 'config'
    _checks: ClassVar[dict[str, Check]] = {
        'training_service': holds(
            lambda value: isinstance(value, TrainingService),
            "a training service. Write RetiariiExeConfig('local') or ('ray'), and set the fields of its own",
        ),
        'experiment_name': optional(fields.text),
        'experiment_working_directory': fields.path,
        'run_directory': optional(fields.path),
        'execution_engine': _check_engine,
        'log_level': optional(one_of('trace', 'debug', 'info', 'warning', 'error', 'fatal')),
        'seed': optional(whole_number(0)),
        'trial_concurrency': whole_number(1),
        'reuse_workers': fields.flag,
        'trial_gpu_number': optional(whole_number(0)),
        'max_trial_number': optional(whole_number(1)),
        'max_total_steps': optional(whole_number(1)),
        'max_experiment_duration': optional(parse_duration),
        'max_trial_duration': optional(parse_duration),
        'max_initial_failures': optional(whole_number(1)),
        'early_stopping': optional(holds(lambda rule: isinstance(rule, StoppingRule), 'a rule such as MedianStop()')),
        'keep_weights': optional(whole_number(0)),
        'profiler': optional(holds(_is_profiler, 'a MemoryProfiler or a RunProfiler')),
        'memory_limit': optional(_check_memory_limit),
        'params_limit': optional(parse_count),
        'flops_limit': optional(parse_count),
        'measures': check_measures,
        'limits': _check_limits,
        'cost_filter': optional(fields.function),
        'unknown_cost': one_of('reject', 'train'),
        'over_memory': one_of('reject', 'checkpoint'),
        'max_recomputation': fields.fraction,
        'max_rejections': whole_number(1),
        'max_scoring_duration': optional(parse_duration),
        **dict.fromkeys(_WITHOUT_EFFECT, fields.anything),
    }

    def __init__(
        self, training_service_platform: str | None = None, execution_engine: str = 'py', **settings: Any
    ) -> None:
        self.execution_engine = execution_engine
        self.measures = {}
        self.limits = {}
        self.training_service = TrainingService()
        self.training_service.platform = training_service_platform or 'local'
        for name, value in settings.items():
            setattr(self, name, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({'measures': {}, 'limits': {}}, **state)  # the first release had neither

    def _no_field(self, name: str) -> str:
        if name in TrainingService._checks:
            return f'config has no field {name!r}. Did you mean config.training_service.{name}?'
        if name == 'assessor':
            return "config has no field 'assessor'. Set config.early_stopping = strategy.MedianStop()."
        return super()._no_field(name)


def copy_of(config: RetiariiExeConfig) -> RetiariiExeConfig:
    """A config whose fields can change without changing those of `config`."""
    twin = copy.copy(config)
    twin.training_service = copy.copy(config.training_service)
    twin.measures = dict(config.measures)  # which also checks entries that were added in place
    twin.limits = dict(config.limits)
    return twin


def limits_of(config: RetiariiExeConfig) -> Limits:
    """All the limits that are set. Where two fields bound one cost, the tighter holds."""
    limits = Limits.parse(config.limits)
    times = in_seconds(class_names(config.measures)).union(limits.names & {'step_time'})
    limits = dataclasses.replace(limits, times=times)
    if config.memory_limit is not None:
        limits = limits.capped('peak_reserved', parse_bytes(config.memory_limit))
    if config.params_limit is not None:
        limits = limits.capped('params', parse_count(config.params_limit))
    if config.flops_limit is not None:
        limits = limits.capped('flops', parse_count(config.flops_limit))
    return limits


def seconds(duration: float | str | timedelta | None) -> float | None:
    """An optional duration in seconds."""
    return None if duration is None else parse_duration(duration)
