"""The engine and the scorers that a config asks for."""

from __future__ import annotations

from ..cost.scorer import Scorer
from ..engines.base import Emit, Engine, Resources, Setup
from ..engines.inline import InlineEngine
from ..engines.local import LocalEngine
from ..engines.scorers import InlineScorers, ScorerProcesses
from ..mutators import SearchSpace
from ..strategy import Strategy
from .active_run import ActiveRun
from .config import RetiariiExeConfig, limits_of, seconds

# By default, scoring a candidate may take as long as a trial may, within these bounds.
_LEAST_SCORING_SECONDS = 10.0
_MOST_SCORING_SECONDS = 120.0


def engine_class(config: RetiariiExeConfig) -> type[Engine]:
    """The engine of the config's platform."""
    platform = config.training_service.platform
    if platform == 'ray':
        from ..engines.ray.engine import RayEngine  # Ray is optional

        return RayEngine
    return InlineEngine if platform == 'inline' else LocalEngine


def setup_of(run: ActiveRun) -> Setup:
    """What the engine is started with."""
    config = run.config
    concurrency = min(config.trial_concurrency, config.max_trial_number or config.trial_concurrency)
    service = config.training_service
    resources = Resources(
        gpu_indices=service.gpu_index_list(),
        use_active_gpu=service.use_active_gpu,
        max_trial_number_per_gpu=service.max_trial_number_per_gpu,
        trial_cpu_number=service.trial_cpu_number,
        address=service.address,
    )
    profiled = config.profiler is not None
    return Setup(run.space, run.store.directory, concurrency, config.trial_gpu_number, resources, profiled)


def _uses_of_cost(config: RetiariiExeConfig, strategy: Strategy) -> list[str]:
    fields = ('memory_limit', 'params_limit', 'flops_limit', 'cost_filter')
    uses = [f'config.{name}' for name in fields if getattr(config, name) is not None]
    return uses + ["the strategy's minimize_cost"] * bool(strategy.minimize_cost and strategy._needs_cost)


def check_costs_are_known(config: RetiariiExeConfig, space: SearchSpace, strategy: Strategy) -> None:
    """Refuse a limit that nothing could enforce."""
    if (uses := _uses_of_cost(config, strategy)) and config.profiler is None and not space.evaluator.knows_its_step:
        raise ValueError(
            f"{uses[0]} needs each candidate's cost: set config.profiler = MemoryProfiler(inputs), with a batch like "
            'those that the evaluator trains on.'
        )


def scorer_of(run: ActiveRun, largest_gpu: int | None) -> Scorer | None:
    """The scorer, if costs are wanted and can be known. Without a memory limit, the largest GPU is the limit."""
    config, limits = run.config, limits_of(run.config)
    needed = bool(_uses_of_cost(config, run.strategy))
    wanted = needed or largest_gpu or run.strategy.minimize_cost
    if config.profiler is None and not (run.space.evaluator.knows_its_step and wanted):
        return None
    if largest_gpu:
        limits['peak_reserved'] = min(largest_gpu, limits.get('peak_reserved', largest_gpu))
    ceiling = config.max_recomputation if config.over_memory == 'checkpoint' else None
    return Scorer(run.space, config.profiler, limits, needed, ceiling)


def start_scorers(run: ActiveRun, scorer: Scorer, engine: Engine, emit: Emit) -> InlineScorers:
    """Scorers to go with `engine`."""
    timeout = _scoring_timeout(run.config)
    if engine.in_process:  # where someone may be sitting in a debugger, only a limit that they set applies
        is_limited = run.config.max_scoring_duration or run.config.max_trial_duration
        return InlineScorers(scorer, emit, timeout if is_limited else None)
    return ScorerProcesses(scorer, emit, run.store.directory, engine.capacity + 1, timeout)


def _scoring_timeout(config: RetiariiExeConfig) -> float:
    if chosen := seconds(config.max_scoring_duration):
        return chosen
    trial_timeout = seconds(config.max_trial_duration) or _MOST_SCORING_SECONDS
    return min(max(_LEAST_SCORING_SECONDS, trial_timeout), _MOST_SCORING_SECONDS)
