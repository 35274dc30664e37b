"""The one place that says whether a candidate may be trained, and why not.

A candidate meets three checks in turn: the strategy's `model_filter`, the limits, and `config.cost_filter`. The limits
need its profile, so `within_limits` runs where it is scored. The filters are the user's functions and may keep state,
so `Filters` stays in the driver.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from ..mutators import Model
from ..trial import Cost, TrialDetails
from ..units import format_bytes, format_count

if TYPE_CHECKING:
    from ..profiler import Profile

Limits: TypeAlias = Mapping[str, int]
"""Upper bounds, by field of `Cost`. That of `peak_reserved` is a cap on the allocator, as in `Profile.fits`."""

_COUNTED = {'params': 'parameters', 'flops': 'FLOPs'}


@dataclass(frozen=True)
class Verdict:
    """What is known of a candidate before training: its cost, and whether it is refused."""

    cost: Cost | None = None
    refusal: str | None = None
    """Why it must not be trained."""
    details: TrialDetails = field(default_factory=TrialDetails)
    warning: str | None = None
    only_memory: bool = False
    """Whether the memory limit alone refuses it, so that a checkpointing plan could save it."""

    def refused(self, reason: str) -> Verdict:
        """This verdict with one more reason against the candidate."""
        return dataclasses.replace(self, refusal=f'{self.refusal} {reason}' if self.refusal else reason)


def cost_of(profile: Profile) -> Cost:
    """The figures of `profile` that a trial keeps."""
    return Cost(profile.peak_allocated, profile.peak_reserved, profile.params, profile.flops)


def within_limits(profile: Profile, limits: Limits) -> Verdict:
    """The verdict of `limits` on a profiled candidate."""
    cost = cost_of(profile)
    details = TrialDetails(approximations=list(profile.notes)) if profile.notes else TrialDetails()
    for name, noun in _COUNTED.items():
        if name in limits and cost[name] > limits[name]:
            refusal = (
                f'It has {format_count(cost[name])} {noun}, over the {name} limit of {format_count(limits[name])}.'
            )
            return Verdict(cost, refusal, details)
    cap = limits.get('peak_reserved')
    if cap is not None and not profile.fits(cap):
        refusal = f'It needs {format_bytes(cost.peak_reserved)}, over the memory limit of {format_bytes(cap)}.'
        return Verdict(cost, refusal, details, only_memory=True)
    return Verdict(cost, details=details)


@dataclass(frozen=True)
class Filters:
    """The user's own tests of a candidate."""

    model_filter: Callable[[Model], bool] | None
    cost_filter: Callable[[Cost], bool] | None

    def before_scoring(self, model: Model) -> Verdict | None:
        """The refusal of a candidate that is not worth scoring, or `None`."""
        if self.model_filter is None or self.model_filter(model):
            return None
        return Verdict(refusal="The strategy's model_filter refused it.")

    def after_scoring(self, verdict: Verdict) -> Verdict:
        """The last word on a candidate, given the scorer's."""
        if self.cost_filter is None or verdict.refusal or verdict.cost is None or self.cost_filter(verdict.cost):
            return verdict
        return verdict.refused(f'config.cost_filter refused its cost: {verdict.cost}.')
