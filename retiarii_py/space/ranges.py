"""The decision of a `ValueRange`, whose options are computed and never listed."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from .._util.frames import user_line
from ..errors import SampleError, SpaceError
from .decision import Decision, Kind
from .values import from_numpy

_CONTINUOUS_SIZE = 2**48 + 1
_MOST_LISTED = 1000
_MOST_CANDIDATES = 1_000_000
_TOLERANCE = 1e-6  # in steps: `0.1 * 3` is the value 0.3


class _ExactIndex(int):
    """The number of the option nearest to `value`. It stands for that value itself, so that no digit is lost."""

    value: float


class RangeDecision(Decision):
    """Numbers from `low` to `high`, in order.

    Without a step the options are too many to tell apart, and are evenly spread on the range's scale.
    `option(index(x))` is `x` for any number in between.

    Args:
        label, kind: Those of `Decision`.
        low, high, log, step: Those of `ValueRange`.
    """

    def __init__(
        self, label: str, kind: Kind, low: float, high: float, log: bool = False, step: float | None = None
    ) -> None:
        super().__init__(label, kind, [low])
        numbers = [_checked(each, label) for each in (low, high, *([] if step is None else [step]))]
        if not all(isinstance(each, int) for each in numbers):
            numbers = list(map(float, numbers))
        self.low = numbers[0]
        self.high = numbers[1]
        self.log = bool(log)
        self.step = numbers[2] if step is not None else 1 if isinstance(self.low, int) else None
        self.numeric = True
        self.candidates = _Options(self)  # type: ignore[assignment]
        self._check()
        if self.step is not None:
            self._size = (_exactly(self.high) - _exactly(self.low)) // _exactly(self.step) + 1
        else:
            self._size = _CONTINUOUS_SIZE if self.low < self.high else 1

    def _check(self) -> None:
        if self.low > self.high:
            problem = f'low={self.low} is above high={self.high}'
        elif self.log and self.low <= 0:
            problem = f'log=True needs a low above 0, not {self.low}'
        elif self.step is not None and self.step <= 0:
            problem = f'the step must be above 0, not {self.step}'
        else:
            return
        raise SpaceError(f'In the ValueRange {self.label!r}, {problem}, at {user_line()}.')

    @property
    def size(self) -> int:
        return self._size

    @property
    def continuous(self) -> bool:
        """Whether any number between the ends is an option."""
        return self.step is None and self.low < self.high

    @property
    def listable(self) -> bool:
        return self.size <= _MOST_LISTED

    def option(self, index: int) -> Any:
        if isinstance(index, _ExactIndex):
            return index.value
        index = range(self.size)[index]
        if self.step is not None:
            return type(self.low)(_exactly(self.low) + index * _exactly(self.step))
        if index in (0, self.size - 1):
            return self.high if index else self.low
        return min(max(self._value_at(index / (self.size - 1)), self.low), self.high)

    stored_option = option

    def index(self, value: Any) -> int:
        value = from_numpy(value)
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < math.inf
        if is_number and self.step is None and self.low <= value <= self.high:
            exact = _ExactIndex(self.index_at(self.position(value)))
            exact.value = float(value)
            return exact
        if is_number and self.step is not None:
            steps = Fraction(_exactly(value) - _exactly(self.low), _exactly(self.step))
            if 0 <= round(steps) < self.size and abs(steps - round(steps)) <= self._tolerance():
                return round(steps)
        raise SampleError(f'{value!r} is not a candidate of {self.label!r}, which takes {self.allowed()}.')

    def _tolerance(self) -> float:
        return 0 if isinstance(self.step, int) else _TOLERANCE

    def stored(self, value: object) -> Any:
        return self.option(self.index(value))

    def draw(self, rng: random.Random) -> int:
        return self.index_at(rng.random()) if self.log else rng.randrange(self.size)

    def position(self, value: float) -> float:
        """Where `value` lies on the range's scale, from 0 to 1. A random draw is even in this."""
        start, end = self._scale_ends()
        return (self._scaled(value) - start) / (end - start) if start < end else 0.0

    def index_at(self, position: float) -> int:
        """The number of the option at `position`."""
        steps = position * (self.size - 1) if self.step is None else (self._value_at(position) - self.low) / self.step
        return min(max(round(steps), 0), self.size - 1)

    def spread(self, count: int) -> list[int]:
        """The numbers of at most `count` options, from the first to the last, evenly spread on the range's scale."""
        if self.size <= count:
            return list(range(self.size))
        between = (self.index_at(step / (count - 1)) for step in range(1, count - 1))
        return sorted({0, *between, self.size - 1})

    def offered(self) -> list[Any]:
        return [self.option(index) for index in self.spread(_MOST_LISTED + 1)]

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.log else value

    def _scale_ends(self) -> tuple[float, float]:
        """With a step they lie half a step further out, so that the first and last value get their share."""
        if self.step is None:
            return self._scaled(self.low), self._scaled(self.high)
        start = self.low - self.step / 2
        end = self.low + (self.size - 0.5) * self.step
        return self._scaled(max(start, self.low / 2) if self.log else start), self._scaled(end)

    def _value_at(self, position: float) -> float:
        start, end = self._scale_ends()
        scaled = start + position * (end - start)
        return math.exp(scaled) if self.log else scaled

    def renamed(self, label: str, kind: Kind) -> RangeDecision:
        """The same range under another label."""
        return RangeDecision(label, kind, self.low, self.high, self.log, self.step)

    def allowed(self) -> str:
        return range_in_words(self.describe()['range'])

    def describe(self) -> dict[str, Any]:
        bounds = {'low': self.low, 'high': self.high, 'log': self.log, 'step': self.step}
        return {'kind': self.kind, 'candidates': [self.low, self.high], 'range': bounds}


class _Options(Sequence[Any]):
    """The `candidates` of a range."""

    def __init__(self, decision: RangeDecision) -> None:
        self._decision = decision

    def __len__(self) -> int:
        return self._decision.size

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index] if isinstance(index, slice) else self._decision.option(index)

    def __iter__(self) -> Iterator[Any]:
        decision = self._decision
        if decision.size > _MOST_CANDIDATES:
            raise SpaceError(f'{decision.label!r} takes {decision.allowed()}: too many to list, at {user_line()}.')
        return map(decision.option, range(decision.size))


def range_in_words(bounds: dict[str, Any]) -> str:
    """The `range` of a description, for people."""
    whole = isinstance(bounds['low'], int)
    steps = '' if bounds['step'] is None or (whole and bounds['step'] == 1) else f' in steps of {bounds["step"]}'
    scale = ', on a log scale' if bounds['log'] else ''
    return f'{"an integer" if whole else "a number"} from {bounds["low"]} to {bounds["high"]}{steps}{scale}'


def decision_among(label: str, kind: Kind, candidates: Iterable[object], prior: Iterable[float] | None) -> Decision:
    """The decision for a user's candidates. A `range` that is too long to list stays one."""
    if isinstance(candidates, range) and candidates[_MOST_CANDIDATES:]:
        if prior is not None:
            raise SpaceError(f'{label!r} has too many candidates for a prior, at {user_line()}.')
        low, high = sorted((candidates[0], candidates[-1]))
        return RangeDecision(label, kind, low, high, step=abs(candidates.step))
    if isinstance(candidates, Iterator):
        candidates = list(itertools.islice(candidates, _MOST_CANDIDATES + 1))
        if len(candidates) > _MOST_CANDIDATES:
            raise SpaceError(f'{label!r} has over {_MOST_CANDIDATES:,} candidates, at {user_line()}. Use a ValueRange.')
    return Decision(label, kind, candidates, prior)


def _checked(number: object, label: str) -> int | float:
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f'The ValueRange {label!r} takes plain numbers, not {number!r}, at {user_line()}.')
    if isinstance(number, Integral):
        return int(number)
    if not math.isfinite(number):
        raise SpaceError(f'The ValueRange {label!r} takes finite numbers, not {number}, at {user_line()}.')
    return float(number)


def _exactly(number: float) -> Fraction | int:
    """The number as it was written, so that three steps of 0.1 are 0.3."""
    return number if isinstance(number, int) else Fraction(repr(float(number)))
