"""The kinds of GPU that a run's trials may get. A candidate's memory differs between them, as their kernels do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class GpuKind(NamedTuple):
    """GPUs that are alike."""

    name: str
    """As the profiler's `gpu` takes it."""
    room: int | None
    """The most bytes that a trial can reserve on one. `None` if the engine does not place trials."""
    cards: int = 1
    """How many of them one trial could get."""


@dataclass(frozen=True)
class Hardware:
    """What an engine tells the scorer of its GPUs."""

    kinds: tuple[GpuKind, ...]
    """The roomiest first."""
    gpus_per_trial: int = 1

    @classmethod
    def of(cls, cards: Iterable[tuple[str, int]], gpus_per_trial: int) -> Hardware:
        """From the name and the room of each card."""
        counts = Counter(sorted(cards, key=lambda card: -card[1]))
        return cls(tuple(GpuKind(name, room, count) for (name, room), count in counts.items()), gpus_per_trial)

    def suffice(self, kinds: Iterable[GpuKind]) -> bool:
        """Whether a trial gets all its GPUs if it can use only `kinds`."""
        return sum(kind.cards for kind in kinds) >= self.gpus_per_trial
