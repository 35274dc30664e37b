"""Going through an expression without recursion, and through a part that it uses many times only once."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from .._util.frames import user_line
from ..errors import SpaceError
from .decision import Decision
from .guards import Branching
from .structure import Args

_Step: TypeAlias = tuple[Callable[..., object], str, Args, dict[int, int]]
"""A function, its template, its arguments, and for the positions of those that are formulas their numbers."""

_LONGEST_OPERAND = 10_000  # characters. A part that is used twice at each level doubles the text with each
_MOST_STATES = 100_000
_SPREAD = 101  # values that stand for a range which is too long to list
_FAILED = object()


def conditional(true: object, predicate: object, false: object) -> Any:
    """The function of `ValueChoice.condition`."""
    return true if predicate else false


class Expression(Branching):
    """A function of arguments that may be expressions too, or a leaf, which has a `_decision` and no arguments."""

    _function: Callable[..., object]
    _template: str
    _arguments: Args = ()
    _decision: Decision


def parts_of(root: Expression) -> list[Any]:
    """Each formula in `root`, once: left to right, and after its operands."""
    parts = []
    seen = {id(root)}
    stack = [(root, iter(root._arguments))]
    while stack:
        part, arguments = stack[-1]
        operand = next((each for each in arguments if isinstance(each, Expression) and id(each) not in seen), None)
        if operand is None:
            parts.append(part)
            stack.pop()
        else:
            seen.add(id(operand))
            stack.append((operand, iter(operand._arguments)))
    return parts


def written(root: Expression, leaf_text: Callable[[Any], str]) -> str:
    """The formula as Python. A very long operand is given as a digest."""
    texts: dict[int, str] = {}

    def operand_text(operand: object, is_enclosed: bool) -> str:
        if not isinstance(operand, Expression):
            return repr(operand)
        text = texts[id(operand)]
        if len(text) > _LONGEST_OPERAND and operand._arguments:
            return f'<formula {hashlib.blake2b(text.encode(), digest_size=4).hexdigest()}>'
        return text if is_enclosed or operand._template.endswith((')', ']')) else f'({text})'

    for part in parts_of(root):
        if part._arguments:
            is_call = part._template.endswith(')')  # its brackets and commas enclose the operands already
            texts[id(part)] = part._template.format(*(operand_text(each, is_call) for each in part._arguments))
        else:
            texts[id(part)] = leaf_text(part)
    return texts[id(root)]


def flattened(root: Expression) -> list[Expression | _Step]:
    """The parts of `root` as a list in which they refer to each other by number, so that pickle need not recurse."""
    parts = parts_of(root)
    numbers = {id(part): number for number, part in enumerate(parts)}

    def step(part: Expression) -> _Step:
        operands = {place: numbers[id(each)] for place, each in enumerate(part._arguments) if id(each) in numbers}
        plain = tuple(None if place in operands else each for place, each in enumerate(part._arguments))
        return part._function, part._template, plain, operands

    return [step(part) if part._arguments else part for part in parts]


def assembled(make: Callable[..., Expression], steps: list[Expression | _Step]) -> Any:
    """The inverse of `flattened`. `make` takes a function, a template and arguments."""
    parts: list[Expression] = []
    for step in steps:
        if isinstance(step, Expression):
            parts.append(step)
            continue
        function, template, plain, operands = step
        arguments = tuple(parts[operands[place]] if place in operands else each for place, each in enumerate(plain))
        parts.append(make(function, template, arguments))
    return parts[-1]


def possible_values(root: Expression) -> list[Any]:
    """The distinct results of a formula whose candidates are plain, without going through every combination.

    The parts are computed in order, for each distinct state of the values that later parts still need. A combination
    for which the formula is undefined has no result.
    """
    parts = parts_of(root)
    uses = Counter(_key(each) for part in parts for each in part._arguments if isinstance(each, Expression))
    live: list[Hashable] = []
    states: list[tuple[object, ...]] = [()]
    for part in parts:
        if not part._arguments:
            continue
        operands = {_key(each): each for each in part._arguments if isinstance(each, Expression)}
        for key, leaf in operands.items():
            if key not in live:
                live.append(key)
                states = _with_options(states, leaf._decision)
        uses.subtract(_key(each) for each in part._arguments if isinstance(each, Expression))
        kept = [place for place, key in enumerate(live) if uses[key]]
        results = ((*(state[place] for place in kept), _result(part, live, state)) for state in states)
        states = list({repr(state): state for state in results}.values())
        live = [*(live[place] for place in kept), id(part)]
    if not root._arguments:
        states = _with_options(states, root._decision)
    return [state[-1] for state in states if state[-1] is not _FAILED]


def _key(part: Expression) -> Hashable:
    return id(part) if part._arguments else part._decision.label


def _with_options(states: list[tuple[object, ...]], decision: Decision) -> list[tuple[object, ...]]:
    options = decision.candidates if decision.listable else map(decision.option, decision.spread(_SPREAD))
    grown = list(itertools.islice(itertools.product(states, options), _MOST_STATES + 1))
    if len(grown) > _MOST_STATES:
        raise SpaceError(
            f'Finding the values of the formula at {user_line()} takes over {_MOST_STATES:,} combinations at once, '
            f'from {decision.label!r} on. Make it one choice of its own.'
        )
    return [(*state, option) for state, option in grown]


def _result(part: Expression, keys: list[Hashable], state: tuple[object, ...]) -> object:
    values = [state[keys.index(_key(each))] if isinstance(each, Expression) else each for each in part._arguments]
    needed = values[1:2] if part._function is conditional else values
    if any(value is _FAILED for value in needed):
        return _FAILED
    try:
        return part._function(*values)
    except ArithmeticError:
        return _FAILED
