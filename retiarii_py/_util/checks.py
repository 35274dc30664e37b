"""Checks of what users type: numbers, and names that may be misspelt."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from numbers import Integral


def at_least(minimum: int, /, **argument: int) -> int:
    """The one keyword argument's value, if it is an integer of at least `minimum`."""
    [(name, value)] = argument.items()
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f'{name} must be an integer, not {value!r}.')
    if value < minimum:
        raise ValueError(f'{name} must be at least {minimum}, not {value}.')
    return int(value)


def nearest_name(word: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The one of `known` that `word` most likely misspells, whatever its case, if any is as alike as `cutoff`."""
    by_folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(str(word).casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[close[0]] if close else None


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence to put after an error about `word`: the nearest of `known`, or all of them."""
    known = list(known)
    nearest = nearest_name(word, known, cutoff=0.5)
    return f' Did you mean {nearest!r}?' if nearest else f' Use one of: {", ".join(known)}.'
