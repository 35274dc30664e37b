"""Sizes, counts and durations as people write them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real

_PREFIXES = list(enumerate('kmgt', start=1))
_BYTES = {
    '': 1,
    'b': 1,
    **{f'{prefix}b': 1000**power for power, prefix in _PREFIXES},
    **{prefix + suffix: 1024**power for power, prefix in _PREFIXES for suffix in ('', 'i', 'ib')},
}
_COUNTS = {'': 1, 'b': 10**9, **{prefix: 1000**power for power, prefix in _PREFIXES}}
_SECONDS = {'': 1, 'us': 1e-6, 'ms': 0.001, 's': 1, 'm': 60, 'min': 60, 'h': 3600, 'd': 86400}
_FEWEST_BYTES = 2**20  # CUDA's allocator reserves 2 MiB for its first tensor
_MOST_GIB = 500  # a larger number more likely comes from nvidia-smi, which counts MiB
_QUANTITY = re.compile(r'\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*')


def _quantity(text: str, units: Mapping[str, float]) -> float | None:
    """The amount in `text`, if that is one number and one of `units`."""
    match = _QUANTITY.fullmatch(text.casefold().replace('\N{GREEK SMALL LETTER MU}', 'u'))
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def _parse(value: object, units: Mapping[str, float], expected: str) -> float:
    amount = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        amount = float(value)
    elif isinstance(value, str):
        amount = _quantity(value, units) or math.nan
    if not 0 < amount < math.inf:
        raise ValueError(f'{value!r} is not {expected}')
    return amount


def parse_bytes(value: int | float | str) -> int:
    """Bytes in `value`. `GB` is 10^9; `GiB` and a bare `G` are 2^30."""
    return int(_parse(value, _BYTES, "a positive size such as '8GiB', '500MB' or a number of bytes"))


def parse_count(value: int | float | str) -> int:
    """A count such as `'3.5M'` or `'2G'`."""
    return round(_parse(value, _COUNTS, "a positive count such as 5_000_000, '5M' or '1.2G'"))


def parse_duration(value: int | float | str | timedelta) -> float:
    """Seconds in `value`: a number of them, `'5ms'`, `'1h30m'`, `'2 hours'`, `'01:30:00'` or Slurm's `'1-12:00:00'`."""
    expected = "a positive duration such as '45s', '1h30m', '01:30:00' or a number of seconds"
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, str) or _quantity(value, _SECONDS) is not None:
        return _parse(value, _SECONDS, expected)
    if value.count(':') == 1:
        raise ValueError(f"{value!r} could be hours or minutes: write it as '01:30:00', '1h30m' or '1m30s'")
    from pytimeparse.timeparse import timeparse

    seconds = timeparse(re.sub(r'^(\s*\d+)-(?=\d+:)', r'\1d ', value))  # Slurm's days
    if seconds is None or seconds <= 0:
        raise ValueError(f'{value!r} is not {expected}')
    return float(seconds)


def small_size_warning(name: str, value: int | float | str) -> str | None:
    """What to tell someone who set `name` to a size that no model fits in, or `None` if the size is plausible."""
    amount = _parse(value, _BYTES, 'a positive size')
    has_unit = isinstance(value, str) and _quantity(value, {'': 1}) is None
    if has_unit or amount >= _FEWEST_BYTES:
        return None
    unit = 'GiB' if amount < _MOST_GIB else 'MiB'
    return f"{name}={value!r} is a number of bytes, too few for any model. Did you mean '{amount:g}{unit}'?"


def _format(amount: float, step: int, units: list[str]) -> str:
    power = 0
    while abs(amount) >= step and power < len(units) - 1:
        amount /= step
        power += 1
    return f'{amount:.{2 if power else 0}f}{units[power]}'


def format_bytes(amount: float) -> str:
    """`1536` gives `'1.50 KiB'`."""
    return _format(amount, 1024, [' B', ' KiB', ' MiB', ' GiB', ' TiB'])


def format_count(amount: float) -> str:
    """`1500` gives `'1.50K'`."""
    return _format(amount, 1000, ['', 'K', 'M', 'G', 'T', 'P'])


def format_seconds(seconds: float) -> str:
    """`0.0015` gives `'1.50 ms'`."""
    return _format(seconds * 1e6, 1000, [' us', ' ms', ' s'])
