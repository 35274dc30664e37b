"""Checks of constructor arguments."""

from __future__ import annotations

from numbers import Integral


def at_least(minimum: int, /, **argument: int) -> int:
    """The one keyword argument's value, if it is an integer of at least `minimum`."""
    [(name, value)] = argument.items()
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f'{name} must be an integer, not {value!r}.')
    if value < minimum:
        raise ValueError(f'{name} must be at least {minimum}, not {value}.')
    return int(value)
