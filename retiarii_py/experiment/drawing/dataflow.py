"""One candidate as a graph and a memory timeline. This runs the user's code, on the meta device."""

from __future__ import annotations

import inspect
import logging
import traceback
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ..._util.tensors import map_tensors
from ..._util.torch_compat import no_torch_function, without_dispatch_modes
from ...cost.scorer import Scorer
from ...cost.targets import ProfileTarget, RunTarget
from ...profiler import MemoryProfiler, Profile
from ...profiler.fx import MetaInfoProp, symbolic_trace
from ...space.decision import Sample
from ...space.values import stable_repr
from ...store.gallery import GraphNode, Picture, Timeline
from ...trial import COST_FIELDS, PlanJson
from .drawers import PictureRequest

_logger = logging.getLogger(__name__)

_TIMELINE_POINTS = 160
_MOST_TIMED_MODULES = 16
_LONGEST_TEXT = 300
_TRANSFORMERS = (
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)
_PLAIN_NAMES = {'iadd': 'add', 'imul': 'mul'}


class _ForwardArguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: Mapping[str, object]


def picture_of(scorer: Scorer, request: PictureRequest) -> Picture:
    """Draw one network. An error in the user's code ends up in the picture, beside what was found out before it."""
    picture = Picture(scorer.space.key(request.decided).hex())
    try:
        _fill_in(picture, scorer, request)
    except Exception as error:
        picture.problem = f'{type(error).__name__}: {error}'[:_LONGEST_TEXT]
        picture.tracebacks.append(traceback.format_exc())
    return picture


def _fill_in(picture: Picture, scorer: Scorer, request: PictureRequest) -> None:
    sample = scorer.space.nearest(request.decided)
    picture.key = scorer.space.key(sample).hex()
    needs_graph = picture.key not in request.known
    if not needs_graph and not request.with_timeline:
        return

    target = scorer.target(sample)
    if isinstance(target, RunTarget):
        _fill_in_from_run(picture, target, request, needs_graph)
        return
    model, step_module, profiler = target
    profile = None
    if step_module is model:
        arguments = _example_arguments(profiler)
        try:
            profile = profiler(model)
        except Exception:  # it may still trace
            picture.tracebacks.append(traceback.format_exc())
    else:
        profile, arguments = _profile_and_observe(model, step_module, profiler)

    if profile is not None:
        picture.cost = [getattr(profile, name) for name in COST_FIELDS]
        if request.with_timeline:
            picture.timeline = _timeline(_under_plan(scorer, sample, request.plan) if request.plan else profile)
    if needs_graph:
        picture.nodes = _graph(model, arguments, profiler)


def _fill_in_from_run(picture: Picture, target: RunTarget, request: PictureRequest, needs_graph: bool) -> None:
    profile = target.profile()
    picture.cost = [getattr(profile, name) for name in COST_FIELDS]
    if request.with_timeline:
        picture.timeline = _timeline(target.follow(request.plan) if request.plan else profile)
    if needs_graph:
        model, step_module, profiler = target.step()
        if step_module is model:
            arguments = _example_arguments(profiler)
        else:
            _, arguments = _profile_and_observe(model, step_module, profiler)
        picture.nodes = _graph(model, arguments, profiler)


def _example_arguments(profiler: MemoryProfiler) -> _ForwardArguments:
    inputs = profiler.inputs
    if isinstance(inputs, Mapping):
        return _ForwardArguments((), inputs)
    return _ForwardArguments(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def _profile_and_observe(
    model: nn.Module, step_module: nn.Module, profiler: MemoryProfiler
) -> tuple[Profile, _ForwardArguments]:
    """The profile of an evaluator's own step, and the arguments with which that first calls `model`."""
    calls: list[_ForwardArguments] = []

    def blank(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device='meta')

    def observe(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        with without_dispatch_modes(), no_torch_function():  # unseen by the profiler
            calls.append(map_tensors(blank, _ForwardArguments(args, kwargs)))

    with model.register_forward_pre_hook(observe, with_kwargs=True):
        profile = profiler(step_module)
    return profile, calls[0] if calls else _ForwardArguments((), {})


def _under_plan(scorer: Scorer, sample: Sample, plan: PlanJson) -> Profile:
    from ...checkpoint import Plan, apply_plan

    target = scorer.target(sample)
    assert isinstance(target, ProfileTarget)
    model, _, profiler = target
    module = apply_plan(model, Plan.from_json(plan))
    if scorer.profiler is None:
        module, profiler = scorer.space.evaluator_for(sample).profile_target(module)
    return profiler(module)


def _timeline(profile: Profile) -> Timeline | None:
    points = profile.timeline(_TIMELINE_POINTS)
    if not points:
        return None
    peak = max(points, key=lambda point: point['allocated'])
    kinds = {kind: [point['kinds'][kind] for point in points] for kind in peak['kinds']}
    phases: list[tuple[str, float]] = []
    for point in points:
        phase = point.get('part', point['phase'])  # a whole run has too many phases to label
        if not phases or phases[-1][0] != phase:
            phases.append((phase, round(point['position'], 4)))
    return Timeline(
        position=[round(point['position'], 4) for point in points],
        reserved=[point['reserved'] for point in points],
        kinds={kind: sizes for kind, sizes in kinds.items() if any(sizes)},
        phases=phases,
        peak={name: value for name, value in peak.items() if name not in ('reserved', 'kinds')},
        seconds_by_module=_seconds_by_module(profile),
    )


def _seconds_by_module(profile: Profile) -> dict[str, float]:
    """As far down the tree of modules as gives a few rows."""
    deepest = profile.time_by_module()
    depths = range(max((module.count('.') + 1 for module in deepest), default=1), 1, -1)
    depth = next((each for each in depths if len(profile.time_by_module(each)) <= _MOST_TIMED_MODULES), 1)
    return {module: float(f'{seconds:.4g}') for module, seconds in profile.time_by_module(depth).items()}


def _graph(model: nn.Module, arguments: _ForwardArguments, profiler: MemoryProfiler) -> list[GraphNode]:
    """The operations that give tensors, in the order in which they run."""
    keywords = profiler.keywords
    model.train(keywords.get('training', True))
    traced = _traced(model, arguments)
    hardware = {name: keywords[name] for name in ('precision', 'gpu') if name in keywords}
    MetaInfoProp(traced, **hardware).run(*arguments.args, *arguments.kwargs.values())

    modules = dict(model.named_modules(remove_duplicate=False))
    uncounted = dict(model.named_parameters())  # a shared weight counts where it is first used
    positions: dict[Node, int] = {}
    graph: list[GraphNode] = []
    for node in traced.graph.nodes:
        if node.op == 'get_attr' or not node.meta['shapes']:
            continue
        path = node.meta['module']
        info = node.meta['info']
        weights = [source.target for source in node.all_input_nodes if source.op == 'get_attr']
        if node.op == 'call_module':
            weights += [name for name, _ in modules[path].named_parameters(path)]
        kind, name, settings = _caption(node, modules)
        drawn = GraphNode(
            kind,
            name,
            settings,
            path,
            classes=_classes_along(path, modules),
            shapes=node.meta['shapes'],
            kept_bytes=info.fwd_mem_tmp + info.fwd_mem_out,
            flops=info.fwd_flop,
            params=sum(uncounted.pop(weight).numel() for weight in weights if weight in uncounted),
            inputs=[len(graph) - positions[source] for source in node.all_input_nodes if source in positions],
        )
        positions[node] = len(graph)
        graph.append(drawn)
    _pass_back_from_identities(graph)
    return graph


def _traced(model: nn.Module, arguments: _ForwardArguments) -> GraphModule:
    """The graph, with torch's transformers opened up if they can be: their checks of a mask cannot be traced."""
    classes = {module: type(module) for module in model.modules() if type(module) in _TRANSFORMERS}
    try:
        for module, cls in classes.items():  # the tracer calls torch's own classes as a whole, but enters a subclass
            module.__class__ = type(cls.__name__, (cls,), {})
        return symbolic_trace(model, *arguments.args, **arguments.kwargs)
    except Exception:
        if not classes:
            raise
        _logger.debug('The transformers are drawn as a whole.', exc_info=True)
    finally:
        for module, cls in classes.items():
            module.__class__ = cls
    return symbolic_trace(model, *arguments.args, **arguments.kwargs)


def _pass_back_from_identities(graph: list[GraphNode]) -> None:
    """What is kept of an `Identity`'s output belongs to the operation that made that tensor."""
    for position in reversed(range(len(graph))):
        node = graph[position]
        if node.name == 'Identity' and node.inputs:
            source = position - node.inputs[0]
            graph[source] = graph[source]._replace(kept_bytes=graph[source].kept_bytes + node.kept_bytes)
            graph[position] = node._replace(kept_bytes=0)


def _classes_along(path: str, modules: Mapping[str, nn.Module]) -> list[str]:
    parts = path.split('.') if path else []
    prefixes = ['.'.join(parts[: end + 1]) for end in range(len(parts))]
    return [type(modules.get(prefix)).__name__ for prefix in prefixes]


def _caption(node: Node, modules: Mapping[str, nn.Module]) -> tuple[str, str, str]:
    """A node's kind, name and settings."""
    if node.op == 'placeholder':
        return 'input', str(node.target), ''
    if node.op == 'output':
        return 'output', 'output', ''
    if node.op == 'call_module':
        layer = modules[str(node.target)]
        return 'layer', _layer_name(layer), _layer_settings(layer)[:_LONGEST_TEXT]
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda _: '·')  # a dot for each tensor
    constants = [*map(stable_repr, args), *(f'{name}={stable_repr(value)}' for name, value in kwargs.items())]
    settings = ', '.join(constants).replace("'·'", '·')[:_LONGEST_TEXT]
    name = node.target if isinstance(node.target, str) else getattr(node.target, '__name__', node.name)
    return 'function', _PLAIN_NAMES.get(name, name), settings


def _layer_settings(layer: nn.Module) -> str:
    """Those of a layer and of the layers in it, each once."""
    settings = (each.extra_repr() or _arguments_held(each) for each in layer.modules())
    return ', '.join(dict.fromkeys(filter(None, settings)))


def _arguments_held(layer: nn.Module) -> str:
    """For a layer that does not describe itself, such as attention: the constructor's arguments that it has kept."""
    names = inspect.signature(type(layer).__init__).parameters
    held = {name: vars(layer).get(name) for name in names}
    return ', '.join(f'{name}={value!r}' for name, value in held.items() if isinstance(value, int | float | str))


def _layer_name(layer: nn.Module) -> str:
    """Its class, with its window if it has one: `Conv2d 3×3`."""
    name = type(layer).__name__
    size = getattr(layer, 'kernel_size', None)
    if size is None:
        return name
    sides = size if isinstance(size, tuple | list) else [size]
    return f'{name} {"×".join(map(str, sides))}'
