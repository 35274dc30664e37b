"""Trials in a Slurm job, and with several ranks."""

import json
import signal
import subprocess
import sys

import pytest

pl = pytest.importorskip('pytorch_lightning')

from pytorch_lightning.plugins.environments import SLURMEnvironment  # noqa: E402

from retiarii_py.evaluator import Lightning, LightningModule, Trainer  # noqa: E402
from tests.lightning.parts import loaders, module_of, run_trial  # noqa: E402

JOB = {
    'SLURM_JOB_ID': '4242',
    'SLURM_JOB_NAME': 'search',
    'SLURM_NTASKS': '4',
    'SLURM_NTASKS_PER_NODE': '2',
    'SLURM_NNODES': '2',
    'SLURM_PROCID': '3',
    'SLURM_LOCALID': '1',
    'SLURM_NODEID': '1',
    'SLURM_NODELIST': 'localhost',
    'NODE_RANK': '1',
    'MASTER_PORT': '29511',
}


@pytest.mark.parametrize(
    'trainer',
    [Trainer, pl.Trainer, lambda **arguments: Trainer(plugins=SLURMEnvironment(), **arguments)],
    ids=['ours', 'plain', 'plugin'],
)
def test_a_trial_is_no_task_of_the_job(tmp_path, monkeypatch, trainer):
    class Looks(module_of(LightningModule)):
        def on_train_start(self):
            self.seen = [self.global_rank, self.trainer.world_size, signal.getsignal(signal.SIGUSR1)]

    for name, value in JOB.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(pl.utilities.rank_zero_only, 'rank', 3)  # as an import in that task leaves it
    evaluator = Lightning(Looks(), trainer(max_epochs=1), **loaders())
    assert len(run_trial(evaluator, tmp_path)[1]) == 1
    assert evaluator.module.seen == [0, 1, signal.getsignal(signal.SIGUSR1)]
    assert list(tmp_path.glob('lightning_logs/*/*'))


def test_several_nodes_are_refused(tmp_path):
    with pytest.raises(ValueError, match='num_nodes=2'):
        run_trial(Lightning(module_of(LightningModule)(), Trainer(num_nodes=2), **loaders()), tmp_path)


SCRIPT = """
    import json, os
    import pytorch_lightning as pl, torch
    import retiarii_py.nn as nn
    from retiarii_py import *
    from retiarii_py.evaluator import DataLoader, Lightning, Trainer

    @model_wrapper
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, nn.ValueChoice([3], label='width'))

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def on_train_batch_end(self, *args):
            self.layer.bias.data[0] = self.current_epoch

        def validation_step(self, batch, index):
            self.log('val_acc', batch.mean() * {1: 0.5, 3: 1}.get(self.current_epoch, 0.25))
            self.log('rows', float(len(batch)), reduce_fx='sum')
            self.log('port', float(os.environ['MASTER_PORT']))
            if self.global_rank == 0:
                self.log('only_here', 7.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = DataLoader(torch.tensor([[1.0], [0.0]] * 4), batch_size=2)  # rank 0 gets every 1, and rank 1 every 0
    best = pl.callbacks.ModelCheckpoint(monitor='val_acc', mode='max')
    trainer = Trainer(max_epochs=5, check_val_every_n_epoch=2, accelerator='cpu', devices=2, callbacks=best)
    evaluator = Lightning(None, trainer, data, data)
    exp = RetiariiExperiment(Module(), evaluator, strategy=strategy.GridSearch())
    exp.run(RetiariiExeConfig('local'))
    [trial] = exp.trials
    assert trial.status == 'succeeded', trial.error
    [model] = exp.export_top_models(formatter='instance')
    print(json.dumps([trial.metrics, trial.intermediate_metrics, model.layer.bias[0].item()]))
"""


def test_two_ranks_in_a_job_give_the_metric_of_all_the_data(scripts):
    # Lightning's rendezvous listens on every interface, so this runs where loopback is the only one.
    isolated = ['unshare', '--map-root-user', '--net', 'sh', '-c', 'ip link set lo up && exec "$@"', 'sh']
    if subprocess.run(['env', *isolated, 'true'], capture_output=True).returncode:
        pytest.skip('needs unshare, ip and the right to make a network namespace')
    output = subprocess.run(
        [*isolated, sys.executable, scripts.write(SCRIPT)],
        cwd=scripts.directory,
        env={**scripts.environment, **JOB, 'GLOO_SOCKET_IFNAME': 'lo'},
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stderr
    metrics, curve, epoch_of_weights = json.loads(output.stdout.splitlines()[-1])
    assert metrics.pop('port') not in (int(JOB['MASTER_PORT']), 15000 + 4242)
    assert metrics == {'default': 0.5, 'val_acc': 0.5, 'rows': 8, 'only_here': 7}
    assert curve == [0.25, 0.5, 0.125]
    assert epoch_of_weights == 3
