"""A candidate's picture for the report, from the very pass that gives its cost."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ..store.pictures import GraphNode, Picture, Timeline
from .targets import ProfileTarget, RunTarget

if TYPE_CHECKING:
    from ..profiler import Profile
    from ..profiler.recording.dataflow import Operation

_STEP_POINTS = 40
_RUN_POINTS = 100  # a whole run has several steps
_MOST_TIMED_MODULES = 16
_NEVER_CALLED = 'The evaluator called no module of what model_cls() returned. A MemoryProfiler would call it directly.'


def profile_with_picture(target: ProfileTarget | RunTarget) -> tuple[Profile, Picture]:
    """Profile `target`, which must not have been profiled before."""
    from ..profiler.recording.dataflow import Dataflow

    with Dataflow() as flow:
        if isinstance(target, ProfileTarget):  # a run builds its own candidate, and has that watched
            flow.watch(target.model)
        profile = target.profile()
    nodes = _nodes(flow.operations())
    return profile, Picture(nodes or None, timeline_of(profile), None if nodes else _NEVER_CALLED)


def _nodes(operations: list[Operation]) -> list[GraphNode]:
    positions = {operation: position for position, operation in enumerate(operations)}
    return [
        GraphNode(
            each.kind,
            each.name,
            each.settings,
            each.place.path,
            each.place.classes,
            each.shapes,
            each.kept_bytes,
            each.flops,
            each.params,
            tuple([position - positions[source] for source in each.inputs]),
        )
        for each, position in positions.items()
    ]


def timeline_of(profile: Profile) -> Timeline | None:
    """Its memory over time, and its time by module."""
    from ..profiler import RunProfile

    points = profile.timeline(_RUN_POINTS if isinstance(profile, RunProfile) else _STEP_POINTS)
    if not points:
        return None
    peak = max(points, key=lambda point: point['allocated'])
    columns = zip(*[point['kinds'].values() for point in points], strict=True)
    kinds = {kind: _series(list(sizes)) for kind, sizes in zip(peak['kinds'], columns, strict=True) if any(sizes)}
    return Timeline(
        position=[round(point['position'], 3) for point in points],
        reserved=_series([point['reserved'] for point in points]),
        kinds=kinds,
        phases=_phases(points),
        peak={name: value for name, value in peak.items() if name not in ('reserved', 'kinds')},
        seconds_by_module=_seconds_by_module(profile),
    )


def _series(sizes: list[int]) -> list[int] | int:
    return sizes[0] if min(sizes) == max(sizes) else sizes


def _phases(points: list[dict[str, Any]]) -> list[tuple[str, float]]:
    phases: list[tuple[str, float]] = []
    for point in points:
        phase = point.get('part') or point['phase']  # a whole run has too many phases to label
        if not phases or phases[-1][0] != phase:
            phases.append((phase, round(point['position'], 3)))
    return phases


def _seconds_by_module(profile: Profile) -> dict[str, float]:
    """As far down the tree of modules as gives a few rows."""
    from ..profiler.result import ancestor

    rows = profile.time_by_module()
    depth = max([module.count('.') + 1 for module in rows], default=1)
    while depth > 1 and len(rows) > _MOST_TIMED_MODULES:
        depth -= 1
        merged: dict[str, float] = defaultdict(float)
        for module, seconds in rows.items():
            merged[ancestor(module, depth)] += seconds
        rows = merged
    return {module: float(f'{seconds:.3g}') for module, seconds in rows.items()}
