"""What a search optimizes, by name, and the trials that no other beats in all of it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from .._util.checks import suggestion
from ..trial import COST_NAMES, OptimizeMode, Trial, sign_of, values_of

Objectives: TypeAlias = Mapping[str, OptimizeMode]
"""The direction of each name: a cost, a measure, an entry of a dict result, or `METRIC`."""

METRIC = 'default'
"""The name of the metric itself, as in a dict result."""

_MOST = 3
_NOT_FINITE = ('nan', 'inf', '-inf')  # as a trial's `metrics` hold them


def checked(objectives: Objectives) -> dict[str, OptimizeMode]:
    """A copy of what a user wrote, if it is well formed."""
    if not isinstance(objectives, Mapping) or not all(isinstance(name, str) for name in objectives):
        raise TypeError(f"objectives must be a dict such as {{'latency': 'minimize'}}, not {objectives!r}.")
    if not 1 <= len(objectives) <= _MOST:
        raise ValueError(f'objectives must have 1 to {_MOST} names, not {len(objectives)}. Others can be limits.')
    for name, mode in objectives.items():
        if mode not in ('maximize', 'minimize'):
            raise ValueError(f"The objective {name!r} must be 'maximize' or 'minimize', not {mode!r}.")
    return dict(objectives)


def completed(named: Objectives, optimize_mode: OptimizeMode, measures: Collection[str]) -> dict[str, OptimizeMode]:
    """`named`, led by one that takes training to know. If it has none such, that is the metric."""
    results = [name for name in named if name not in COST_NAMES and name not in measures]
    if METRIC in named or not results:
        return {METRIC: optimize_mode, **named}
    return {results[0]: named[results[0]], **named}


def value_of(trial: Trial, name: str) -> float:
    """The number that `trial` has under `name`, or NaN."""
    value = trial.metric if name == METRIC else values_of(trial).get(name)
    return math.nan if value is None else value


def check_reported(trial: Trial, entries: Iterable[str], measures: Collection[str]) -> None:
    """Refuse those of `entries` for which the result of `trial` has no number."""
    for name in entries:
        if name not in trial.metrics:
            known = dict.fromkeys([METRIC, *trial.metrics, *measures, *COST_NAMES])
            raise ValueError(
                f'The objective {name!r} is not a cost, one of config.measures, or an entry of the result of trial '
                f'{trial.id}. The metric itself is called {METRIC!r}.{suggestion(name, known)}'
            )
        value = trial.metrics[name]
        if not isinstance(value, int | float | None) and value not in _NOT_FINITE:
            raise ValueError(f'The objective {name!r} must be a number, but trial {trial.id} reported {value!r}.')


def front_of(trials: Iterable[Trial], objectives: Objectives) -> list[Trial]:
    """Of the trials that succeeded and have every objective, those that no other beats, by the second objective."""
    first, *others = objectives
    ranked = []
    for trial in trials:
        loss = tuple(-sign_of(objectives[name]) * value_of(trial, name) for name in (*others, first))
        if trial.status == 'succeeded' and not any(map(math.isnan, loss)):
            ranked.append((loss, trial))
    front: list[tuple[tuple[float, ...], Trial]] = []
    for loss, trial in sorted(ranked, key=lambda pair: pair[0]):  # so none is beaten by a later one
        if not any(_beats(other, loss) for other, _ in reversed(front)):
            front.append((loss, trial))
    return [trial for _, trial in front]


def _beats(loss: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return loss != other and all(own <= theirs for own, theirs in zip(loss, other, strict=True))
