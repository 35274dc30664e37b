"""Telling quickly that a long container, such as the records of a data set, has no choice in it."""

from __future__ import annotations

import gc
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from .context import ContextStack, peek
from .guards import Branching

_KNOWN = 'known bulk data'
_LONG = 32  # a shorter container is as quickly searched item by item
_DEPTH = 8
_LEAVES = (int, float, complex, str, bytes, type(None), type, ModuleType)


class KnownBulk:
    """Long containers that were found to hold no choice. Pickled with their owner, it knows them on the other side."""

    def __init__(self, containers: Iterable[object] = ()) -> None:
        self.by_id = {id(container): container for container in containers}

    def __reduce__(self) -> tuple[object, ...]:
        return KnownBulk, (list(self.by_id.values()),)

    @contextmanager
    def extended(self) -> Iterator[KnownBulk]:
        """A context in which `is_bulk` looks at no container twice, and at these not at all. It gives all of them."""
        known = KnownBulk(self.by_id.values())
        with ContextStack(_KNOWN, known):
            yield known


def is_bulk(value: object) -> bool:
    """Whether `value` is a long container in which there is no choice and no module, at any depth."""
    if not isinstance(value, (list, tuple, dict, set, frozenset, deque)) or len(value) < _LONG:
        return False
    known = peek(_KNOWN) or KnownBulk()
    if id(value) not in known.by_id and _is_only_data(value):
        known.by_id[id(value)] = value
    return id(value) in known.by_id


def _is_only_data(container: object) -> bool:
    """A breadth-first search in which each step handles a whole level, so that no Python code runs for an item."""
    torch = sys.modules.get('torch')
    wanted = (Branching, torch.nn.Module) if torch else (Branching,)
    level: list[Any] = gc.get_referents(container)
    for _ in range(_DEPTH):
        kinds = set(map(type, level))
        if any(issubclass(kind, wanted) for kind in kinds):
            return False
        holders = {kind for kind in kinds if not issubclass(kind, _LEAVES)}
        if not holders:
            return True
        if holders != kinds:
            level = list(itertools.compress(level, map(holders.__contains__, map(type, level))))
        level = list(dict(zip(map(id, level), level, strict=True)).values())  # records may share a part
        if FunctionType in holders:
            level = [_captured(each) if type(each) is FunctionType else each for each in level]
        level = gc.get_referents(*level)
    return False


def _captured(function: FunctionType) -> tuple[object, ...]:
    """What a function refers to, without its globals."""
    return function.__closure__, function.__defaults__, function.__kwdefaults__
