"""The engine and the scorers that a config asks for."""

from __future__ import annotations

from ..cost.scorer import Scorer
from ..engines.base import Emit, Engine, Resources, Setup
from ..engines.inline import InlineEngine
from ..engines.local import LocalEngine
from ..engines.scorers import InlineScorers, ScorerProcesses
from .active_run import ActiveRun
from .config import RetiariiExeConfig, seconds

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
    return Setup(
        run.space, run.store.directory, concurrency, config.trial_gpu_number, resources, profiled, config.reuse_workers
    )


def start_scorers(run: ActiveRun, scorer: Scorer, engine: Engine, emit: Emit) -> InlineScorers:
    """Scorers to go with `engine`."""
    timeout = _scoring_timeout(run.config)
    if engine.in_process:  # where someone may be sitting in a debugger, only a limit that they set applies
        is_limited = run.config.max_scoring_duration or run.config.max_trial_duration
        return InlineScorers(scorer, emit, timeout if is_limited else None)
    return ScorerProcesses(scorer, emit, run.store.directory, engine.capacity + 1, timeout, engine.template)


def _scoring_timeout(config: RetiariiExeConfig) -> float:
    if chosen := seconds(config.max_scoring_duration):
        return chosen
    trial_timeout = seconds(config.max_trial_duration) or _MOST_SCORING_SECONDS
    return min(max(_LEAST_SCORING_SECONDS, trial_timeout), _MOST_SCORING_SECONDS)
