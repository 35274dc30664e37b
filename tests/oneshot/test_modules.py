"""Other people's Lightning modules in a one-shot search."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip('pytorch_lightning')

import retiarii_py.nn as nn
from retiarii_py import RetiariiExperiment, strategy
from retiarii_py.evaluator import Lightning, LightningModule, Trainer
from retiarii_py.oneshot import InheritedWeights, Supernet
from tests.oneshot.spaces import loaders, space_of


def layers():
    width = nn.ValueChoice([2, 4], label='width')
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))


def experiment_of(module, method, **settings):
    evaluator = Lightning(module, Trainer(max_epochs=1, logger=False, **settings), **loaders((4,)))
    return RetiariiExperiment(
        space_of(layers), evaluator, strategy=getattr(strategy, method)(seed=0, optimize_mode='maximize')
    )


class Plain(LightningModule):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Meter:
    def __init__(self):
        self.losses = []


class Hooked(Plain):
    """Each step needs what the hooks before it make."""

    def on_train_start(self):
        self.scale, self.meter = 2.0, Meter()

    def on_train_epoch_start(self):
        self.losses = []

    def on_train_batch_start(self, batch, batch_idx):
        self.shift = 0.0

    def training_step(self, batch, batch_idx):
        self.last = self.scale * super().training_step(batch, batch_idx) + self.shift
        self.losses.append(self.last.detach())
        self.meter.losses.append(self.last.detach())
        return self.last

    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append((self.model(batch[0]).argmax(1) == batch[1]).float().mean())
        self.log('val_acc', self.outputs[-1])


@pytest.mark.parametrize(('method', 'sanity'), [('DARTS', 2), ('ENAS', 0)])
def test_steps_come_after_their_hooks_and_leave_no_meta_tensor(make_config, capfd, method, sanity):
    module = Hooked()
    experiment = experiment_of(module, method, num_sanity_val_steps=sanity)
    experiment.run(make_config(flops_limit=10**9))
    assert experiment.trials[0].cost.flops
    assert not any(each.is_meta for each in [module.last, *module.losses, *module.meter.losses])
    assert not {'optimizers', 'on_train_batch_start'} & vars(module).keys()
    output = capfd.readouterr()
    assert 'Supernet: ' in output.out and not output.err


def test_a_resumed_search_with_no_epoch_left_runs_the_hooks_too(make_config):
    class Started(Hooked):
        shift = 0.0

    first, second = (experiment_of(Started(), 'DARTS') for _ in range(2))
    first.run(make_config())
    second.resume(first.directory, make_config(params_limit=1000))
    assert second.export_top_models() == first.export_top_models()


def test_inherited_weights_minimize_a_loss(make_config):
    class Validated(Plain):
        def validation_step(self, batch, batch_idx):
            self.log('val_loss', self.training_step(batch, batch_idx))

    space, evaluator = space_of(layers), Lightning(Validated(), Trainer(logger=False), **loaders((4,)))
    experiment = RetiariiExperiment(space, InheritedWeights(Supernet(space), evaluator), strategy=strategy.GridSearch())
    experiment.run(make_config('inline'))
    assert experiment.export_top_models() == [min(experiment.trials, key=lambda trial: trial.metric).sample]


def test_inherited_weights_are_recalibrated_by_a_step_that_needs_its_hooks(make_config):
    class Validated(Plain):
        def validation_step(self, batch, batch_idx):
            self.log('val_loss', Plain.training_step(self, batch, batch_idx))

    class Started(Validated, Hooked):
        def on_train_start(self):
            super().on_train_start()
            self.log('rate', self.trainer.optimizers[0].param_groups[0]['lr'])
            torch.nn.init.zeros_(next(self.train().parameters()))

    def metrics(module):
        evaluator = InheritedWeights(supernet, Lightning(module, Trainer(logger=False), **data), batches)
        experiment = RetiariiExperiment(space, evaluator, strategy=strategy.GridSearch())
        experiment.run(make_config('inline'))
        return [trial.metric for trial in experiment.trials]

    space = space_of(layers)
    supernet = Supernet(space)
    data = loaders((4,))
    batches = list(data['train_dataloaders'])
    expected = metrics(Validated())
    assert all(expected) and metrics(Started()) == pytest.approx(expected)


class Manual(Plain):
    def __init__(self, pick):
        super().__init__()
        self.automatic_optimization, self.pick = False, pick

    def on_train_start(self):
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizers(), 1)
        self.rates = [each.param_groups[0]['lr'] for each in self.optimizers()]

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.pick(self.optimizers()):
            self.clip_gradients(optimizer, 100.0)
            optimizer.step()
            optimizer.zero_grad()


def test_the_optimizers_are_a_list_and_still_the_one_of_the_weights(make_config):
    trained = []
    for pick in (lambda both: [both], lambda both: [both[0]], list):
        experiment = experiment_of(module := Manual(pick), 'DARTS')
        experiment.run(make_config())
        assert module.rates == [0.1, 0.05]
        assert module.trainer.global_step == 3
        trained.append(experiment.strategy.model.state_dict())
    torch.testing.assert_close(trained[1:], trained[:-1])


def test_the_trainer_still_saves_the_supernet_after_the_search(make_config, tmp_path):
    experiment = experiment_of(Plain(), 'DARTS')
    experiment.run(make_config())
    experiment.evaluator.trainer.save_checkpoint(tmp_path / 'after.ckpt')
    saved = torch.load(tmp_path / 'after.ckpt', weights_only=False)['state_dict']
    torch.testing.assert_close(saved, experiment.strategy.model.state_dict())
    assert not experiment.evaluator.module.state_dict()


def test_a_step_with_an_end_runs_on_the_network_that_its_trainer_has(make_config):
    class Old(Plain):
        def training_step_end(self, loss):
            return loss

    means = []
    for module in Plain(), Old():
        experiment = experiment_of(module, 'RandomOneShot')
        experiment.run(make_config())
        states = [each.state_dict() for each in experiment.export_top_models(2, formatter='instance')]
        means.append([tensor for state in states for name, tensor in state.items() if 'running_mean' in name])
        kept = experiment.evaluator.trainer.lightning_module
        assert kept.training_step((torch.ones(2, 4), torch.tensor([0, 1])), 0) > 0
    torch.testing.assert_close(*means)
