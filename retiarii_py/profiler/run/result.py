"""The log of a whole run, and the figures that follow from it."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...units import format_bytes
from ..cuda.allocator import MemoryBlock, OutOfMemory, new_allocator
from ..cuda.gpus import Gpu
from ..cuda.replay import AllocatorTrace, Loop
from ..recording.log import Log, MemoryKind, Operator, Phase, Storage
from ..result import Profile, ancestor, table_lines
from ..step import MemoryProfiler

Part = Literal['setup', 'training', 'validation']
_HOLDERS_SHOWN = 8


class Holder(NamedTuple):
    """Memory of one `kind` that one `line` of the user's allocated, and that is live at the peak."""

    line: str
    kind: str
    nbytes: int


@dataclass
class RunLog(Log):
    """A log that also knows where in the run each event happened.

    Attributes:
        parts: From which position in `events` on the run is in which part.
        lines: The same for the user's line.
        cache_releases: The positions before which `empty_cache` was called.
        companions: For a storage that the loop keeps, the one that stands for those of the batches left out.
    """

    parts: list[tuple[int, Part]] = field(default_factory=lambda: [(0, 'setup')])
    lines: list[tuple[int, str]] = field(default_factory=lambda: [(0, '')])
    cache_releases: set[int] = field(default_factory=set)
    companions: dict[Storage, Storage] = field(default_factory=dict)

    def free(self, storage: Storage) -> None:
        super().free(storage)
        if storage in self.companions:
            self.free(self.companions.pop(storage))

    def truncate(self, events: int, operators: int) -> None:
        """Forget what came after the log had these lengths."""
        del self.events[events:]
        del self.operators[operators:]
        self.parts = [mark for mark in self.parts if mark[0] <= events]

    def part_at(self, position: int) -> Part:
        """The part of the run in which `events[position]` happened."""
        return self.parts[bisect_right(self.parts, position, key=lambda mark: mark[0]) - 1][1]

    def line_at(self, position: int) -> str:
        """The user's line during which `events[position]` happened."""
        return self.lines[bisect_right(self.lines, position, key=lambda mark: mark[0]) - 1][1]


class Playback:
    """Runs a log through the allocator model, also while the log still grows."""

    def __init__(self, log: RunLog, expandable: bool, cap: int | None = None) -> None:
        self.log = log
        self.expandable = expandable
        self.allocator = new_allocator(expandable, cap)
        self.allocated: list[int] = []
        self.reserved: list[int] = []
        self._blocks: dict[int, MemoryBlock] = {}

    def catch_up(self) -> None:
        """Apply the events that are new. Raises `OutOfMemory` at the cap."""
        log = self.log
        allocator = self.allocator
        for position in range(len(self.allocated), len(log.events)):
            if position in log.cache_releases:
                allocator.empty_cache()
            event = log.events[position]
            if event < 0:
                if ~event in self._blocks:
                    allocator.free(self._blocks.pop(~event))
            elif size := log.storages[event].nbytes:
                try:
                    self._blocks[event] = allocator.malloc(size)
                except OutOfMemory:
                    if not log.storages[event].optional:
                        raise
            self.allocated.append(allocator.allocated)
            self.reserved.append(allocator.reserved)


@dataclass
class RecordedRun(Loop):
    """A run from its start, which is played once and not repeated. `step` is one training step's operators."""

    log: RunLog
    step: list[Operator] = field(default_factory=list)

    def operators(self) -> list[Operator]:
        return self.step

    def replay(self, steps: int, cap: int | None = None) -> AllocatorTrace:
        playback = Playback(self.log, self.expandable, cap)
        playback.catch_up()
        return AllocatorTrace(playback.allocated, playback.reserved, playback.allocator.peak_reserved)

    def resident(self) -> set[Storage]:
        return set()


class RunProfile(Profile):
    """The `Profile` of a whole run, as `profile_run` returns it. Memory is over all of the run that was followed.

    `params` counts the models that learn. `flops` is that of the forward passes before one backward pass, while
    `step_flops` and the time are those from one update to the next, accumulation included.

    Args:
        run: What was recorded.
        params: The number of parameters of each module.
        title: To print.
        notes: The assumptions made.
        gpu: The one that the run saw.
        last_pass: The operators that led to the last backward pass.

    Attributes:
        peak_part: Where allocated memory peaks: 'setup', 'training' or 'validation'.
        peak_line: The user's line at that moment, as `file:line` with its text.
        peak_by_part: The most allocated bytes in each part that the run had.
        step_profiler: In a search, one with the inputs and the precision that the run gave the candidate.
    """

    def __init__(
        self,
        run: RecordedRun,
        params: dict[str, int],
        title: str,
        notes: Sequence[str],
        gpu: Gpu,
        last_pass: list[Operator],
    ) -> None:
        super().__init__(run, params, title, notes, gpu=gpu)
        self.step_profiler: MemoryProfiler | None = None
        self._log = run.log
        self._forward = [op for op in last_pass if op.phase is Phase.FORWARD]
        self.flops = sum(op.flops for op in self._forward)
        self.step_flops = sum(op.flops for op in run.step if op.phase is not Phase.OPTIMIZER)
        levels = self._replay.allocated
        position = levels.index(self.peak_allocated)
        self.peak_part = run.log.part_at(position)
        self.peak_line = run.log.line_at(position)
        self.peak_by_part: dict[str, int] = {}
        ends = [*(start for start, _ in run.log.parts[1:]), len(levels)]
        for (start, part), end in zip(run.log.parts, ends, strict=True):
            if start < end:
                self.peak_by_part[part] = max(self.peak_by_part.get(part, 0), *levels[start:end])

    @property
    def holders(self) -> list[Holder]:
        """What is live at the peak, by the user's line that allocated it and by kind, largest first."""
        _, live = self._peak
        sizes = Counter[tuple[str, str]]()
        for position, event in enumerate(self._log.events):
            if event >= 0 and (storage := self._log.storages[event]) in live:
                sizes[self._log.line_at(position), str(storage.kind)] += storage.nbytes
        return [Holder(line, kind, size) for (line, kind), size in sizes.most_common() if size]

    def by_module(self, depth: int | None = None) -> dict[str, dict[str, int]]:
        """As for a step, but `weights` and `activations` are those that are live at the peak."""
        rows = super().by_module(depth)
        for row in rows.values():
            row.update(flops=0, weights=0, activations=0)

        def row_of(module: str) -> dict[str, int]:
            return rows[ancestor(module, depth)]

        for op in self._forward:
            if op.flops:
                row_of(op.module)['flops'] += op.flops
        for storage in self._peak[1]:
            if storage.nbytes and storage.kind in (MemoryKind.WEIGHTS, MemoryKind.ACTIVATIONS):
                row_of(storage.module)[storage.kind] += storage.nbytes
        return {module: row for module, row in rows.items() if any(row.values())}

    def timeline(self, points: int = 300) -> list[dict[str, Any]]:
        """As for a step, but over the run. Each point also has its `part` and the user's `line`."""
        timeline = super().timeline(points)
        for point in timeline:
            position = round(point['position'] * (len(self._log.events) - 1))
            point.update(part=self._log.part_at(position), line=self._log.line_at(position))
        return timeline

    def _peak_section(self) -> list[str]:
        parts = [(part, format_bytes(size)) for part, size in self.peak_by_part.items()]
        holders = self.holders[:_HOLDERS_SHOWN]
        rows = table_lines([(holder.kind, format_bytes(holder.nbytes)) for holder in holders])
        return [
            f'The peak is in {self.peak_part}, at {self.peak_line}',
            *table_lines(parts),
            '',
            *super()._peak_section(),
            '',
            'Allocated by',
            *(f'{row}  {holder.line}' for row, holder in zip(rows, holders, strict=True)),
        ]
