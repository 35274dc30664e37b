"""Saying where in the user's code an object is that cannot be pickled."""

from __future__ import annotations

import functools
import reprlib
from collections import deque
from collections.abc import Callable, Container, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple

from ..._util.bytecode import closure_of, instructions_in

_ATOMS = (str, bytes, int, float, bool, type(None))


class _Reference(NamedTuple):
    """An object, and an expression for it."""

    value: object
    expression: str
    function: Callable[..., object] | None = None
    """The one in whose body the expression is valid."""


def describe_culprit(root: object, culprit: object, by_value: Container[str]) -> str | None:
    """The shortest way from `root` to `culprit`, in words. Code is entered only if its module is `by_value`."""
    seen = {id(root): root}
    references = deque([_Reference(root, '')])
    while references:
        reference = references.popleft()
        if reference.value is culprit:
            return _in_words(reference)
        for part in _parts(reference, by_value):
            if type(part.value) not in _ATOMS and id(part.value) not in seen:
                seen[id(part.value)] = part.value
                references.append(part)
    return None


def _in_words(reference: _Reference) -> str:
    kind = f'{type(reference.value).__module__}.{type(reference.value).__qualname__}'.removeprefix('builtins.')
    name = f'`{reference.expression.lstrip(".")}` ({kind})'
    if reference.function is None:
        return name
    code = reference.function.__code__
    return f'{name}, which {reference.function.__qualname__}() at {code.co_filename}:{code.co_firstlineno} uses,'


def _parts(reference: _Reference, by_value: Container[str]) -> Iterator[_Reference]:
    value = reference.value
    if isinstance(value, ModuleType) and value.__name__ not in by_value:
        return
    if isinstance(value, type | FunctionType) and value.__module__ not in by_value:
        return
    if isinstance(value, FunctionType):
        for name, variable in _variables(value):
            yield _Reference(variable, name, value)
    for suffix, part in _members(value):
        yield _Reference(part, reference.expression + suffix, reference.function)


def _members(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f'[{reprlib.repr(key)}]', item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque | set | frozenset):
        yield from ((f'[{index}]', item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from (('.func', value.func), ('.args', value.args), ('.keywords', value.keywords))
    elif isinstance(value, MethodType):
        yield from (('', value.__self__), ('', value.__func__))
    elif isinstance(value, type):
        yield from (('', base) for base in value.__bases__)
    yield from ((f'.{name}', item) for name, item in getattr(value, '__dict__', {}).items())
    yield '', type(value)


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The globals, closed-over variables and defaults that go with `function`."""
    code = function.__code__
    global_names = [each.argval for each in instructions_in(code) if each.opname.endswith('_GLOBAL')]
    yield from ((name, function.__globals__[name]) for name in global_names if name in function.__globals__)
    yield from closure_of(function).items()
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
