"""A model of PyTorch's CUDA caching allocator with its default settings."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

MiB = 1 << 20
GRAIN = 512  # every block is a multiple of this
SMALL_REQUEST = MiB  # requests up to here use the small pool
SMALL_SEGMENT = 2 * MiB
SHARED_REQUEST = 10 * MiB  # large requests below this share a segment
SHARED_SEGMENT = 20 * MiB
PAGE = 2 * MiB  # other segments are a multiple of this

# Free blocks as `(size, address, block)`, sorted, so that the first which is large enough is the best fit.
_Pool: TypeAlias = list[tuple[int, int, 'MemoryBlock']]


def round_up(amount: int, multiple: int) -> int:
    """The first multiple of `multiple` that holds `amount`."""
    return -(-amount // multiple) * multiple


def _segment_size(request: int) -> int:
    if request <= SMALL_REQUEST:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if request < SHARED_REQUEST else round_up(request, PAGE)


class OutOfMemory(Exception):
    """A request does not fit under the cap, even with the cache released."""


@dataclass(slots=True, eq=False)
class MemoryBlock:
    """A stretch of a segment, linked to its neighbours. `requested` is `None` while it is free."""

    address: int
    size: int
    pool: _Pool
    requested: int | None = None
    before: MemoryBlock | None = None
    after: MemoryBlock | None = None


@dataclass(slots=True)
class MemorySegment:
    """One `cudaMalloc`. Its first block stays the same object through every split and merge."""

    size: int
    stream: int
    small: bool
    first: MemoryBlock

    def blocks(self) -> Iterator[MemoryBlock]:
        """Its blocks in address order."""
        block: MemoryBlock | None = self.first
        while block is not None:
            yield block
            block = block.after


class CachingAllocator:
    """Best fit over cached segments. `allocated` and `reserved` mean what they do in `torch.cuda`."""

    def __init__(self, cap: int | None = None) -> None:
        self.cap = cap
        self.allocated = 0
        self.reserved = 0
        self.peak_reserved = 0
        self.segments: list[MemorySegment] = []
        self._pools: dict[tuple[int, bool], _Pool] = defaultdict(list)
        self._next_address = 0

    def malloc(self, nbytes: int, stream: int = 0) -> MemoryBlock:
        """Hand out a block for a request of at least one byte."""
        size = (nbytes + GRAIN - 1) & -GRAIN  # `round_up`, without the cost of a call
        small = size <= SMALL_REQUEST
        pool = self._pools[stream, small]
        position = bisect_left(pool, (size,))
        block = pool.pop(position)[2] if position < len(pool) else self._grow(size, stream, small)
        rest = block.size - size
        if rest > (0 if small else SMALL_REQUEST):
            tail = MemoryBlock(block.address + size, rest, pool, None, block, block.after)
            if block.after is not None:
                block.after.before = tail
            block.after = tail
            block.size = size
            insort(pool, (rest, tail.address, tail))
        block.requested = nbytes
        self.allocated += block.size
        return block

    def free(self, block: MemoryBlock) -> None:
        """Return a block to the cache, merged with its free neighbours."""
        self.allocated -= block.size
        block.requested = None
        pool = block.pool
        before = block.before
        after = block.after
        if after is not None and after.requested is None:
            del pool[bisect_left(pool, (after.size, after.address))]
            block.size += after.size
            after = after.after
        if before is not None and before.requested is None:
            del pool[bisect_left(pool, (before.size, before.address))]
            before.size += block.size
            block = before
        block.after = after
        if after is not None:
            after.before = block
        insort(pool, (block.size, block.address, block))

    def empty_cache(self) -> None:
        """Give every wholly free segment back to the driver."""
        kept = []
        for segment in self.segments:
            block = segment.first
            if block.requested is None and block.after is None:
                del block.pool[bisect_left(block.pool, (block.size, block.address))]
                self.reserved -= segment.size
            else:
                kept.append(segment)
        self.segments = kept

    def segment_address(self, size: int, stream: int) -> int:
        """Where the driver puts a new segment. Addresses only break ties between free blocks of one size."""
        self._next_address += size
        return self._next_address - size

    def _grow(self, request: int, stream: int, small: bool) -> MemoryBlock:
        size = _segment_size(request)
        if self.cap is not None and self.reserved + size > self.cap:
            self.empty_cache()
            if self.reserved + size > self.cap:
                raise OutOfMemory(f'{size} more bytes on top of {self.reserved} pass the cap of {self.cap}')
        block = MemoryBlock(self.segment_address(size, stream), size, self._pools[stream, small])
        return self._add(MemorySegment(size, stream, small, block)).first

    def _add(self, segment: MemorySegment) -> MemorySegment:
        self.segments.append(segment)
        self.reserved += segment.size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return segment
