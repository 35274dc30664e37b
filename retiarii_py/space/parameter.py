"""A choice that decides what the constructor itself does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._util.frames import user_line
from ..errors import SampleError, SpaceError
from . import construction
from .decision import Decision
from .labels import ModelNamespace, label_or_next


class ModelParameterChoice:
    """One of several values, returned at once, so that `if` and `range` work on it.

    The unfixed space gets `default`: a candidate, or a function of the candidates such as `ModelParameterChoice.LAST`.
    """

    def __new__(
        cls,
        candidates: Iterable[Any],
        *,
        prior: Iterable[float] | None = None,
        default: Any = None,
        label: str | None = None,
    ) -> Any:
        if not construction.is_fixed():
            ModelNamespace.current_context()
        decision = Decision(label_or_next(label), 'parameter', candidates, prior)
        if default is not None:
            decision.default = _default_index(decision, default)
        if construction.is_fixed():
            return decision.candidates[construction.fixed_index(decision)]
        construction.register(decision)
        if (build := construction.current()) is None:
            return decision.candidates[decision.default]
        return decision.candidates[build.structure.get(decision.label, build.decisions[decision.label].default)]

    @staticmethod
    def FIRST(candidates: Sequence[Any]) -> Any:
        """The first candidate, which is the default `default`."""
        return candidates[0]

    @staticmethod
    def LAST(candidates: Sequence[Any]) -> Any:
        """The last candidate."""
        return candidates[-1]


def _default_index(decision: Decision, default: Any) -> int:
    try:
        return decision.index(default)
    except SampleError as error:
        if callable(default):
            return decision.index(default(decision.candidates))
        raise SpaceError(f'The default at {user_line()} is wrong: {error}') from None
