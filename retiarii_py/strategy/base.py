"""What a strategy is asked and told."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from ..errors import SampleError, SpaceError
from ..mutators import Model, SearchSpace
from ..space.decision import Decision, Sample
from ..space.ranges import RangeDecision
from ..trial import COST_NAMES, OptimizeMode, Trial, sign_of
from .objectives import METRIC, Objectives, check_reported, checked, completed

ModelFilter: TypeAlias = Callable[[Model], bool]
"""Says whether a proposed candidate may be trained."""

_RANDOM_TRIES = 100


@dataclass(frozen=True)
class Proposal:
    """A sample that was derived from an earlier trial. Its history continues that trial's.

    Args:
        sample: The candidate.
        parent_id: The id of the trial that it was derived from.
    """

    sample: Sample
    parent_id: int | None = None


class Strategy:
    """Decides what to try next. Subclasses implement `ask`, and `reset` and `tell` if they learn.

    A resumed run calls `reset`, then `tell` for each stored trial, so a strategy saves nothing itself.

    Args:
        seed: Fixes the proposals. By default the run's seed.
        optimize_mode: Whether a larger or a smaller metric is better. By default what the evaluator says of its
            metric, and else `'maximize'`.
        model_filter: Called with each proposed `Model`; a candidate that it refuses is rejected.
        dedup: Whether a candidate is tried at most once.
        minimize_cost: Short for `objectives={'default': optimize_mode, minimize_cost: 'minimize'}`.
        objectives: `'maximize'` or `'minimize'` for each of up to three costs, measures and entries of a dict result.
            The metric is called `'default'`, and is added if only costs and measures are named.

    Example:
        >>> class TenAtRandom(Strategy):
        ...     def reset(self):
        ...         self.ended = 0
        ...     def tell(self, trial):
        ...         self.ended += 1
        ...     def ask(self):
        ...         return self.random_sample() if self.ended + len(self.pending) < 10 else None
        >>> TenAtRandom(optimize_mode='minimize').score(Trial(1, 'succeeded', {}, metric=0.25))
        -0.25
    """

    one_shot: ClassVar[bool] = False
    """Whether it trains one supernet that holds every candidate, in place of a trial for each."""

    seed: int | None = None
    optimize_mode: OptimizeMode = 'maximize'
    model_filter: ModelFilter | None = None
    dedup = True
    minimize_cost: str | None = None
    objectives: Objectives | None = None
    _given_objectives: Objectives | None = None
    """The run goes by these, since a subclass may have `objectives` of its own that mean something else."""
    _has_direction = False
    """Whether the user chose `optimize_mode`, so that the evaluator's does not apply."""
    _entry_mode: OptimizeMode | None = None
    """The direction of the entry that the run ranks by, if any. That is the metric of a result with no `'default'`."""
    _needs_cost = True
    """Whether `minimize_cost` makes it an error that a run has no costs."""

    space: SearchSpace
    rng: random.Random
    limits: Mapping[str, float]
    """The run's upper limits, by the name of a cost or a measure."""
    lower_limits: Mapping[str, float]
    pending: dict[bytes, Sample]
    """Samples that were proposed and have not been told yet, by `space.key`."""

    def __init__(
        self,
        *,
        seed: int | None = None,
        optimize_mode: OptimizeMode | None = None,
        model_filter: ModelFilter | None = None,
        dedup: bool = True,
        minimize_cost: str | None = None,
        objectives: Objectives | None = None,
    ) -> None:
        if minimize_cost is not None and not isinstance(minimize_cost, str):
            raise TypeError(f"minimize_cost must be a name such as 'params', not {minimize_cost!r}.")
        if minimize_cost == METRIC:
            raise ValueError(f"{METRIC!r} is the metric itself: pass optimize_mode='minimize'.")
        if objectives is not None:
            self.objectives = self._given_objectives = checked(objectives)
            if minimize_cost:
                raise ValueError(f"Pass only objectives, and put {minimize_cost!r}: 'minimize' among them.")
            if optimize_mode and objectives.get(METRIC, optimize_mode) != optimize_mode:
                raise ValueError(f'optimize_mode is {optimize_mode!r}, but objectives has {objectives[METRIC]!r}.')
            optimize_mode = objectives.get(METRIC, optimize_mode)
        if optimize_mode is not None:
            sign_of(optimize_mode)  # refuses an unknown mode
            self.optimize_mode = optimize_mode
        self._has_direction = optimize_mode is not None or self.optimize_mode != Strategy.optimize_mode
        if seed is not None and not hasattr(seed, '__index__'):
            raise TypeError(f'seed must be an integer, not {seed!r}.')
        if model_filter is not None and not callable(model_filter):
            raise TypeError(f'model_filter must be a function of a Model, not {model_filter!r}.')
        self.seed = None if seed is None else int(seed)
        self.model_filter = model_filter
        self.dedup = dedup
        self.minimize_cost = minimize_cost

    def reset(self) -> None:
        """Forget all trials. Called when a run starts or resumes, with `space`, `rng` and `limits` set."""

    def ask(self) -> Sample | Proposal | None:
        """The next candidate, or `None` for none now. The run ends when that is so and nothing is in flight."""
        raise NotImplementedError(f'{type(self).__name__} must implement ask().')

    def tell(self, trial: Trial) -> None:
        """Hear that a trial has ended, with any status. It need not have come from `ask`."""

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        """Hear of another run's results, which are not this run's own. By default they are ignored.

        Args:
            results: Samples of this space, each with its score, of which larger is better.
            related: Whether they come from another task.
        """

    def score(self, trial: Trial) -> float | None:
        """The trial's metric, turned so that larger is better, or `None` if it has none."""
        if trial.metric is None:
            return None
        if self._entry_mode and trial.metrics and METRIC not in trial.metrics:
            return sign_of(self._entry_mode) * trial.metric
        return sign_of(self.optimize_mode) * trial.metric

    def is_new(self, sample: Sample) -> bool:
        """Whether a sample from `space.walk` has been neither proposed nor told."""
        return self.space.key(sample) not in self._seen

    def random_sample(self) -> Sample | None:
        """A random candidate that is new, or `None` once there is none."""
        for _ in range(_RANDOM_TRIES):
            sample = self.space.walk(lambda decision: decision.draw(self.rng))
            if not self.dedup or self.is_new(sample):
                return sample
        # Few candidates are left, if any. Only going through them all can tell.
        return next(filter(self.is_new, self._exhaustive), None)

    def sample_like(self, sample: Mapping[str, object]) -> Sample:
        """The candidate that follows `sample` where it can. What that lacks, or gets wrong, is drawn at random."""

        def choose(decision: Decision) -> int:
            with suppress(KeyError, SampleError):
                return decision.index(sample[decision.label])
            return decision.draw(self.rng)

        return self.space.walk(choose)

    def _named_objectives(self) -> Objectives:
        """Those that the user asked for, in either way. It is empty if the metric is all."""
        if self.minimize_cost:
            return {METRIC: self.optimize_mode, self.minimize_cost: 'minimize'}
        return self._given_objectives or {}

    def _all_objectives(self, measures: Collection[str]) -> Objectives:
        """Those of a run with these measures. The first is the metric or another result of training."""
        return completed(self._named_objectives(), self.optimize_mode, measures)

    def _begin(
        self,
        space: SearchSpace,
        seed: int,
        limits: Mapping[str, float],
        stored: int = 0,
        lower_limits: Mapping[str, float] | None = None,
        measures: Collection[str] = (),
    ) -> None:
        """Attach to a run that holds `stored` trials."""
        seed = seed if self.seed is None else self.seed
        self.space = space
        self.limits = limits
        self.lower_limits = lower_limits or {}
        self._measures = tuple(measures)
        self._objectives = self._all_objectives(measures)
        self._unreported = [name for name in self._objectives if name not in (METRIC, *COST_NAMES, *measures)]
        self.pending = {}
        self.rng = random.Random(f'{seed}/{stored}')  # a resumed run must not draw its first samples again
        self._seen: set[bytes] = set()
        self._exhaustive = grid(space, random.Random(seed), needs_steps=False)
        self.reset()

    def _proposed(self, sample: Sample) -> None:
        """Note that the loop has taken `sample` up as a trial."""
        key = self.space.key(sample)
        self._seen.add(key)
        self.pending[key] = sample

    def _ended(self, trial: Trial) -> None:
        """Note that `trial` is over, and pass it on to `tell`."""
        key = self.space.key(trial.sample)
        self._seen.add(key)
        if key not in self.pending and self.space.source.blueprint.parameters():
            # The first release kept `ModelParameterChoice`s in a sample that did not use them.
            self._seen.add(self.space.key(self.space.nearest(trial.sample)))
        if self._unreported and trial.status == 'succeeded':
            if key in self.pending:  # a stored trial may be older than the entry
                check_reported(trial, self._unreported, self._measures)
            self._unreported = [name for name in self._unreported if name not in trial.metrics]
        self.pending.pop(key, None)
        self.tell(trial)


class _Step(NamedTuple):
    """How far a grid has come through the options of one decision."""

    position: int
    size: int


def check_has_steps(decision: Decision) -> None:
    """Raise `SpaceError` if a grid would never get through `decision`."""
    if isinstance(decision, RangeDecision) and decision.continuous:
        raise SpaceError(
            f'A grid cannot go through {decision.label!r}, which takes {decision.allowed()}. Give that ValueRange a '
            'step, list its values in a ValueChoice, or use another strategy.'
        )


def grid(space: SearchSpace, rng: random.Random | None = None, needs_steps: bool = True) -> Iterator[Sample]:
    """Every candidate, depth-first, in constant memory. With `rng`, each label's options start at a random one."""
    offsets: dict[str, int] = {}
    prefix: list[int] = []  # the positions that the next walk starts with; after them it takes position 0
    path: list[_Step] = []  # the decisions of the current walk

    def choose(decision: Decision) -> int:
        if needs_steps:
            check_has_steps(decision)
        depth = len(path)
        position = prefix[depth] if depth < len(prefix) else 0
        path.append(_Step(position, decision.size))
        if decision.label not in offsets:
            offsets[decision.label] = rng.randrange(decision.size) if rng else 0
        return (position + offsets[decision.label]) % decision.size

    while True:
        yield space.walk(choose)
        # As on an odometer, the last decision that has an option left moves on.
        while path and path[-1].position == path[-1].size - 1:
            path.pop()
        if not path:
            return
        prefix[:] = [step.position for step in path]
        prefix[-1] += 1
        path.clear()
