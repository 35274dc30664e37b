"""What a `resumable` loop changes and was not given, so that it would silently start over after a pause."""

from __future__ import annotations

import ast
import inspect
import traceback
from collections.abc import Iterable, Iterator
from numbers import Real
from types import FrameType

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._util.frames import variables_of
from .._util.source import loops_around, scope_of
from .._util.torch_compat import version_of

_WRAPPING_DEPTH = 3  # as from a wrapper to a chain of schedulers, its list and one of them
_CONVERSIONS = ('to', 'cuda', 'cpu', 'float', 'double', 'half', 'long', 'contiguous')


class UnsavedWatch:
    """Compares the variables of the function that loops, before and after one step.

    Args:
        caller: The frame of a generator that the function loops over, perhaps through others, such as tqdm's.
        saved: The objects that are saved.
    """

    def __init__(self, caller: FrameType, saved: Iterable[object]) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(caller))
        self._frame = next(frame for frame in frames if not frame.f_code.co_flags & inspect.CO_GENERATOR)
        self._saved = {id(part) for each in saved for part in _parts_of(each, _WRAPPING_DEPTH)}
        self._before = self._progress()

    def names(self) -> list[str]:
        """After the step: the variables that hold something unsaved."""
        after = self._progress()
        changed = {name for (name, key), before in self._before.items() if after.get((name, key), before) != before}
        return sorted(changed | _carried_variables(self._frame))

    def _progress(self) -> dict[tuple[str, int], object]:
        """By variable and object, since one that each step makes anew has nothing to lose."""
        with variables_of(self._frame) as variables:
            unsaved = {name: value for name, value in variables.items() if id(value) not in self._saved}
        return {(name, id(value)): self._progress_of(value) for name, value in unsaved.items()}

    def _progress_of(self, value: object) -> object:
        """Something that differs once `value` has taken part in training."""
        if isinstance(value, torch.nn.Module):
            weights = [weight for weight in value.parameters() if id(weight) not in self._saved]
            return [version_of(weight) for weight in weights if not (is_lazy(weight) or weight.is_inference())]
        if isinstance(value, Optimizer):
            return any(value.state.values())
        if isinstance(value, LRScheduler | ReduceLROnPlateau):
            return value.last_epoch
        return len(value) if type(value) is list else None


def _parts_of(value: object, depth: int) -> Iterator[object]:
    """`value` and what is saved with it: a module's weights, the schedulers of a chain, an optimizer that it wraps."""
    yield value
    if isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif depth and not isinstance(value, torch.Tensor):
        for part in _attributes_or_items(value):
            # A scheduler names its optimizer, and saves nothing of it.
            if not (isinstance(part, Optimizer) and isinstance(value, LRScheduler | ReduceLROnPlateau)):
                yield from _parts_of(part, depth - 1)


def _attributes_or_items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return vars(value).values() if type(value).__dictoffset__ else ()


def _carried_variables(frame: FrameType) -> set[str]:
    """The numbers that the running loop reads before it sets them, as in `best = max(best, accuracy)`."""
    scope = scope_of(frame, frame.f_lineno)
    loops = loops_around(scope, frame.f_lineno) if scope else []
    if not loops or not isinstance(loop := loops[-1], ast.For):
        return set()
    uses = [use for node in (loop.target, *loop.body) for use in _uses_in(node)]
    first_is_read = dict(reversed(uses))
    carried = {name for name, is_read in uses if not is_read and first_is_read[name]} - _reset_at_the_end(loop)
    with variables_of(frame) as variables:
        numbers = {name for name in carried if isinstance(variables.get(name), Real | torch.Tensor)}
    match loop:
        case ast.For(target=ast.Tuple(elts=[ast.Name(id=position), _]), iter=ast.Call(func=ast.Name(id='enumerate'))):
            numbers.add(position)  # it counts from 0 again
    return numbers


def _reset_at_the_end(loop: ast.For) -> set[str]:
    """The variables that each step leaves at a constant, as a running loss that is set to 0 once it is reported."""
    reset: set[str] = set()
    for statement in loop.body:
        assigned = {name for name, is_read in _uses_in(statement) if not is_read}
        is_constant = isinstance(statement, ast.Assign) and not any(is_read for _, is_read in _uses_in(statement))
        reset = reset | assigned if is_constant else reset - assigned
    return reset


def _only_converts(target: ast.expr, value: ast.expr) -> bool:
    """Whether the assignment is like `x = x.to(device)`, which comes to the same however often it is made."""
    match target, value:
        case ast.Tuple(elts=targets), ast.Tuple(elts=values):
            return all(map(_only_converts, targets, values))
        case ast.Name(id=name), ast.Call(func=ast.Attribute(value=ast.Name(id=source), attr=method)):
            return name == source and method in _CONVERSIONS
    return False


def _uses_in(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each variable with whether it is read or set, in the order in which that happens."""
    children: list[ast.AST]
    match node:
        case ast.Name(id=name, ctx=context):
            yield name, isinstance(context, ast.Load)
            return
        case ast.AugAssign(target=ast.Name(id=name)):
            yield name, True
            children = [node.value, node.target]
        case ast.Assign(targets=[target], value=value) if _only_converts(target, value):
            children = [value]
        case ast.Assign(targets=targets, value=value):
            children = [value, *targets]
        case ast.Lambda():
            return
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            own = {name for each in node.generators for name, _ in _uses_in(each.target)}
            yield from (use for child in ast.iter_child_nodes(node) for use in _uses_in(child) if use[0] not in own)
            return
        case _:
            children = list(ast.iter_child_nodes(node))
    for child in children:
        yield from _uses_in(child)
