"""Candidates as JSON."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import is_dataclass
from typing import Any, TypeGuard

_ADDRESS = re.compile(r' at 0x[0-9a-fA-F]+')
_CLASS_PATH = re.compile(r"(?:(?<=<class ')|(?<=<function )|(?<=<)(?=[\w.<>]+ object))(?:(?:\w+|<locals>)\.)+")
_SET = re.compile(r'\{([^{}]*)\}')
_TUPLE = '$tuple'
_SCALARS = (type(None), bool, int, str)


def stable_repr(value: object) -> str:
    """`repr` without what differs from one process to the next."""
    if isinstance(value, (set, frozenset)):
        return '{' + ', '.join(sorted(map(stable_repr, value))) + '}'
    return _ADDRESS.sub('', repr(value))


def portable(text: str) -> str:
    """A repr without what changes when its code is run from another file, and with the items of a set in order."""
    text = _CLASS_PATH.sub('', text)
    return _SET.sub(lambda items: '{' + ', '.join(sorted(items[1].split(', '))) + '}', text)


def shows_a_choice(text: str) -> bool:
    """Whether a repr is that of something with an undecided choice in it."""
    return any(name in text for name in ('ValueChoice(', 'ValueRange(', 'LayerChoice(', 'InputChoice(', 'Repeat('))


def may_print_otherwise(candidate: object, saved: str) -> bool:
    """Whether `saved` could be an earlier repr of `candidate`, an object whose repr may show passing state."""
    if isinstance(candidate, (functools.partial, list, tuple, dict, set, frozenset)) or is_dataclass(candidate):
        return False
    name, bracket, _ = portable(stable_repr(candidate)).partition('(')
    return bool(bracket) and portable(saved).startswith(name + bracket)


def is_plain(value: object) -> bool:
    """Whether `to_json` can hold `value` exactly."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, (list, tuple)):
        return kind in (list, tuple) and all(map(is_plain, value))
    if isinstance(value, dict):
        return kind is dict and all(type(key) is str and key != _TUPLE and is_plain(value[key]) for key in value)
    return False


def stand_in(index: int, value: object) -> dict[str, object]:
    """What a sample holds in place of a candidate that JSON cannot."""
    return {'index': index, 'repr': stable_repr(value)}


def is_stand_in(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether `value` has the shape of a `stand_in`."""
    return isinstance(value, dict) and value.keys() == {'index', 'repr'} and type(value['index']) is int


def shown(value: object) -> str:
    """A choice as people read it. A float with more digits than anyone would type is rounded to four."""
    if is_stand_in(value):
        return str(value['repr'])
    if not isinstance(value, float) or float(f'{value:.8g}') == value:
        return str(value)
    nines = int(-math.log10(1 - value)) if 0.99 < value < 1 else 0  # a momentum's digits start after these
    return str(float(f'{value:.{4 + nines}g}'))


def to_json(value: object) -> Any:
    """A plain value with its tuples tagged, so that `from_json` brings them back."""
    if isinstance(value, tuple):
        return {_TUPLE: [to_json(item) for item in value]}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return value


def from_json(value: object) -> Any:
    """The inverse of `to_json`."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if isinstance(value, dict):
        if _TUPLE in value:
            return tuple(from_json(item) for item in value[_TUPLE])
        return {key: from_json(item) for key, item in value.items()}
    return value


def as_saved(value: object) -> object:
    """`value` as it would read back from a user's own JSON file: tuples become lists."""
    if isinstance(value, (list, tuple)):
        return [as_saved(item) for item in value]
    if isinstance(value, dict):
        return {key: as_saved(item) for key, item in value.items()}
    return value


def from_numpy(value: object) -> Any:
    """A NumPy scalar or array as Python numbers; anything else as it is."""
    return value.tolist() if type(value).__module__ == 'numpy' and hasattr(value, 'tolist') else value
