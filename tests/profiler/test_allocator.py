import random

import pytest

from benchmarks.allocator_traces import DATA, replay
from retiarii_py.profiler.cuda.allocator import CachingAllocator, OutOfMemory
from retiarii_py.profiler.cuda.replay import Loop
from retiarii_py.profiler.recording.log import Log, MemoryKind
from tests.profiler.models import MiB


@pytest.mark.skipif(not DATA.is_dir(), reason='the allocator traces are not beside the checkout')
def test_real_traces_replay_block_for_block():
    peaks = {path.name: replay(path)[1:] for path in DATA.glob('*.json.gz')}
    assert peaks['lm_train_200_mixed.json.gz'] == (984657920, 1205862400)
    assert peaks['warm_xl_train_128_bf16.json.gz'] == (68630923776, 74134323200)


@pytest.mark.parametrize(
    ('nbytes', 'allocated', 'reserved'),
    [
        (1, 512, 2 * MiB),
        (MiB, MiB, 2 * MiB),
        (MiB + 1, MiB + 512, 20 * MiB),
        (10 * MiB - 512, 10 * MiB - 512, 20 * MiB),
        (10 * MiB, 10 * MiB, 10 * MiB),
        (11 * MiB - 512, 11 * MiB - 512, 12 * MiB),
        (11 * MiB, 12 * MiB, 12 * MiB),  # a rest of exactly 1 MiB is not split off
    ],
)
def test_sizes(nbytes, allocated, reserved):
    allocator = CachingAllocator()
    allocator.malloc(nbytes)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_pools_and_streams_share_nothing():
    allocator = CachingAllocator()
    allocator.free(allocator.malloc(30 * MiB))
    allocator.malloc(512)
    allocator.malloc(30 * MiB, stream=1)
    assert allocator.reserved == 62 * MiB


def test_the_cap_releases_free_segments():
    allocator = CachingAllocator(cap=50 * MiB)
    allocator.free(allocator.malloc(30 * MiB))
    allocator.free(allocator.malloc(512, stream=1))
    allocator.malloc(50 * MiB)
    assert allocator.reserved == allocator.peak_reserved == 50 * MiB


def test_a_small_block_pins_its_segment():
    allocator = CachingAllocator(cap=50 * MiB)
    allocator.free(allocator.malloc(30 * MiB))
    allocator.malloc(2 * MiB)
    with pytest.raises(OutOfMemory):
        allocator.malloc(40 * MiB)


@pytest.mark.parametrize('optional', [True, False])
def test_only_a_workspace_may_be_refused(optional):
    log = Log()
    log.allocate(20 * MiB, MemoryKind.WEIGHTS, '')
    log.free(log.allocate(40 * MiB, MemoryKind.TEMPORARIES, '', optional))
    assert Loop(log).replay(2).peak_reserved == 60 * MiB
    if optional:
        assert Loop(log).replay(2, cap=30 * MiB).peak_reserved == 20 * MiB
    else:
        with pytest.raises(OutOfMemory):
            Loop(log).replay(2, cap=30 * MiB)


@pytest.mark.parametrize('seed', range(5))
def test_blocks_tile_their_segments_and_merge_again(seed):
    draw, allocator, live = random.Random(seed), CachingAllocator(), []
    for _ in range(1000):
        if live and draw.random() < 0.45:
            allocator.free(live.pop(draw.randrange(len(live))))
        else:
            live.append(allocator.malloc(int(2 ** draw.uniform(0, 26)), stream=draw.randrange(2)))
    assert allocator.allocated == sum(block.size for block in live)
    assert all(sum(block.size for block in segment.blocks()) == segment.size for segment in allocator.segments)
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved, allocator.segments) == (0, 0, [])
