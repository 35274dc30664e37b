"""Searches in worker processes, written the ways that users write them."""

import ctypes
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from retiarii_py import RetiariiExperiment, current_trial, strategy
from tests.conftest import ROOT
from tests.experiment.parts import Sized, is_running, search, size_of, statuses


def test_a_script_without_a_main_guard(scripts, tmp_path):
    (tmp_path / 'lib').mkdir()
    scripts.write('def offset(): return 100', 'lib/sibling.py')
    output = scripts.run("""
        import functools, sys, torch
        sys.path.insert(0, 'lib')
        import sibling
        import retiarii_py.nn as nn
        from retiarii_py import *

        print('the script runs')

        @model_wrapper
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(1, nn.ValueChoice([1, 2, 3]))

        @functools.cache
        def data():
            print('loading')
            return torch.arange(4.0)

        def make(scale):
            def train(model_cls, reduce):
                torch.save(model := model_cls(), current_trial().directory / 'whole.pt')
                assert model.layer.out_features < 3, 'too wide'
                total = reduce(torch.utils.data.DataLoader(data(), num_workers=2))
                return sibling.offset() + scale * model.layer.out_features + total
            return train

        evaluator = FunctionalEvaluator(make(10), reduce=lambda batches: sum(batches))
        experiment = RetiariiExperiment(Net(), evaluator, strategy=strategy.GridSearch())
        experiment.run(RetiariiExeConfig('local', reuse_workers=True))
        print([trial.metric for trial in experiment.trials])
    """)
    assert output.count('the script runs') == 1 and '[116.0, 126.0, None]' in output
    assert 'script.py' in output and "assert model.layer.out_features < 3, 'too wide'" in output
    assert sum(log.read_text().count('loading') for log in tmp_path.rglob('trial.log')) == 1


def test_a_script_that_its_workers_import_is_told_to_add_a_guard(scripts):
    scripts.write('def train(model_cls):\n    import script\n    return 1', 'training.py')
    output = scripts.run("""
        from retiarii_py import RetiariiExeConfig
        from tests.experiment.parts import search
        from training import train

        search(train).run(RetiariiExeConfig('local', max_trial_number=1))
    """)
    assert "if __name__ == '__main__'" in output


def test_a_notebook(tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip('nbformat'), pytest.importorskip('nbclient')
    cells = [
        'import retiarii_py.nn as nn\nfrom retiarii_py import *',
        '@model_wrapper\nclass Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n'
        '        self.size = nn.ValueChoice([0, 4])',
        'def train(model_cls):\n    return 1 / model_cls().size',
        'experiment = RetiariiExperiment(Net(), FunctionalEvaluator(train), strategy=strategy.GridSearch())\n'
        'experiment.run()',
    ]
    monkeypatch.setenv('PYTHONPATH', str(ROOT))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=200, startup_timeout=200)
    failed, succeeded = RetiariiExperiment.load(next((tmp_path / 'retiarii-runs').iterdir())).trials
    assert 'return 1 / model_cls().size' in failed.error and succeeded.metric == 0.25


def test_workers_can_be_reused_and_two_searches_run_at_once(make_config):
    def run(_):
        (experiment := search(lambda model_cls: os.getpid())).run(make_config('local', reuse_workers=True))
        return {int(trial.metric) for trial in experiment.trials}

    with ThreadPoolExecutor(2) as pool:
        (first,), (second,) = pool.map(run, range(2))
    assert first != second and not is_running(first) and not is_running(second)


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_a_shared_process_has_its_switches_put_back(make_config, platform):
    def train(model_cls, seen):
        state = seen, torch.get_default_dtype(), torch.is_grad_enabled(), os.getcwd(), os.environ.get('LEFT_OVER')
        assert state == ([], torch.float32, True, directory, None)
        assert not torch.are_deterministic_algorithms_enabled() and torch.empty(1).device.type == 'cpu'
        drawn = torch.rand(())
        seen.append(1)
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device('meta')
        torch.set_grad_enabled(False)
        torch.use_deterministic_algorithms(True)
        os.chdir(current_trial().directory)
        os.environ['LEFT_OVER'] = '1'
        return drawn

    directory = os.getcwd()
    (experiment := search(train, seen=[])).run(make_config(platform, max_trial_number=3, reuse_workers=True))
    assert statuses(experiment) == ['succeeded'] * 3 and len({trial.metric for trial in experiment.trials}) == 3


def test_a_worker_that_crashes_hangs_or_runs_out_of_memory_is_replaced(make_config):
    def train(model_cls):
        child = subprocess.Popen(['sleep', '1000'])
        (current_trial().directory / 'pids').write_text(f'{os.getpid()} {child.pid}')
        size = size_of(model_cls)
        if size == 1:
            ctypes.string_at(0)
        elif size == 2:
            time.sleep(1000)
        elif size == 3:
            torch.empty(2**60, dtype=torch.uint8)
        earlier = [(current_trial().directory.parent / str(id) / 'pids').read_text() for id in (1, 2, 3)]
        return sum(is_running(int(pid)) for pid in ' '.join(earlier).split())

    (experiment := search(train)).run(make_config('local', max_trial_number=4, max_trial_duration='3s'))
    crashed, hung, starved, last = experiment.trials
    assert statuses(experiment) == ['failed'] * 3 + ['succeeded'] and last.metric == 0
    assert 'SIGSEGV' in crashed.error and 'in train' in crashed.error
    assert 'max_trial_duration' in hung.error and 'allocate' in starved.error


def test_a_large_argument_is_packed_once(make_config):
    class Data:
        packed = 0

        def __init__(self):
            self.values = torch.ones(100_000_000, dtype=torch.uint8)

        def __getstate__(self):
            Data.packed += 1
            return vars(self)

    experiment = search(lambda model_cls, data: len(data.values), Sized([1, 2]), data=Data())
    experiment.run(make_config('local'))
    assert [trial.metric for trial in experiment.trials] == [1e8, 1e8] and Data.packed == 1


def test_inline_and_local_give_the_same_run(make_config):
    def results(platform):
        experiment = search(lambda model_cls: model_cls().layer.weight.sum(), searcher=strategy.Random(seed=3))
        experiment.run(make_config(platform))
        return [(trial.sample, trial.metric) for trial in experiment.trials]

    assert results('inline') == results('local')
