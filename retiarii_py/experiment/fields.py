"""Settings that check each value as it is assigned."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar, TypeAlias

from .._util.checks import suggestion

Check: TypeAlias = Callable[[Any], object]
"""Raises `ValueError` or `TypeError` with the end of a sentence about a bad value."""


class Checked:
    """Refuses a field that `_checks` does not list, and a value that the field's check refuses."""

    _name: ClassVar[str]
    _checks: ClassVar[dict[str, Check]]

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._checks:
            raise AttributeError(self._no_field(name))
        try:
            self._checks[name](value)
        except (TypeError, ValueError) as error:
            raise ValueError(f'{self._name}.{name}: {str(error).rstrip(".?")}{_ending(error)}') from None
        super().__setattr__(name, value)

    def _no_field(self, name: str) -> str:
        return f'{self._name} has no field {name!r}.{suggestion(name, self._checks)}'

    def __repr__(self) -> str:
        fields = ', '.join(f'{name}={value!r}' for name, value in vars(self).items())
        return f'{type(self).__name__}({fields})'


def _ending(error: Exception) -> str:
    return '?' if str(error).endswith('?') else '.'


def check_argument(name: str, check: Check, value: object) -> None:
    """Apply `check` to the argument of a method."""
    try:
        check(value)
    except ValueError as error:
        raise ValueError(f'{name}: {error}') from None


def anything(value: object) -> None:
    """Accept every value."""


def optional(check: Check) -> Check:
    """Accept `None` too."""
    return lambda value: value is None or check(value)


def holds(test: Callable[[Any], bool], expected: str) -> Check:
    """Accept what `test` does."""

    def check(value: object) -> None:
        if not test(value):
            raise ValueError(f'{value!r} is not {expected}')

    return check


def whole_number(least: int) -> Check:
    """Accept integers from `least`."""
    return holds(
        lambda value: hasattr(value, '__index__') and not isinstance(value, bool) and operator.index(value) >= least,
        f'a whole number from {least}',
    )


def one_of(*names: str, gone: dict[str, str] | None = None) -> Check:
    """Accept `names`. `gone` says, for a name that NNI had, what to do instead."""

    def check(value: object) -> None:
        if isinstance(value, str) and gone and value in gone:
            raise ValueError(f'{value!r} is not supported. {gone[value]}')
        if not isinstance(value, str) or value not in names:
            raise ValueError(f'{value!r} is not valid.{suggestion(value, names)}')

    return check


text = holds(lambda value: isinstance(value, str), 'a string')
flag = holds(lambda value: isinstance(value, bool), 'True or False')
path = holds(lambda value: isinstance(value, (str, os.PathLike)), 'a path')
function = holds(callable, 'a function')
fraction = holds(
    lambda value: isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0, 'a number from 0'
)
