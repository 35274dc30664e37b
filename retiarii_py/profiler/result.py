"""The outcome of profiling: the figures, and where they come from."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ..units import format_bytes, format_count, format_seconds, parse_bytes
from .cuda.allocator import OutOfMemory
from .cuda.gpus import Gpu
from .cuda.replay import Loop
from .recording.log import MemoryKind, Operator, Phase, Storage
from .timing.model import TimeModel, Timing, time_model

SLACK = 'allocator slack'
_COLUMNS = {
    'params': format_count,
    'flops': format_count,
    'weights': format_bytes,
    'activations': format_bytes,
    'at_peak': format_bytes,
}
_PHASE_NAMES = {phase: str(phase) for phase in Phase}
_DEEPEST_TABLE = 6
_SCREEN_ROWS = 40


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """`rows` as indented lines, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ['  '.join(['', row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def ancestor(module: str, depth: int | None) -> str:
    """The path of `module` down to `depth`."""
    return module if depth is None else '.'.join(module.split('.')[:depth])


def _bytes_by_kind(storages: Iterable[Storage]) -> dict[str, int]:
    sizes = dict.fromkeys(map(str, MemoryKind), 0)
    for storage in storages:
        sizes[storage.kind] += storage.nbytes
    return sizes


def _highest_of_each_span(levels: list[int], spans: int) -> list[int]:
    """Cut `levels` into at most `spans` stretches, and give the index of the highest level in each."""
    stride = max(1, math.ceil(len(levels) / max(1, spans)))
    return [levels.index(max(levels[start : start + stride]), start) for start in range(0, len(levels), stride)]


class Profile:
    """What a step costs once the optimizer's state exists. Printing it explains the peak and the time.

    `profile` makes one, from the `loop` that it recorded for `gpu` and a `title` to print.

    Attributes:
        peak_allocated: Bytes, as `torch.cuda.max_memory_allocated` would report.
        peak_reserved: Bytes, as `torch.cuda.max_memory_reserved` would report with no cap on the allocator.
        params: Parameters, frozen ones included and tied ones counted once.
        flops: Of the forward pass, 2 per multiply-add.
        step_flops: Of the whole step: forward, loss, backward, and what checkpointing computes again.
        notes: Each assumption or estimate that this model made necessary.
    """

    _gpu: Gpu | None = None  # one that was pickled before times were predicted has none

    def __init__(
        self, loop: Loop, params: dict[str, int], title: str, notes: Sequence[str], gpu: Gpu | None = None
    ) -> None:
        self._gpu = gpu
        self._loop = loop
        self._params = params
        self._title = title
        self._replay = loop.replay(steps=2)
        self.peak_allocated = max(self._replay.allocated, default=0)
        self.peak_reserved = self._replay.peak_reserved
        self.params = sum(params.values())
        self.flops = sum(op.flops for op in loop.log.operators if op.phase is Phase.FORWARD)
        self.step_flops = sum(op.flops for op in loop.log.operators if op.phase is not Phase.OPTIMIZER)
        self.notes = tuple(notes)

    def fits(self, limit: int | float | str) -> bool:
        """Whether the step runs with the allocator capped at `limit` (bytes, or a size such as '8GiB').

        At the cap the allocator releases its cache and cuDNN picks leaner algorithms, so a step can fit below
        `peak_reserved`. The CUDA context, about 0.5 GB, is outside the cap.
        """
        cap = parse_bytes(limit)
        if cap >= self.peak_reserved:
            return True
        try:
            self._loop.replay(steps=3, cap=cap)  # each release of the cache rearranges the blocks, so one step more
        except OutOfMemory:
            return False
        return True

    def _step_operators(self) -> list[Operator]:
        """The operators whose time is that of a step."""
        return self._loop.operators()

    def _time_model(self) -> TimeModel:
        if self._gpu is None:
            raise ValueError('this profile was made without times, by an earlier version: profile the model again')
        return time_model(self._gpu)

    @cached_property
    def timing(self) -> Timing:
        """The step's operators, each with its time."""
        return self._time_model().time(self._step_operators())

    @property
    def step_time(self) -> float:
        """The predicted seconds of a step, until its last kernel ends. Loading data is not part of it."""
        return round(self.timing.total, 15)  # so that equal times do not differ by the order of their sums

    @property
    def step_time_range(self) -> tuple[float, float]:
        """The seconds between which `step_time` is likely to be. It is wider the less was measured on this GPU."""
        spread = self._time_model().spread(self.timing)
        return self.step_time / spread, self.step_time * spread

    @property
    def time_by_phase(self) -> dict[Phase, float]:
        """The seconds of each phase that the step has. They add up to `step_time`."""
        return self.timing.by_phase()

    @property
    def time_by_bound(self) -> dict[str, float]:
        """The seconds in which the GPU waits for 'compute', for 'memory' and for the 'host' to launch a kernel."""
        return dict(self.timing.by_bound)

    @property
    def time_notes(self) -> tuple[str, ...]:
        """What makes the times less certain, such as a GPU that was never timed."""
        return tuple(self._time_model().caveats(self.timing)) if self._gpu else ()

    def time_by_module(self, depth: int | None = None) -> dict[str, float]:
        """Each module's seconds, forward and backward, in the rows of `by_module`. '' has the optimizer's too."""
        rows: dict[str, float] = defaultdict(float)
        for op, seconds in zip(self.timing.operators, self.timing.seconds, strict=True):
            if seconds:
                rows[ancestor(op.module, depth)] += seconds
        return dict(rows)

    @cached_property
    def _peak(self) -> tuple[Operator, set[Storage]]:
        """The operator at the peak, and what is live there."""
        live = self._loop.resident()  # the walk updates it, and stops at the peak
        moments = zip(self._replay.allocated, self._loop.walk(live), strict=True)
        position = next((position for level, (position, *_) in moments if level == self.peak_allocated), 0)
        return self._loop.log.operator_at(position), live

    @property
    def breakdown(self) -> dict[str, int]:
        """Bytes by kind when allocated memory peaks. With the allocator's slack they add up to `peak_reserved`."""
        _, live = self._peak
        sizes = _bytes_by_kind(live)
        return {**sizes, SLACK: self.peak_reserved - sum(sizes.values())}

    def by_module(self, depth: int | None = None) -> dict[str, dict[str, int]]:
        """Each module's `params`, forward `flops`, and bytes of `weights`, `activations` and all it has `at_peak`.

        Modules below `depth` count toward their ancestor; '' is the model itself with the loss. Rows do not overlap.
        """
        rows: dict[str, Counter[str]] = defaultdict(Counter)

        def row(module: str) -> Counter[str]:
            return rows[ancestor(module, depth)]

        for op in self._loop.log.operators:
            if op.phase is Phase.FORWARD:
                row(op.module)['flops'] += op.flops
        for module, count in self._params.items():
            row(module)['params'] += count
        for storage in self._loop.log.storages:
            if storage.kind in (MemoryKind.WEIGHTS, MemoryKind.ACTIVATIONS):
                row(storage.module)[storage.kind] += storage.nbytes
        for storage in self._peak[1]:
            row(storage.module)['at_peak'] += storage.nbytes
        return {module: {name: sums[name] for name in _COLUMNS} for module, sums in rows.items() if sums.total()}

    def timeline(self, points: int = 300) -> list[dict[str, Any]]:
        """Memory over one step as JSON data, thinned to at most `points` points that include the peak.

        Each has `position` (0 to 1), `phase`, `operator`, `module`, the allocator's `allocated` and `reserved`
        bytes, and `kinds`: the bytes of each kind, which fall short of `allocated` by the allocator's rounding.
        """
        levels = self._replay.allocated
        moments = _highest_of_each_span(levels, points)
        skipped = self._loop.skipped
        timeline = []
        for moment, kinds in zip(moments, self._loop.bytes_by_kind(moments), strict=True):
            op = self._loop.log.operator_at(moment if moment < skipped.start else moment + len(skipped))
            point = {
                'position': moment / max(1, len(levels) - 1),
                'phase': _PHASE_NAMES[op.phase],
                'operator': op.name,
                'module': op.module,
                'allocated': levels[moment],
                'reserved': self._replay.reserved[moment],
                'kinds': kinds,
            }
            timeline.append(point)
        return timeline

    def summary(self, depth: int | None = None) -> str:
        """The figures, the peak, the time, and a table by module: to `depth`, or as deep as fits a screen."""
        sections = [self._figures_section(), self._peak_section(), self._time_section(), self._modules_section(depth)]
        if notes := (*self.notes, *self.time_notes):
            sections.append([f'Approximate: {note}.' for note in notes])
        return '\n\n'.join('\n'.join(lines) for lines in sections if lines)

    def _figures_section(self) -> list[str]:
        rows = [
            ('peak allocated', format_bytes(self.peak_allocated)),
            ('peak reserved', format_bytes(self.peak_reserved)),
            ('parameters', format_count(self.params)),
            ('forward FLOPs', format_count(self.flops)),
            ('step FLOPs', format_count(self.step_flops)),
        ]
        if self._gpu:
            rows.append(('step time', format_seconds(self.step_time)))
        return [self._title, *table_lines(rows)]

    def _peak_section(self) -> list[str]:
        op, _ = self._peak
        where = f'{op.name} in {op.module}' if op.module else op.name
        total = max(1, self.peak_reserved)
        rows = [(kind, format_bytes(size), f'{size / total:.0%}') for kind, size in self.breakdown.items()]
        return [f'Live at the peak ({op.phase}, {where})', *table_lines(rows)]

    def _time_section(self) -> list[str]:
        if not self._gpu:
            return []
        if not self.step_time:
            return ['Time: no kernel runs']
        low, high = map(format_seconds, self.step_time_range)
        bounds = self.time_by_bound
        bound = max(bounds, key=bounds.__getitem__)
        parts = [*self.time_by_phase.items(), *((f'waiting for {name}', time) for name, time in bounds.items())]
        lines = table_lines([(str(name), format_seconds(time), f'{time / self.step_time:.0%}') for name, time in parts])
        lines.insert(len(lines) - len(bounds), f'Bound by {"the host" if bound == "host" else bound}')
        return [f'Time (likely {low} to {high})', *lines]

    def _modules_section(self, depth: int | None) -> list[str]:
        if depth is None:
            depths = range(_DEEPEST_TABLE, 1, -1)
            depth = next((each for each in depths if self._count_rows(each) <= _SCREEN_ROWS), 1)
        rows = [['module', 'params', 'FLOPs', 'weights', 'activations', 'at peak', 'time']]
        modules = self.by_module(depth)
        times = self.time_by_module(depth) if self._gpu else {}
        for module in {**modules, **times}:
            figures = modules.get(module, dict.fromkeys(_COLUMNS, 0))
            cells = [show(figures[name]) for name, show in _COLUMNS.items()]
            rows.append([module or '(top level)', *cells, format_seconds(times.get(module, 0))])
        return ['By module', *table_lines(rows if self._gpu else [row[:-1] for row in rows])]

    def _count_rows(self, depth: int) -> int:
        return len({*self.by_module(depth), *(self.time_by_module(depth) if self._gpu else ())})

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        peaks = f'peak_allocated={self.peak_allocated}, peak_reserved={self.peak_reserved}'
        return f'Profile({peaks}, params={self.params}, flops={self.flops})'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())
