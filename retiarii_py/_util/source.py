"""Reading the user's source around a running line."""

from __future__ import annotations

import ast
import functools
import linecache
from types import FrameType
from typing import TypeAlias

from .frames import is_installed

Loop: TypeAlias = ast.For | ast.While
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file was edited after it was imported, or is a notebook's cell with magics
        return None


def scope_of(frame: FrameType, line: int) -> ast.AST | None:
    """The function or the script that `frame` runs, if it is the user's and its source is at hand."""
    code = frame.f_code
    if is_installed(code.co_filename):
        return None
    module = _parse(''.join(linecache.getlines(code.co_filename, frame.f_globals)))
    if module is None or code.co_name == '<module>':
        return module
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == code.co_name]
    return next((node for node in reversed(functions) if line in lines_of(node)), None)


def lines_of(node: ast.stmt | ast.expr) -> range:
    """The numbers of the lines that `node` spans."""
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def loops_around(scope: ast.AST, line: int) -> list[Loop]:
    """The loops that hold `line`, outermost first."""
    return [node for node in ast.walk(scope) if isinstance(node, Loop) and line in lines_of(node)]


def fetching_loop(frame: FrameType) -> ast.For | None:
    """The `for` of the user's for which `frame` fetches a turn."""
    scope = scope_of(frame, frame.f_lineno)
    loops = loops_around(scope, frame.f_lineno) if scope else []
    return loops[-1] if loops and isinstance(loops[-1], ast.For) else None


def places_in(node: ast.AST) -> list[ast.Name | ast.Attribute]:
    """The variables and attributes that `node` reads or sets."""
    return [each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)]
