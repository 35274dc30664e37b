"""The history of a trial deep in a lineage, without a copy of its ancestors'."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..mutators import Mutation

_LONGEST_LIST = 500


def continued(inherited: Sequence[Mutation], own: list[Mutation]) -> Sequence[Mutation]:
    """`inherited` and then `own`: a list while that is short, since lists for a whole lineage grow with its square."""
    if len(inherited) + len(own) <= _LONGEST_LIST or not inherited:
        return [*inherited, *own]
    return _SharedHistory(inherited, own)


class _SharedHistory(Sequence[Mutation]):
    """Reads like a list. It refers to the parent's history, and so reading its end costs only that much."""

    def __init__(self, inherited: Sequence[Mutation], own: list[Mutation]) -> None:
        self._inherited = inherited
        self._own = own
        self._length = len(inherited) + len(own)

    def __len__(self) -> int:
        return self._length

    def _from(self, start: int) -> list[Mutation]:
        parts: list[Sequence[Mutation]] = []
        history: Sequence[Mutation] = self
        while isinstance(history, _SharedHistory) and len(history) > start:
            parts.append(history._own[max(0, start - len(history._inherited)) :])
            history = history._inherited
        if len(history) > start:
            parts.append(history[start:])
        return [mutation for part in reversed(parts) for mutation in part]

    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        if isinstance(places, int):
            return self._from(places)[0]
        first = min(places, default=self._length)
        tail = self._from(first)
        return [tail[place - first] for place in places]

    def __iter__(self) -> Iterator[Mutation]:
        return iter(self._from(0))

    def __reversed__(self) -> Iterator[Mutation]:
        return reversed(self._from(0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | _SharedHistory) and list(self) == list(other)

    def __add__(self, other: Sequence[Mutation]) -> list[Mutation]:
        return [*self, *other]

    def __reduce__(self) -> tuple[type, tuple[list[Mutation]]]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self))
