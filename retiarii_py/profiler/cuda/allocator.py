"""A model of PyTorch's CUDA caching allocator, with its default settings or with expandable segments."""

from __future__ import annotations

import os
import re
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


def _blocks_from(first: MemoryBlock) -> Iterator[MemoryBlock]:
    block: MemoryBlock | None = first
    while block is not None:
        yield block
        block = block.after


@dataclass(slots=True)
class MemorySegment:
    """One `cudaMalloc`. Its first block stays the same object through every split and merge."""

    size: int
    stream: int
    small: bool
    first: MemoryBlock

    def blocks(self) -> Iterator[MemoryBlock]:
        """Its blocks in address order."""
        return _blocks_from(self.first)


class CachingAllocator:
    """Best fit over cached segments. `allocated` and `reserved` mean what they do in `torch.cuda`."""

    _smallest_large_rest = SMALL_REQUEST + GRAIN  # less than this is not split off a block of the large pool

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
        if rest >= (GRAIN if small else self._smallest_large_rest):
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


class ExpandableAllocator(CachingAllocator):
    """With `expandable_segments:True` each pool has one range of addresses, whose pages are mapped as needed.

    Only mapped memory has blocks. Two of them are neighbours only if no unmapped page lies between them.
    """

    _smallest_large_rest = GRAIN

    def __init__(self, cap: int | None = None) -> None:
        super().__init__(cap)
        self._mapped: dict[tuple[int, bool], list[MemoryBlock]] = defaultdict(list)  # each stretch's first block

    def empty_cache(self) -> None:
        """Unmap every page that is wholly free."""
        for (_, small), stretches in self._mapped.items():
            page = _page_size(small)
            for block in [block for first in stretches for block in _blocks_from(first) if block.requested is None]:
                start = round_up(block.address, page)
                end = (block.address + block.size) // page * page
                if start < end:
                    self._unmap(block, start, end, stretches)

    def _unmap(self, block: MemoryBlock, start: int, end: int, stretches: list[MemoryBlock]) -> None:
        pool = block.pool
        del pool[bisect_left(pool, (block.size, block.address))]
        self.reserved -= end - start
        following = block.after
        if rest := block.address + block.size - end:
            following = MemoryBlock(end, rest, pool, after=block.after)
            insort(pool, (rest, end, following))
            if block.after is not None:
                block.after.before = following
        if following is not None:
            following.before = None
            insort(stretches, following, key=lambda first: first.address)
        block.after = None
        block.size = start - block.address
        if block.size:
            insort(pool, (block.size, block.address, block))
        elif block.before is not None:
            block.before.after = None
        else:
            stretches.remove(block)

    def _grow(self, request: int, stream: int, small: bool) -> MemoryBlock:
        stretches = self._mapped[stream, small]
        address, size = _first_gap(stretches, request, _page_size(small))
        if self.cap is not None and self.reserved + size > self.cap:
            self.empty_cache()
            address, size = _first_gap(stretches, request, _page_size(small))
            if self.reserved + size > self.cap:
                raise OutOfMemory(f'{size} more bytes on top of {self.reserved} pass the cap of {self.cap}')
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._map(MemoryBlock(address, size, self._pools[stream, small], requested=size), stretches)

    def _map(self, block: MemoryBlock, stretches: list[MemoryBlock]) -> MemoryBlock:
        """Join new pages to the stretches that they touch. Returns the free block that has them, out of its pool."""
        for first in list(stretches):
            *_, last = _blocks_from(first)
            if last.address + last.size == block.address:
                block.before = last
            elif first.address == block.address + block.size:
                block.after = first
                stretches.remove(first)
        if block.after is not None:
            block.after.before = block
        if block.before is not None:
            block.before.after = block
        else:
            insort(stretches, block, key=lambda first: first.address)
        merged = block.before if block.before is not None and block.before.requested is None else block
        self.allocated += block.size
        self.free(block)
        del merged.pool[bisect_left(merged.pool, (merged.size, merged.address))]
        return merged


def _page_size(small: bool) -> int:
    return SMALL_SEGMENT if small else SHARED_SEGMENT


def _first_gap(stretches: list[MemoryBlock], request: int, page: int) -> tuple[int, int]:
    """The address and size of the lowest pages that hold `request`, together with the free blocks beside them."""
    address = 0
    free_before = 0
    for first in stretches:
        gap = first.address - address
        free_after = first.size if first.requested is None else 0
        if gap and free_before + gap + free_after >= request:
            return address, min(gap, round_up(request - free_before, page))
        *_, last = _blocks_from(first)
        address = last.address + last.size
        free_before = last.size if last.requested is None else 0
    return address, round_up(request - free_before, page)


def wants_expandable_segments() -> bool:
    """Whether the environment asks torch for them."""
    settings = os.environ.get('PYTORCH_CUDA_ALLOC_CONF') or os.environ.get('PYTORCH_ALLOC_CONF', '')
    return re.search(r'expandable_segments\s*:\s*True', settings) is not None


def new_allocator(expandable: bool, cap: int | None = None) -> CachingAllocator:
    """An empty allocator of either kind."""
    return ExpandableAllocator(cap) if expandable else CachingAllocator(cap)
