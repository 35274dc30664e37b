"""Checkpoints over submodules, for models whose own `forward` cannot be traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper

import torch
from torch import nn

from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import children_of, current_saved_tensors_hooks
from ...profiler.fx.tracer import has_hooks
from ..plan import CallNames, Segment, Span, nest
from .recomputation import PassHistory, RepeatablePass

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

NamedModules = list[tuple[str, nn.Module]]
"""Modules that are called one after another, each with its path in the model."""
Forward = Callable[..., object]
"""What runs one of them."""
Handler = Callable[[NamedModules, list[Forward], tuple, dict], object]
"""Stands in for a sequence. It takes the members, what runs each, and the call's arguments and keywords."""


def _is_sequence(module: nn.Module) -> bool:
    if not isinstance(module, nn.Sequential):  # a scripted module's class raises when asked for its `forward`
        return False
    return type(module).forward is nn.Sequential.forward and 'forward' not in vars(module)


def _holds_a_stack(module: nn.Module) -> bool:
    """Whether there is a container of repeated blocks inside `module`, which makes for a finer plan."""
    for container in module.modules():
        if not isinstance(container, _CONTAINERS):
            continue
        counts = Counter(type(child) for child in container.children() if children_of(child))
        repeated = [cls for cls, count in counts.items() if count > 1]
        if any(container is module or not issubclass(cls, nn.Sequential) for cls in repeated):
            return True
    return False


def _children(path: str, module: nn.Module) -> NamedModules:
    return [
        (f'{path}.{name}' if path else name, child) for name, child in children_of(module).items() if child is not None
    ]


def _flattened(path: str, sequence: nn.Module) -> NamedModules:
    members = []
    for name, child in _children(path, sequence):
        members += _flattened(name, child) if _is_sequence(child) and not has_hooks(child) else [(name, child)]
    return members


def is_block(module: nn.Module) -> bool:
    """Whether `module` is recomputed as a whole, as opposed to being planned part by part."""
    return not isinstance(module, _CONTAINERS) and not _holds_a_stack(module)


def find_sequences(model: nn.Module) -> dict[nn.Module, NamedModules]:
    """The modules whose `forward` a plan replaces, each with the modules that it calls one after another.

    A sequence is a `Sequential` with the ones nested in it opened up, or one block by itself.
    """
    sequences: dict[nn.Module, NamedModules] = {}

    def visit(path: str, module: nn.Module) -> None:
        if _is_sequence(module):
            sequences.setdefault(module, _flattened(path, module))
            for name, member in sequences[module]:
                if not is_block(member):
                    visit(name, member)
        elif path and is_block(module):
            sequences.setdefault(module, [(path, module)])
        else:
            for name, child in _children(path, module):
                visit(name, child)

    visit('', model)
    return sequences


@contextmanager
def intercepted(sequences: Mapping[nn.Module, NamedModules], handler: Handler) -> Iterator[None]:
    """Within the block, calling one of `sequences` calls `handler` instead."""

    def forward(members: NamedModules, forwards: list[Forward], /, *args: object, **kwargs: object) -> object:
        is_sequential = forwards[0] is members[0][1]
        if is_sequential and 'input' in kwargs:  # Sequential's name for its argument
            return handler(members, forwards, (kwargs['input'],), {})
        return handler(members, forwards, args, kwargs)

    # Not `patched`: this runs in every training step, and must get past a module's own `__setattr__`.
    originals = {module: vars(module).get('forward') for module in sequences}
    for module, members in sequences.items():
        if members:
            forwards = [module.forward if member is module else member for _, member in members]
            vars(module)['forward'] = update_wrapper(partial(forward, members, forwards), module.forward)
    try:
        yield
    finally:
        for module, original in originals.items():
            vars(module).pop('forward', None)
            if original is not None:
                vars(module)['forward'] = original


def run_submodules(
    model: nn.Module, segments: tuple[Segment, ...], history: PassHistory, args: tuple, kwargs: dict
) -> object:
    """Computes `model.forward(*args, **kwargs)`, checkpointing `segments`."""
    call_names = CallNames()
    this_pass = RepeatablePass(model, history)
    saving = current_saved_tensors_hooks()

    def handler(members: NamedModules, forwards: list[Forward], args: tuple, kwargs: dict) -> object:
        # Inside another checkpoint, ours or the model's, the call must save the same tensors when it is repeated.
        if current_saved_tensors_hooks() != saving:
            return _run(this_pass, Span(0, len(forwards), {}), forwards, forwards, args, kwargs)
        position = {call_names.next(path): index for index, (path, _) in enumerate(members)}
        ranges = [
            (position[segment.first], position[segment.last] + 1, segment.copies_input)
            for segment in segments
            if segment.first in position and segment.last in position and torch.is_grad_enabled()
        ]
        repeatable: list[Forward] = [
            partial(_repeatable, this_pass, call_name, member, forward)
            for call_name, (_, member), forward in zip(position, members, forwards, strict=True)
        ]
        return _run(this_pass, nest(len(forwards), ranges), forwards, repeatable, args, kwargs)

    with intercepted(find_sequences(model), handler):
        return model.forward(*args, **kwargs)


def _repeatable(
    this_pass: RepeatablePass, call_name: str, module: nn.Module, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    return this_pass.call(call_name, module, forward, args, kwargs)


def _run(
    this_pass: RepeatablePass, span: Span, forwards: list[Forward], repeatable: list[Forward], args: tuple, kwargs: dict
) -> object:
    """Calls the span's `forwards` in turn, each on the last one's result. Checkpoints call `repeatable` instead."""
    index = span.start
    while index < span.stop:
        if inner := span.inner.get(index):
            segment = partial(_run, this_pass, inner, repeatable, repeatable)
            result = _checkpoint(this_pass, segment, args, kwargs, inner.copies_input)
            index = inner.stop
        else:
            result = forwards[index](*args, **kwargs)
            index += 1
        args = (result,)
        kwargs = {}
    return args[0]


def _checkpoint(
    this_pass: RepeatablePass, function: Callable[[tuple, dict], object], args: tuple, kwargs: dict, copies_input: bool
) -> object:
    """The first run gets the caller's own objects, so that what it does to them shows. Later runs get copies."""
    originals = [(args, kwargs)]
    tensors = list({id(tensor): tensor for tensor in tensors_in(originals[0])}.values())
    positions = {id(tensor): _TensorPosition(index) for index, tensor in enumerate(tensors)}
    outline = map_tensors(lambda tensor: positions[id(tensor)], originals[0])

    def run(*saved: torch.Tensor) -> object:
        if originals:
            return function(*originals.pop())
        inputs = [tensor.clone() for tensor in saved] if copies_input else saved
        return function(*map_tensors(lambda position: inputs[position.index], outline, leaf=_TensorPosition))

    return this_pass.checkpoint(run, [tensor.clone() if copies_input else tensor for tensor in tensors])


class _TensorPosition:
    """Marks where a tensor goes, so that the outline of the arguments does not keep the tensor alive."""

    def __init__(self, index: int) -> None:
        self.index = index
