"""A process of its own for each trial, and the accidents that must not cost a result."""

import glob
import json
import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest
import torch

from retiarii_py import current_trial
from retiarii_py._util.switches import preserved_globals
from retiarii_py.engines.local import LocalEngine
from retiarii_py.profiler import MemoryProfiler
from tests.engines.parts import driving, is_gone, wait_until
from tests.experiment.parts import Sized, search, statuses
from tests.test_without_posix import without_posix

HELPER = """
    import os, tempfile, torch, tqdm
    print('helper is imported')
    torch.set_num_threads(2)
    DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
    TABLE = torch.ones(2**22).cumsum(0).mul(2)  # large enough for OpenMP
    SCRATCH = tempfile.TemporaryDirectory()
    RECORDS = open('records', 'rb', buffering=0)
    NOTES = open('notes', 'a')
    list(tqdm.tqdm(range(3)))
"""

ORDINARY = """
    import atexit, json, logging, multiprocessing, os, threading, time, torch
    import helper
    from retiarii_py import *
    from tests.experiment.parts import Sized, search

    results = open('results', 'w')

    class Tracker:
        best = None

    def train(model_cls, data, seen):
        import lazy

        folder = current_trial().directory
        torch.backends.cudnn.deterministic = True
        batches = list(torch.utils.data.DataLoader(range(4), num_workers=1))
        multiprocessing.set_start_method('spawn', force=True)
        torch.set_num_interop_threads(1)
        logging.basicConfig(filename=folder / 'own.log')
        logging.warning('trial %d', current_trial().id)
        found = [Tracker.best, seen, data.sum().item(), lazy.VERSION, helper.RECORDS.read(1), len(batches)]
        found += [torch.get_num_threads(), helper.TABLE.sqrt().numel(), os.path.isdir(helper.SCRATCH.name)]
        print(found, file=results)
        helper.NOTES.write('x')
        atexit.register((folder / 'exited').touch)
        threading.Timer(0.1, (folder / 'saved').touch).start()

        Tracker.best = 1
        seen.append(1)
        data.zero_()
        with open('lazy.py', 'w') as source:
            source.write('VERSION = 22')
        return os.getpid()

    experiment = search(train, Sized([1, 2, 3]), data=torch.ones(2**20), seen=[])
    experiment.run()
    print(json.dumps([[trial.metric, trial.error, str(trial.directory)] for trial in experiment.trials]))
"""


def test_every_trial_of_an_ordinary_script_is_like_the_first(scripts, tmp_path):
    scripts.write(HELPER, 'helper.py')
    scripts.write('VERSION = 1', 'lazy.py')
    scripts.write('abc', 'records')
    output = scripts.run(ORDINARY)
    pids, errors, folders = zip(*json.loads(output.splitlines()[-1]), strict=True)
    assert errors == (None,) * 3 and len(set(pids)) == 3
    assert (tmp_path / 'results').read_text() == f"[None, [], {2.0**20}, 1, b'a', 4, 2, {2**22}, True]\n" * 3
    assert (tmp_path / 'notes').read_text() == 'xxx'
    for id, folder in enumerate(folders, 1):
        assert (tmp_path / folder / 'own.log').read_text() == f'WARNING:root:trial {id}\n'
        assert (tmp_path / folder / 'exited').exists() and (tmp_path / folder / 'saved').exists()
    assert next(tmp_path.rglob('workers.log')).read_text().count('helper is imported') == 1, output


def test_a_module_that_starts_threads_is_imported_for_each_trial(make_config, monkeypatch, tmp_path, capsys):
    (tmp_path / 'threaded.py').write_text(
        'from concurrent.futures import ThreadPoolExecutor\n'
        "pool = ThreadPoolExecutor(1, 'prefetch')\n"
        'pool.submit(int).result()\n'
        'def train(model_cls):\n'
        '    return pool.submit(int, 7).result(60)\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    import threaded

    experiment = search(threaded.train, Sized([1, 2]))
    experiment.run(make_config('local'))
    assert [trial.metric for trial in experiment.trials] == [7, 7]
    assert 'starts threads (prefetch_0)' in ' '.join(''.join(capsys.readouterr()).split())


def test_forks_are_placed_and_outlive_their_template(nvml, tmp_path):
    nvml.cards += [nvml.Card(24), nvml.Card(24)]
    with driving(LocalEngine, tmp_path, concurrency=2, gpus=1, reuse_workers=False) as driver:
        driver.submit(1)
        driver.submit(2)
        first, second = driver.running(1), driver.running(2)
        assert (first['visible'], second['visible']) == ('0', '1')
        template = psutil.Process(first['pid']).parents()[1]
        assert template == psutil.Process(second['pid']).parents()[1]
        template.kill()
        assert driver.finish(1).status == driver.finish(2).status == 'succeeded'
        assert is_gone(first['pid']) and is_gone(second['pid'])
        for id in (3, 4):  # the second needs a new template
            driver.submit(id)
            driver.running(id)
            assert driver.finish(id).status == 'succeeded'


def test_a_killed_guardian_fails_its_trial_and_a_killed_scorer_nothing(make_config, tmp_path):
    def linger():
        os.setsid()
        (tmp_path / 'child').write_text(str(os.getpid()))
        time.sleep(1000)

    def train(model_cls):
        if current_trial().id == 1:
            multiprocessing.get_context('fork').Process(target=linger).start()
            wait_until(lambda: (tmp_path / 'child').exists() and (tmp_path / 'child').read_text())
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)
        return wait_until(lambda: is_gone(int((tmp_path / 'child').read_text())))

    def sees_gpus(model):
        if not (tmp_path / 'killed').exists():
            (tmp_path / 'killed').touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return len(os.environ['CUDA_VISIBLE_DEVICES'])

    experiment = search(train, Sized([1, 2]))
    experiment.run(make_config('local', profiler=MemoryProfiler(torch.empty(1, 2)), measures={'gpus': sees_gpus}))
    assert statuses(experiment) == ['failed', 'succeeded'] and 'SIGKILL' in experiment.trials[0].error
    assert [trial.measures for trial in experiment.trials] == [{'gpus': 0}] * 2


@pytest.mark.skipif(sys.platform != 'linux', reason='it looks into /dev/shm')
def test_the_sharing_strategy_travels_and_leaves_no_shared_memory(make_config):
    def train(model_cls):
        batch = torch.ones(9).share_memory_()
        (current_trial().directory / 'files').write_text(str(len(glob.glob(f'/dev/shm/torch_{os.getpid()}_*'))))
        torch.kept_until_the_end = batch
        return os.getpid()

    with preserved_globals():
        torch.multiprocessing.set_sharing_strategy('file_system')
        (experiment := search(train, Sized([1]))).run(make_config('local'))
    [trial] = experiment.trials
    assert (trial.directory / 'files').read_text() == '1'
    assert not glob.glob(f'/dev/shm/torch_{trial.metric:.0f}_*')


def test_a_suspended_driver_times_no_trial_out(scripts):
    output = scripts.run("""
        import os, signal, time
        from retiarii_py import *
        from tests.experiment.parts import Sized, search

        def train(model_cls, driver):
            os.kill(driver, signal.SIGSTOP)
            report_intermediate_result(1)
            report_intermediate_result(2)
            time.sleep(4)
            os.kill(driver, signal.SIGCONT)
            return 3

        experiment = search(train, Sized([1]), driver=os.getpid())
        experiment.run(RetiariiExeConfig('local', max_trial_duration='3s'))
        print([(trial.metric, trial.intermediate_metrics) for trial in experiment.trials])
    """)
    assert '[(3.0, [1.0, 2.0])]' in output


def test_without_posix_inline_runs_and_local_says_what_to_do(scripts):
    source = """
        from retiarii_py import RetiariiExeConfig, WorkerError
        from tests.experiment.parts import Sized, search

        os.WNOHANG = 1  # `subprocess` knows that this is not Windows
        experiment = search(space=Sized([7]))
        experiment.run(RetiariiExeConfig('inline', max_trial_duration='1h'))
        print('result', experiment.trials[0].metric)
        try:
            search().run(RetiariiExeConfig('local'))
        except WorkerError as error:
            print(error)
    """
    output = scripts.run(without_posix(source, libraries='torch, psutil, rich.progress'))
    assert 'result 7.0' in output and "run with RetiariiExeConfig('inline')" in output
