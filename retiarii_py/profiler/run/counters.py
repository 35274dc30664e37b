"""Bring on what a loop does every so many steps, such as `if step % 500 == 0: evaluate()`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import CodeType, FrameType
from typing import Any

from ..._util.frames import is_installed, variables_of

_LARGEST_RECORD = 256  # entries of a dict or attributes of an object, among which counters are looked for


class _AnyRemainder(int):
    """Zero, which also equals any other remainder that a test may wait for, as in `i % 2000 == 1999`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def _stays_due(operation: Callable[[int, Any], Any]) -> Callable[[DueCounter, Any], Any]:
    def method(counter: DueCounter, other: Any) -> Any:
        result = operation(counter, other)
        return DueCounter(result, counter.is_due) if type(result) is int else result

    return method


class DueCounter(int):
    """A counter with its true value, for which `%` may say that a period is over. So it does for sums and multiples."""

    is_due: Callable[[FrameType], bool]

    def __new__(cls, value: int, is_due: Callable[[FrameType], bool]) -> DueCounter:
        counter = super().__new__(cls, value)
        counter.is_due = is_due
        return counter

    def __mod__(self, period: int) -> int:
        if isinstance(period, int) and period > 1 and self.is_due(sys._getframe(1)):
            return _AnyRemainder()
        return super().__mod__(period)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    __add__ = _stays_due(int.__add__)
    __radd__ = _stays_due(int.__radd__)
    __sub__ = _stays_due(int.__sub__)
    __mul__ = _stays_due(int.__mul__)
    __rmul__ = _stays_due(int.__rmul__)
    __floordiv__ = _stays_due(int.__floordiv__)


class StepCounters:
    """Finds the integers of the user's that grow from update to update, and makes them due.

    Args:
        applies: Whether the code that is running may be told that a period is over.

    Attributes:
        has_hurried: Whether some code has been told so.
        are_due: Whether the counters have been replaced.
    """

    def __init__(self, applies: Callable[[], bool]) -> None:
        self.has_hurried = False
        self.are_due = False
        self._applies = applies
        self._first_values: dict[tuple[object, ...], int] = {}

    def due(self, number: int) -> DueCounter:
        """`number`, for which each `%` in the user's code comes out right once."""
        asked: set[tuple[CodeType, int]] = set()

        def is_due(frame: FrameType) -> bool:
            place = (frame.f_code, frame.f_lasti)
            if place in asked or is_installed(frame.f_code.co_filename) or not self._applies():
                return False
            asked.add(place)
            self.has_hurried = True
            return True

        return DueCounter(number, is_due)

    def observe(self, frames: Iterable[FrameType], replace: bool) -> None:
        """Note the integers that `frames` hold after an update. With `replace`, make those that have grown due."""
        for frame in frames:
            with variables_of(frame) as variables:
                for owner, table in _tables(variables, frame.f_globals):
                    for name, value in list(table.items()):
                        if type(value) is not int:
                            continue
                        has_grown = value > self._first_values.setdefault((frame.f_code, owner, name), value)
                        if has_grown and replace:
                            table[name] = self.due(value)
        self.are_due |= replace


def _tables(variables: MutableMapping[str, Any], namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Where a frame may keep a counter: in a variable, or in the object or the dict that one holds."""
    yield '(locals)', variables
    yield '(globals)', namespace
    for name, value in list(variables.items()):
        if type(value) is dict:
            table = value
        elif _is_record(type(value)):
            table = getattr(value, '__dict__', {})
        else:
            continue
        if len(table) <= _LARGEST_RECORD and not name.startswith('__'):
            yield name, table


def _is_record(cls: type) -> bool:
    """Whether the attributes of its instances are the user's own."""
    if cls.__name__ in ('Namespace', 'SimpleNamespace') or cls.__module__ == '__main__':
        return True
    file = getattr(sys.modules.get(cls.__module__), '__file__', None)
    return file is not None and not is_installed(file) and not issubclass(cls, type)
