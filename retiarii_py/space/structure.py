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
from typing import Any

ATOMS = frozenset({int, float, str, bool, bytes, complex, type(None)})


def is_module(value: object) -> bool:
    """`isinstance(value, torch.nn.Module)`, without importing torch."""
    torch = sys.modules.get('torch')
    return torch is not None and isinstance(value, torch.nn.Module)


def substitute(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """`value` with each instance of `kind` replaced. What holds none comes back as the same object.

    Looks into lists, tuples, dicts, dataclasses, namespaces, partial functions, and objects that remember their
    arguments in `trace_kwargs`, which are made again.
    """
    done: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id from being reused

    def visit(item: Any) -> Any:
        if type(item) in ATOMS:
            return item
        if id(item) not in done:
            done[id(item)] = item, item  # what a cycle finds
            done[id(item)] = item, replace(item) if isinstance(item, kind) else _rebuilt(item, visit)
        return done[id(item)][1]

    return visit(value)


def _rebuilt(value: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        items = [visit(item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return value._make(items) if hasattr(value, '_make') else type(value)(items)
    if isinstance(value, dict):
        changes = {key: new for key, item in value.items() if (new := visit(item)) is not item}
        if changes:
            value = copy.copy(value)
            value.update(changes)
        return value
    if isinstance(value, functools.partial):
        return _called_again(value, functools.partial(functools.partial, value.func), value.args, value.keywords, visit)
    if isinstance(value, type) or not isinstance(fields := getattr(value, '__dict__', None), dict):
        return value
    if 'trace_kwargs' in fields:
        return _called_again(value, value.trace_symbol, value.trace_args, value.trace_kwargs, visit)
    if _is_record(value) and (new_fields := visit(fields)) is not fields:
        value = copy.copy(value)
        vars(value).update(new_fields)
    return value


def _is_record(value: object) -> bool:
    kind = type(value)
    named = dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace) or kind.__name__ == 'Namespace'
    return named and hasattr(value, '__dict__')


def _called_again(value: Any, make: Callable[..., Any], args: Any, kwargs: Any, visit: Callable[[Any], Any]) -> Any:
    new_args, new_kwargs = visit(args), visit(kwargs)
    return value if new_args is args and new_kwargs is kwargs else make(*new_args, **new_kwargs)


def fresh(value: Any, modules: dict[int, Any] | None = None) -> Any:
    """A copy of the containers, dataclasses and namespaces in `value`, so that a constructor may edit them.

    With `modules`, a `deepcopy` memo, torch modules are copied too. Other objects, such as data sets, are shared.
    """
    copies: dict[int, Any] = {}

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
