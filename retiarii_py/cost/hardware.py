"""The kinds of GPU that a run's trials may get. A candidate's memory differs between them, as their kernels do."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..trial import Cost, TrialDetails
from .verdict import Verdict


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

    def combined(self, admitting: Mapping[GpuKind, Verdict]) -> Verdict:
        """One verdict from those of the kinds that admit a candidate. Until it starts, its cost is the largest."""
        largest = max(admitting.values(), key=lambda verdict: verdict.values['peak_reserved'])
        if len({kind.name for kind in self.kinds}) == 1:
            return largest
        costs = {kind.name: dataclasses.asdict(verdict.cost) for kind, verdict in admitting.items() if verdict.cost}
        return largest.with_details({'costs_by_gpu': costs})


def costs_by_gpu(details: TrialDetails) -> dict[str, Cost]:
    """A trial's cost on each kind of GPU that it may run on. Empty if its run has only one kind."""
    return {name: Cost(**fields) for name, fields in details.get('costs_by_gpu', {}).items()}
