"""Finding the choices that an object holds, and under which conditions it uses them."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from .construction import OWNED, add_decision
from .decision import Decision
from .guards import Branching, Guard
from .structure import ATOMS, is_module

Condition: TypeAlias = tuple[Guard, ...]
"""Guards that must all hold, outermost first."""

_FOREIGN_DEPTH = 4  # objects followed in a row that are no modules; past that lie loggers and the whole interpreter
_TORCH_INTERNALS = ('_parameters', '_buffers', '_modules', '_non_persistent_buffers_set', '_blueprint', OWNED)


@dataclass
class Findings:
    """What a scan saw, by label."""

    decisions: dict[str, Decision] = field(default_factory=dict)
    conditions: dict[str, list[Condition]] = field(default_factory=dict)
    """A label is in use when any of its conditions holds."""
    owners: dict[str, list[Condition]] = field(default_factory=dict)
    """The conditions of the modules whose constructors made the label."""
    places: dict[str, list[str]] = field(default_factory=dict)
    """Dotted paths of the modules that use the label."""


def scan(root: object, into_spaces: bool = True) -> Findings:
    """Follow every reference from `root` down to the choices; without `into_spaces`, not into a `@model_wrapper`."""
    found = Findings()
    seen: dict[tuple[int, Condition], object] = {}
    ancestors: set[int] = set()

    def visit(value: Any, path: str, condition: Condition, foreign: int) -> None:
        if type(value) in ATOMS or id(value) in ancestors:
            return
        if (id(value), condition) in seen or (not into_spaces and _is_space(value)):
            return
        seen[id(value), condition] = value
        if is_module(value):
            foreign = 0
            for label in vars(value).get(OWNED, ()):
                _note(found.owners, label, condition)
        elif not isinstance(value, (Branching, list, tuple, dict)):
            foreign += 1
        if foreign <= _FOREIGN_DEPTH:
            ancestors.add(id(value))
            for name, guard, part in value._branches() if isinstance(value, Branching) else _parts(value):
                inner = condition if guard is None else (*condition, guard)
                if not isinstance(part, Decision):
                    visit(part, f'{path}.{name}' if path and name else path or name, inner, foreign)
                elif isinstance(value, Branching):  # anything else only knows of it, as a strategy does
                    add_decision(found.decisions, part)
                    _note(found.conditions, part.label, inner)
                    _note(found.places, part.label, path)
            ancestors.remove(id(value))

    visit(root, '', (), 0)
    return found


def decisions_in(root: object, into_spaces: bool = True) -> dict[str, Decision]:
    """The decisions that `root` holds, by label."""
    return scan(root, into_spaces).decisions


def _is_space(value: object) -> bool:
    return getattr(type(value), '_is_model_wrapper', False)


def _note(table: dict[str, list[Any]], label: str, entry: object) -> None:
    entries = table.setdefault(label, [])
    if entry not in entries:
        entries.append(entry)


def _parts(value: Any) -> Iterator[tuple[str, None, object]]:
    if is_module(value):
        yield from ((name, None, child) for name, child in value._modules.items())
    yield from (('', None, part) for part in _references(value))


def _references(value: Any) -> Iterator[object]:
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        yield from value
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, FunctionType):
        yield value.__defaults__
        yield value.__kwdefaults__
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that was never assigned
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif not isinstance(value, (type, ModuleType)) and isinstance(fields := getattr(value, '__dict__', None), dict):
        # A space's arguments are only passed through: what counts is where its constructor put them.
        passed = ('trace_args', 'trace_kwargs') if _is_space(value) else ()
        yield from (item for name, item in fields.items() if name not in _TORCH_INTERNALS and name not in passed)
