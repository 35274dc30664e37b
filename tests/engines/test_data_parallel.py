"""Trials that start their own ranks, from scripts without a main guard. The ranks use gloo on the CPU."""

import json
import subprocess
import sys

import pytest

from retiarii_py import WorkerError
from retiarii_py.engines.workers.worker import refuse_search_on_import

SPACE = """
    import json, tempfile
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    import retiarii_py.nn as nn
    from retiarii_py import *

    @model_wrapper
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, nn.ValueChoice([3], label='width'))

        def forward(self, x):
            return self.layer(x)

    def search(evaluator, **settings):
        exp = RetiariiExperiment(Net(), evaluator, strategy=strategy.GridSearch())
        exp.run(RetiariiExeConfig('local', keep_weights=None, **settings))
        print(json.dumps([
            [t.sample['how'], t.status, t.metric, t.intermediate_metrics, (t.directory / 'weights.pt').exists()]
            for t in exp.trials
        ]))
"""

FUNCTIONAL = """
    def train_rank(rank, model_cls, meeting, sign):
        dist.init_process_group('gloo', init_method=f'file://{meeting}/ranks', rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(model_cls())
        model(torch.full((1, 4), rank + 1.0)).sum().backward()
        gradient = model.module.layer.weight.grad.mean()  # 1 on one rank and 2 on the other, before they average
        report_intermediate_result(sign * gradient)
        dist.barrier()
        save_weights(model)
        report_final_result(10 * gradient + rank)
        dist.destroy_process_group()

    def train(model_cls, how):
        method, _, sign = how.partition(' ')
        with tempfile.TemporaryDirectory() as meeting:
            mp.start_processes(train_rank, (model_cls, meeting, int(sign or 1)), nprocs=2, start_method=method)

    class StopNegative(strategy.StoppingRule):
        def should_stop(self, trial_id, step, score):
            return score < 0

    how = nn.ValueChoice(['spawn', 'fork', 'fork -1'], label='how')
    search(FunctionalEvaluator(train, how=how), early_stopping=StopNegative())
"""

LIGHTNING = """
    import pytorch_lightning as pl
    from retiarii_py.evaluator import DataLoader, Lightning, Trainer

    class Module(pl.LightningModule):
        def training_step(self, batch, index):
            return self.model(batch).sum()

        def validation_step(self, batch, index):
            self.log('val_ranks', self.global_rank + 1.0, sync_dist=True, reduce_fx='sum')

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    how = nn.ValueChoice(['auto', 'ddp_spawn'], label='how')
    data = DataLoader(torch.ones(8, 4), batch_size=2)
    search(Lightning(Module(), Trainer(max_epochs=2, accelerator='cpu', devices=2, strategy=how), data, data))
"""


def results(output):
    return {how: rest for how, *rest in json.loads(output.splitlines()[-1])}


@pytest.mark.skipif(sys.platform != 'linux', reason='names the loopback interface')
def test_a_function_spawns_or_forks_its_ranks(scripts):
    scripts.environment['GLOO_SOCKET_IFNAME'] = 'lo'
    assert results(output := scripts.run(SPACE + FUNCTIONAL)) == {
        'spawn': ['succeeded', 15, [1.5], True],
        'fork': ['succeeded', 15, [1.5], True],
        'fork -1': ['pruned', -1.5, [-1.5], False],
    }, output


def test_lightning_starts_its_ranks(scripts):
    pytest.importorskip('pytorch_lightning')
    # Lightning's rendezvous listens on every interface, so this runs where loopback is the only one.
    isolated = ['unshare', '--map-root-user', '--net', 'sh', '-c', 'ip link set lo up && exec "$@"', 'sh']
    if subprocess.run(['env', *isolated, 'true'], capture_output=True).returncode:
        pytest.skip('needs unshare, ip and the right to make a network namespace')
    output = subprocess.run(
        [*isolated, sys.executable, scripts.write(SPACE + LIGHTNING)],
        cwd=scripts.directory,
        env={**scripts.environment, 'GLOO_SOCKET_IFNAME': 'lo'},
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stderr
    summed = ['succeeded', 6, [6, 6], True]  # two batches on each rank, which log 1 and 2
    assert results(output.stdout) == {'auto': summed, 'ddp_spawn': summed}, output.stderr


def test_a_launcher_that_runs_the_script_again_is_told_what_to_use(monkeypatch):
    monkeypatch.setenv('RETIARII_WORKER', '1')
    monkeypatch.setenv('LOCAL_RANK', '1')
    with pytest.raises(WorkerError, match="Use strategy='ddp_spawn'"):
        refuse_search_on_import()
