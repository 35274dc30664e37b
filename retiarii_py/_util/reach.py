"""The model's own code that a call of `forward` can reach, and the variables that it names."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

from .bytecode import closure_of, names_in

_LIBRARIES = {'torch', 'numpy', *sys.stdlib_module_names} - {'__main__'}


def in_library(module: str | None) -> bool:
    """Whether the Python module of that name belongs to torch, NumPy or the standard library."""
    return (module or '').partition('.')[0] in _LIBRARIES


class ReachableCode(NamedTuple):
    """Some functions that are not a library's."""

    names: frozenset[str]
    """The attributes and globals that they name."""
    globals_by_function: dict[FunctionType, list[str]]
    classes: tuple[type, ...]
    """The classes, bases included, whose methods were looked at."""

    def outside_values(self) -> Iterator[object]:
        """What their globals, closures, default arguments and class attributes hold now."""
        for function, used in self.globals_by_function.items():
            yield from function.__defaults__ or ()
            yield from (function.__kwdefaults__ or {}).values()
            yield from closure_of(function).values()
            for value in map(function.__globals__.get, used):
                if type(value) is ModuleType and not in_library(value.__name__):
                    yield from map(vars(value).get, self.names.intersection(vars(value)))
                else:
                    yield value
        for cls in self.classes:
            yield from map(vars(cls).get, self.names.intersection(vars(cls)))


def reachable_code(classes: tuple[type, ...], held: tuple[FunctionType, ...]) -> ReachableCode:
    """The code that the `forward` or `__call__` of `classes`, and the functions `held`, can reach."""
    has_state = any(function.__closure__ or function.__defaults__ for function in held)
    return (_follow if has_state else _follow_once)(classes, held)  # a cached closure would keep its model alive


def _follow(classes: tuple[type, ...], held: tuple[FunctionType, ...]) -> ReachableCode:
    names: set[str] = set()
    globals_by_function: dict[FunctionType, list[str]] = {}
    bases = tuple(dict.fromkeys(base for cls in classes for base in cls.__mro__ if not in_library(base.__module__)))
    pending: list[object] = [*held, *_members(bases, ('forward', '__call__'))]
    while pending:
        function = pending.pop()
        function = function.fget if isinstance(function, property) else function
        if isinstance(function, (FunctionType, staticmethod, classmethod)):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
        if type(function) is not FunctionType or function in globals_by_function or in_library(function.__module__):
            continue
        used = names_in(function.__code__)
        globals_by_function[function] = [name for name in used if name in function.__globals__]
        pending += [function.__globals__[name] for name in globals_by_function[function]]
        pending += closure_of(function).values()
        pending += _members(bases, used - names)  # methods that it may call
        names |= used
    return ReachableCode(frozenset({'training', *names}), globals_by_function, bases)


_follow_once = functools.lru_cache(maxsize=64)(_follow)


def _members(classes: Iterable[type], names: Iterable[str]) -> list[object]:
    return [vars(cls).get(name) for name in names for cls in classes]
