"""Reading a function: its closure, and its code with that of the functions, lambdas and comprehensions inside it."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and then all that is defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that any of that code names."""
    return {name for each in with_nested(code) for name in each.co_names}


def instructions_in(code: CodeType) -> list[dis.Instruction]:
    """Those of all that code, in its order."""
    return [instruction for each in with_nested(code) for instruction in dis.get_instructions(each)]


def closure_of(function: FunctionType | MethodType) -> dict[str, object]:
    """The variables that `function` closes over, but for those that have no value yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables
