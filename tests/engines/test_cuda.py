"""Placement on real GPUs."""

import os
import tempfile

import pytest
import torch

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, current_trial, report_final_result, strategy
from retiarii_py.engines.gpu.cards import visible_cards
from retiarii_py.engines.gpu.placement import CONTEXT_BYTES
from tests.engines.parts import GiB, Net, wait_until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')


def search(config, function, trials, **arguments):
    space = Net(widths=range(1, trials + 1))
    experiment = RetiariiExperiment(space, FunctionalEvaluator(function, **arguments), strategy=strategy.GridSearch())
    experiment.run(config)
    assert [trial.status for trial in experiment.trials] == ['succeeded'] * trials
    return experiment.trials


def test_nvml_and_cuda_agree_on_the_gpus():
    sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
    assert sorted(card.memory for card in visible_cards()) == pytest.approx(sorted(sizes), rel=0.1)


def keep_a_cycle(model_cls):
    found = torch.cuda.memory_reserved()
    cycle = [torch.empty(GiB, dtype=torch.uint8, device='cuda'), model_cls().cuda()]
    cycle.append(cycle)
    cycle[1](torch.ones(2, 4, device='cuda')).sum().backward()
    return {'default': found, 'pid': os.getpid(), 'gpus': torch.cuda.device_count()}


def test_a_warm_worker_sees_one_gpu_and_gives_its_memory_back(make_config):
    config = make_config('local', trial_gpu_number=1, reuse_workers=True)
    config.training_service.gpu_indices = visible_cards()[0].index
    first, second = search(config, keep_a_cycle, 2)
    assert first.details['measured']['peak_allocated'] >= GiB
    assert (second.metric, second.metrics['pid'], second.metrics['gpus']) == (0, first.metrics['pid'], 1)


def test_what_the_script_put_on_a_gpu_reaches_the_trials_gpu(make_config):
    def train(model_cls, data, layer):
        assert data.device == layer.weight.device == torch.device('cuda', 0)
        return layer(data).numel()

    last = torch.device('cuda', torch.cuda.device_count() - 1)
    arguments = {'data': torch.ones(2**20, 4, device=last), 'layer': torch.nn.Linear(4, 1).to(last)}
    trials = search(make_config('local', trial_gpu_number=1), train, 2, **arguments)
    assert [trial.metric for trial in trials] == [2**20] * 2


def take_most(model_cls, size, meeting):
    try:
        held = torch.empty(size, dtype=torch.uint8, device='cuda')
    finally:
        (meeting / f'{current_trial().id}.tried').touch()
    wait_until(lambda: len(list(meeting.glob('*.tried'))) == 2)
    return len(held)


def test_of_two_trials_that_do_not_fit_together_one_runs_again(make_config, tmp_path):
    card = visible_cards()[0]
    config = make_config('local', trial_gpu_number=1, trial_concurrency=2)
    config.training_service.gpu_indices, config.training_service.max_trial_number_per_gpu = card.index, 2
    size = int(0.6 * (card.memory - card.usage().used - CONTEXT_BYTES))
    trials = search(config, take_most, 2, size=size, meeting=tmp_path)
    assert any('retried_alone' in trial.details for trial in trials)


def add_ranks(rank, meeting):
    torch.distributed.init_process_group('nccl', init_method=f'file://{meeting}/ranks', rank=rank, world_size=2)
    torch.distributed.all_reduce(total := torch.tensor(rank + 1.0, device=f'cuda:{rank}'))
    report_final_result(total)
    torch.distributed.destroy_process_group()


def spawn_ranks(model_cls):
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(add_ranks, (meeting,), nprocs=torch.cuda.device_count())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason='needs two CUDA GPUs')
def test_a_trial_with_two_gpus_runs_a_rank_on_each(make_config, monkeypatch):
    monkeypatch.setenv('NCCL_SOCKET_IFNAME', 'lo')
    assert [trial.metric for trial in search(make_config('local', trial_gpu_number=2), spawn_ranks, 2)] == [3, 3]
