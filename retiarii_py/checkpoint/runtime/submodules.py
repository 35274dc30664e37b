"""Checkpoints over submodules, for models whose own `forward` cannot be traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...profiler.fx.tracer import has_hooks
from ..plan import CallNames, Segment, Span, nest
from .recomputation import PassSnapshots, map_tensors, tensors_in

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

Members = list[tuple[str, nn.Module]]


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and 'forward' not in vars(module)


def _holds_a_stack(module: nn.Module) -> bool:
    """Whether there is a container of repeated blocks inside `module`, which makes for a finer plan."""
    for container in module.modules():
        if isinstance(container, _CONTAINERS):
            kinds = Counter(type(child) for child in container.children() if child._modules)
            if any(
                count > 1 and (container is module or not issubclass(kind, nn.Sequential))
                for kind, count in kinds.items()
            ):
                return True
    return False


def _children(path: str, module: nn.Module) -> Members:
    return [(f'{path}.{name}' if path else name, child) for name, child in module._modules.items() if child is not None]


def _flattened(path: str, sequence: nn.Module) -> Members:
    members = []
    for name, child in _children(path, sequence):
        members += _flattened(name, child) if _is_sequence(child) and not has_hooks(child) else [(name, child)]
    return members


def is_unit(module: nn.Module) -> bool:
    """Whether `module` is recomputed as a whole, as opposed to being planned part by part."""
    return not isinstance(module, _CONTAINERS) and not _holds_a_stack(module)


def find_runs(model: nn.Module) -> dict[nn.Module, Members]:
    """The modules whose `forward` a plan replaces, each with the modules that it calls one after another.

    A run is a `Sequential` with the ones nested in it opened up, or one block by itself.
    """
    runs: dict[nn.Module, Members] = {}

    def visit(path: str, module: nn.Module) -> None:
        if _is_sequence(module):
            runs.setdefault(module, _flattened(path, module))
            for name, member in runs[module]:
                if not is_unit(member):
                    visit(name, member)
        elif path and is_unit(module):
            runs.setdefault(module, [(path, module)])
        else:
            for name, child in _children(path, module):
                visit(name, child)

    visit('', model)
    return runs


Step = Callable[..., Any]
Handler = Callable[[Members, list[Step], tuple, dict], Any]


@contextmanager
def intercepted(runs: Mapping[nn.Module, Members], handler: Handler) -> Iterator[None]:
    """Within the block, calling a run calls `handler(members, their callables, args, kwargs)` instead."""

    def forward(members: Members, steps: list[Step], /, *args: Any, **kwargs: Any) -> Any:
        if 'input' in kwargs and members and steps[0] is members[0][1]:  # Sequential's name for its argument
            args, kwargs = (kwargs['input'],), {}
        return handler(members, steps, args, kwargs)

    own = {module: vars(module).get('forward') for module in runs}
    for module, members in runs.items():
        if members:
            steps = [module.forward if member is module else member for _, member in members]
            vars(module)['forward'] = update_wrapper(partial(forward, members, steps), module.forward)
    try:
        yield
    finally:
        for module, original in own.items():
            vars(module).pop('forward', None)
            if original is not None:
                vars(module)['forward'] = original


def run_submodules(model: nn.Module, segments: tuple[Segment, ...], args: tuple, kwargs: dict) -> Any:
    """Computes `model.forward(*args, **kwargs)`, checkpointing `segments`."""
    labels, replay = CallNames(), PassSnapshots()
    saving = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def handler(members: Members, steps: list[Step], args: tuple, kwargs: dict) -> Any:
        # Inside another checkpoint, ours or the model's, the call must save the same tensors when it is repeated.
        if torch._C._autograd._top_saved_tensors_default_hooks(True) != saving:
            return _run(Span(0, len(steps), {}), steps, steps, args, kwargs)
        position = {labels.next(path): index for index, (path, _) in enumerate(members)}
        ranges = [
            (position[segment.first], position[segment.last] + 1, segment.copies_input)
            for segment in segments
            if segment.first in position and segment.last in position and torch.is_grad_enabled()
        ]
        repeatable: list[Step] = [
            partial(_repeatable, replay, label, member, step)
            for label, (_, member), step in zip(position, members, steps, strict=True)
        ]
        return _run(nest(len(steps), ranges), steps, repeatable, args, kwargs)

    with intercepted(find_runs(model), handler):
        return model.forward(*args, **kwargs)


def _repeatable(replay: PassSnapshots, label: str, module: nn.Module, step: Step, /, *args: Any, **kwargs: Any) -> Any:
    return replay.call(label, module, step, args, kwargs)


def _run(span: Span, steps: list[Step], repeatable: list[Step], args: tuple, kwargs: dict) -> Any:
    index = span.start
    while index < span.stop:
        if inner := span.inner.get(index):
            args = (_checkpoint(partial(_run, inner, repeatable, repeatable), args, kwargs, inner.copies_input),)
        else:
            args = (steps[index](*args, **kwargs),)
        index, kwargs = inner.stop if inner else index + 1, {}
    return args[0]


def _checkpoint(function: Callable[[tuple, dict], Any], args: tuple, kwargs: dict, copies_input: bool) -> Any:
    """The first run gets the caller's own objects, so that what it does to them shows. Later runs get copies."""
    originals = [(args, kwargs)]
    tensors = list({id(tensor): tensor for tensor in tensors_in(originals[0])}.values())
    slots = {id(tensor): _Slot(index) for index, tensor in enumerate(tensors)}
    outline = map_tensors(lambda tensor: slots[id(tensor)], originals[0])

    def run(*saved: torch.Tensor) -> Any:
        if originals:
            return function(*originals.pop())
        inputs = [tensor.clone() for tensor in saved] if copies_input else saved
        return function(*map_tensors(lambda slot: inputs[slot.index], outline, leaf=_Slot))

    return checkpoint(run, *(tensor.clone() if copies_input else tensor for tensor in tensors), use_reentrant=False)


class _Slot:
    """Marks where a tensor goes, so that the outline of the arguments does not keep the tensor alive."""

    def __init__(self, index: int) -> None:
        self.index = index
