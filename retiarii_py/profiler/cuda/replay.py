"""Turn one recorded step into a training loop, and run that through the allocator model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..recording.log import Log, MemoryKind, Operator, Storage
from .allocator import MemoryBlock, OutOfMemory, new_allocator, wants_expandable_segments

_LASTING = (MemoryKind.WEIGHTS, MemoryKind.STATE, MemoryKind.WORKSPACES)
_KIND_NAMES = [str(kind) for kind in MemoryKind]


@dataclass
class AllocatorTrace:
    """The allocator's counters at each event of a loop's last step, and the most that it ever reserved."""

    allocated: list[int]
    reserved: list[int]
    peak_reserved: int


@dataclass
class Loop:
    """A recorded step, to be repeated in the steady state.

    Weights, optimizer state and cuBLAS workspaces exist before it starts. The events at `skipped`, the update that
    created the state, are left out. `expandable` is the allocator's setting `expandable_segments`.
    """

    log: Log
    skipped: range = range(0)
    expandable: bool = field(default_factory=wants_expandable_segments)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({'expandable': False}, **state)  # the first release had no such setting

    def positions(self) -> list[int]:
        """Where the events of a step are in the log."""
        return [*range(self.skipped.start), *range(self.skipped.stop, len(self.log.events))]

    def operators(self) -> list[Operator]:
        """The operators of one step, in order."""
        return [op for op in self.log.operators if op.start not in self.skipped]

    def _lasting(self) -> list[Storage]:
        return [storage for kind in _LASTING for storage in self.log.storages if storage.kind is kind]

    def replay(self, steps: int, cap: int | None = None) -> AllocatorTrace:
        """Run `steps` steps on a fresh allocator. Raises `OutOfMemory` if they do not fit under `cap`."""
        storages = self.log.storages
        events = self.events()
        allocator = new_allocator(self.expandable, cap)
        blocks: list[MemoryBlock | None] = [None] * len(storages)
        sizes = [storage.nbytes for storage in storages]
        for storage in self._lasting():
            if storage.nbytes:
                blocks[storage.index] = allocator.malloc(storage.nbytes)
                sizes[storage.index] = 0  # so that the steps do not allocate it again
        for _ in range(steps):
            allocated = []
            reserved = []
            for event in events:
                if event < 0:
                    if (block := blocks[~event]) is not None:
                        allocator.free(block)
                        blocks[~event] = None
                elif size := sizes[event]:
                    previous = blocks[event]
                    try:
                        blocks[event] = allocator.malloc(size)
                    except OutOfMemory:
                        if not storages[event].optional:
                            raise
                    if previous is not None:  # the module kept it from the last step, and now replaces it
                        allocator.free(previous)
                allocated.append(allocator.allocated)
                reserved.append(allocator.reserved)
        return AllocatorTrace(allocated, reserved, allocator.peak_reserved)

    def resident(self) -> set[Storage]:
        """The storages that are live between steps."""
        events = set(self.events())
        candidates = events.union([storage.index for storage in self.log.storages if storage.kind in _LASTING])
        return {self.log.storages[index] for index in candidates if index >= 0 and ~index not in events}

    def events(self) -> list[int]:
        """The events of a step."""
        return self.log.events[: self.skipped.start] + self.log.events[self.skipped.stop :]

    def bytes_by_kind(self, moments: list[int]) -> Iterator[dict[str, int]]:
        """What is live after each of `moments`, which count the events of a step and must rise."""
        storages = self.log.storages
        events = self.events()
        sizes = dict.fromkeys(MemoryKind, 0)
        changes = [0] * len(storages)  # what each storage's allocation adds, and its release takes away
        resident = self.resident()
        for storage in resident:
            sizes[storage.kind] += storage.nbytes
        done = 0
        for moment in moments:
            for event in events[done : moment + 1]:
                if event < 0:
                    sizes[storages[~event].kind] -= changes[~event]
                elif (storage := storages[event]) not in resident:
                    sizes[storage.kind] += storage.nbytes
                    changes[event] = storage.nbytes
            done = moment + 1
            yield dict(zip(_KIND_NAMES, sizes.values(), strict=True))

    def walk(self, live: set[Storage]) -> Iterator[tuple[int, Storage, int]]:
        """Apply a step to `live`, yielding each event's position, its storage and the change in bytes."""
        for position in self.positions():
            event = self.log.events[position]
            storage = self.log.storages[event if event >= 0 else ~event]
            change = 0
            if event >= 0 and storage not in live:
                live.add(storage)
                change = storage.nbytes
            elif event < 0 and storage in live:
                live.remove(storage)
                change = -storage.nbytes
            yield position, storage, change
