"""Finds the plan with the least recomputation that the profiler confirms under a limit."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from torch import nn

from ..profiler import Profile
from ..profiler.log import Kind
from ..units import parse_bytes
from .chains import graph_chain, submodule_chain
from .plan import LimitTooLow, Plan, Segment
from .planned import Model, Programs, apply_plan, follow
from .rotor import Rotor
from .stages import Chain
from .subject import NeverCalled, Subject
from .timing import time_calls

_GRAIN = 2 << 20  # the allocator reserves in multiples of this, so limits in between all act alike
_FIRST_STRIDE = 0.02  # of the limit: about how far the solver's figure is from the allocator's
_CLOSE_ENOUGH = 0.002  # of the forward pass: a saving that is not worth another profile
_PROFILED_CALLS = 1000  # in one search; a larger model gets fewer tries at a cheaper plan
_SLACKS = (0.0, 0.03, 0.1, 0.3)  # the tightest plan often fragments more than one with a little room


def find_plan(
    model: nn.Module,
    inputs: Any,
    limit: int | float | str,
    *,
    cost: Literal['flops', 'time'] = 'flops',
    submodule: nn.Module | None = None,
    **keywords: Any,
) -> Plan:
    """The plan that trains `model` on `inputs` within `limit` for the least recomputation.

    Args:
        model: A real or meta module. It is left as it was.
        inputs: As for `profile`: a tensor, a tuple of arguments or a dict of keyword arguments.
        limit: Bytes, or a size such as '8GiB', with the meaning that it has in `Profile.fits`.
        cost: What to minimize. 'time' runs the real model on its own device to time each stage.
        submodule: The module inside `model` that the plan is to be applied to. The limit is still on all of `model`.
        **keywords: Those of `profile`.

    Raises:
        LimitTooLow: No plan fits. Its `smallest` is the least limit that one does.
    """
    cap = parse_bytes(limit)
    if cost not in ('flops', 'time'):
        raise ValueError(f"cost must be 'flops' or 'time', not {cost!r}")
    planner = _Planner(Subject(model, inputs, submodule, keywords), cost)
    plan = planner.plan(cap)
    if plan is None:
        raise LimitTooLow(cap, planner.smallest(cap))
    return plan


def fit_to_memory(
    model: Model, inputs: Any, limit: int | float | str, *, cost: Literal['flops', 'time'] = 'flops', **keywords: Any
) -> Model:
    """A module that trains as `model` does, within `limit`: `apply_plan` of what `find_plan` gives for these arguments.

    It shares the model's weights and has the same `state_dict` keys. A model that fits already comes back unchanged.
    """
    return apply_plan(model, find_plan(model, inputs, limit, cost=cost, submodule=None, **keywords))


class _Frontier:
    """The solver's trade-offs for one chain, cheapest first, each profiled when it is first asked for."""

    def __init__(self, planner: _Planner, chain: Chain, over: Literal['graph', 'modules']) -> None:
        self._planner, self._chain, self._over = planner, chain, over
        stages = chain.stages(planner.seconds(over))
        self._rotor = Rotor(stages)
        self._options = self._rotor.options
        self._close_enough = _CLOSE_ENOUGH * sum(stage.cost for stage in stages)
        self._profiles: dict[int, Profile] = {}
        breakdown = planner.baseline.breakdown
        self._fixed = sum(breakdown[kind] for kind in (Kind.WEIGHTS, Kind.STATE, Kind.INPUTS, Kind.WORKSPACES))

    def _segments(self, index: int) -> tuple[Segment, ...]:
        calls, cuts = self._chain.calls, self._chain.cuts
        return tuple(
            Segment(calls[cuts[start]].label, calls[cuts[stop] - 1].label, calls[cuts[start]].input_overwritten)
            for start, stop in self._rotor.schedule(self._options[index])
        )

    def profile(self, index: int) -> Profile:
        """What the profiler makes of an option."""
        if index not in self._profiles:
            self._profiles[index] = self._planner.profile(self._segments(index), self._over)
        return self._profiles[index]

    def _within(self, budget: float) -> int:
        """The cheapest option that needs at most `budget`, or else the tightest."""
        return min(bisect_left(self._options, -budget, key=lambda option: -option.budget), len(self._options) - 1)

    def tightest(self) -> list[int]:
        """The options from which the smallest limit is taken, whatever limit was asked for."""
        least = self._fixed + self._options[-1].budget
        return sorted({self._within(least * (1 + slack) - self._fixed) for slack in _SLACKS})

    def plan(self, cap: int) -> Plan | None:
        """Starts where the solver expects the answer, strides down to a plan that fits, then tries cheaper ones."""
        options, last = self._options, len(self._options) - 1
        failing, stride, tries = -1, cap * _FIRST_STRIDE, 1
        fitting: int | None = self._within(cap - self._fixed - stride)
        while fitting is not None and not self.profile(fitting).fits(cap):
            if fitting == last:
                fitting = next((index for index in self.tightest() if self.profile(index).fits(cap)), None)
                break
            failing, stride, tries = fitting, stride * 2, tries + 1
            fitting = max(failing + 1, self._within(options[failing].budget - stride))
        for _ in range(max(_PROFILED_CALLS // len(self._chain.calls) - tries, 1)):
            if fitting is None or options[fitting].cost - options[failing + 1].cost <= self._close_enough:
                break
            spare = cap - self.profile(fitting).peak_allocated
            index = (failing + fitting) // 2 if failing >= 0 else self._within(options[fitting].budget + spare)
            index = min(index, fitting - 1)
            failing, fitting = (failing, index) if self.profile(index).fits(cap) else (index, fitting)
        if fitting is None:
            return None
        return self._planner.describe(self.profile(fitting), self._segments(fitting), self._over)


class _Planner:
    """Plans one model for any number of limits."""

    def __init__(self, subject: Subject, cost: str) -> None:
        self.baseline = subject.baseline
        self._subject, self._cost, self._programs = subject, cost, Programs()

    def seconds(self, over: str) -> dict[str, float] | None:
        """Measured times, if those are the cost."""
        return time_calls(self._subject, over) if self._cost == 'time' else None

    def profile(self, segments: tuple[Segment, ...], over: Literal['graph', 'modules']) -> Profile:
        """The profile of the model with `segments` checkpointed."""
        if not segments:
            return self.baseline
        return self._subject.profile(follow(self._subject.model, Plan(0, 0, 0, segments, over), self._programs))

    def describe(self, result: Profile, segments: tuple[Segment, ...], over: Literal['graph', 'modules']) -> Plan:
        """The plan with its figures."""
        extra = (result.step_flops - result.flops) - (self.baseline.step_flops - self.baseline.flops)
        fraction = extra / max(self.baseline.step_flops, 1)
        return Plan(result.peak_allocated, result.peak_reserved, fraction, segments, over)

    @cached_property
    def _frontiers(self) -> list[_Frontier]:
        frontiers = []
        if self._subject.settings.training:
            with suppress(NeverCalled):
                if chain := graph_chain(self._subject, self._programs):
                    frontiers.append(_Frontier(self, chain, 'graph'))
                if not chain or self._programs.hide_blocks():
                    frontiers.append(_Frontier(self, submodule_chain(self._subject), 'modules'))
        return frontiers

    def plan(self, limit: int) -> Plan | None:
        """The cheapest plan found within `limit`."""
        if self.baseline.fits(limit):
            return self.describe(self.baseline, (), 'graph')
        cap = max(limit - limit % _GRAIN, 1)
        plans = filter(None, (frontier.plan(cap) for frontier in self._frontiers))
        return min(plans, key=lambda plan: plan.extra_flops, default=None)

    def smallest(self, refused: int) -> int:
        """The least limit above `refused` for which `plan` has an answer."""
        results = [frontier.profile(index) for frontier in self._frontiers for index in frontier.tightest()]
        limit = min(_least_cap(result.fits, result.peak_reserved) for result in (self.baseline, *results))
        while limit <= refused or not self.plan(limit):
            limit += _GRAIN
        while limit - _GRAIN > refused and self.plan(limit - _GRAIN):
            limit -= _GRAIN
        return limit


def _least_cap(fits: Callable[[int], bool], enough: int) -> int:
    caps = range(_GRAIN, enough + _GRAIN, _GRAIN)
    return caps[min(bisect_left(caps, True, key=fits), len(caps) - 1)] if caps else _GRAIN
