"""Bounds on a candidate's costs and measures, and how people write them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from numbers import Real
from typing import TypeAlias

from ..trial import COST_NAMES
from ..units import format_bytes, format_count, format_seconds, parse_bytes, parse_count, parse_duration

Bound: TypeAlias = float | str | timedelta | None
Limit: TypeAlias = Bound | tuple[Bound, Bound]
"""An entry of `config.limits`: an upper bound, or a lower and an upper one, either of which may be `None`."""

_BYTES = ('peak_allocated', 'peak_reserved')
_COUNTS = {'params': 'parameters', 'flops': 'FLOPs'}
_SIZE_ENDINGS = ('b', 'B')
_COUNT_ENDINGS = ('k', 'K', 'M', 'G', 'T')
_ZERO = re.compile(r'0\.?0*\s*[a-zA-Z]*')  # as in `('0ms', '5ms')`, though no duration or size is zero elsewhere
_AMBIGUOUS = re.compile(r'(-?(?:\d+\.?\d*|\.\d+))\s*([bBm])')
_MEANINGS = {
    'b': "billions or bytes. Write billions as in '7G', and bytes as a number",
    'm': "millions or minutes. Write them as in '5M' or '5min'",
}


@dataclass(frozen=True)
class Limits:
    """Inclusive bounds, by the name of a cost or a measure.

    The upper one of `peak_reserved` is a cap on the allocator, as in `Profile.fits`. `times` are the measures that are
    shown as seconds, and `'step_time'` if the search goes by it.
    """

    upper: Mapping[str, float] = field(default_factory=dict)
    lower: Mapping[str, float] = field(default_factory=dict)
    times: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, written: Mapping[str, Limit]) -> Limits:
        """The limits that `config.limits` spells."""
        if not isinstance(written, Mapping):
            raise TypeError(f"{written!r} is not a dict such as {{'latency': '5ms', 'params': ('1M', '5M')}}")
        upper, lower = {}, {}
        for name, limit in written.items():
            bounds = limit if isinstance(limit, tuple | list) else (None, limit)
            if len(bounds) != 2:
                raise ValueError(f'the limit of {name!r} must be an upper bound or (low, high), not {limit!r}')
            if bounds[0] is not None:
                lower[name] = _parse_bound(name, bounds[0])
            if bounds[1] is not None:
                upper[name] = _parse_bound(name, bounds[1])
            if lower.get(name, -math.inf) > upper.get(name, math.inf):
                raise ValueError(f'the limit of {name!r} is {limit!r}, whose low end is above its high end')
        finite_upper = {name: bound for name, bound in upper.items() if math.isfinite(bound)}
        finite_lower = {name: bound for name, bound in lower.items() if math.isfinite(bound)}
        return cls(finite_upper, finite_lower)

    @property
    def names(self) -> set[str]:
        """The costs and measures that have a bound."""
        return {*self.upper, *self.lower}

    def capped(self, name: str, bound: float) -> Limits:
        """These limits, with `name` at most `bound` too."""
        return replace(self, upper={**self.upper, name: min(bound, self.upper.get(name, bound))})

    def refusal(self, values: Mapping[str, float]) -> str | None:
        """A sentence about the first of `values` that is out of bounds, or `None`."""
        for name, value in values.items():
            if value > self.upper.get(name, math.inf):
                amount, most = self.told_apart(name, value, self.upper[name])
                return f'{_statement(name, amount)}, over the {name} limit of {most}.'
            if value < self.lower.get(name, -math.inf):
                amount, least = self.told_apart(name, value, self.lower[name])
                return f'{_statement(name, amount)}, under the lower {name} limit of {least}.'
        return None

    def told_apart(self, name: str, value: float, bound: float) -> tuple[str, str]:
        """A value and its bound in their unit, with all their digits if they would read alike."""
        amount = format_amount(name, value, self.times)
        limit = format_amount(name, bound, self.times)
        if amount != limit:
            return amount, limit
        unit = ' B' if name in _BYTES else ' s' if name == 'step_time' or name in self.times else ''
        return f'{value:,.15g}{unit}', f'{bound:,.15g}{unit}'

    def excess(self, values: Mapping[str, float]) -> float:
        """How far `values` are out of bounds, summed in units of each bound. 0 if they are within."""
        total = 0.0
        for name, value in values.items():
            nearest = min(max(value, self.lower.get(name, value)), self.upper.get(name, math.inf))
            total += abs(value - nearest) / (abs(nearest) or 1.0)
        return total


def _statement(name: str, amount: str) -> str:
    return f'It has {amount} {_COUNTS[name]}' if name in _COUNTS else f'Its {name} is {amount}'


def format_amount(name: str, value: float, times: Collection[str] = ()) -> str:
    """A cost in its unit. A measure has none that we know, unless it is one of `times`."""
    if name in _BYTES:
        return format_bytes(value)
    if name in _COUNTS:
        return format_count(value)
    if name == 'step_time' or name in times:
        return format_seconds(value)
    return f'{value:.0f}' if 1000 <= abs(value) < 10**12 else f'{value:.4g}'


def _parse_bound(name: str, bound: object) -> float:
    if isinstance(bound, timedelta):
        return bound.total_seconds()
    if isinstance(bound, Real) and not isinstance(bound, bool) and not math.isnan(bound):
        number = float(bound)
        return int(number) if number.is_integer() else number
    if not isinstance(bound, str):
        raise ValueError(f"the limit of {name!r} must be a number or text such as '5ms', not {bound!r}")
    if name not in COST_NAMES and (match := _AMBIGUOUS.fullmatch(bound.strip())) and float(match[1]):
        raise ValueError(f'the limit of {name!r} is {bound!r}, which could mean {_MEANINGS[match[2].lower()]}')
    try:
        return _parse_text(name, bound.strip())
    except ValueError:
        examples = "'5M'" if name in _COUNTS else "'8GiB'" if name in _BYTES else "'5ms'"
        if name not in COST_NAMES:
            examples += ", '5MB' or '5M'"
        raise ValueError(f'the limit of {name!r} must be a number or text such as {examples}, not {bound!r}') from None


def _parse_text(name: str, text: str) -> float:
    """A cost has its unit. For a measure the text tells: `'5ms'` is a time, `'5MB'` a size and `'5M'` a count."""
    if _ZERO.fullmatch(text):
        return 0
    if name in _COUNTS:
        return parse_count(text)
    if name in _BYTES:
        return parse_bytes(text)
    if name == 'step_time':
        return parse_duration(text)
    if text.startswith('-'):
        return -_parse_text(name, text[1:])
    if text.endswith(_SIZE_ENDINGS):
        return parse_bytes(text)
    if text[-1:].isdigit() and ':' not in text:
        return float(text)
    return parse_count(text) if text.endswith(_COUNT_ENDINGS) else parse_duration(text)


def is_size_or_count(text: str) -> bool:
    """Whether a measure's bound is written as one, such as `'5MB'` or `'5M'`."""
    return text.strip().endswith(_SIZE_ENDINGS + _COUNT_ENDINGS)
