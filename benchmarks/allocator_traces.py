"""Replay allocator histories from real GPUs through the allocator model: every block must land at its real address.

    python benchmarks/allocator_traces.py [--data DIR]

Each trace is gzipped JSON with `initial_segments`, `events` and `final_segments`. The folder's README credits them.
"""

from __future__ import annotations

import argparse
import gzip
import itertools
import json
from pathlib import Path
from typing import Any

from retiarii_py.profiler.cuda.allocator import CachingAllocator, MemoryBlock, MemorySegment

DATA = Path(__file__).resolve().parents[2] / 'shared' / 'data' / 'allocator-traces'


class Mismatch(Exception):
    """The model did something that the GPU did not."""


class TracedAllocator(CachingAllocator):
    """Takes the addresses of new segments from the trace, since the driver's cannot be predicted."""

    pending: tuple[int, int, int] | None = None

    def segment_address(self, size: int, stream: int) -> int:
        pending, self.pending = self.pending, None
        if pending is None or pending[1:] != (size, stream):
            raise Mismatch(f'the model reserved {size} bytes, the GPU {pending[1] if pending else "nothing"}')
        return pending[0]

    def restore(self, segment: dict[str, Any]) -> list[MemoryBlock]:
        """Add a segment of a snapshot. Returns its live blocks."""
        small = segment['pool'] == 'small'
        pool = self._pools[segment['stream'], small]
        blocks = [MemoryBlock(address, size, pool, requested) for address, size, requested in segment['blocks']]
        for before, after in itertools.pairwise(blocks):
            before.after, after.before = after, before
        pool += [(block.size, block.address, block) for block in blocks if block.requested is None]
        pool.sort()
        live = [block for block in blocks if block.requested is not None]
        self.allocated += sum(block.size for block in live)
        self._add(MemorySegment(segment['size'], segment['stream'], small, blocks[0]))
        return live

    def snapshot(self) -> list[dict[str, Any]]:
        """The segments as a trace lists them."""
        return [
            {
                'address': segment.first.address,
                'size': segment.size,
                'stream': segment.stream,
                'pool': 'small' if segment.small else 'large',
                'blocks': [[block.address, block.size, block.requested] for block in segment.blocks()],
            }
            for segment in sorted(self.segments, key=lambda segment: segment.first.address)
        ]


def replay(path: Path) -> tuple[int, int, int]:
    """The number of events, peak allocated and peak reserved. Raises `Mismatch` at the first difference."""
    trace, allocator = json.loads(gzip.decompress(path.read_bytes())), TracedAllocator()
    live = {block.address: block for segment in trace['initial_segments'] for block in allocator.restore(segment)}
    peak = allocator.allocated
    for position, (action, address, size, stream) in enumerate(trace['events']):
        if action == 'segment_alloc':
            allocator.pending = (address, size, stream)
        elif action == 'free':
            allocator.free(live.pop(address))
        else:
            live[address] = allocator.malloc(size, stream)
            if live[address].address != address or allocator.pending:
                raise Mismatch(f'event {position}: {size} bytes went to {live[address].address:#x}, not {address:#x}')
            peak = max(peak, allocator.allocated)
    if allocator.snapshot() != trace['final_segments']:
        raise Mismatch('the final segments differ')
    return len(trace['events']), peak, allocator.peak_reserved


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--data', type=Path, default=DATA, help='the folder with the traces')
    folder = parser.parse_args().data
    paths, exact = sorted(folder.glob('*.json.gz')), 0
    if not paths:
        parser.error(f'no traces in {folder}: pass --data')
    print(f'{"trace":40}{"events":>8}{"peak allocated":>16}{"peak reserved":>16}')
    for path in paths:
        try:
            print('{:40}{:8}{:16}{:16}'.format(path.name, *replay(path)))
            exact += 1
        except Mismatch as error:
            print(f'{path.name:40}  DIFFERS: {error}')
    print(f'{exact} of {len(paths)} traces replay to the same blocks and segments')
    return 0 if exact == len(paths) else 1


if __name__ == '__main__':
    raise SystemExit(main())
