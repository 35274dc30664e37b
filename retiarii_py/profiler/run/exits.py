"""What a jump to a later turn could set off in the user's loop. After an exit, their script would really run on."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from types import FrameType

from ..._util.source import DEFINITIONS, Loop, fetching_loop, lines_of, places_in
from .unreached import Followed


def may_end_early(frame: FrameType) -> bool:
    """Whether the loop for which `frame` fetches a turn has a `return` or a `break` of its own."""
    loop = fetching_loop(frame)
    if loop is None:
        return False
    inner_loops = [node for node in ast.walk(loop) if isinstance(node, Loop) and node is not loop]
    inner_breaks = {node for inner in inner_loops for node in _exits_in(inner) if isinstance(node, ast.Break)}
    return not inner_breaks.issuperset(_exits_in(loop))


def may_end_before_training(frame: FrameType, followed: Followed) -> bool:
    """Whether that loop's variable decides on an exit that comes before some of its work: `if epoch > 20: break`."""
    loop = fetching_loop(frame)
    if loop is None:
        return False
    last_work = max((line for line in lines_of(loop) if (frame.f_code, line) in followed), default=0)
    branches = [node for node in ast.walk(loop) if isinstance(node, ast.If)]
    tested = [branch.test for branch in branches if any(node.lineno < last_work for node in _exits_in(branch))]
    return _read_its_variable(tested, loop)


def has_threshold(frame: FrameType) -> bool:
    """Whether that loop compares its variable with a bound, as in `if step > warm_up:`."""
    loop = fetching_loop(frame)
    if loop is None:
        return False
    comparisons = [node for node in ast.walk(loop) if isinstance(node, ast.Compare)]
    bounds = [each for each in comparisons if isinstance(each.ops[0], ast.Gt | ast.GtE | ast.Lt | ast.LtE)]
    return _read_its_variable(bounds, loop)


def _read_its_variable(tests: Iterable[ast.expr], loop: ast.For) -> bool:
    counters = {ast.unparse(place) for place in places_in(loop.target)}
    return any(ast.unparse(place) in counters for test in tests for place in places_in(test))


def _exits_in(node: ast.AST) -> Iterator[ast.Break | ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Break | ast.Return):
            yield child
        elif not isinstance(child, DEFINITIONS):
            yield from _exits_in(child)
