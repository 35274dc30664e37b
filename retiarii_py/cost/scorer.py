"""What a candidate costs, and whether that is within the run's limits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._util.state import preserved_random_state
from ..engines.execution import describe_error
from ..errors import InvalidMutation, SpaceError
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..trial import COST_FIELDS, Cost
from ..units import format_bytes, format_count

if TYPE_CHECKING:
    import torch

    from ..profiler import MemoryProfiler


@dataclass(frozen=True)
class Verdict:
    """The verdict on one candidate."""

    cost: Cost | None = None
    refusal: str | None = None
    """Why it must not be trained."""
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    warning: str | None = None


@dataclass(frozen=True)
class Scorer:
    """Scores the candidates of one run."""

    space: SearchSpace
    profiler: MemoryProfiler | None
    """`None` if the evaluator knows its own step."""
    limits: Mapping[str, int]
    """By field of `Cost`. That of `peak_reserved` is a cap on the allocator, as in `Profile.fits`."""
    needs_cost: bool
    """Whether a candidate that cannot be profiled is refused. Otherwise it is trained without a cost."""
    max_recomputation: float | None = None
    """The most extra FLOPs, as a fraction of a step's, that a checkpointing plan may cost. `None` for no plans."""

    def target(self, sample: Sample) -> tuple[torch.nn.Module, torch.nn.Module, MemoryProfiler]:
        """The candidate without weights, the module that stands for its training step, and the profiler for that."""
        from ..profiler import on_meta

        with on_meta():
            model = self.space.build(sample)
        if self.profiler is None:
            module, profiler = self.space.evaluator_for(sample).profile_target(model)
            return model, module, profiler
        return model, model, self.profiler.for_sample(self.space.revived(sample))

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
        model, module, profiler = self.target(sample)
        profile = profiler(module)
        cost = Cost(*(getattr(profile, name) for name in COST_FIELDS))
        details = {'approximations': list(profile.notes)} if profile.notes else {}
        for name, noun in (('params', 'parameters'), ('flops', 'FLOPs')):
            if (amount := getattr(cost, name)) > self.limits.get(name, amount):
                limit = format_count(self.limits[name])
                return Verdict(
                    cost, f'It has {format_count(amount)} {noun}, over the {name} limit of {limit}.', details
                )
        cap = self.limits.get('peak_reserved')
        if cap is None or profile.fits(cap):
            return Verdict(cost, details=details)
        over = f'It needs {format_bytes(cost.peak_reserved)}, over the memory limit of {format_bytes(cap)}.'
        score = Verdict(cost, over, details)
        return score if self.max_recomputation is None else self._rescued(score, model, module, profiler)

    def _rescued(
        self, refused: Verdict, model: torch.nn.Module, module: torch.nn.Module, profiler: MemoryProfiler
    ) -> Verdict:
        from ..checkpoint import LimitTooLow, find_plan

        assert refused.cost is not None and self.max_recomputation is not None
        try:
            plan = find_plan(
                module, profiler.inputs, self.limits['peak_reserved'], submodule=model, **profiler.keywords
            )
        except LimitTooLow as error:
            reason = f'Checkpointing brings it down to {format_bytes(error.smallest)} at best.'
            return dataclasses.replace(refused, refusal=f'{refused.refusal} {reason}')
        if plan.extra_flops > self.max_recomputation:
            reason = f'Checkpointing would add {plan.extra_flops:.0%} of work, over max_recomputation.'
            return dataclasses.replace(refused, refusal=f'{refused.refusal} {reason}')
        cost = dataclasses.replace(refused.cost, peak_allocated=plan.peak_allocated, peak_reserved=plan.peak_reserved)
        record = {**plan.to_json(), 'unplanned_peak_reserved': refused.cost.peak_reserved}
        return Verdict(cost, details={**refused.details, 'checkpoint_plan': record})
