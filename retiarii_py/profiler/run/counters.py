"""Bring on what a loop does every so many steps, such as `if step % 500 == 0: evaluate()`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import CodeType, FrameType
from typing import Any

from typing_extensions import Self

from ..._util.frames import is_installed, variables_of

_LARGEST_RECORD = 256  # entries of a dict or attributes of an object, among which counters are looked for


class _AnyRemainder(int):
    """Zero, which also equals any other remainder that a test may wait for, as in `i % 2000 == 1999`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class _Periods:
    """Says once for each `%` in the user's code that its period is over."""

    def __init__(self, is_open: Callable[[], bool], is_in_loop: Callable[[], bool]) -> None:
        self.is_open = is_open
        self.asked: set[tuple[CodeType, int]] = set()
        self._is_in_loop = is_in_loop

    def is_over(self, frame: FrameType) -> bool:
        """The answer for the `%` that `frame` is working out."""
        place = (frame.f_code, frame.f_lasti)
        if place in self.asked or is_installed(frame.f_code.co_filename) or not (self.is_open() and self._is_in_loop()):
            return False
        self.asked.add(place)
        return True


def _stays_due(operation: Callable[[int, Any], Any]) -> Callable[[DueCounter, Any], Any]:
    def method(counter: DueCounter, other: Any) -> Any:
        result = operation(counter, other)
        lasts = type(result) is int and counter.periods.is_open()
        return DueCounter(result, counter.periods) if lasts else result

    return method


class DueCounter(int):
    """A counter with its true value, for which `%` may say that a period is over. So it does for sums and multiples."""

    periods: _Periods

    def __new__(cls, value: int, periods: _Periods) -> Self:
        counter = super().__new__(cls, value)
        counter.periods = periods
        return counter

    def __mod__(self, period: int) -> int:
        return self._remainder(period, sys._getframe(1))

    def _remainder(self, period: int, caller: FrameType) -> int:
        if isinstance(period, int) and period > 1 and self.periods.is_over(caller):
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


class LastEpoch(DueCounter):
    """The number of the last epoch, which is followed in place of the `second`.

    To the user's code it also equals that, and is as odd: weights often thaw after one epoch, and epochs may alternate.
    """

    second: int

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other == self.second and self.periods.is_open():
            return not is_installed(sys._getframe(1).f_code.co_filename)
        return super().__eq__(other)

    def __mod__(self, period: int) -> int:
        if period == 2 and self.periods.is_open():
            return self.second % 2
        return self._remainder(period, sys._getframe(1))

    __hash__ = int.__hash__


class StepCounters:
    """Finds the integers of the user's that grow from update to update, and makes them due.

    Args:
        is_open: Whether the caller is the run. A counter that outlives it turns plain with its next step.
        is_in_loop: Whether the running code is the loop's own, and not a model's.

    Attributes:
        are_due: Whether the counters have been replaced.
    """

    def __init__(self, is_open: Callable[[], bool], is_in_loop: Callable[[], bool]) -> None:
        self.are_due = False
        self._is_open = is_open
        self._is_in_loop = is_in_loop
        self._periods: list[_Periods] = []
        self._after_updates: _Periods | None = None
        """Shared by the counters that `observe` replaces, and by those of `enumerate`, which would overwrite them."""
        self._first_values: dict[tuple[object, ...], int] = {}

    @property
    def has_hurried(self) -> bool:
        """Whether some code has been told that its period is over."""
        return any(periods.asked for periods in self._periods)

    @property
    def exist(self) -> bool:
        """Whether any counter has been found."""
        return bool(self._periods)

    def due(self, number: int) -> DueCounter:
        """`number`, for which each `%` in the user's code comes out right once."""
        return DueCounter(number, self._new_periods())

    def _new_periods(self) -> _Periods:
        self._periods.append(_Periods(self._is_open, self._is_in_loop))
        return self._periods[-1]

    def positions(self, start: int) -> Iterator[int]:
        """As `enumerate` counts, for a loop that begins before the counters are due. They stay so for a turn."""
        numbers = itertools.count(start)
        while self._after_updates is None:
            yield next(numbers)
        yield DueCounter(next(numbers), self._after_updates)
        yield from numbers

    def last_epoch(self, number: int, second: int) -> LastEpoch:
        """`number`, which until the end of the run also stands for `second`."""
        epoch = LastEpoch(number, self._new_periods())
        epoch.second = second
        return epoch

    def observe(self, frames: Iterable[FrameType], replace: bool) -> None:
        """Note the integers that `frames` hold after an update. With `replace`, make those that have grown due."""
        for frame in frames:
            with variables_of(frame) as variables:
                for owner, table in tables_of(variables, frame.f_globals):
                    for name, value in list(table.items()):
                        if type(value) is not int:
                            continue
                        has_grown = value > self._first_values.setdefault((frame.f_code, owner, name), value)
                        if has_grown and replace:
                            self._after_updates = self._after_updates or self._new_periods()
                            table[name] = DueCounter(value, self._after_updates)
        self.are_due |= replace


def tables_of(variables: MutableMapping[str, Any], namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Where a frame may keep a counter or a list: in a variable, or in the object or the dict that one holds."""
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
    if issubclass(cls, type):
        return False
    if cls.__name__ in ('Namespace', 'SimpleNamespace') or cls.__module__ == '__main__':
        return True
    file = getattr(sys.modules.get(cls.__module__), '__file__', None)
    return file is not None and not is_installed(file)
