"""What goes wrong on real GPU servers: old drivers, mixed and broken cards, MPS. NVML is a stand-in."""

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, WorkerError, model_wrapper, strategy
from retiarii_py.cost.hardware import GpuKind, Hardware, costs_by_gpu
from retiarii_py.cost.scorer import Scorer
from retiarii_py.engines.base import Outcome, Resources, Setup
from retiarii_py.engines.gpu import probe
from retiarii_py.engines.gpu.cards import visible_cards
from retiarii_py.engines.gpu.health import CardHealth
from retiarii_py.engines.gpu.placement import Demand, Device, PlacementRules, place
from retiarii_py.engines.gpu.selection import select_gpus
from retiarii_py.engines.local import LocalEngine
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import MemoryProfiler, profile
from tests.engines.parts import GiB, driving

START_CUDA = probe.start_cuda
T4 = {'name': 'Tesla T4', 'capability': (7, 5)}
ECC = 'CUDA error: uncorrectable ECC error encountered'


def select(gpus=None, concurrency=2):
    events = []
    selection = select_gpus(Setup(None, None, concurrency, gpus, Resources()), events.append)
    return selection, '\n'.join(event.text for event in events)


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine on which CUDA does not start')
def test_gpus_that_only_nvml_sees_are_hidden_or_refused(nvml, monkeypatch):
    monkeypatch.setattr(probe, 'start_cuda', START_CUDA)
    monkeypatch.setenv('PYTORCH_NVML_BASED_CUDA_CHECK', '1')
    nvml.cards += [nvml.Card(24), nvml.Card(24)]
    for concurrency in (1, 2):
        selection, said = select(concurrency=concurrency)
        assert (selection.cards, selection.environment) == ([], {'CUDA_VISIBLE_DEVICES': ''})
        assert said.startswith('torch cannot use GPU 0, 1: ') and said.endswith('Trials run on the CPU.')
    with pytest.raises(WorkerError, match=r'(?s)torch cannot use GPU 0, 1.*trial_gpu_number = 0'):
        select(gpus=1)


def test_old_lost_and_prohibited_cards_are_left_out(nvml):
    nvml.cards += [nvml.Card(2, capability=(6, 1)), nvml.Card(24, lost=True), nvml.Card(24, mode=2)]
    nvml.cards += [nvml.Card(24, uuid='GPU-good')]
    selection, said = select(concurrency=1)
    assert [(card.index, card.token) for card in selection.cards] == [(3, 'GPU-good')]
    assert all(words in said for words in ('capability, 6.1', 'lost it', 'Prohibited', 'Trials run on GPU 3.'))


@pytest.mark.parametrize(
    'architectures, capability, runs',
    [
        (['sm_75', 'sm_80'], (8, 9), True),
        (['sm_75', 'sm_80'], (7, 0), False),
        (['sm_90', 'sm_100a'], (12, 0), False),
        (['sm_90', 'compute_90'], (12, 0), True),
        (['gfx90a'], (9, 0), True),
    ],
)
def test_which_gpus_a_build_has_kernels_for(architectures, capability, runs):
    assert probe.has_kernels(architectures, capability) is runs


def test_a_card_that_the_profiler_does_not_know_goes_by_its_capability(nvml):
    nvml.cards += [nvml.Card(16, **T4), nvml.Card(16, name='NVIDIA Novelty', capability=(8, 6))]
    assert [card.kind for card in visible_cards()] == ['Tesla T4', 'sm_86']


def test_a_lone_trial_is_predicted_for_the_card_that_cuda_puts_first(nvml, monkeypatch):
    nvml.cards += [nvml.Card(16, **T4), nvml.Card(48)]
    monkeypatch.delenv('CUDA_DEVICE_ORDER', raising=False)
    assert select(concurrency=1)[0].hardware.kinds == (GpuKind('NVIDIA L40S', room=None),)
    monkeypatch.setenv('CUDA_DEVICE_ORDER', 'PCI_BUS_ID')
    assert select(concurrency=1)[0].hardware.kinds == (GpuKind('Tesla T4', room=None),)


def test_an_mps_server_is_no_other_program(nvml, monkeypatch, tmp_path):
    monkeypatch.setenv('CUDA_MPS_PIPE_DIRECTORY', str(tmp_path))
    nvml.cards.append(gpu := nvml.Card(24, mode=3, pids=[7]))

    def read():
        [card] = visible_cards()
        return card.exclusive, card.usage().processes

    assert read() == (True, 1)
    nvml.process_names[7] = '/usr/bin/nvidia-cuda-mps-server'
    assert read() == (False, 0)
    gpu.mps_clients = [8]
    assert read() == (False, 1)

    (tmp_path / 'control').touch()
    nvml.process_names.clear()  # as in a container
    gpu.mps_clients = []
    assert read() == (False, 0)
    gpu.pids = []  # the server starts with its first client
    assert read() == (False, 0)


@model_wrapper
class Attention(nn.Module):
    """A T4 has no fused kernel for bf16, so it keeps all the scores."""

    def __init__(self):
        super().__init__()
        self.heads = nn.Linear(64, nn.ValueChoice([64], label='width'))

    def forward(self, x):
        x = self.heads(x)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


INPUTS = torch.empty(8, 8, 2048, 64, device='meta')


def needs(gpu):
    return profile(Attention(), INPUTS, precision='bf16', gpu=gpu).peak_reserved


def score(*kinds, gpus_per_trial=1, **keywords):
    space = SearchSpace(Attention(), FunctionalEvaluator(lambda model_cls: 1), None)
    profiler = MemoryProfiler(INPUTS, precision='bf16', **keywords)
    return Scorer(space, profiler, hardware=Hardware(kinds, gpus_per_trial)).score({'width': 64})


def test_a_candidate_is_judged_on_each_kind():
    assert needs('L40S') < GiB < 2 * GiB < needs('T4') < 15 * GiB
    assert score(GpuKind('T4', None)).cost.peak_reserved == needs('T4')
    assert score(GpuKind('T4', None), gpu='L40S').cost.peak_reserved == needs('L40S')

    both = score(GpuKind('T4', 15 * GiB), GpuKind('L40S', GiB))
    reserved = {kind: cost.peak_reserved for kind, cost in costs_by_gpu(both.details).items()}
    assert (reserved, both.cost.peak_reserved) == ({'T4': needs('T4'), 'L40S': needs('L40S')}, needs('T4'))

    tight = GpuKind('T4', 2 * GiB), GpuKind('L40S', GiB)
    assert list(costs_by_gpu(score(*tight).details)) == ['L40S']
    assert 'over the memory limit of 2.00 GiB' in score(*tight, gpus_per_trial=2).refusal


def test_a_trial_claims_on_each_gpu_what_it_needs_there():
    devices = [Device(0, 16 * GiB, kind='T4'), Device(1, 16 * GiB, kind='L4')]
    demand = Demand(9 * GiB, reserved_by_kind={'T4': 9 * GiB, 'L4': 4 * GiB})
    assert sorted(place([demand] * 5, devices, PlacementRules())) == [(), (0,), (1,), (1,), (1,)]
    assert place([Demand(GiB, reserved_by_kind={'L4': GiB})] * 2, devices, PlacementRules()) == [(1,), (1,)]


def test_a_trial_keeps_the_cost_of_the_gpu_that_it_got(nvml, make_config):
    nvml.cards += [nvml.Card(16, used_gib=15, pids=[1], **T4), nvml.Card(8)]
    experiment = RetiariiExperiment(Attention(), FunctionalEvaluator(lambda model_cls: 1), strategy=strategy.Random())
    experiment.run(make_config('local', trial_gpu_number=1, profiler=MemoryProfiler(INPUTS, precision='bf16')))
    [trial] = experiment.trials
    assert (trial.details['gpu_kind'], trial.cost.peak_reserved) == ('NVIDIA L40S', needs('L40S'))
    assert costs_by_gpu(trial.details)['Tesla T4'].peak_reserved == needs('T4')


def test_a_broken_card_is_set_aside_and_loses_no_trial(nvml, tmp_path):
    nvml.cards += [nvml.Card(48), nvml.Card(24)]
    with driving(LocalEngine, tmp_path, concurrency=2, gpus=1) as driver:
        driver.submit(9, gib=30)
        assert driver.running(9)['gpus'] == [0]
        driver.finish(9)
        for id in (1, 2, 3):
            nvml.cards[0].used_gib = 48  # so that the trial meets the broken card first
            nvml.cards[0].pids = [1]
            driver.submit(id, gib=1)
            assert driver.running(id)['gpus'] == [1]
            driver.order(id, ECC)
            driver.notice(f'Trial {id} failed on GPU 1')
            nvml.cards[0].used_gib = 0
            nvml.cards[0].pids = []
            again = driver.running(id)
            assert (again['gpus'], again['failed_on_gpus']) == ([0], [1])
            assert driver.finish(id).status == 'succeeded'
        driver.notice('GPU 1 is set aside')
        driver.submit(4, gib=1)
        driver.submit(5, gib=1)
        assert driver.running(4)['gpus'] == driver.running(5)['gpus'] == [0]
        assert driver.finish(4, ECC).status == 'failed'  # there is no other card left to try


def test_which_failures_may_be_the_cards_fault():
    health = CardHealth([0, 1, 2])
    own = Outcome('failed', error='ValueError: no')
    broken = Outcome('failed', error=f'{ECC}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.')
    assert health.suspects([0], broken, []) and health.suspects([1], broken, [0])
    assert not health.suspects([2], broken, [0, 1])
    assert not health.suspects([0], Outcome('failed', error='CUDA error: device-side assert triggered'), [])
    for _ in range(2):
        assert not health.suspects([0], own, [])
        health.ended([0], own, [])
    assert health.suspects([0], own, [])
    for _ in range(5):  # what fails everywhere counts against no card
        health.ended([0], broken, [])
        health.ended([1], broken, [0])
    assert not health.set_aside


def test_a_trial_too_large_for_a_display_card_moves_to_a_larger_one(nvml, tmp_path):
    nvml.cards += [nvml.Card(24), nvml.Card(2)]
    with driving(LocalEngine, tmp_path, concurrency=2, gpus=1) as driver:
        driver.submit(1)
        driver.submit(2)
        assert (driver.running(1)['gpus'], driver.running(2)['gpus']) == ([0], [1])
        driver.order(2, 'overflow')
        driver.notice('Trial 2 ran out of memory on GPU 1')
        driver.finish(1)
        assert driver.running(2)['gpus'] == [0]


def test_a_search_that_uses_no_gpu_is_told_so_and_stops_waiting(nvml, tmp_path):
    nvml.cards.append(gpu := nvml.Card(24, used_gib=20, pids=[1]))
    with driving(LocalEngine, tmp_path, concurrency=2, gpus=None) as driver:
        driver.submit(1, gib=10)
        assert driver.notice('waiting').endswith('If trials need no GPU, set config.trial_gpu_number = 0.')
        gpu.used_gib = 10
        driver.running(1)
        driver.finish(1)
        driver.submit(2, gib=10)
        driver.submit(3, gib=10)
        driver.notice('No trial has used CUDA')
        assert driver.running(2)['gpus'] == driver.running(3)['gpus'] == [0]
