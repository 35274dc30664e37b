"""The record of one candidate. Strategies, the store and reports all speak in these."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from .mutators.mutation import Mutation
from .space.decision import Sample
from .units import format_bytes, format_count

Status: TypeAlias = Literal['running', 'succeeded', 'failed', 'pruned', 'rejected']
OptimizeMode: TypeAlias = Literal['maximize', 'minimize']

COST_FIELDS = ('peak_allocated', 'peak_reserved', 'params', 'flops')


@dataclass(frozen=True, slots=True)
class Cost:
    """What a candidate was predicted to cost: peak GPU bytes of a step, parameters, and forward FLOPs."""

    peak_allocated: int
    peak_reserved: int
    params: int
    flops: int

    def __str__(self) -> str:
        return (
            f'{format_bytes(self.peak_reserved)}, {format_count(self.params)} params, {format_count(self.flops)} FLOPs'
        )


@dataclass(slots=True)
class Trial:
    """One candidate of a run, and what became of it. Ids count from 1."""

    id: int
    status: Status
    sample: Sample
    history: list[Mutation] = field(default_factory=list, repr=False)
    """The mutations from the space to this candidate, through its ancestors if it has any."""
    parent_id: int | None = None
    metric: float | None = None
    """The final result; of a pruned trial, the last intermediate one."""
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    """Every entry of a final result that was a dict."""
    intermediate_metrics: list[float] = field(default_factory=list, repr=False)
    cost: Cost | None = None
    error: str | None = None
    """Why it failed or was rejected."""
    started: float | None = field(default=None, repr=False)
    finished: float | None = field(default=None, repr=False)
    """Seconds since the epoch."""
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    """JSON that only some trials have: `checkpoint_plan`, `measured` GPU peaks, `gpus`, `interrupted`."""
    directory: Path | None = field(default=None, repr=False, compare=False)
    """The folder of its log and files."""


def sign_of(optimize_mode: str) -> int:
    """The factor that makes a better metric a larger number."""
    if optimize_mode not in ('maximize', 'minimize'):
        raise ValueError(f"optimize_mode must be 'maximize' or 'minimize', not {optimize_mode!r}.")
    return 1 if optimize_mode == 'maximize' else -1


def check_cost_field(name: str) -> str:
    """`name`, if it is a field of `Cost`."""
    if name not in COST_FIELDS:
        raise ValueError(f'{name!r} is not a cost. Use one of {", ".join(COST_FIELDS)}.')
    return name


def best_trials(trials: list[Trial], optimize_mode: str) -> list[Trial]:
    """The trials that succeeded, best first; of two equals, the earlier."""
    sign = sign_of(optimize_mode)
    return sorted((each for each in trials if each.status == 'succeeded'), key=lambda t: -sign * (t.metric or 0.0))


def pareto_front(trials: list[Trial], optimize_mode: str, cost: str = 'peak_reserved') -> list[Trial]:
    """The trials that no other beats in both metric and `cost`, cheapest first. Of those that tie in both, one."""
    check_cost_field(cost)
    front: list[Trial] = []
    for trial in best_trials(trials, optimize_mode):
        if trial.cost and (not front or getattr(trial.cost, cost) < getattr(front[-1].cost, cost)):
            if front and front[-1].metric == trial.metric:
                front.pop()
            front.append(trial)
    return front[::-1]
