"""The state of one call of a search space's constructor, as the choices inside it see it."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeAlias

from .._util.frames import user_line
from ..errors import SampleError, SpaceError
from .context import peek
from .decision import Decision
from .labels import NAMESPACE, is_automatic
from .structure import is_module

FIXED = 'fixed'
CONSTRUCTION = 'construction'
OWNED = '_owned_labels'

Reservations: TypeAlias = dict[int, tuple[int, int]]
"""For the n-th `Repeat`: how many label numbers of its scope, and how many `Repeat`s, are used up when it ends."""


@dataclass
class Construction:
    """Filled in by the choices while the outermost `@model_wrapper` constructor runs."""

    sample: Mapping[str, Any] | None
    """`None` in an unfixed build."""
    structure: Mapping[str, int] = field(default_factory=dict)
    """Unfixed: the option that each `ModelParameterChoice` takes, where it is not the default."""
    decisions: dict[str, Decision] = field(default_factory=dict)
    """Unfixed: every choice made. Fixed: those that the sample lacks."""
    repeats: int = 0
    reservations: Reservations = field(default_factory=dict)
    unfixed_reservations: Callable[[], Reservations] = dict


def current() -> Construction | None:
    """The construction under way, unless a `fixed_arch` of its own has been opened inside it."""
    construction = peek(CONSTRUCTION)
    return construction if construction is not None and construction.sample is peek(FIXED) else None


def is_fixed() -> bool:
    """Whether choices should return what was chosen."""
    return peek(FIXED) is not None


def fixed_value(decision: Decision) -> Any:
    """What the fixed sample holds for `decision`.

    Python builds the candidates that were not chosen too, and a sample need not hold their labels. So inside a
    space a missing label takes a placeholder, and the space checks afterwards that it was not needed.
    """
    sample = peek(FIXED)
    if decision.label in sample:
        return sample[decision.label]
    if (construction := current()) is None:
        raise missing_label(decision, sample)
    construction.decisions.setdefault(decision.label, decision)
    return decision.option(decision.default)


def fixed_index(decision: Decision) -> int:
    """The number of the option that `fixed_value` gives."""
    return decision.index(fixed_value(decision))


def missing_label(decision: Decision, sample: Mapping[str, Any], known: Any = ()) -> SampleError:
    """The error for a sample without `decision`. Labels in `known` are not taken for misspellings."""
    close = difflib.get_close_matches(decision.label, [str(each) for each in sample if each not in known], n=1)
    hint = f' It has {close[0]!r}: is that a misspelling?' if close else ''
    return SampleError(f'The sample lacks the label {decision.label!r}, which takes {decision.allowed()}.{hint}')


def add_decision(decisions: dict[str, Decision], decision: Decision) -> None:
    """Add `decision`, refusing a second meaning for its label."""
    other = decisions.setdefault(decision.label, decision)
    if other is decision:
        return
    values = {other.kind, decision.kind} <= {'value', 'parameter'}
    if other.describe() != {**decision.describe(), **({'kind': other.kind} if values else {})}:
        raise SpaceError(
            f'The label {decision.label!r} has two sets of candidates: a {other.kind} choice takes {other.allowed()}, '
            f'and a {decision.kind} choice takes {decision.allowed()}, at {user_line()}. Choices that share a label '
            'share a decision, so give them the same candidates or different labels.'
        )
    if decision.kind == 'parameter' and other.kind != 'parameter':
        decisions[decision.label] = decision


def register(decision: Decision) -> None:
    """Record a choice of an unfixed build, and mark the module whose constructor made it."""
    if (construction := current()) is None:
        return
    add_decision(construction.decisions, decision)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == '__init__' and code.co_argcount and is_module(owner := frame.f_locals[code.co_varnames[0]]):
            vars(owner).setdefault(OWNED, []).append(decision.label)
            return
        frame = frame.f_back


def made_by(container: object, factory: Callable[..., Any], *args: Any) -> Any:
    """`factory(*args)`, called by the constructor of `container`. Choices that it makes belong to its result."""
    earlier = vars(container).pop(OWNED, None)
    part = factory(*args)
    if (labels := vars(container).pop(OWNED, None)) and is_module(part):
        vars(part).setdefault(OWNED, []).extend(labels)
    if earlier:
        vars(container)[OWNED] = earlier
    return part


@contextmanager
def reserving_numbers() -> Iterator[None]:
    """Around a `Repeat`'s factory calls: use up the label numbers of the blocks that a fixed depth leaves out.

    A fixed depth is a plain integer, so only the unfixed build knows how many that is.
    """
    if (construction := current()) is None:
        yield
        return
    ordinal = construction.repeats
    construction.repeats += 1
    yield
    scope = peek(NAMESPACE)
    if construction.sample is None:
        construction.reservations[ordinal] = scope.used, construction.repeats
    elif any(map(is_automatic, construction.sample)):
        so_far = scope.used, construction.repeats
        scope.used, construction.repeats = construction.unfixed_reservations().get(ordinal, so_far)
