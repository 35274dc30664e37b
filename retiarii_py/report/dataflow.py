"""One candidate as a graph and a memory timeline. This is the only part of the report that runs the user's code."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from ..cost.scorer import Scorer
from ..profiler import MemoryProfiler, Profile
from ..profiler.fx import MetaInfoProp, symbolic_trace
from ..profiler.recording.recorder import map_tensors
from ..space.decision import Sample
from ..space.values import stable_repr
from ..trial import COST_FIELDS
from .gallery import Picture

_TIMELINE_POINTS = 160
_LONGEST_TEXT = 300


def picture_of(scorer: Scorer, decided: Sample, known: Collection[str], details: Mapping[str, Any] | None) -> Picture:
    """Draw the candidate nearest to `decided`, unless its key is `known`. With a trial's `details`, its memory too."""
    picture = Picture(scorer.space.key(decided).hex())
    try:
        sample = scorer.space.nearest(decided)
        picture.key = scorer.space.key(sample).hex()
        if picture.key in known and details is None:
            return picture
        model, module, profiler = scorer.target(sample)
        profile, arguments = _profiled(model, module, profiler)
        if profile is not None:
            picture.cost = [getattr(profile, name) for name in COST_FIELDS]
            if details is not None:
                plan = details.get('checkpoint_plan')
                picture.timeline = _timeline(_under_plan(scorer, sample, plan) if plan else profile)
        if picture.key not in known:
            picture.nodes = nodes_of(model, arguments, profiler.keywords)
    except Exception as error:
        picture.problem = f'{type(error).__name__}: {error}'[:_LONGEST_TEXT]
    return picture


def _profiled(model: nn.Module, module: nn.Module, profiler: MemoryProfiler) -> tuple[Profile | None, Any]:
    """The profile of a step, if it has one, and the positional and keyword arguments that it gives `model`."""
    inputs = profiler.inputs
    if module is model:
        profile = None
        with suppress(Exception):  # it may still trace
            profile = profiler(model)
        if isinstance(inputs, Mapping):
            return profile, ((), inputs)
        return profile, (inputs if isinstance(inputs, tuple | list) else (inputs,), {})

    calls: list[Any] = []

    def note(_: nn.Module, *arguments: Any) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # unseen by the profiler
            calls.append(map_tensors(lambda each: torch.empty(each.shape, dtype=each.dtype, device='meta'), arguments))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        profile = profiler(module)
    return profile, calls[0] if calls else ((), {})


def _under_plan(scorer: Scorer, sample: Sample, plan: Mapping[str, Any]) -> Profile:
    from ..checkpoint import Plan, apply_plan

    model, _, profiler = scorer.target(sample)
    module = apply_plan(model, Plan.from_json(plan))
    if scorer.profiler is None:
        module, profiler = scorer.space.evaluator_for(sample).profile_target(module)
    return profiler(module)


def _timeline(profile: Profile) -> dict[str, Any] | None:
    if not (points := profile.timeline(_TIMELINE_POINTS)):
        return None
    peak = max(points, key=lambda point: point['allocated'])
    kinds = {kind: [point['kinds'][kind] for point in points] for kind in peak['kinds']}
    phases: list[tuple[str, float]] = []
    for point in points:
        if not phases or phases[-1][0] != point['phase']:
            phases.append((point['phase'], round(point['position'], 4)))
    return {
        'position': [round(point['position'], 4) for point in points],
        'reserved': [point['reserved'] for point in points],
        'kinds': {kind: sizes for kind, sizes in kinds.items() if any(sizes)},
        'phases': phases,
        'peak': {name: peak[name] for name in ('position', 'allocated', 'phase', 'operator', 'module')},
    }


def nodes_of(model: nn.Module, arguments: Any, keywords: Mapping[str, Any]) -> list[list[Any]]:
    """The operations that give tensors, in the order in which they run.

    Each is `[kind, name, settings, module path, classes along that path, shapes, bytes kept for backward, FLOPs,
    parameters, inputs]`. An input is counted backwards from the node, so that an edit elsewhere leaves it the same.
    """
    args, kwargs = arguments
    model.train(keywords.get('training', True))
    traced = symbolic_trace(model, *args, **kwargs)
    settings = {name: keywords[name] for name in ('precision', 'gpu') if name in keywords}
    MetaInfoProp(traced, **settings).run(*args, *kwargs.values())
    modules = dict(model.named_modules(remove_duplicate=False))
    uncounted = dict(model.named_parameters())
    places: dict[Node, int] = {}
    rows: list[list[Any]] = []
    for node in traced.graph.nodes:
        if node.op == 'get_attr' or not node.meta['shapes']:
            continue
        path, info = node.meta['module'], node.meta['info']
        parts = path.split('.') if path else []
        classes = [type(modules.get('.'.join(parts[: end + 1]))).__name__ for end in range(len(parts))]
        weights = [source.target for source in node.all_input_nodes if source.op == 'get_attr']
        if node.op == 'call_module':
            weights += [name for name, _ in modules[path].named_parameters(path)]
        params = sum(uncounted.pop(name).numel() for name in weights if name in uncounted)
        inputs = [len(rows) - places[source] for source in node.all_input_nodes if source in places]
        figures = [info.fwd_mem_tmp + info.fwd_mem_out, info.fwd_flop, params]
        places[node] = len(rows)
        rows.append([*_caption(node, modules), path, classes, node.meta['shapes'], *figures, inputs])
    return rows


def _caption(node: Node, modules: Mapping[str, nn.Module]) -> tuple[str, str, str]:
    """A node's kind, name and settings."""
    if node.op == 'placeholder':
        return 'input', str(node.target), ''
    if node.op == 'output':
        return 'output', 'output', ''
    if node.op == 'call_module':
        layer = modules[str(node.target)]
        size = getattr(layer, 'kernel_size', None)
        window = '' if size is None else ' ' + '×'.join(map(str, size if isinstance(size, tuple | list) else [size]))
        return 'layer', type(layer).__name__ + window, layer.extra_repr()[:_LONGEST_TEXT]
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda _: '·')
    constants = [*map(stable_repr, args), *(f'{name}={stable_repr(value)}' for name, value in kwargs.items())]
    settings = ', '.join(constants).replace("'·'", '·')[:_LONGEST_TEXT]
    name = node.target if isinstance(node.target, str) else getattr(node.target, '__name__', node.name)
    return 'function', {'iadd': 'add', 'imul': 'mul'}.get(name, name), settings
