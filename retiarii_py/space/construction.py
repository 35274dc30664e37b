"""The state of one call of a search space's constructor, as the choices inside it see it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from .._util.checks import nearest_name
from .._util.frames import first_argument, user_line
from ..errors import SampleError, SpaceError
from .context import peek
from .decision import Chooser, Decision
from .labels import NAMESPACE, is_automatic
from .structure import is_module
from .unwrapped import note_outermost_constructor

if TYPE_CHECKING:
    import torch

FIXED = 'fixed'
"""The context that holds the sample of `fixed_arch`."""
CONSTRUCTION = 'construction'
"""The context that holds the `Construction` under way."""
RANGE_DECIDER = 'range decider'
"""The context in which a `ModuleMutator` holds its function that replaces the `ValueRange`s in a value."""
OWNED = '_owned_labels'
"""The attribute in which a module lists the labels that its constructor made."""

_T = TypeVar('_T')

Site: TypeAlias = tuple[tuple[int, int], ...]
"""A place in the code: the line and the instruction of each call, up to the constructor of the innermost module."""
Reservations: TypeAlias = dict[int, tuple[int, int]]
"""For the n-th `Repeat`: how many label numbers of its scope, and how many `Repeat`s, are used up when it ends."""


@dataclass
class Construction:
    """Filled in by the choices while the outermost `@model_wrapper` constructor runs."""

    sample: Mapping[str, object] | None
    """`None` in an unfixed build."""
    ask: Chooser | None = None
    """Unfixed: settles each `ModelParameterChoice`. Without it they take their defaults."""
    taken: dict[str, int] = field(default_factory=dict)
    """Unfixed: the option that each `ModelParameterChoice` took."""
    sites: dict[str, Site] = field(default_factory=dict)
    """Unfixed: where each automatic label was made."""
    decisions: dict[str, Decision] = field(default_factory=dict)
    """Unfixed: every choice made. Fixed: those that the sample lacks."""
    repeats: int = 0
    """How many `Repeat`s have begun."""
    reservations: Reservations = field(default_factory=dict)
    """Unfixed: filled in as each `Repeat` ends."""
    unfixed_reservations: Callable[[], Reservations] = dict
    """Fixed: gives those of the unfixed build, which is made only if they are needed."""


def current() -> Construction | None:
    """The construction under way, unless a `fixed_arch` of its own has been opened inside it."""
    construction = peek(CONSTRUCTION)
    return construction if construction is not None and construction.sample is peek(FIXED) else None


def is_fixed() -> bool:
    """Whether choices should return what was chosen."""
    return peek(FIXED) is not None


def range_decider() -> Callable[[Any], Any] | None:
    """Inside `mutate_module`, what decides its `ValueRange`s."""
    return peek(RANGE_DECIDER) if current() is None else None


def with_ranges_decided(value: _T) -> _T:
    """Inside `mutate_module`, `value` with numbers for its `ValueRange`s. Anywhere else, `value` itself."""
    decide = range_decider()
    return decide(value) if decide else value


def fixed_value(decision: Decision) -> Any:
    """What the fixed sample holds for `decision`.

    Python builds the candidates that were not chosen too, and a sample need not hold their labels. So inside a
    space a missing label takes a placeholder, and the space checks afterwards that it was not needed.
    """
    sample = peek(FIXED)
    if decision.label in sample:
        return sample[decision.label]
    construction = current()
    if construction is None:
        raise SampleError(
            f'{missing_label(decision, sample)} The choice is made at {user_line()}. A search finds only the choices '
            'in a @model_wrapper constructor, and in the arguments of its evaluator, as in '
            'FunctionalEvaluator(train, lr=nn.ValueRange(...)).'
        )
    construction.decisions.setdefault(decision.label, decision)
    return decision.option(decision.default)


def fixed_index(decision: Decision) -> int:
    """The number of the option that `fixed_value` gives."""
    return decision.index(fixed_value(decision))


def missing_label(decision: Decision, sample: Mapping[str, object], known: Container[str] = ()) -> SampleError:
    """The error for a sample without `decision`. Labels in `known` are not taken for misspellings."""
    nearest = nearest_name(decision.label, [str(label) for label in sample if label not in known])
    hint = f' It has {nearest!r}: is that a misspelling?' if nearest else ''
    return SampleError(f'The sample lacks the label {decision.label!r}, which takes {decision.allowed()}.{hint}')


def add_decision(decisions: dict[str, Decision], decision: Decision) -> None:
    """Add `decision`, refusing a second meaning for its label."""
    other = decisions.setdefault(decision.label, decision)
    if other is decision:
        return
    description = decision.describe()
    if {other.kind, decision.kind} <= {'value', 'parameter'}:  # these two kinds may share a label
        description['kind'] = other.kind
    if other.describe() != description:
        raise SpaceError(
            f'The label {decision.label!r} has two sets of candidates: a {other.kind} choice takes {other.allowed()}, '
            f'and a {decision.kind} choice takes {decision.allowed()}, at {user_line()}. Choices that share a label '
            'share a decision, so give them the same candidates or different labels.'
        )
    if decision.kind == 'parameter' and other.kind != 'parameter':
        decisions[decision.label] = decision


def register(decision: Decision) -> None:
    """Record a choice of an unfixed build, and mark the module whose constructor made it."""
    construction = current()
    if construction is None:
        note_outermost_constructor()
        return
    add_decision(construction.decisions, decision)
    owner, site = _module_under_construction()
    if owner is not None:
        vars(owner).setdefault(OWNED, []).append(decision.label)
    if is_automatic(decision.label):
        construction.sites.setdefault(decision.label, site)


def _module_under_construction() -> tuple[torch.nn.Module | None, Site]:
    """The `self` of the innermost `__init__` of a module on the stack, and the calls that lead from it to here."""
    calls = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        calls.append((line, frame.f_lasti))
        instance = first_argument(frame) if frame.f_code.co_name == '__init__' else None
        if is_module(instance):
            return instance, tuple(calls)
    return None, ()


def made_by(container: object, factory: Callable[..., _T], *args: object) -> _T:
    """`factory(*args)`, called by the constructor of `container`. Choices that it makes belong to its result."""
    earlier = vars(container).pop(OWNED, None)
    part = factory(*args)
    labels = vars(container).pop(OWNED, None)
    if labels and is_module(part):
        vars(part).setdefault(OWNED, []).extend(labels)
    if earlier:
        vars(container)[OWNED] = earlier
    return part


@contextmanager
def reserving_numbers() -> Iterator[None]:
    """Around a `Repeat`'s factory calls: use up the label numbers of the blocks that a fixed depth leaves out.

    A fixed depth is a plain integer, so only the unfixed build knows how many that is.
    """
    construction = current()
    if construction is None:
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
