"""Whether a run needs its candidates' costs, and the scorer that its config asks for."""

from __future__ import annotations

from ..cost.scorer import Scorer
from ..mutators import SearchSpace
from ..strategy import Strategy
from .active_run import ActiveRun
from .config import RetiariiExeConfig, limits_of


def _uses_of_cost(config: RetiariiExeConfig, strategy: Strategy) -> list[str]:
    """The settings that cannot work without costs."""
    settings = {
        'config.memory_limit': config.memory_limit,
        'config.params_limit': config.params_limit,
        'config.flops_limit': config.flops_limit,
        'config.cost_filter': config.cost_filter,
        "the strategy's minimize_cost": strategy.minimize_cost if strategy._needs_cost else None,
    }
    return [name for name, value in settings.items() if value is not None]


def check_costs_are_known(config: RetiariiExeConfig, space: SearchSpace, strategy: Strategy) -> None:
    """Refuse a limit that nothing could enforce."""
    uses = _uses_of_cost(config, strategy)
    if uses and config.profiler is None and not space.evaluator.knows_its_step:
        raise ValueError(
            f"{uses[0]} needs each candidate's cost: set config.profiler = MemoryProfiler(inputs), with a batch like "
            'those that the evaluator trains on.'
        )


def scorer_of(run: ActiveRun, largest_gpu: int | None) -> Scorer | None:
    """The scorer, if costs are wanted and can be known. Without a memory limit, the largest GPU is the limit."""
    config = run.config
    needed = bool(_uses_of_cost(config, run.strategy))
    wanted = needed or largest_gpu or run.strategy.minimize_cost
    if config.profiler is None and not (run.space.evaluator.knows_its_step and wanted):
        return None
    limits = limits_of(config)
    if largest_gpu:
        limits['peak_reserved'] = min(largest_gpu, limits.get('peak_reserved', largest_gpu))
    max_recomputation = config.max_recomputation if config.over_memory == 'checkpoint' else None
    return Scorer(run.space, config.profiler, limits, needed, max_recomputation)
