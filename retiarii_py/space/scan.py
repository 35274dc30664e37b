"""Finding the choices that an object holds, and under which conditions it uses them."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from .._util.bytecode import closure_of
from .bulk import is_bulk
from .construction import OWNED, add_decision
from .decision import Decision
from .formulas import Expression
from .guards import Branch, Branching, Guard
from .structure import ATOMS, attributes_of, is_module

if TYPE_CHECKING:
    import torch

Condition: TypeAlias = tuple[Guard, ...]
"""Guards that must all hold, outermost first."""

FOREIGN_DEPTH = 4  # objects followed in a row that are no modules; past that lie loggers and the whole interpreter
_T = TypeVar('_T')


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
    owner_paths: dict[str, str] = field(default_factory=dict)
    """The dotted path of the first module whose constructor made the label."""
    has_conditions: bool = False


def scan(root: object, into_spaces: bool = True) -> Findings:
    """Follow every reference from `root` down to the choices; without `into_spaces`, not into a `@model_wrapper`."""
    scanner = _Scanner(into_spaces)
    visits = [scanner.visit(root, path='', condition=(), foreign_depth=0)]
    while visits:  # a stack of our own, since a sum of a thousand choices is deeper than Python's
        inner = next(visits[-1], None)
        if inner is None:
            visits.pop()
        else:
            visits.append(inner)
    return scanner.found


def decisions_in(root: object, into_spaces: bool = True) -> dict[str, Decision]:
    """The decisions that `root` holds, by label."""
    return scan(root, into_spaces).decisions


class _Scanner:
    """A depth-first search that visits an object once for each condition under which it is reached."""

    def __init__(self, into_spaces: bool) -> None:
        self.found = Findings()
        self._into_spaces = into_spaces
        self._seen: dict[tuple[int, Condition], object] = {}  # holding each object keeps its id from being reused
        self._ancestors: set[int] = set()

    def visit(self, value: object, path: str, condition: Condition, foreign_depth: int) -> Iterator[Any]:
        """Look at `value`, and yield the visit of each of its parts, which the caller runs to its end."""
        if type(value) in ATOMS or id(value) in self._ancestors or (id(value), condition) in self._seen:
            return
        if self._is_covered(value, condition):
            return
        if not self._into_spaces and is_space_instance(value):
            return
        self._seen[id(value), condition] = value
        if is_module(value):
            foreign_depth = 0
            for label in vars(value).get(OWNED, ()):
                _note(self.found.owners, label, condition)
                self.found.owner_paths.setdefault(label, path)
        elif not isinstance(value, (Branching, list, tuple, dict)):
            foreign_depth += 1
        if foreign_depth > FOREIGN_DEPTH:
            return

        self._ancestors.add(id(value))
        for name, guard, part in branches_of(value):
            self.found.has_conditions |= guard is not None
            part_condition = condition if guard is None else (*condition, guard)
            if type(part) in ATOMS:
                continue
            if not isinstance(part, Decision):
                part_path = f'{path}.{name}' if path and name else path or name
                yield self.visit(part, part_path, part_condition, foreign_depth)
            elif isinstance(value, Branching):  # anything else only knows of the decision, as a strategy does
                self._note_use(part, path, part_condition)
        self._ancestors.remove(id(value))

    def _is_covered(self, value: object, condition: Condition) -> bool:
        """Whether `value` is a formula that was met under a weaker condition. Chained conditions would multiply."""
        is_compound = isinstance(value, Expression) and len(value._arguments) > 0
        return is_compound and any((id(value), condition[:length]) in self._seen for length in range(len(condition)))

    def _note_use(self, decision: Decision, path: str, condition: Condition) -> None:
        add_decision(self.found.decisions, decision)
        _note(self.found.conditions, decision.label, condition)
        _note(self.found.places, decision.label, path)


def is_space_instance(value: object) -> bool:
    """Whether it is an instance of a class with `@model_wrapper`, or such a function, or what that returned unfixed."""
    is_marked_itself = (isinstance(value, FunctionType) or is_module(value)) and '_is_model_wrapper' in vars(value)
    return is_marked_itself or getattr(type(value), '_is_model_wrapper', False)


def _note(table: dict[str, list[_T]], label: str, entry: _T) -> None:
    entries = table.setdefault(label, [])
    if entry not in entries:
        entries.append(entry)


def branches_of(value: object) -> Iterable[Branch]:
    """The parts of any object."""
    if isinstance(value, Branching):
        return value._branches()
    if is_module(value):
        return _module_branches(value)
    if is_bulk(value):
        return ()
    return (('', None, part) for part in _references(value))


def _module_branches(module: torch.nn.Module) -> Iterator[Branch]:
    from .._util.torch_compat import MODULE_TABLES, NON_PERSISTENT_BUFFERS, children_of

    for name, child in children_of(module).items():
        yield name, None, child
    skipped = {*MODULE_TABLES, NON_PERSISTENT_BUFFERS, '_blueprint', OWNED}
    if is_space_instance(
        module
    ):  # its arguments are only passed through: what counts is where its constructor put them
        skipped |= {'trace_args', 'trace_kwargs'}
    for name, attribute in vars(module).items():
        if name not in skipped:
            yield '', None, attribute


def _references(value: object) -> Iterator[object]:
    """What an object that is no module refers to."""
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        yield from value
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, FunctionType):
        yield value.__defaults__
        yield value.__kwdefaults__
        yield from closure_of(value).values()
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif not isinstance(value, ModuleType):
        yield from attributes_of(value).values()
