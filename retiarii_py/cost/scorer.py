"""From a sample to its verdict: build it without weights, profile it, and look for a plan if it is too large."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .._util.frames import describe_error
from .._util.state import preserved_random_state
from ..errors import InvalidMutation, SpaceError
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..units import format_bytes
from .verdict import Limits, Verdict, within_limits

if TYPE_CHECKING:
    import torch

    from ..profiler import MemoryProfiler


class ProfileTarget(NamedTuple):
    """A candidate, ready to be profiled."""

    model: torch.nn.Module
    """The candidate, without weights."""
    step: torch.nn.Module
    """The module that stands for its training step: the candidate itself, or the evaluator's module around it."""
    profiler: MemoryProfiler


@dataclass(frozen=True)
class Scorer:
    """Scores the candidates of one run. It goes to the process that does so."""

    space: SearchSpace
    profiler: MemoryProfiler | None
    """`None` if the evaluator knows its own step."""
    limits: Limits
    needs_cost: bool
    """Whether a candidate that cannot be profiled is refused. Otherwise it is trained without a cost."""
    max_recomputation: float | None = None
    """The most extra FLOPs, as a fraction of a step's, that a checkpointing plan may cost. `None` for no plans."""

    def target(self, sample: Sample) -> ProfileTarget:
        """Build the candidate without weights, and find the profiler for its step."""
        from ..profiler import on_meta

        with on_meta():
            model = self.space.build(sample)
        if self.profiler is None:
            return ProfileTarget(model, *self.space.evaluator_for(sample).profile_target(model))
        return ProfileTarget(model, model, self.profiler.for_sample(self.space.revived(sample)))

    def score(self, sample: Sample) -> Verdict:
        """Profile `sample`. A candidate that raises is refused, with the error."""
        from ..profiler import UnsupportedOperation

        try:
            with preserved_random_state():
                return self._score(sample)
        except SpaceError:
            raise
        except InvalidMutation as error:
            return Verdict(refusal=f'InvalidMutation: {error}')
        except UnsupportedOperation as error:
            if self.needs_cost:
                return Verdict(refusal=f'Its cost is unknown, so the limits cannot be checked: {error}')
            return Verdict(warning=f'Some candidates are trained without a cost: {error}')
        except Exception as error:
            return Verdict(refusal=describe_error(error))

    def _score(self, sample: Sample) -> Verdict:
        target = self.target(sample)
        verdict = within_limits(target.profiler(target.step), self.limits)
        if verdict.only_memory and self.max_recomputation is not None:
            return self._with_plan(verdict, target, self.max_recomputation)
        return verdict

    def _with_plan(self, unplanned: Verdict, target: ProfileTarget, max_recomputation: float) -> Verdict:
        """The verdict on a candidate that is over the memory limit, once it is checkpointed."""
        from ..checkpoint import LimitTooLow, find_plan

        model, step, profiler = target
        try:
            plan = find_plan(step, profiler.inputs, self.limits['peak_reserved'], submodule=model, **profiler.keywords)
        except LimitTooLow as error:
            return unplanned.refused(f'Checkpointing brings it down to {format_bytes(error.smallest)} at best.')
        if plan.extra_flops > max_recomputation:
            return unplanned.refused(f'Checkpointing would add {plan.extra_flops:.0%} of work, over max_recomputation.')
        assert unplanned.cost is not None
        cost = dataclasses.replace(unplanned.cost, peak_allocated=plan.peak_allocated, peak_reserved=plan.peak_reserved)
        details = unplanned.details.copy()
        details['checkpoint_plan'] = {**plan.to_json(), 'unplanned_peak_reserved': unplanned.cost.peak_reserved}
        return Verdict(cost, details=details)
