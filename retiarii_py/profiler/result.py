"""The outcome of profiling: the figures, and where they come from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..units import format_bytes, format_count, parse_bytes
from .cuda.allocator import OutOfMemory
from .cuda.replay import Loop
from .recording.log import MemoryKind, Operator, Phase, Storage

SLACK = 'allocator slack'
_COLUMNS = ('params', 'flops', 'weights', 'activations', 'at_peak')


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ['  '.join(['', row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


class Profile:
    """What a step costs once the optimizer's state exists. Printing it explains the peak.

    Attributes:
        peak_allocated: Bytes, as `torch.cuda.max_memory_allocated` would report.
        peak_reserved: Bytes, as `torch.cuda.max_memory_reserved` would report with no cap on the allocator.
        params: Parameters, frozen ones included and tied ones counted once.
        flops: Of the forward pass, 2 per multiply-add.
        step_flops: Of the whole step: forward, loss, backward, and what checkpointing computes again.
        notes: Each assumption or estimate that this model made necessary.
    """

    def __init__(self, loop: Loop, params: dict[str, int], title: str, notes: Sequence[str]) -> None:
        self._loop, self._params, self._title = loop, params, title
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
        cap = parse_bytes(limit)  # each release of the cache rearranges the blocks, so this takes a step more
        try:
            return cap >= self.peak_reserved or bool(self._loop.replay(steps=3, cap=cap))
        except OutOfMemory:
            return False

    @cached_property
    def _peak(self) -> tuple[Operator, set[Storage]]:
        """The operator at the peak, and what is live there."""
        levels, live = self._replay.allocated, self._loop.resident()
        moments = zip(levels, self._loop.walk(live), strict=True)
        position = next((position for level, (position, *_) in moments if level == self.peak_allocated), 0)
        return self._loop.log.operator_at(position), live

    @property
    def breakdown(self) -> dict[str, int]:
        """Bytes by kind when allocated memory peaks. With the allocator's slack they add up to `peak_reserved`."""
        sizes = dict.fromkeys(map(str, MemoryKind), 0)
        for storage in self._peak[1]:
            sizes[storage.kind] += storage.nbytes
        return {**sizes, SLACK: self.peak_reserved - sum(sizes.values())}

    def by_module(self, depth: int | None = None) -> dict[str, dict[str, int]]:
        """Each module's `params`, forward `flops`, and bytes of `weights`, `activations` and all it has `at_peak`.

        Modules below `depth` count toward their ancestor; '' is the model itself with the loss. Rows do not overlap.
        """
        rows: dict[str, Counter[str]] = defaultdict(Counter)

        def row(module: str) -> Counter[str]:
            return rows['.'.join(module.split('.')[:depth])]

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
        log, levels = self._loop.log, self._replay.allocated
        stride = max(1, -(-len(levels) // max(1, points)))
        spans = (range(start, min(start + stride, len(levels))) for start in range(0, len(levels), stride))
        chosen = {max(span, key=levels.__getitem__) for span in spans}
        sizes = dict.fromkeys(map(str, MemoryKind), 0)
        live = self._loop.resident()
        for storage in live:
            sizes[storage.kind] += storage.nbytes
        result = []
        for moment, (position, storage, change) in enumerate(self._loop.walk(live)):
            sizes[storage.kind] += change
            if moment in chosen:
                op = log.operator_at(position)
                where = {'phase': op.phase.value, 'operator': op.name, 'module': op.module}
                counters = {'allocated': levels[moment], 'reserved': self._replay.reserved[moment]}
                result.append({'position': moment / max(1, len(levels) - 1), **where, **counters, 'kinds': dict(sizes)})
        return result

    def summary(self, depth: int | None = None) -> str:
        """The figures, what is live at the peak, and a table by module: to `depth`, or as deep as fits a screen."""
        if depth is None:
            depth = next((deeper for deeper in range(6, 1, -1) if len(self.by_module(deeper)) <= 40), 1)
        op, total = self._peak[0], max(1, self.peak_reserved)
        figures = [
            ('peak allocated', format_bytes(self.peak_allocated)),
            ('peak reserved', format_bytes(self.peak_reserved)),
            ('parameters', format_count(self.params)),
            ('forward FLOPs', format_count(self.flops)),
            ('step FLOPs', format_count(self.step_flops)),
        ]
        kinds = [(kind, format_bytes(size), f'{size / total:.0%}') for kind, size in self.breakdown.items()]
        modules = [('module', 'params', 'FLOPs', 'weights', 'activations', 'at peak')]
        for module, row in self.by_module(depth).items():
            cells = [(format_count if i < 2 else format_bytes)(row[name]) for i, name in enumerate(_COLUMNS)]
            modules.append((module or '(top level)', *cells))  # type: ignore[arg-type]
        where = f'{op.phase}, {op.name}' + (f' in {op.module}' if op.module else '')
        lines = [self._title, *_table(figures), '', f'Live at the peak ({where})', *_table(kinds)]
        lines += ['', 'By module', *_table(modules)]
        if self.notes:
            lines += ['', *(f'Approximate: {note}.' for note in self.notes)]
        return '\n'.join(lines)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        figures = ', '.join(f'{n}={getattr(self, n)}' for n in ('peak_allocated', 'peak_reserved', 'params', 'flops'))
        return f'Profile({figures})'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())
