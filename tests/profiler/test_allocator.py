import itertools
import random

import pytest
import torch

from benchmarks.allocator_traces import DATA, replay
from retiarii_py.profiler import profile
from retiarii_py.profiler.cuda.allocator import CachingAllocator, ExpandableAllocator, OutOfMemory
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


def test_expandable_segments_grow_by_pages_and_unmap_their_gaps():
    allocator = ExpandableAllocator(cap=100 * MiB)
    first, second, _ = (allocator.malloc(30 * MiB) for _ in range(3))
    assert (allocator.allocated, allocator.reserved) == (90 * MiB, 100 * MiB)
    allocator.free(first)
    allocator.free(second)
    assert allocator.malloc(55 * MiB).address == 0  # separate segments could not have been joined
    with pytest.raises(OutOfMemory):
        allocator.malloc(20 * MiB)


def test_expandable_segments_stay_consistent_under_random_use():
    rng = random.Random(0)
    allocator = ExpandableAllocator()
    live = []
    for _ in range(2000):
        if live and rng.random() < 0.48:
            allocator.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(allocator.malloc(rng.randint(MiB + 1, 90 * MiB)))
        if rng.random() < 0.1:
            allocator.empty_cache()
            pages = {
                page
                for b in live
                for page in range(b.address // (20 * MiB), (b.address + b.size - 1) // (20 * MiB) + 1)
            }
            assert allocator.reserved == len(pages) * 20 * MiB
            spans = sorted((block.address, block.address + block.size) for block in live)
            assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
            assert allocator.allocated == sum(block.size for block in live)


def test_the_environment_turns_expandable_segments_on(monkeypatch):
    monkeypatch.setenv('PYTORCH_CUDA_ALLOC_CONF', 'garbage_collection_threshold:0.6,expandable_segments:True')
    result = profile(torch.nn.Linear(3000, 3000, bias=False, device='meta'), torch.empty(1, 3000))
    assert result.peak_reserved % (20 * MiB) == 2 * MiB  # large pages, and one small one
