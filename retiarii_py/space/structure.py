"""Replacing values deep inside the containers that arguments come in."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

from .bulk import is_bulk

if TYPE_CHECKING:
    import torch

Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]

ATOMS = frozenset({int, float, str, bool, bytes, complex, type(None)})
"""The types that can hold nothing."""

_T = TypeVar('_T')


def is_module(value: object) -> TypeGuard[torch.nn.Module]:
    """`isinstance(value, torch.nn.Module)`, without importing torch."""
    torch = sys.modules.get('torch')
    return torch is not None and isinstance(value, torch.nn.Module)


def attributes_of(value: object) -> Kwargs:
    """The `__dict__` of an instance; nothing for a class, or an object that has none."""
    attributes = getattr(value, '__dict__', None)
    return attributes if isinstance(attributes, dict) else {}


def substitute(value: object, kind: type | tuple[type, ...], replace: Callable[[Any], object]) -> Any:
    """`value` with each instance of `kind` replaced. What holds none comes back as the same object.

    Looks into lists, tuples, dicts, dataclasses, namespaces, partial functions, and objects that remember their
    arguments in `trace_kwargs`, which are made again.
    """
    done: dict[int, tuple[object, object]] = {}  # holding the original keeps its id from being reused

    def visit(item: object) -> object:
        if type(item) in ATOMS:
            return item
        if id(item) not in done:
            done[id(item)] = item, item  # what a cycle finds
            done[id(item)] = item, replace(item) if isinstance(item, kind) else _rebuilt(item, visit)
        return done[id(item)][1]

    return visit(value)


def instances_in(value: object, kind: type[_T]) -> list[_T]:
    """The instances of `kind` that `substitute` would replace."""
    found: list[_T] = []

    def note(instance: _T) -> _T:
        found.append(instance)
        return instance

    substitute(value, kind, note)
    return found


def _rebuilt(value: object, visit: Callable[[object], Any]) -> object:
    """A container like `value` with the results of visiting its items, or `value` itself if those are the same."""
    if is_bulk(value):
        return value
    if isinstance(value, (list, tuple)):
        items = [visit(item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return value._make(items) if hasattr(value, '_make') else type(value)(items)  # a named tuple has `_make`
    if isinstance(value, dict):
        changes = {key: new for key, item in value.items() if (new := visit(item)) is not item}
        if changes:
            value = copy.copy(value)
            value.update(changes)
        return value
    if isinstance(value, functools.partial):
        make_partial = functools.partial(functools.partial, value.func)
        return _called_again(value, make_partial, value.args, value.keywords, visit)
    attributes = attributes_of(value)
    if 'trace_kwargs' in attributes:
        traced: Any = value
        return _called_again(value, traced.trace_symbol, traced.trace_args, traced.trace_kwargs, visit)
    if attributes and _is_record(value):
        new_attributes = visit(attributes)
        if new_attributes is not attributes:
            value = copy.copy(value)
            vars(value).update(new_attributes)
    return value


def _is_record(value: object) -> bool:
    """Whether `value` is a dataclass or a namespace, with its fields in `vars(value)`."""
    kind = type(value)
    named = dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace) or kind.__name__ == 'Namespace'
    return named and hasattr(value, '__dict__')


def _called_again(
    value: object, make: Callable[..., object], args: Args, kwargs: Kwargs, visit: Callable[[object], Any]
) -> object:
    new_args = visit(args)
    new_kwargs = visit(kwargs)
    return value if new_args is args and new_kwargs is kwargs else make(*new_args, **new_kwargs)


def fresh(value: _T, modules: dict[int, object] | None = None) -> _T:
    """A copy of the containers, dataclasses and namespaces in `value`, so that a constructor may edit them.

    With `modules`, a `deepcopy` memo, torch modules are copied too. Other objects, such as data sets, are shared.
    """
    copies: dict[int, object] = {}

    def visit(item: Any) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        if is_module(item):
            return item if modules is None else copy.deepcopy(item, modules)
        if type(item) is tuple:
            return tuple(map(visit, item))
        if type(item) not in (list, dict, OrderedDict, defaultdict) and not _is_record(item):
            return item
        twin = copies[id(item)] = copy.copy(item)
        if type(item) is list:
            twin[:] = map(visit, item)
        else:
            fields = vars(twin) if _is_record(item) else twin
            fields.update({key: visit(field) for key, field in fields.items()})
        return twin

    return visit(value)
