"""A candidate that is ready to be profiled: by one described step, or by following the evaluator's own run."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..errors import UnsupportedOperation
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..trial import PlanJson
from .factory import CandidateFactory

if TYPE_CHECKING:
    import torch

    from ..checkpoint import Plan
    from ..profiler import MemoryProfiler, Profile, RunProfile, RunProfiler

_PLAN_ATTEMPTS = 4
_PLAN_MARGIN = 0.02  # of the limit, by which each further attempt aims lower than the last one's excess alone


class ProfileTarget(NamedTuple):
    """A candidate with its training step."""

    model: torch.nn.Module
    """The candidate, without weights."""
    step: torch.nn.Module
    """The module that stands for its training step: the candidate itself, or the evaluator's module around it."""
    profiler: MemoryProfiler

    @property
    def gpu(self) -> str | None:
        """The GPU that the user named."""
        return self.profiler.keywords.get('gpu')

    def on(self, gpu: str) -> ProfileTarget:
        """The same, to be profiled for another GPU."""
        profiler = copy.copy(self.profiler)
        profiler.keywords = {**profiler.keywords, 'gpu': gpu}
        return self._replace(profiler=profiler)

    def profile(self) -> Profile:
        """Its step's."""
        return self.profiler(self.step)

    def plan(self, limit: int) -> Plan:
        """A checkpointing plan under which it fits `limit`. Raises `LimitTooLow` if there is none."""
        from ..checkpoint import find_plan

        return find_plan(self.step, self.profiler.inputs, limit, submodule=self.model, **self.profiler.keywords)


class _WatchedFactory(CandidateFactory):
    """Tells the graph that is being taken, if any, which of the run's modules are the candidate."""

    def __call__(self, **overrides: object) -> torch.nn.Module:
        from ..profiler.recording.dataflow import Dataflow

        model = super().__call__(**overrides)
        if flow := Dataflow.current():
            flow.watch(model)
        return model


@dataclass
class RunTarget:
    """A candidate with the evaluator that is followed as it trains it."""

    space: SearchSpace
    sample: Sample
    profiler: RunProfiler
    planned: RunProfile | None = None
    """Its run under the plan that `plan` has returned."""
    _unplanned: RunProfile | None = None

    @property
    def gpu(self) -> str | None:
        """The GPU that the user named."""
        return self.profiler.gpu

    def on(self, gpu: str) -> RunTarget:
        """The same, to be profiled for another GPU."""
        return RunTarget(self.space, self.sample, self.profiler.on(gpu))

    def profile(self) -> RunProfile:
        """Its run's."""
        self._unplanned = self._unplanned or self.follow()
        return self._unplanned

    def follow(self, plan: PlanJson | None = None) -> RunProfile:
        """Follow the evaluator anew, with the candidate under `plan` if there is one."""
        evaluator = self.space.evaluator_for(self.sample)
        model_cls = _WatchedFactory(self.space, self.sample, plan)
        with evaluator._rehearsal(self.space.revived(self.sample)) as twin:
            name = getattr(vars(twin).get('function'), '__name__', type(twin).__name__)
            return self.profiler.follow(twin.evaluate, model_cls, name=name, is_candidate=model_cls.has_built)

    def step(self) -> ProfileTarget:
        """The candidate alone, with the inputs and the precision that the run trained it with."""
        from ..profiler import on_meta

        profiler = self.profile().step_profiler
        with on_meta():
            model = self.space.build(self.sample)
        if profiler is not None:
            return ProfileTarget(model, model, profiler)
        evaluator = self.space.evaluator_for(self.sample)
        if not evaluator.knows_its_step:
            raise UnsupportedOperation('the evaluator never calls the candidate itself, so its inputs are unknown')
        target = ProfileTarget(model, *evaluator.profile_target(model))
        return target.on(self.gpu) if self.gpu else target

    def plan(self, limit: int) -> Plan:
        """A plan for the candidate's step in what the rest of the run leaves. Its peaks are those of the run."""
        from ..checkpoint import LimitTooLow

        run = self.profile()
        beyond_reach = max(run.peak_by_part.get(part, 0) for part in ('setup', 'validation'))
        if beyond_reach > limit or 'training' not in run.peak_by_part:
            raise LimitTooLow(limit, max(beyond_reach, limit + 1))
        step = self.step()
        rest = run.peak_by_part['training'] - step.profile().peak_allocated
        smallest = run.peak_reserved
        for _ in range(_PLAN_ATTEMPTS):
            try:
                plan = step.plan(max(1, limit - rest))
            except LimitTooLow as error:
                raise LimitTooLow(limit, min(smallest, max(error.smallest + rest, limit + 1))) from None
            planned = self.follow(plan.to_json())
            if planned.fits(limit):
                self.planned = planned
                reserved = min(planned.peak_reserved, limit)
                return dataclasses.replace(plan, peak_allocated=planned.peak_allocated, peak_reserved=reserved)
            smallest = min(smallest, planned.peak_reserved)
            lower = max(0, planned.peak_allocated - limit) + int(_PLAN_MARGIN * limit)
            rest = max(rest, limit - plan.peak_reserved) + lower
        raise LimitTooLow(limit, smallest)
