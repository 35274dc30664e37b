"""Conditions under which a part of a space is used."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from .decision import Chooser, Decision


class Guard(Protocol):
    """A condition on other choices."""

    def holds(self, choose: Chooser) -> bool:
        """Test the condition, asking `choose` for only the decisions that it needs."""

    def describe(self) -> dict[str, object]:
        """The condition as JSON."""


@dataclass(frozen=True)
class Picked:
    """Holds when `decision` takes option `index`."""

    decision: Decision
    index: int

    def holds(self, choose: Chooser) -> bool:
        return choose(self.decision) == self.index

    def describe(self) -> dict[str, object]:
        return {'labels': [self.decision.label], 'index': self.index}


class Never:
    """Guards what was built and then left out of every candidate."""

    def holds(self, choose: Chooser) -> bool:
        return False

    def describe(self) -> dict[str, object]:
        return {'labels': [], 'formula': 'False'}


Branch: TypeAlias = tuple[str, Guard | None, object]
"""A part of something: its attribute name (`''` if it has none), the condition for its use, and the part itself."""


class Branching:
    """Something undecided, whose parts are used only under conditions."""

    def _branches(self) -> Iterable[Branch]:
        """Each of its parts. A `Decision` is a part too."""
        raise NotImplementedError
