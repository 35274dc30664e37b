"""What the user's code would still have done with a model when the run was left, such as a last test.

That code is read and not run, since the end of a script is also where it uploads and announces its results.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
import traceback
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType, TracebackType

from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..._util.frames import is_installed, line_of

_STAGE = re.compile(r'(_|run_|do_|final_)?(test|eval|validat|predict|generate|infer|train|fit|fine_?tun)')
_TEST_DATA = re.compile(r'(?<![a-z])test')
_MODE_SWITCHES = ('train', 'eval')
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def unreached_stage(stack: TracebackType | None, followed: Collection[tuple[CodeType, int]]) -> str | None:
    """The first line that seems to run a model, and would have come after the calls in `stack`.

    Args:
        stack: The traceback of the exception that ended the run.
        followed: The lines that have used the GPU, or called something that did. A copy of such a call is no news.
    """
    for frame, line in reversed(list(traceback.walk_tb(stack))):
        scope = _scope_of(frame, line)
        if scope is None:
            continue
        variables = ChainMap(dict(frame.f_locals), frame.f_globals)
        known = {ast.dump(call) for call in _calls_in(scope) if _was_followed(call, frame.f_code, followed)}
        for statement in _statements_after(scope, line):
            for call in _calls_in(statement):
                if ast.dump(call) not in known and _runs_a_model(call, variables):
                    return line_of(frame, call.lineno)
    return None


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file was edited after it was imported, or is a notebook's cell with magics
        return None


def _scope_of(frame: FrameType, line: int) -> ast.AST | None:
    """The function or the script that `frame` runs, if it is the user's and its source is at hand."""
    code = frame.f_code
    if is_installed(code.co_filename):
        return None
    module = _parse(''.join(linecache.getlines(code.co_filename, frame.f_globals)))
    if module is None or code.co_name == '<module>':
        return module
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == code.co_name]
    return next((node for node in reversed(functions) if line in _lines_of(node)), None)


def _lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _statements_after(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The rest of each block around `line`, innermost first. The other branch of an `if` is not among them."""
    for _, value in ast.iter_fields(node):
        block = [each for each in value if isinstance(each, ast.stmt)] if isinstance(value, list) else []
        for position, statement in enumerate(block):
            if line in _lines_of(statement):
                yield from _statements_after(statement, line)
                yield from (each for each in block[position + 1 :] if not isinstance(each, _DEFINITIONS))


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return sorted((each for each in ast.walk(node) if isinstance(each, ast.Call)), key=lambda call: call.lineno)


def _was_followed(call: ast.Call, code: CodeType, followed: Collection[tuple[CodeType, int]]) -> bool:
    return any((code, line) in followed for line in _lines_of(call))


def _runs_a_model(call: ast.Call, variables: Mapping[str, object]) -> bool:
    """Whether it calls a model, has a name such as `test`, or hands over a model together with data."""
    if _is_model(_value_of(call.func, variables)):
        return True
    if isinstance(call.func, ast.Attribute) and call.func.attr in _MODE_SWITCHES and not call.args:
        return False
    if _STAGE.match(ast.unparse(call.func).rpartition('.')[2]):
        return True
    arguments = [_value_of(each, variables) for each in (*call.args, *(keyword.value for keyword in call.keywords))]
    if not any(map(_is_model, arguments)):
        return False
    has_loader = any(isinstance(each, DataLoader | Dataset) for each in arguments)
    return has_loader or _TEST_DATA.search(ast.unparse(call)) is not None


def _is_model(value: object) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _value_of(expression: ast.expr, variables: Mapping[str, object]) -> object:
    """What a variable or a plain attribute of one holds, found without running any code. Otherwise `None`."""
    if isinstance(expression, ast.Name):
        return variables.get(expression.id)
    if isinstance(expression, ast.Attribute):
        owner = _value_of(expression.value, variables)
        return vars(owner).get(expression.attr) if type(owner).__dictoffset__ else None
    return None
