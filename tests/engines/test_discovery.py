import os

import pytest
import torch

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, WorkerError, strategy
from retiarii_py.engines.gpu.cards import allowed_cards, pinned_to, visible_cards
from retiarii_py.engines.gpu.occupancy import Occupancy
from retiarii_py.engines.gpu.placement import CONTEXT_BYTES, Demand, PlacementRules
from tests.engines.parts import GiB, Net


@pytest.fixture
def four(nvml):
    nvml.cards += [nvml.Card(24, uuid=f'GPU-{name}') for name in ('aa11', 'ab22', 'cc33', 'dd44')]
    return nvml


@pytest.mark.parametrize(
    'inherited, indices',
    [
        (None, [0, 1, 2, 3]),
        ('3, 1', [3, 1]),
        ('GPU-cc33,GPU-ab', [2, 1]),
        ('0,7,1', [0]),
        ('2,GPU-a', [2]),
        ('', []),
        ('-1', []),
        ('NoDevFiles', []),
    ],
)
def test_reads_cuda_visible_devices_as_cuda_does(four, monkeypatch, inherited, indices):
    if inherited is not None:
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', inherited)
    assert [card.index for card in visible_cards()] == indices


def test_a_mig_instance_is_a_gpu_of_its_own_size(nvml, monkeypatch):
    nvml.cards += [nvml.Card(80), nvml.Card(10, uuid='MIG-ee55')]
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', 'MIG-ee55')
    [card] = visible_cards()
    assert (card.memory, pinned_to([card])['CUDA_VISIBLE_DEVICES']) == (10 * GiB, 'MIG-ee55')


def test_gpu_indices_narrow_the_visible_set(four, monkeypatch):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '2,3')
    assert [card.index for card in allowed_cards([0, 3], 1)] == [3]
    with pytest.raises(WorkerError, match=r"gpu_indices is \[0\].*CUDA_VISIBLE_DEVICES='2,3' are \[2, 3\]"):
        allowed_cards([0], 1)
    with pytest.raises(WorkerError, match=r'trial_gpu_number is 3.*only \[2, 3\]'):
        allowed_cards(None, 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine without a GPU')
def test_asking_for_a_gpu_where_there_is_none(make_config):
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(lambda model_cls: 1), strategy=strategy.Random())
    with pytest.raises(WorkerError, match=r'trial_gpu_number is 1, but no GPU was found.*trial_gpu_number = 0'):
        experiment.run(make_config('local', trial_gpu_number=1))
    assert experiment.trials == []


def test_the_ledger_tells_our_memory_from_that_of_others(nvml):
    nvml.cards.append(gpu := nvml.Card(24, used_gib=6, pids=[1]))
    ledger, ours = Occupancy(visible_cards()[0], PlacementRules()), (Demand(8 * GiB - CONTEXT_BYTES),)

    def read(used_gib, pids, running=(), idle_contexts=0):
        gpu.used_gib, gpu.pids = used_gib, pids
        device = ledger.read(running, idle_contexts, warm=False)
        return device.others / GiB, device.active

    assert read(6, [1]) == (6, True)
    assert read(7, [1, 2], ours) == (6, True)  # our trial has not reached its peak
    assert read(18, [1, 2], ours) == (10, True)  # the other program has grown
    assert read(14, [1, 2], ours) == (6, True)
    assert read(0.5, [2], idle_contexts=1) == (0, False)
    assert read(0.5, [os.getpid()]) == (0.5, False)
    assert read(12, []) == (12, True)  # a container hides the process
    gpu.lost = True
    assert read(0, []) == (24, True)
