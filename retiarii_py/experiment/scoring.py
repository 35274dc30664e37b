"""Whether a run needs its candidates' costs, and the scorer that its config asks for."""

from __future__ import annotations

import dataclasses
import warnings
from numbers import Real
from typing import TYPE_CHECKING

from .._util.checks import suggestion
from ..cost.hardware import Hardware
from ..cost.limits import is_size_or_count
from ..cost.scorer import Scorer
from ..mutators import SearchSpace
from ..strategy import Strategy
from ..trial import COST_FIELDS, COST_NAMES
from .active_run import ActiveRun
from .config import RetiariiExeConfig, limits_of

if TYPE_CHECKING:
    from ..profiler import MemoryProfiler, RunProfiler


def _cost_objectives(strategy: Strategy) -> list[str]:
    return [name for name in strategy._named_objectives() if name in COST_NAMES]


def _uses_of_profile(config: RetiariiExeConfig, strategy: Strategy) -> list[str]:
    """The settings that cannot work without a profile. Parameters can be counted without one."""
    objectives = _cost_objectives(strategy) if strategy._needs_cost else []
    keyword = 'minimize_cost' if strategy.minimize_cost else 'objective'
    settings = {
        'config.memory_limit': config.memory_limit,
        'config.flops_limit': config.flops_limit,
        **{f'config.limits[{name!r}]': config.limits.get(name) for name in COST_NAMES if name != 'params'},
        'config.cost_filter': config.cost_filter,
        **{f"The strategy's {keyword} {name!r}": name for name in objectives if name != 'params'},
    }
    return [name for name, value in settings.items() if value is not None]


def _check_limits_on_times(config: RetiariiExeConfig) -> None:
    """A bound in the wrong unit would admit every candidate. Only here is it known which measures are times."""
    limits = limits_of(config)
    for name in sorted(limits.times & limits.upper.keys()):
        written = config.limits[name]
        bound = written[1] if isinstance(written, tuple | list) else written
        if isinstance(bound, str) and is_size_or_count(bound):
            raise ValueError(f"config.limits: {name!r} is a time, so its limit is such as '5ms', not {bound!r}.")
        if isinstance(bound, Real) and limits.upper[name] >= 1:
            warnings.warn(
                f"config.limits[{name!r}]={bound!r} is in seconds. Write '{bound}ms' or '{bound}s' to say which.",
                stacklevel=1,
            )


def check_costs_are_known(config: RetiariiExeConfig, space: SearchSpace, strategy: Strategy) -> None:
    """Refuse a limit that nothing could enforce."""
    known = [*COST_NAMES, *config.measures]
    for name in config.limits:
        if name not in known:
            raise ValueError(
                f'config.limits has {name!r}, which is neither a cost nor one of config.measures, and so is not known '
                f'before training.{suggestion(name, known)}'
            )
    _check_limits_on_times(config)
    uses = _uses_of_profile(config, strategy)
    if uses and config.profiler is None and not space.evaluator.knows_its_step:
        raise ValueError(
            f"{uses[0]} needs each candidate's cost: set config.profiler = RunProfiler(), which follows the "
            'evaluator itself, or MemoryProfiler(inputs), with a batch like those that it trains on.'
        )


def profiler_of(config: RetiariiExeConfig, space: SearchSpace) -> MemoryProfiler | RunProfiler | None:
    """The user's, or else one that follows the evaluator, if that is how it is best profiled."""
    if config.profiler is not None or not space.evaluator._is_followed:
        return config.profiler
    from ..profiler import RunProfiler

    return RunProfiler()


def required_of(config: RetiariiExeConfig) -> frozenset[str]:
    """The costs and measures that a candidate must have, if it is to be trained."""
    if config.unknown_cost == 'train':
        return frozenset()
    return frozenset(limits_of(config).names).union(COST_FIELDS if config.cost_filter else ())


def times_of(config: RetiariiExeConfig, strategy: Strategy) -> frozenset[str]:
    """The measures that are times, and `'step_time'` if it is a limit or an objective."""
    return limits_of(config).times | {'step_time'}.intersection(_cost_objectives(strategy))


def scorer_of(run: ActiveRun, largest_gpu: int | None, hardware: Hardware | None = None) -> Scorer | None:
    """The scorer, if anything is to be known before training. Without a memory limit, the largest GPU is the limit."""
    config = run.config
    limits = dataclasses.replace(limits_of(config), times=times_of(config, run.strategy))
    wanted_costs = limits.names.intersection(COST_NAMES).union(_cost_objectives(run.strategy))
    wants_profile = wanted_costs or config.cost_filter or largest_gpu
    profiles = config.profiler is not None or (run.space.evaluator.knows_its_step and bool(wants_profile))
    if not (profiles or config.measures or limits.names or 'params' in wanted_costs):
        return None
    if profiles and largest_gpu:
        limits = limits.capped('peak_reserved', largest_gpu)
    max_recomputation = config.max_recomputation if config.over_memory == 'checkpoint' else None
    required = required_of(config)
    return Scorer(
        run.space,
        profiler_of(config, run.space),
        limits,
        required,
        max_recomputation,
        config.measures,
        profiles,
        hardware,
        counts_params='params' in wanted_costs,
    )
