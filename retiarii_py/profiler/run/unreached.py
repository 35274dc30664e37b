"""What the user's code would still have done with a model when the run was left, such as a last test.

That code is read and not run, since the end of a script is also where it uploads and announces its results.
"""

from __future__ import annotations

import ast
import re
import traceback
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType, TracebackType
from typing import TypeAlias

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..._util.frames import line_of, variables_of
from ..._util.source import DEFINITIONS, Loop, fetching_loop, lines_of, loops_around, places_in, scope_of
from .counters import LastEpoch, tables_of

Followed: TypeAlias = Collection[tuple[CodeType, int]]

_STAGE = re.compile(r'(_|run_|do_|final_)?(test|eval|validat|predict|generate|infer|train|fit|fine_?tun)')
_NO_STAGE = re.compile(r'(mode|split|transform|report|summary|plots?|curves?|time|name|path|card|loaders?)$')
_RUNNING_METHODS = ('forward', 'sample', 'encode', 'decode')
_TEST_DATA = re.compile(r'(?<![a-z])test')
_THAW = re.compile(r'\.requires_grad = True|\.requires_grad_\((True)?\)|unfreeze\w*\(')
_SIZE = re.compile(r'(\b|_)(size|sz|bs|resolution|seq_len|length)$')
_COPIER = re.compile(r'deepcopy|Averaged|EMA|Ema')
_REPETITION = re.compile(r'(?<![a-z])(seed|k?fold|run|rep|repeat|trial|episode)(?![a-z])')
_FIRST_TURN = re.compile(r'[\w.]+ == 0')
_MOST_STAGES = 20  # a longer list holds data
_MODE_SWITCHES = ('train', 'eval')
_UNKNOWN = object()


def unreached_stage(stack: TracebackType | None, followed: Followed, has_validated: bool) -> str | None:
    """The first line that seems to run, thaw or enlarge something, and would have come after the calls in `stack`.

    Args:
        stack: The traceback of the exception that ended the run.
        followed: The lines that have used the GPU, or called something that did. A copy of such a call is no news.
        has_validated: Whether the run has, so that a trainer's last validation is no news either.
    """
    for frame, line in reversed(list(traceback.walk_tb(stack))):
        scope = scope_of(frame, line)
        if scope is None:
            continue
        variables = ChainMap(dict(frame.f_locals), frame.f_globals)
        changing = _assigned_from(scope, line)
        later = [node for each in _statements_after(scope, line) for node in _reachable(each, variables, changing)]
        chosen = list(_in_chosen_turns(scope, line, variables))
        if number := _first_stage(scope, later, chosen, frame.f_code, variables, followed, has_validated):
            return line_of(frame, number)
    return None


def awaited_stage(frame: FrameType, followed: Followed) -> str | None:
    """The same among the turns that were left out of the loop that `frame` ends, after which the code goes on."""
    loop = fetching_loop(frame)
    if loop is None:
        return None
    with variables_of(frame) as own:
        variables = ChainMap(own, frame.f_globals)
        chosen = list(_in_chosen_turns(loop, frame.f_lineno, variables))
        number = _first_stage(loop, [], chosen, frame.f_code, variables, followed) if chosen else None
    return line_of(frame, number) if number else None


def _first_stage(
    scope: ast.AST,
    later: list[ast.AST],
    chosen: list[ast.AST],
    code: CodeType,
    variables: Mapping[str, object],
    followed: Followed,
    has_validated: bool = False,
) -> int | None:
    """Its line number, among what comes `later` in `scope` and what its loops do only in `chosen` turns."""
    stages = [node for node in ast.walk(scope) if isinstance(node, ast.Call | ast.For)]
    known = {ast.dump(stage) for stage in stages if _was_followed(stage, code, followed)}
    for node in (*later, *(node for node in chosen if _calls_a_model(node, variables))):
        if not isinstance(node, ast.Call | ast.For) or ast.dump(node) in known:
            continue
        if isinstance(node, ast.For):
            is_stage = _reads_a_loader(node, variables)
        else:
            is_stage = _runs_a_model(node, variables) and not (has_validated and _validates_again(node, variables))
        if is_stage:
            return node.lineno
    for node in (*chosen, *later):
        if isinstance(node, ast.Assign | ast.Expr) and _thaws(node, variables):
            return node.lineno
    for node in (node for node in chosen if isinstance(node, ast.Assign | ast.AugAssign)):
        if _enlarges(node, variables) and not _was_followed(node, code, followed):
            return node.lineno
    return None


def unfinished_stages(stack: TracebackType | None) -> str | None:
    """The line of a loop around the epochs in `stack` whose turns may differ, such as `for size in (128, 224)`."""
    loops = list(_open_loops(stack))
    are_epochs = [_is_in_last_epoch(loop, variables) for _, loop, variables in loops]
    for position, (frame, loop, variables) in enumerate(loops):
        length = _length_of(loop.iter, variables) if isinstance(loop, ast.For) else 0
        if length == 1 or _only_repeats(loop, variables):
            continue
        # Only the outermost counts: within the epochs, `for phase in ('train', 'val')` has had all its turns.
        has_stages = any(are_epochs[position + 1 :]) or 0 < length <= _MOST_STAGES
        return line_of(frame, loop.lineno) if has_stages else None
    return None


def _open_loops(stack: TracebackType | None) -> Iterator[tuple[FrameType, Loop, Mapping[str, object]]]:
    """The user's loops in `stack`, outermost first, with their variables."""
    for frame, line in traceback.walk_tb(stack):
        if scope := scope_of(frame, line):
            variables = ChainMap(dict(frame.f_locals), frame.f_globals)
            yield from ((frame, loop, variables) for loop in loops_around(scope, line))


def _is_in_last_epoch(loop: Loop, variables: Mapping[str, object]) -> bool:
    return isinstance(loop, ast.For) and isinstance(_value_of(loop.target, variables), LastEpoch)


def _only_repeats(loop: Loop, variables: Mapping[str, object]) -> bool:
    """Whether it goes through seeds or folds, and keeps no model of theirs."""
    if not isinstance(loop, ast.For) or not _REPETITION.search(ast.unparse(loop.target)):
        return False
    calls = [node for node in ast.walk(loop) if isinstance(node, ast.Call)]
    appended = [argument for call in calls if ast.unparse(call.func).endswith('.append') for argument in call.args]
    return not any(_is_model(_value_of(argument, variables)) for argument in appended)


def _statements_after(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The rest of each block around `line`, innermost first. The other branch of an `if` is not among them."""
    for _, value in ast.iter_fields(node):
        block = [each for each in value if isinstance(each, ast.stmt)] if isinstance(value, list) else []
        for position, statement in enumerate(block):
            if line in lines_of(statement):
                yield from _statements_after(statement, line)
                yield from block[position + 1 :]


def _in_chosen_turns(scope: ast.AST, line: int, variables: Mapping[str, object]) -> Iterator[ast.AST]:
    """What the loops around `line` do only in turns that were left out, as under `if epoch == 10`."""
    changing = _assigned_from(scope, line)
    loops = loops_around(scope, line)
    is_between_turns = any(loop.lineno == line for loop in loops)
    for outermost in loops[:1]:
        nodes = _reachable(outermost, variables, changing)
        branches = [node for node in nodes if isinstance(node, ast.If) and line not in lines_of(node)]
        for branch in branches:
            is_passed = branch.lineno < line or is_between_turns
            if _awaits_a_turn(branch, is_passed, variables, changing):
                yield from _reachable(branch, variables, changing)


def _awaits_a_turn(branch: ast.If, is_passed: bool, variables: Mapping[str, object], changing: Collection[str]) -> bool:
    """Whether it compares a counter. `epoch >= 10` has had its turn once the last epoch has passed it."""
    tests = [node for node in ast.walk(branch.test) if isinstance(node, ast.Compare)]
    comparisons = [each for each in tests if not _FIRST_TURN.fullmatch(ast.unparse(each))]
    places = [place for each in comparisons for place in places_in(each) if ast.unparse(place) in changing]
    values = [_value_of(place, variables) for place in places]
    if is_passed and any(isinstance(value, LastEpoch) for value in values):
        return any(isinstance(each.ops[0], ast.Eq | ast.In) for each in comparisons)
    return any(isinstance(value, int) for value in values)


def _length_of(iterable: ast.expr, variables: Mapping[str, object]) -> int:
    """That of the list, tuple or dict that a loop goes through. 0 for anything else."""
    match iterable:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return len(items)
        case ast.Call(func=ast.Name(id='enumerate' | 'zip' | 'sorted' | 'reversed' | 'tqdm'), args=[inner, *_]):
            return _length_of(inner, variables)
        case ast.Call(func=ast.Attribute(value=inner, attr='items' | 'keys' | 'values')):
            return _length_of(inner, variables)
    value = _value_of(iterable, variables)
    return len(value) if isinstance(value, list | tuple | dict) else 0


def _assigned_from(scope: ast.AST, line: int) -> set[str]:
    """The variables and attributes that may change after `line`, also in a later turn of a loop around it."""
    start = min((loop.lineno for loop in loops_around(scope, line)), default=line)
    places = places_in(scope)
    return {ast.unparse(place) for place in places if isinstance(place.ctx, ast.Store) and place.lineno >= start}


def _reachable(node: ast.AST, variables: Mapping[str, object], changing: Collection[str]) -> Iterator[ast.AST]:
    """`node` and what is in it, but for definitions and for branches behind a switch that is off."""
    if isinstance(node, DEFINITIONS):
        return
    yield node
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and _is_off(node.test, variables, changing):
        children = iter(node.orelse)
    for child in children:
        yield from _reachable(child, variables, changing)


def _is_off(test: ast.expr, variables: Mapping[str, object], changing: Collection[str]) -> bool:
    """Whether a condition such as `args.do_predict` or `ema is not None` is false, and will stay so."""
    match test:
        case ast.BoolOp(op=ast.And(), values=parts):
            return any(_is_off(part, variables, changing) for part in parts)
        case ast.Compare(left=subject, ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return ast.unparse(subject) not in changing and _value_of(subject, variables) is None
    value = _value_of(test, variables)
    return ast.unparse(test) not in changing and (value is None or value is False)


def _was_followed(node: ast.stmt | ast.expr, code: CodeType, followed: Followed) -> bool:
    return any((code, line) in followed for line in lines_of(node))


def _reads_a_loader(loop: ast.For, variables: Mapping[str, object]) -> bool:
    """The model that such a loop calls may not exist yet, if it is loaded from the best checkpoint."""
    parts = [node for node in ast.walk(loop.iter) if isinstance(node, ast.expr)]
    return any(isinstance(_value_of(part, variables), DataLoader) for part in parts)


def _calls_a_model(node: ast.AST, variables: Mapping[str, object]) -> bool:
    return isinstance(node, ast.Call) and _is_model(_value_of(node.func, variables))


def _runs_a_model(call: ast.Call, variables: Mapping[str, object]) -> bool:
    """Whether it calls a model, has a name such as `test`, or hands over a model together with data."""
    if _calls_a_model(call, variables):
        return True
    name = ast.unparse(call.func).rpartition('.')[2]
    owner = _value_of(call.func.value, variables) if isinstance(call.func, ast.Attribute) else None
    if _is_model(owner) and name in _RUNNING_METHODS:
        return True
    if _STAGE.match(name) and not _NO_STAGE.search(name) and not _switches_mode(call, owner):
        return True
    arguments = [_value_of(each, variables) for each in (*call.args, *(keyword.value for keyword in call.keywords))]
    if not any(map(_is_model, arguments)):
        return False
    has_loader = any(isinstance(each, DataLoader | Dataset) for each in arguments)
    return has_loader or _TEST_DATA.search(ast.unparse(call)) is not None


def _validates_again(call: ast.Call, variables: Mapping[str, object]) -> bool:
    """Whether it is `trainer.evaluate()`, which takes the data that the trainer validates on."""
    if not isinstance(call.func, ast.Attribute) or call.func.attr != 'evaluate' or call.args or call.keywords:
        return False
    return any(cls.__name__ == 'Trainer' for cls in type(_value_of(call.func.value, variables)).__mro__)


def _thaws(statement: ast.stmt, variables: Mapping[str, object]) -> bool:
    """Whether it lets weights learn, while some model has frozen ones."""
    if not _THAW.search(ast.unparse(statement)):
        return False
    tables = [table for _, table in tables_of(dict(variables), {})]
    models = [value for table in tables for value in table.values() if isinstance(value, nn.Module)]
    return any(not weight.requires_grad for model in models for weight in model.parameters())


def _enlarges(statement: ast.Assign | ast.AugAssign, variables: Mapping[str, object]) -> bool:
    """Whether it copies a model, replaces a data loader or an optimizer, or sets a number that is named like a size."""
    if isinstance(call := statement.value, ast.Call) and _COPIER.search(ast.unparse(call.func)):
        return any(_is_model(_value_of(argument, variables)) for argument in call.args)
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    if any(isinstance(_value_of(target, variables), Optimizer) for target in targets):
        return True
    for place in (place for target in targets for place in places_in(target)):
        value = _value_of(place, variables)
        if isinstance(value, DataLoader) or (isinstance(value, int) and _SIZE.search(ast.unparse(place))):
            return True
    return False


def _switches_mode(call: ast.Call, owner: object) -> bool:
    """Whether it is `model.eval()` or `model.train(False)`, as opposed to `agent.train(data)`."""
    if not isinstance(call.func, ast.Attribute) or call.func.attr not in _MODE_SWITCHES:
        return False
    return isinstance(owner, nn.Module) or not call.args


def _is_model(value: object) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _value_of(expression: ast.expr, variables: Mapping[str, object]) -> object:
    """What a variable or a plain attribute of one holds, found without running any code. Otherwise `_UNKNOWN`."""
    if isinstance(expression, ast.Name):
        return variables.get(expression.id, _UNKNOWN)
    if not isinstance(expression, ast.Attribute):
        return _UNKNOWN
    owner = _value_of(expression.value, variables)
    attributes = vars(owner) if type(owner).__dictoffset__ else {}
    children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
    return {**children, **attributes}.get(expression.attr, _UNKNOWN)
