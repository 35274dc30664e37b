"""Finds the plan with the least recomputation that the profiler confirms under a limit."""

from __future__ import annotations

from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, get_args

from torch import nn

from ...profiler import Profile
from ...profiler.cuda.gpus import find_gpu
from ...profiler.recording.log import MemoryKind
from ...profiler.timing.model import time_model
from ...units import parse_bytes
from ..plan import LimitTooLow, Plan, Segment
from ..planned import Model, Programs, apply_plan, follow
from .chains import graph_chain, submodule_chain
from .rotor import Rotor, Stage
from .stages import Chain
from .timing import time_calls
from .training_step import NeverCalled, TrainingStep

PlanCost = Literal['flops', 'predicted_time', 'time']

_GRAIN = 2 << 20  # the allocator reserves in multiples of this, so limits in between all act alike
_FIRST_STRIDE = 0.05  # of the limit: about how far the solver's figure is from the allocator's
_CLOSE_ENOUGH = 0.002  # of the forward pass: a saving that is not worth another profile
_EFFORT = 360  # profiles times stages. A long chain needs fewer tries, because its fragmentation varies less
_FEWEST_TRIES = 2
_SAMPLES = 8  # of the tightest options, and as many again of those near them
_ROOMY = 1.75  # times the solver's least budget: well above the smallest limit


def find_plan(
    model: nn.Module,
    inputs: object,
    limit: int | float | str,
    *,
    cost: PlanCost = 'flops',
    submodule: nn.Module | None = None,
    **keywords: Any,
) -> Plan:
    """The plan that trains `model` on `inputs` within `limit` for the least recomputation.

    Args:
        model: A real or meta module. It is left as it was.
        inputs: As for `profile`: a tensor, a tuple of arguments or a dict of keyword arguments.
        limit: Bytes, or a size such as '8GiB', with the meaning that it has in `Profile.fits`.
        cost: What to minimize. 'flops' gives norms and activations no weight. 'predicted_time' does, by the time
            model of the `gpu`. 'time' runs the real model on its own device to time each stage.
        submodule: The module inside `model` that the plan is to be applied to. The limit is still on all of `model`.
        **keywords: Those of `profile`.

    Raises:
        LimitTooLow: No plan fits. Its `smallest` is the least limit that one does.
    """
    cap = parse_bytes(limit)
    if cost not in get_args(PlanCost):
        raise ValueError(f"cost must be 'predicted_time', 'flops' or 'time', not {cost!r}")
    planner = _Planner(TrainingStep(model, inputs, submodule, keywords), cost)
    plan = planner.plan(cap)
    if plan is None:
        raise LimitTooLow(cap, planner.smallest(cap))
    return plan


def fit_to_memory(
    model: Model, inputs: object, limit: int | float | str, *, cost: PlanCost = 'flops', **keywords: Any
) -> Model:
    """A module that trains as `model` does, within `limit`: `apply_plan` of what `find_plan` gives.

    It shares the model's weights and has the same `state_dict` keys. A model that fits already comes back unchanged.

    Args:
        model: A real or meta module. It goes on running without the plan.
        inputs: As for `profile`: a tensor, a tuple of arguments or a dict of keyword arguments.
        limit: Bytes, or a size such as '8GiB'.
        cost: What to minimize, as for `find_plan`.
        **keywords: Those of `profile`.

    Raises:
        LimitTooLow: No plan fits.

    Example:
        >>> import torch
        >>> model = nn.Linear(8, 2)
        >>> fit_to_memory(model, torch.empty(4, 8), '1GiB') is model
        True
    """
    return apply_plan(model, find_plan(model, inputs, limit, cost=cost, submodule=None, **keywords))


class _Frontier:
    """The solver's trade-offs for one chain, cheapest first, each profiled when it is first asked for."""

    def __init__(self, planner: _Planner, chain: Chain, over: Literal['graph', 'modules']) -> None:
        self._planner = planner
        self._chain = chain
        self._over = over
        stages = planner.stages(chain, over)
        self._rotor = Rotor(stages)
        self._options = self._rotor.options
        self._close_enough = _CLOSE_ENOUGH * sum(stage.cost for stage in stages)
        self._tries = max(_EFFORT // len(stages), _FEWEST_TRIES)
        self._profiles: dict[int, Profile] = {}
        breakdown = planner.baseline.breakdown
        self._fixed = sum(
            breakdown[kind] for kind in (MemoryKind.WEIGHTS, MemoryKind.STATE, MemoryKind.INPUTS, MemoryKind.WORKSPACES)
        )

    def _segments(self, index: int) -> tuple[Segment, ...]:
        calls = self._chain.calls
        cuts = self._chain.cuts
        return tuple(
            Segment(calls[cuts[start]].call_name, calls[cuts[stop] - 1].call_name, calls[cuts[start]].input_overwritten)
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
        """The options that give the smallest limit. The solver's last may fragment more than one with some room."""
        last = len(self._options) - 1
        near = range(last, self._within(_least_cap(self.profile(last)) - self._fixed) - 1, -1)
        return [*near[:_SAMPLES], *near[_SAMPLES :: 1 + len(near) // _SAMPLES]]

    def plan(self, cap: int) -> Plan | None:
        """The cheapest option that the allocator fits under `cap`, as far as a few profiles can tell."""
        profiled_before = len(self._profiles)
        fitting = self._any_fitting(cap)
        tries_left = max(self._tries - (len(self._profiles) - profiled_before), 1)
        if fitting is None or not self._reaches(cap):
            return None
        best = self._cheapest_fitting(cap, fitting, tries_left)
        return self._planner.describe(self.profile(best), self._segments(best), self._over)

    def _cheapest_fitting(self, cap: int, best: int, tries_left: int) -> int:
        """Looks for an option under `cap` that is cheaper than `best`, which fits."""
        options = self._options
        spare = cap - self.profile(best).peak_allocated
        cheaper = range(self._within(max(cap - self._fixed, options[best].budget + spare)), best)
        untried = [index for index in cheaper if index not in self._profiles or self.profile(index).fits(cap)]
        for tries in range(tries_left, 0, -1):
            untried = [index for index in untried if options[index].cost < options[best].cost - self._close_enough]
            if not untried:
                break
            # Bisects until the rest can be tried in turn, since an option may fit where a tighter one fragments.
            position = min(len(untried) // 2, max(len(untried) - tries, 0))
            if self.profile(untried[position]).fits(cap):
                best = untried[position]
            else:
                untried = untried[position + 1 :]
        return best

    def _any_fitting(self, cap: int) -> int | None:
        """Starts where the solver expects the answer, and takes ever longer strides to tighter options."""
        stride = cap * _FIRST_STRIDE
        index = self._within(cap - self._fixed - stride)
        while not self.profile(index).fits(cap):
            if index == len(self._options) - 1:
                return next((index for index in sorted(self.tightest()) if self.profile(index).fits(cap)), None)
            stride *= 2
            index = max(index + 1, self._within(self._options[index].budget - stride))
        return index

    def _reaches(self, cap: int) -> bool:
        """Whether `cap` is at least the smallest limit. Below it an option can fit by luck, which is not relied on."""
        if cap > _ROOMY * (self._fixed + self._options[-1].budget):
            return True
        return any(cap >= _least_cap(self.profile(index)) for index in self.tightest())


class _Planner:
    """Plans one model for any number of limits."""

    def __init__(self, training_step: TrainingStep, cost: str) -> None:
        self.baseline = training_step.baseline
        self._training_step = training_step
        self._cost = cost
        self._programs = Programs()

    def stages(self, chain: Chain, over: str) -> list[Stage]:
        """The stages of `chain`, with the cost that is to be minimized."""
        if self._cost == 'time':
            return chain.stages(time_calls(self._training_step, over))
        if self._cost == 'predicted_time':
            return chain.stages(weigh=time_model(find_gpu(self._training_step.settings.gpu)).device_seconds)
        return chain.stages()

    def profile(self, segments: tuple[Segment, ...], over: Literal['graph', 'modules']) -> Profile:
        """The profile of the model with `segments` checkpointed."""
        if not segments:
            return self.baseline
        return self._training_step.profile(
            follow(self._training_step.model, Plan(0, 0, 0, segments, over), self._programs)
        )

    def describe(self, result: Profile, segments: tuple[Segment, ...], over: Literal['graph', 'modules']) -> Plan:
        """The plan with its figures."""
        extra = (result.step_flops - result.flops) - (self.baseline.step_flops - self.baseline.flops)
        fraction = extra / max(self.baseline.step_flops, 1)
        extra_time = result.step_time - self.baseline.step_time
        return Plan(result.peak_allocated, result.peak_reserved, fraction, segments, over, extra_time)

    @cached_property
    def _frontiers(self) -> list[_Frontier]:
        """One for the traced graph, and one for the submodules if there is no graph or it hides some."""
        if not self._training_step.settings.training:
            return []
        frontiers = []
        with suppress(NeverCalled):
            chain = graph_chain(self._training_step, self._programs)
            if chain:
                frontiers.append(_Frontier(self, chain, 'graph'))
            if not chain or self._programs.hide_blocks():
                frontiers.append(_Frontier(self, submodule_chain(self._training_step), 'modules'))
        return frontiers

    def plan(self, limit: int) -> Plan | None:
        """The cheapest plan found within `limit`."""
        if self.baseline.fits(limit):
            return self.describe(self.baseline, (), 'graph')
        cap = max(limit - limit % _GRAIN, 1)
        plans = [plan for frontier in self._frontiers if (plan := frontier.plan(cap))]
        if self._cost == 'predicted_time' and len(plans) > 1:
            return min(plans, key=lambda plan: plan.extra_time or 0.0)
        return min(plans, key=lambda plan: plan.extra_flops, default=None)

    def smallest(self, refused: int) -> int:
        """The least limit above `refused` for which `plan` has an answer."""
        results = [frontier.profile(index) for frontier in self._frontiers for index in frontier.tightest()]
        limit = min(map(_least_cap, (self.baseline, *results)))
        while limit <= refused or not any(result.fits(limit) for result in (self.baseline, *results)):
            limit += _GRAIN
        return limit


def _least_cap(result: Profile) -> int:
    """The smallest multiple of the allocator's grain that the profiled step fits in."""
    caps = range(_GRAIN, result.peak_reserved + _GRAIN, _GRAIN)
    return caps[min(bisect_left(caps, True, key=result.fits), len(caps) - 1)] if caps else _GRAIN
