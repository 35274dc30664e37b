import dataclasses
import random

import pytest

from retiarii_py.engines.gpu.placement import CONTEXT_BYTES, Demand, Device, PlacementRules, place

GiB = 1024**3


def needing(gib, **fields):
    """A demand of `gib`, context included."""
    return Demand(int(gib * GiB) - CONTEXT_BYTES, **fields)


def gpus(*sizes, **fields):
    return [Device(index, size * GiB, **fields) for index, size in enumerate(sizes)]


def holding(index, *sizes):
    return Device(index, 24 * GiB, running=tuple(map(needing, sizes)))


def test_packs_as_many_as_memory_and_contexts_allow():
    assert place([needing(6)] * 5, gpus(24), PlacementRules()) == [(0,)] * 4 + [()]
    assert place([Demand(6 * GiB)] * 5, gpus(24), PlacementRules()) == [(0,)] * 3 + [()] * 2


def test_spreads_before_it_stacks_and_prefers_a_warm_worker():
    assert place([needing(1)] * 4, gpus(24, 24, 24), PlacementRules()) == [(0,), (1,), (2,), (0,)]
    assert place([needing(1)], [Device(0, 24 * GiB), Device(1, 24 * GiB, warm=True)], PlacementRules()) == [(1,)]


def test_the_most_per_gpu_caps_packing():
    assert place([needing(1)] * 3, gpus(24), PlacementRules(most_per_gpu=2)) == [(0,), (0,), ()]


@pytest.mark.parametrize('sharing', [1, 2, 3, 7])
def test_unknown_costs_share_by_count(sharing):
    assert place([Demand(None)] * 8, gpus(24), PlacementRules(blind_per_gpu=sharing)).count((0,)) == sharing


def test_small_trials_pass_a_large_one_only_on_other_gpus():
    devices = [holding(0, 8), holding(1, 8, 8)]
    assert place([needing(20), needing(4), needing(4), needing(4)], devices, PlacementRules()) == [(), (1,), (1,), ()]


def test_a_large_trial_goes_to_the_gpu_that_holds_it():
    assert place([needing(30), needing(30), needing(4)], gpus(16, 40), PlacementRules()) == [(1,), (), (0,)]


def test_several_gpus_are_taken_whole():
    devices = [holding(0, 1), holding(1), holding(2), holding(3)]
    assert place([needing(1, gpus=2)] * 2, devices, PlacementRules()) == [(1, 2), ()]
    assert place([needing(1, alone=True), needing(1)], gpus(24), PlacementRules()) == [(0,), ()]


def test_a_retry_waits_for_the_roomiest_gpu():
    devices = [Device(0, 16 * GiB), holding(1, 2)]
    assert place([needing(2, alone=True), needing(2)], devices, PlacementRules()) == [(), (0,)]


def test_another_program_leaves_less_room():
    devices = gpus(24, others=16 * GiB, active=True)
    assert place([needing(10), needing(5), needing(5)], devices, PlacementRules()) == [(), (0,), ()]
    assert place([needing(1)], devices, PlacementRules(use_active=False)) == [()]


@pytest.mark.parametrize(
    'policy, starts',
    [(PlacementRules(), False), (PlacementRules(use_active=True), True), (PlacementRules(optional=True), True)],
)
def test_an_unknown_cost_on_a_nearly_full_gpu(policy, starts):
    full = Device(0, 24 * GiB, others=22 * GiB, active=True)
    assert place([Demand(None)], [full], policy) == [(0,) if starts else ()]
    assert place([Demand(None)], [full, Device(1, 24 * GiB)], policy) == [(1,)]


def test_a_display_does_not_block_a_trial_that_needs_the_whole_gpu():
    assert place([needing(24), needing(25)], gpus(24, 24, others=GiB), PlacementRules()) == [(0,), (1,)]


@pytest.mark.parametrize('seed', range(20))
def test_no_gpu_is_overfilled_and_no_trial_starves(seed):
    """An endless supply of small trials, among which some are large."""
    rng = random.Random(seed)
    devices = gpus(*rng.choices([16, 24], k=rng.randint(1, 3)), 24)
    policy = PlacementRules(most_per_gpu=rng.choice([None, 3]))
    waiting, running, longest = [], [], 0
    for now in range(600):
        while len(waiting) + len(running) < 40:
            kind = rng.random()
            demand = needing(rng.uniform(14, 24) if kind < 0.05 else rng.uniform(1, 4), alone=kind > 0.98)
            waiting.append((now, demand))
        state = [
            dataclasses.replace(device, running=tuple(demand for at, demand in running if device.index in at))
            for device in devices
        ]
        for device in state:
            assert sum(demand.reserved + CONTEXT_BYTES for demand in device.running) <= device.memory
            assert len(device.running) <= (1 if any(d.whole for d in device.running) else policy.most_per_gpu or 40)
        places = place([demand for _, demand in waiting], state, policy)
        running += [(at, demand) for (_, demand), at in zip(waiting, places, strict=True) if at]
        waiting = [entry for entry, at in zip(waiting, places, strict=True) if not at]
        longest = max(longest, now - waiting[0][0] if waiting else 0)
        running.pop(rng.randrange(len(running)))
    assert longest < 300
