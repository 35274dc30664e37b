"""A choice that decides what the constructor itself does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from .._util.frames import user_line
from ..errors import SampleError, SpaceError
from . import construction
from .decision import Decision
from .labels import ModelNamespace, label_or_next
from .ranges import decision_among

_T = TypeVar('_T')


class ModelParameterChoice:
    """One of several values, returned at once, so that `if` and `range` work on it.

    Args:
        candidates: The values to choose from, in order.
        prior: The probability with which a random draw takes each. By default all are as likely.
        default: What the unfixed space gets: a candidate, or a function of the candidates such as
            `ModelParameterChoice.LAST`. By default the first.
        label: Its name in a sample. By default it is numbered.
    """

    def __new__(
        cls,
        candidates: Iterable[object],
        *,
        prior: Iterable[float] | None = None,
        default: object = None,
        label: str | None = None,
    ) -> Any:
        if not construction.is_fixed():
            ModelNamespace.current_context()  # raises outside a space, where nothing would search the choice
        decision = decision_among(label_or_next(label), 'parameter', candidates, prior)
        if default is not None:
            decision.default = _default_index(decision, default)
        if construction.is_fixed():
            return decision.candidates[construction.fixed_index(decision)]
        construction.register(decision)
        build = construction.current()
        if build is None:
            return decision.candidates[decision.default]
        if decision.label not in build.taken:  # the default is that of the first choice with this label
            build.taken[decision.label] = build.ask(decision) if build.ask else decision.default
        return decision.candidates[build.taken[decision.label]]

    @staticmethod
    def FIRST(candidates: Sequence[_T]) -> _T:
        """The first candidate, which is the default `default`."""
        return candidates[0]

    @staticmethod
    def LAST(candidates: Sequence[_T]) -> _T:
        """The last candidate."""
        return candidates[-1]


def _default_index(decision: Decision, default: object) -> int:
    try:
        return decision.index(default)
    except SampleError as error:
        if callable(default):
            return decision.index(default(decision.candidates))
        raise SpaceError(f'The default at {user_line()} is wrong: {error}') from None
