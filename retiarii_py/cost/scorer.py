"""From a sample to its verdict: profile it without weights, look for a plan if it is too large, take its measures."""

from __future__ import annotations

import dataclasses
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from .._util.frames import describe_error
from .._util.state import preserved_random_state
from ..errors import InvalidMutation, SpaceError, UnsupportedOperation
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..store.pictures import Picture
from ..trial import COST_NAMES, Cost, PlanJson
from ..units import format_bytes
from .faults import is_candidates_fault
from .hardware import GpuKind, Hardware
from .limits import Limits
from .measures import Measure, needs_weights, take, timed_device
from .pictures import profile_with_picture, timeline_of
from .targets import ProfileTarget, RunTarget
from .verdict import Verdict, cost_of, within_limits

if TYPE_CHECKING:
    import torch

    from ..profiler import MemoryProfiler, Profile, RunProfiler

_logger = logging.getLogger(__name__)

_WITNESSES = 10


@dataclass(frozen=True)
class Scorer:
    """Scores the candidates of one run. It goes to the process that does so."""

    space: SearchSpace
    profiler: MemoryProfiler | RunProfiler | None
    """`None` if the evaluator knows its own step."""
    limits: Limits = field(default_factory=Limits)
    required: frozenset[str] = frozenset()
    """The costs and measures without which a candidate is refused. Lacking any other, it is trained with a warning."""
    max_recomputation: float | None = None
    """The most extra FLOPs, as a fraction of a step's, that a checkpointing plan may cost. `None` for no plans."""
    measures: Mapping[str, Measure] = field(default_factory=dict)
    profiles: bool = True
    """Whether there is a step to profile. Without one, parameters are counted and measures taken all the same."""
    hardware: Hardware | None = None
    """The GPUs that trials run on. Costs are predicted for them, unless the profiler names a `gpu` of its own."""
    counts_params: bool = False
    """Whether the parameters of a candidate without a profile are counted even if they have no limit."""

    @property
    def timed_devices(self) -> set[str]:
        """The devices on which measures time a candidate. Nothing else of the run may work meanwhile."""
        return {device for device in map(timed_device, self.measures.values()) if device}

    @property
    def names(self) -> set[str]:
        """The costs and measures that it works out."""
        costs = COST_NAMES if self.profiles else ['params'] if self.counts_params else []
        return {*costs, *self.measures, *self.limits.names}

    def target(self, sample: Sample) -> ProfileTarget | RunTarget:
        """The candidate with the evaluator to follow, or else built without weights and with its step's profiler."""
        from ..profiler import RunProfiler

        if isinstance(self.profiler, RunProfiler):
            return RunTarget(self.space, sample, self.profiler)
        model = self._weightless(sample)
        if self.profiler is None:
            return ProfileTarget(model, *self.space.evaluator_for(sample).profile_target(model))
        return ProfileTarget(model, model, self.profiler.for_sample(self.space.revived(sample)))

    def score(self, sample: Sample) -> Verdict:
        """The verdict on `sample`. Only a fault of the whole space is raised."""
        with preserved_random_state():
            verdict = self._attempt(
                Verdict(), COST_NAMES, lambda: self._profiled(sample) if self.profiles else Verdict()
            )
            if verdict.cost is None and (self.counts_params or 'params' in self.limits.names) and not verdict.is_final:
                verdict = self._counted(verdict, sample)
            # Those that need no weights come first, so that a candidate which they refuse is never built for real.
            for name in sorted(self.measures, key=lambda name: needs_weights(self.measures[name])):
                if verdict.refusal is None:
                    verdict = self._attempt(verdict, [name], partial(self._measured, verdict, name, sample))
        return verdict

    def draw(self, sample: Sample, plan: PlanJson | None = None) -> tuple[Cost, Picture]:
        """The cost and the picture of `sample`, whatever the limits. The timeline follows `plan`. Errors are raised."""
        from .._util.caches import restored_caches

        with restored_caches():
            target = self.target(sample)
            profile, picture = profile_with_picture(target)
            if plan:
                picture = dataclasses.replace(picture, timeline=timeline_of(self._under_plan(sample, target, plan)))
        return cost_of(profile), picture

    def unknown(self, reason: str) -> Verdict:
        """The verdict on a candidate whose scoring crashed or hung. The last line of `reason` is its gist."""
        return Verdict().partly_unknown(reason, refuse=bool(self.required))

    def _attempt(self, so_far: Verdict, names: Sequence[str], work_out: Callable[[], Verdict]) -> Verdict:
        """The verdict that `work_out` reaches. If it raises, the candidate is invalid, or `names` are unknown."""
        from .._util.caches import restored_caches

        try:
            with restored_caches():  # only now, since the forward pass may need what the constructor has cached
                return work_out()
        except SpaceError:
            raise
        except InvalidMutation as error:
            return Verdict(refusal=f'InvalidMutation: {error}')
        except (Exception, SystemExit) as error:
            in_measure = not self.measures.keys().isdisjoint(names)  # which may have given it the wrong inputs
            if not in_measure and is_candidates_fault(error, self.space.source.cls) and not self._inputs_are_in_doubt:
                return Verdict(refusal=describe_error(error))
            where = f' (in the measure {names[0]!r})' if in_measure else ''
            return so_far.partly_unknown(_reason(error) + where, refuse=not self.required.isdisjoint(names))

    @cached_property
    def _inputs_are_in_doubt(self) -> bool:
        """Whether a few candidates can be built but none takes the example inputs, which may then be the fault."""
        from .._util.caches import restored_caches
        from ..profiler import MemoryProfiler

        if not isinstance(self.profiler, MemoryProfiler):
            return False
        rng = random.Random(0)
        samples = [self.space.nearest({}), *(self.space.walk(lambda each: each.draw(rng)) for _ in range(_WITNESSES))]
        any_is_built = False
        for sample in samples:
            try:
                with restored_caches():
                    target = self.target(sample)
                    any_is_built = True
                    target.profile()
                return False
            except Exception:
                _logger.debug('The candidate %s cannot be profiled either.', sample, exc_info=True)
        return any_is_built

    def _weightless(self, sample: Sample) -> torch.nn.Module:
        from ..profiler import on_meta

        with on_meta():
            return self.space.build(sample)

    def _profiled(self, sample: Sample) -> Verdict:
        target = self.target(sample)
        if self.hardware is not None and target.gpu is None:
            return self._on_each_kind(sample, target, self.hardware)
        return self._with_plan(_verdict(*profile_with_picture(target), self.limits), sample, target, self.limits)

    def _on_each_kind(self, sample: Sample, target: ProfileTarget | RunTarget, hardware: Hardware) -> Verdict:
        """A candidate may run on the kinds of GPU on which it is within the limits. Failing that, a plan picks one."""
        targets = {kind.name: target.on(kind.name) for kind in hardware.kinds}
        profiled = {name: profile_with_picture(each) for name, each in targets.items()}
        verdicts = {kind: _verdict(*profiled[kind.name], self._limits_on(kind)) for kind in hardware.kinds}
        admitting = {kind: verdict for kind, verdict in verdicts.items() if verdict.refusal is None}
        if hardware.suffice(admitting):
            return hardware.combined(admitting)
        refusals = []
        for kind, verdict in verdicts.items():
            if hardware.suffice([kind]):
                verdict = self._with_plan(verdict, sample, targets[kind.name], self._limits_on(kind))
                if verdict.refusal is None:
                    return hardware.combined({kind: verdict})
            if verdict.refusal is not None:
                refusals.append(verdict)
        return refusals[0]

    def _limits_on(self, kind: GpuKind) -> Limits:
        return self.limits if kind.room is None else self.limits.capped('peak_reserved', kind.room)

    def _counted(self, unprofiled: Verdict, sample: Sample) -> Verdict:
        """Count the parameters of a candidate that has no profile, which needs no forward pass, and apply any limit."""
        reason = unprofiled.details.get('unknown_cost')

        def count() -> Verdict:
            params = sum(parameter.numel() for parameter in self._weightless(sample).parameters())
            if refusal := self.limits.refusal({'params': params}):
                return Verdict(refusal=refusal, details={'params': params})
            if reason is None or self.required & set(COST_NAMES) - {'params'}:
                return unprofiled.with_details({'params': params})
            return Verdict(details={'params': params}).partly_unknown(reason, refuse=False)

        return self._attempt(Verdict(), ['params'], count)

    def _measured(self, so_far: Verdict, name: str, sample: Sample) -> Verdict:
        """`so_far` with one more measure. Each gets a module of its own, which it is free to change."""
        measure = self.measures[name]
        model = self.space.build(sample) if needs_weights(measure) else self._weightless(sample)
        value = take(name, measure, model)
        verdict = so_far.with_details({'measures': {**so_far.details.get('measures', {}), name: value}})
        refusal = self.limits.refusal({name: value})
        return verdict.refused(refusal) if refusal else verdict

    def _with_plan(
        self, unplanned: Verdict, sample: Sample, target: ProfileTarget | RunTarget, limits: Limits
    ) -> Verdict:
        """The verdict once the candidate is checkpointed, if only memory refuses it and plans are allowed."""
        if not unplanned.only_memory or self.max_recomputation is None:
            return unplanned
        from ..checkpoint import LimitTooLow

        try:
            plan = target.plan(int(limits.upper['peak_reserved']))
        except LimitTooLow as error:
            return unplanned.refused(f'Checkpointing brings it down to {format_bytes(error.smallest)} at best.')
        if plan.extra_flops > self.max_recomputation:
            return unplanned.refused(f'Checkpointing would add {plan.extra_flops:.0%} of work, over max_recomputation.')
        assert unplanned.cost is not None
        cost = dataclasses.replace(unplanned.cost, peak_allocated=plan.peak_allocated, peak_reserved=plan.peak_reserved)
        if cost.step_time and plan.extra_time:
            step_time = cost.step_time + plan.extra_time
            if refusal := limits.refusal({'step_time': step_time}):
                return unplanned.refused(f'With checkpointing: {refusal}')
            cost = dataclasses.replace(cost, step_time=step_time)
        details = unplanned.details.copy()
        details['checkpoint_plan'] = {**plan.to_json(), 'unplanned_peak_reserved': unplanned.cost.peak_reserved}
        timeline = timeline_of(self._under_plan(sample, target, details['checkpoint_plan']))
        picture = unplanned.picture and dataclasses.replace(unplanned.picture, timeline=timeline)
        return Verdict(cost, details=details, picture=picture)

    def _under_plan(self, sample: Sample, target: ProfileTarget | RunTarget, plan: PlanJson) -> Profile:
        from ..checkpoint import Plan, apply_plan

        if isinstance(target, RunTarget):
            return target.planned or target.follow(plan)
        step = apply_plan(target.model, Plan.from_json(plan))
        if self.profiler is None:
            step, _ = self.space.evaluator_for(sample).profile_target(step)
        return target.profiler(step)


def _verdict(profile: Profile, picture: Picture, limits: Limits) -> Verdict:
    return dataclasses.replace(within_limits(profile, limits), picture=picture)


def _reason(error: BaseException) -> str:
    """What went wrong, ending in one line that says so. Our own errors name the user's line, and need no traceback."""
    if isinstance(error, UnsupportedOperation):
        return ' '.join(str(error).splitlines())
    gist = f'{type(error).__name__}: {error}'.splitlines()[0]
    return f'{describe_error(error).removesuffix(gist).rstrip()}\n{gist}'
