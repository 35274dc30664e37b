"""Real workers on fake GPUs."""

import torch

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, strategy
from retiarii_py.engines.gpu.placement import CONTEXT_BYTES
from retiarii_py.engines.local import LocalEngine
from retiarii_py.profiler import MemoryProfiler
from tests.engines.parts import GiB, Net, driving, is_gone


def test_trials_are_packed_and_one_that_overflows_runs_again_alone(nvml, monkeypatch, tmp_path):
    nvml.cards += [nvml.Card(80), nvml.Card(24, uuid='GPU-b0b')]
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', 'GPU-b0b')
    with driving(LocalEngine, tmp_path, concurrency=3, gpus=1) as driver:
        assert driver.engine.largest_gpu == 24 * GiB - CONTEXT_BYTES
        for id in (1, 2, 3):
            driver.submit(id, gib=10)
        first, second = driver.running(1), driver.running(2)
        assert (first['gpus'], first['visible'], second['visible']) == ([1], 'GPU-b0b', 'GPU-b0b')
        assert 'room for its 10.50 GiB' in driver.notice('Trial 3 is waiting')

        driver.order(1, 'overflow')
        driver.notice('Trial 1 ran out of memory on a shared GPU')
        assert is_gone(first['pid']) and driver.waits(1) and driver.waits(3)
        assert driver.finish(2).status == 'succeeded'
        again = driver.running(1)
        assert again['retried_alone'] and again['pid'] == second['pid'] and driver.waits(3)
        assert 'CUDA out of memory' in driver.finish(1, 'overflow').error

        driver.running(3)  # it has no company, so a retry would change nothing
        assert driver.finish(3, 'overflow').status == 'failed'


def test_a_trial_waits_for_other_programs_and_says_so(nvml, tmp_path):
    nvml.cards += [nvml.Card(24), nvml.Card(24, used_gib=20, pids=[1]), nvml.Card(24, used_gib=18, pids=[1])]
    with driving(LocalEngine, tmp_path, concurrency=1, gpus=1, gpu_indices=[1, 2]) as driver:
        driver.submit(1, gib=10)
        assert driver.notice('waiting') == (
            'Trial 1 is waiting for other programs to leave 10.50 GiB free on a GPU: '
            'GPU 1 has 4.00 GiB of 24.00 GiB free, GPU 2 has 6.00 GiB of 24.00 GiB free.'
        )
        nvml.cards[1].used_gib = 12
        assert driver.running(1)['visible'] == '1'


def test_several_gpus_are_whole_and_active_ones_are_left_alone(nvml, tmp_path):
    nvml.cards += [nvml.Card(24), nvml.Card(24, used_gib=1, pids=[1]), nvml.Card(24), nvml.Card(24)]
    with driving(LocalEngine, tmp_path, concurrency=2, gpus=2, use_active_gpu=False) as driver:
        driver.submit(1, gib=1)
        driver.submit(2, gib=1)
        first = driver.running(1)
        assert first['visible'] == '0,2' and 'takes 2 GPUs whole' in driver.notice('Trial 2')
        driver.finish(1)
        assert driver.running(2) == first


def test_without_a_request_trials_spread_and_none_waits(nvml, tmp_path):
    nvml.cards += [nvml.Card(24), nvml.Card(24)]
    with driving(LocalEngine, tmp_path, concurrency=3, gpus=None) as driver:
        for id in (1, 2, 3):
            driver.submit(id)
        assert [driver.running(id)['visible'] for id in (1, 2, 3)] == ['0', '1', '0']


def test_a_lone_trial_sees_what_the_script_sees(nvml, tmp_path):
    nvml.cards += [nvml.Card(24), nvml.Card(24)]
    with driving(LocalEngine, tmp_path, concurrency=1, gpus=None) as driver:
        driver.submit(1)
        assert driver.running(1)['visible'] == 'unset'


def test_the_largest_gpu_is_the_memory_limit(nvml, make_config):
    nvml.cards += [nvml.Card(1), nvml.Card(4)]
    space = Net(widths=(2**18, 2**22))
    experiment = RetiariiExperiment(space, FunctionalEvaluator(lambda model_cls: 1), strategy=strategy.GridSearch())
    experiment.run(make_config('local', trial_gpu_number=1, profiler=MemoryProfiler(torch.empty(512, 4))))
    small, large = sorted(experiment.trials, key=lambda trial: trial.sample['width'])
    assert (small.status, small.details['gpus']) == ('succeeded', [1])
    assert large.status == 'rejected' and 'limit of 3.50 GiB' in large.error
