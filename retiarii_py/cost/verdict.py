"""The one place that says whether a candidate may be trained, and why not.

A candidate is within the limits, over them (or invalid), or of unknown cost. It meets three checks in turn: the
strategy's `model_filter`, the limits, and `config.cost_filter`. The limits need its profile, so `within_limits` runs
where it is scored. The filters are the user's functions and may keep state, so `Filters` stays in the driver.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..mutators import Model
from ..store.pictures import Picture
from ..trial import Cost, TrialDetails, known_values
from .limits import Limits

if TYPE_CHECKING:
    from ..profiler import Profile


@dataclass(frozen=True)
class Verdict:
    """What is known of a candidate before training: its cost, and whether it is refused."""

    cost: Cost | None = None
    refusal: str | None = None
    """Why it must not be trained."""
    details: TrialDetails = field(default_factory=TrialDetails)
    warning: str | None = None
    """For the user, about a candidate that is trained although something of its cost is unknown."""
    only_memory: bool = False
    """Whether the memory limit alone refuses it, so that a checkpointing plan could save it."""
    picture: Picture | None = field(default=None, repr=False, compare=False)
    """For the report, if it was profiled."""

    @property
    def values(self) -> dict[str, float]:
        """Its costs and measures, as far as they are known."""
        return known_values(self.cost, self.details)

    @property
    def is_final(self) -> bool:
        """Whether it is refused for good, and not for want of a cost."""
        return self.refusal is not None and 'unknown_cost' not in self.details

    def refused(self, reason: str) -> Verdict:
        """This verdict with one more reason against the candidate, which is then refused for good."""
        details = self.details.copy()
        details.pop('unknown_cost', None)
        refusal = f'{self.refusal} {reason}' if self.refusal else reason
        return Verdict(self.cost, refusal, details, picture=self.picture)

    def with_details(self, details: TrialDetails) -> Verdict:
        """This verdict with more details."""
        return dataclasses.replace(self, details=self.details | details)

    def partly_unknown(self, reason: str, refuse: bool) -> Verdict:
        """This verdict, given that something could not be worked out. The last line of `reason` is its gist."""
        context, _, gist = reason.rpartition('\n')
        verdict = self.with_details({'unknown_cost': gist})
        if not refuse:
            warning = f'Some candidates are trained without a cost or a measure: {gist}'
            return dataclasses.replace(verdict, warning=f'{warning}\n{context}'.rstrip())
        refusal = f"Its cost is unknown, so the limits cannot be checked (config.unknown_cost = 'reject'): {gist}"
        if context:
            refusal = f'While it was scored:\n{context}\n{refusal}'
        return dataclasses.replace(verdict, refusal=refusal)


def cost_of(profile: Profile) -> Cost:
    """The figures of `profile` that a trial keeps."""
    return Cost(profile.peak_allocated, profile.peak_reserved, profile.params, profile.flops, profile.step_time)


def within_limits(profile: Profile, limits: Limits) -> Verdict:
    """The verdict of `limits` on the costs of a profiled candidate."""
    cost = cost_of(profile)
    details = TrialDetails()
    if 'step_time' in limits.times and (time_notes := profile.time_notes):
        details['time_notes'] = list(time_notes)
    if notes := [*profile.notes, *details.get('time_notes', ())]:
        details['approximations'] = notes
    values = known_values(cost, details)
    cap = limits.upper.get('peak_reserved')
    if cap is not None:  # the allocator frees its cache at a cap, so `fits` decides this one
        values['peak_reserved'] = min(cost.peak_reserved, cap)
    if refusal := limits.refusal(values):
        return Verdict(cost, refusal, details)
    if cap is not None and not profile.fits(cap):
        needed, most = limits.told_apart('peak_reserved', cost.peak_reserved, cap)
        refusal = f'It needs {needed}, over the memory limit of {most}.'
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
