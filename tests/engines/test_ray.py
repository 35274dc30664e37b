"""What only a cluster has: nodes that vanish, modules that must travel, shares of GPUs."""

import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, WorkerError, strategy
from retiarii_py.engines.base import Finished
from retiarii_py.engines.gpu.placement import CONTEXT_BYTES, Demand
from tests.engines.parts import GiB, Net, driving, is_gone, wait_until


@pytest.fixture
def engine(cluster):
    from retiarii_py.engines.ray.engine import RayEngine

    return RayEngine


@pytest.fixture
def add_node(cluster):
    """Nodes that last for one test."""
    nodes = []
    yield lambda **arguments: nodes.append(cluster.add_node(**arguments)) or nodes[-1]
    cluster.kill_nodes(*nodes)


def test_what_cannot_run_is_refused_before_any_trial(add_node, make_config):
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(lambda model_cls: 1), strategy=strategy.Random())
    with pytest.raises(WorkerError, match=r'needs 1 CPU and 1 GPU on one node.* have 0 CPU and 0 GPU\.'):
        experiment.run(make_config('ray', trial_gpu_number=1))
    add_node(num_cpus=1), add_node(num_cpus=0, num_gpus=1)
    with pytest.raises(WorkerError, match=r' have 1 CPU and 0 GPU, or 0 CPU and 1 GPU\.'):
        experiment.run(make_config('ray'))
    with socket.socket() as unused:
        unused.bind(('127.0.0.1', 0))
        closed = f'127.0.0.1:{unused.getsockname()[1]}'
        for address, message in [
            (closed, 'No Ray cluster was found at'),
            ('head', 'host:port'),
            ('local', 'only conn'),
        ]:
            config = make_config('ray')
            config.training_service.address = address
            with pytest.raises(WorkerError, match=message):
                experiment.run(config)


def test_a_killed_node_is_not_left_to_the_next_test(cluster, add_node):
    import ray

    with ray.init(cluster.address):
        cluster.kill_nodes(add_node(num_cpus=0, num_gpus=1))
        assert sum(node['Alive'] for node in ray.nodes()) == 1


def test_a_lost_node_or_worker_loses_no_result(cluster, engine, add_node, monkeypatch, tmp_path):
    monkeypatch.setattr('retiarii_py.engines.ray.engine.TOKEN_FILE', 'unseen')
    add_node(num_cpus=1), add_node(num_cpus=1)
    with driving(engine, tmp_path, concurrency=2, gpus=None) as driver:
        driver.submit(1)
        driver.submit(2)
        first, second = driver.running(1), driver.running(2)
        assert first['node_id'] != second['node_id']
        wait_until((tmp_path / '1' / 'trial.log').exists)  # files arrive while a trial runs

        (tmp_path / '1.here').unlink()
        cluster.kill_nodes(first['node_id'])
        driver.notice('Trial 1 lost its worker or its node')
        assert driver.finish(2).status == 'succeeded'
        assert driver.running(1) == second

        (tmp_path / '1.here').unlink()
        os.kill(second['pid'], signal.SIGKILL)
        third = driver.running(1)
        assert driver.finish(1).status == 'succeeded'
    assert is_gone(third['pid'])
    assert not any(isinstance(event, Finished) for event in driver.seen)


def test_gpus_are_shared_by_predicted_memory(engine, add_node, tmp_path):
    import ray

    add_node(num_cpus=3, num_gpus=1)
    with driving(engine, tmp_path, concurrency=3, gpus=1) as driver:
        assert driver.engine.largest_gpu == 24 * GiB - CONTEXT_BYTES
        driver.submit(1, gib=5.5)
        driver.submit(2, gib=11.5)
        small, large = driver.running(1), driver.running(2)
        assert (small['gpu_share'], large['gpu_share'], small['visible'], large['visible']) == (0.25, 0.5, '0', '0')
        wait_until(lambda: ray.available_resources().get('GPU') == 0.25)

        driver.finish(2)
        driver.submit(3, gib=10)
        assert driver.running(3) == large
        driver.order(1, 'overflow')
        assert 'actor with 1 CPU and 1 GPU' in driver.notice('Trial 1 is waiting')
        driver.finish(3)  # its idle actor gives way
        again = driver.running(1)
        assert again['retried_alone'] and again['gpu_share'] == 1
        assert driver.finish(1).status == 'succeeded'


def test_shares_on_mixed_gpus(cluster):
    from retiarii_py.engines.ray.cluster import Share
    from retiarii_py.engines.ray.nodes import NodeGpus, share_for

    nodes = {'t': NodeGpus('T4', 16 * GiB, 'T4'), 'a': NodeGpus('A100', 40 * GiB, 'A100')}
    assert share_for(Demand(4 * GiB - CONTEXT_BYTES), nodes, None, 1) == Share(0.25)
    assert share_for(Demand(4 * GiB - CONTEXT_BYTES), nodes, 2, 2) == Share(0.5)
    assert share_for(Demand(20 * GiB - CONTEXT_BYTES), nodes, None, 1) == Share(0.5, ('t',), ('T4',))
    assert share_for(Demand(GiB, alone=True), nodes, None, 1) == Share(1, ('t',), ('T4',))
    assert share_for(Demand(GiB, gpus=2), nodes, None, 1) == Share(2)
    assert share_for(Demand(None), nodes, 3, 3) == share_for(Demand(GiB), {}, 3, 3) == Share(0.3333)

    small = 4 * GiB - CONTEXT_BYTES
    assert share_for(Demand(small, reserved_by_kind={'A100': small}), nodes, None, 1) == Share(0.1, ('t',), ('T4',))
    nodes['b'] = NodeGpus('A100', 80 * GiB, 'A100')
    assert share_for(Demand(60 * GiB - CONTEXT_BYTES), nodes, None, 1) == Share(0.75, ('a', 't'), ('T4',))


def test_nodes_are_told_apart_by_their_gpus_and_not_by_rays_label(engine, add_node, tmp_path):
    def node(card, gib):
        return add_node(num_cpus=1, num_gpus=1, labels={'card': card, 'gib': str(gib), 'ray.io/accelerator-type': card})

    node('P4', 96)  # which torch has no kernels for
    refused = pytest.raises(WorkerError, match='No node.*no kernels for its compute capability, 6.1')
    with refused, driving(engine, tmp_path, concurrency=1, gpus=1):
        pass
    node('A100', 40)
    large = node('A100', 80)
    with driving(engine, tmp_path, concurrency=1, gpus=1) as driver:
        driver.notice('Trials stay off the GPUs')
        assert driver.engine.largest_gpu == 80 * GiB - CONTEXT_BYTES
        driver.submit(1, gib=59.5)
        trial = driver.running(1)
        assert (trial['node_id'], trial['gpu_share'], trial['gpu_kind']) == (large, 0.75, 'A100')


def test_gpus_that_a_run_does_not_use_are_mentioned(engine, add_node, monkeypatch, tmp_path):
    add_node(num_cpus=1)
    with driving(engine, tmp_path, concurrency=1, gpus=None) as driver:
        add_node(num_cpus=0, num_gpus=1)
        driver.submit(1)
        assert 'trial_gpu_number = 1' in driver.notice('GPUs have joined')
    monkeypatch.setattr('retiarii_py.engines.ray.engine._gpus_in_cluster', lambda: 0)
    monkeypatch.setattr('retiarii_py.engines.ray.engine.autoscaler_limits', lambda: {'GPU': 8})
    with driving(engine, tmp_path, concurrency=1, gpus=None) as driver:
        assert 'trial_gpu_number = 1' in driver.notice('its autoscaler could bring some')


def test_trials_run_in_the_working_directory_of_a_runtime_env(cluster, add_node, make_config, tmp_path):
    import ray

    (tmp_path / 'project').mkdir()
    (tmp_path / 'project' / 'answer.txt').write_text('42')
    add_node(num_cpus=1)
    evaluator = FunctionalEvaluator(lambda model_cls: int(Path('answer.txt').read_text()))
    experiment = RetiariiExperiment(Net(), evaluator, strategy=strategy.GridSearch())
    with ray.init(cluster.address, runtime_env={'working_dir': str(tmp_path / 'project')}):
        experiment.run(make_config('ray'))
    assert [trial.metric for trial in experiment.trials] == [42]


SCRIPT = """
    import os, subprocess, time
    import retiarii_py.nn as nn
    from retiarii_py import *
    import retiarii_py.engines.ray.engine as engine
    import helper

    @model_wrapper
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = helper.Layer(nn.ValueChoice([1, 2]))

    def train(model_cls):
        model_cls()
        child = subprocess.Popen(['sleep', '1000'], start_new_session=True)
        print(helper.__file__, os.getpid(), child.pid, 'end')
        time.sleep(1000)

    def shipped_and_then_gone(read=engine.local_modules):  # or the nodes would find it where the driver does
        modules = read()
        os.remove(helper.__file__)
        return modules

    engine.local_modules = shipped_and_then_gone
    RetiariiExperiment(Net(), FunctionalEvaluator(train), strategy=strategy.Random()).run(RetiariiExeConfig('ray'))
"""


def test_a_script_ships_its_modules_and_leaves_nothing_when_killed(cluster, add_node, scripts, tmp_path):
    add_node(num_cpus=1)
    scripts.write('import retiarii_py.nn as nn\ndef Layer(width): return nn.Linear(1, width)', 'helper.py')
    driver = scripts.start(scripts.write(SCRIPT))

    def said():
        assert driver.poll() is None, driver.stdout.read()
        return next((text for log in tmp_path.rglob('trial.log') if 'end' in (text := log.read_text())), None)

    module, worker, child, _ = wait_until(said).split()
    assert module.startswith(str(cluster.home))
    actor = psutil.Process(int(worker)).parents()[4].pid
    driver.kill()
    wait_until(lambda: all(map(is_gone, (int(worker), int(child), actor))) and not os.path.exists(module))
