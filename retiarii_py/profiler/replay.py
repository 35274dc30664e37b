"""Turn one recorded step into a training loop, and run that through the allocator model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from .allocator import Block, CachingAllocator, OutOfMemory
from .log import Kind, Log

_LASTING = (Kind.WEIGHTS, Kind.STATE, Kind.WORKSPACES)


@dataclass
class Replay:
    """The allocator's counters over a loop. `levels` has the bytes allocated at each event of its last step."""

    peak_allocated: int = 0
    peak_reserved: int = 0
    levels: list[int] = field(default_factory=list)
    reserved: list[int] = field(default_factory=list)


@dataclass
class Loop:
    """A recorded step, to be repeated.

    An optimizer's first update differs from later ones, so the log holds both: `first_update` and `later_update`
    are their positions among its events.
    """

    log: Log
    first_update: range = range(0)
    later_update: range = range(0)

    def positions(self, first: bool) -> Iterator[int]:
        """The events of the first step or a later one."""
        skipped = self.later_update if first else self.first_update
        yield from range(skipped.start)
        yield from range(skipped.stop, len(self.log.events))

    def replay(self, steps: int, cap: int | None = None) -> Replay:
        """Load the weights into a fresh allocator and run `steps` steps. Raises `OutOfMemory` under a `cap`."""
        storages, events = self.log.storages, self.log.events
        allocator = CachingAllocator(cap)
        malloc, free = allocator.malloc, allocator.free
        blocks: list[Block | None] = [None] * len(storages)
        for storage in storages:
            if storage.kind is Kind.WEIGHTS and storage.nbytes:
                blocks[storage.index] = malloc(storage.nbytes)
        result = Replay()
        for step in range(steps):
            levels, reserved = result.levels, result.reserved = [], []
            for position in self.positions(first=step == 0):
                event = events[position]
                if event < 0:
                    if (block := blocks[~event]) is not None:
                        free(block)
                        blocks[~event] = None
                elif (storage := storages[event]).nbytes:
                    previous = blocks[event]
                    if previous is None or storage.kind not in _LASTING:
                        try:
                            blocks[event] = malloc(storage.nbytes)
                        except OutOfMemory:
                            if not storage.optional:
                                raise
                        if previous is not None:  # the module kept it from the last step, and now replaces it
                            free(previous)
                levels.append(allocator.allocated)
                reserved.append(allocator.reserved)
            result.peak_allocated = max(result.peak_allocated, max(levels, default=0))
        result.peak_reserved = allocator.peak_reserved
        return result

    def changes(self) -> Iterator[tuple[int, int, int]]:
        """For a later step, `(event position, storage index, +1, -1 or 0)`, starting from `resident()`."""
        live = set(self.resident())
        for position in self.positions(first=False):
            event = self.log.events[position]
            if event >= 0:
                yield position, event, int(event not in live)
                live.add(event)
            else:
                yield position, ~event, -int(~event in live)
                live.discard(~event)

    def resident(self) -> list[int]:
        """The storages that are live between steps."""
        live = set()
        for position in self.positions(first=True):
            event = self.log.events[position]
            if event >= 0:
                live.add(event)
            else:
                live.discard(~event)
        return sorted(live)
