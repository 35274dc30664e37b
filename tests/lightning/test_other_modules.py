"""Modules in other people's habits: one that is its own space, and hooks of Lightning 1.x."""

import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

pl = pytest.importorskip('pytorch_lightning')

import yaml  # noqa: E402
from pytorch_lightning.loggers import CSVLogger  # noqa: E402

import retiarii_py.nn as nn  # noqa: E402
from retiarii_py import RetiariiExperiment, model_wrapper, strategy  # noqa: E402
from retiarii_py.evaluator import Classification, Lightning, LightningModule, Trainer  # noqa: E402
from retiarii_py.evaluator.lightning import ClassificationModule  # noqa: E402
from tests.lightning.parts import loaders, module_of, network, points, run_trial  # noqa: E402

Own = module_of(LightningModule)


@model_wrapper
class Whole(pl.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        width = nn.ValueChoice([4, 64], label='width')
        activation = nn.ValueChoice([torch.nn.functional.relu], label='activation')
        self.activation = activation
        self.model = nn.Linear(4, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.activation(self.model(x)))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log('val_loss', self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


@pytest.fixture
def searched(make_config, tmp_path):
    trainer = Trainer(max_epochs=2, enable_checkpointing=True, logger=CSVLogger(tmp_path / 'logs'))
    evaluator = Lightning(None, trainer, **loaders())
    experiment = RetiariiExperiment(Whole(lr=0.05), evaluator, strategy=strategy.GridSearch())
    experiment.run(make_config('inline', memory_limit='1GiB'))
    return experiment


def loss_of(model):
    return model.training_step(points(50).tensors, 0).item()


def test_a_module_that_is_the_space_is_profiled_trained_exported_and_logged(searched, tmp_path):
    assert [trial.cost.params for trial in searched.trials] == [35, 515]
    [best] = searched.export_top_models(formatter='instance')
    assert type(best) is Whole
    assert loss_of(best) == pytest.approx(min(trial.metric for trial in searched.trials))
    assert loss_of(best) < 0.6

    logged = [yaml.safe_load(file.read_text()) for file in sorted(tmp_path.glob('logs/*/*/hparams.yaml'))]
    assert [(each['trial_id'], each['sample.width'], each['lr']) for each in logged] == [(1, 4, 0.05), (2, 64, 0.05)]


def test_its_checkpoints_load_as_their_candidates(searched, tmp_path):
    files = sorted(tmp_path.glob('logs/*/*/checkpoints/*.ckpt'))
    for trial, file in zip(searched.trials, files, strict=True):
        with file.open('rb') as stream:
            for source in (file, stream):
                loaded = Whole.load_from_checkpoint(source)
                assert loaded.hparams.lr == 0.05
                assert loss_of(loaded) == pytest.approx(trial.metric)


def test_without_a_module_the_space_must_be_one(tmp_path):
    with pytest.raises(TypeError, match='Sequential is not one'):
        run_trial(Lightning(None, Trainer(max_epochs=1), **loaders()), tmp_path)


def test_hooks_with_an_optimizer_index_train_as_the_plain_module_does(tmp_path):
    calls = {}

    class Old(Own):
        def training_step(self, batch, batch_idx, optimizer_idx=None):
            return super().training_step(batch, batch_idx)

        def backward(self, loss, optimizer, optimizer_idx):
            calls['backward'] = optimizer_idx
            loss.backward()

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer, which):
            calls['zero'] = which
            optimizer.zero_grad()

        def configure_gradient_clipping(self, optimizer, which, value, algorithm):
            calls['clip'] = which, value

        def on_before_optimizer_step(self, optimizer, opt_idx):
            calls['before'] = opt_idx

        def optimizer_step(self, epoch, batch_idx, optimizer, index, closure, on_tpu, using_native_amp, using_lbfgs):
            calls['step'] = index
            optimizer.step(closure=closure)

        def lr_scheduler_step(self, scheduler, optimizer_idx, metric):
            calls['schedule'] = optimizer_idx
            scheduler.step()

        def on_train_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
            calls['train'] = dataloader_idx

        def on_validation_batch_start(self, batch, batch_idx, dataloader_idx):
            calls['validate'] = dataloader_idx

    weights = []
    for module, clipping in [(Own(), None), (Old(), 0.5)]:
        run_trial(Lightning(module, Trainer(max_epochs=2, gradient_clip_val=clipping), **loaders()), tmp_path)
        weights.append(torch.load(tmp_path / 'weights.pt'))
    torch.testing.assert_close(*weights)
    assert calls == {
        **dict.fromkeys(['backward', 'zero', 'before', 'step', 'schedule', 'train', 'validate'], 0),
        'clip': (0, 0.5),
    }


def test_a_step_for_each_of_two_optimizers(tmp_path):
    class Two(Own):
        def training_step(self, batch, batch_idx, optimizer_idx):
            self.model(batch[0])
            return (optimizer_idx + 1) * (self.model[0].bias.sum() + self.model[2].bias.sum())

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(self.model[index].parameters(), 1.0) for index in (0, 2)]
            return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5)]

    run_trial(Lightning(Two(), Trainer(max_epochs=2), **loaders()), tmp_path)
    saved = torch.load(tmp_path / 'weights.pt')
    torch.testing.assert_close(saved['0.bias'], network()[0].bias - 6)
    torch.testing.assert_close(saved['2.bias'], network()[2].bias - 3 * 2 - 3 * 1)


def test_a_module_that_steps_its_own_optimizers_is_left_to_it_in_every_fit():
    class Manual(Own):
        def training_step(self, batch, batch_idx, optimizer_idx=None):
            calls.append((self.automatic_optimization, optimizer_idx))

        def training_step_end(self, output):
            pass

    calls = []
    module = Manual()
    module.automatic_optimization = False
    module.set_model(network)
    for _ in range(2):
        trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(module, loaders(rows=32)['train_dataloaders'])
    assert calls == [(False, None)] * 2


def test_the_ends_of_steps_train_as_whole_steps_do(tmp_path):
    class Old(Own):
        def training_step(self, batch, batch_idx):
            return self.model(batch[0]), batch[1]

        validation_step = training_step

        def training_step_end(self, parts):
            return nn.functional.cross_entropy(*parts)

        def validation_step_end(self, parts):
            self.log('val_score', (parts[0].argmax(1) == parts[1]).float().mean())

    evaluator = Lightning(Old(), Trainer(max_epochs=2, gpus=0, accelerator='dp'), **loaders())
    with pytest.warns(UserWarning, match='trains on one device'):
        result = run_trial(evaluator, tmp_path)
    assert result == run_trial(Lightning(Own(), Trainer(max_epochs=2), **loaders()), tmp_path)


def test_the_trainer_itself_calls_the_hooks_that_lightning_dropped(tmp_path):
    calls = []

    class Old(Own):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return len(batch[0])

        test_step = validation_step

        def validation_epoch_end(self, outputs):
            calls.append(outputs)

        test_epoch_end = validation_epoch_end

        def on_epoch_start(self):
            calls.append('start')

    class OldCallback(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx):
            calls.append(dataloader_idx)

        def on_epoch_end(self, trainer, module):
            calls.append('end')

    def trainer_for(epochs, **arguments):
        quiet = {'logger': False, 'checkpoint_callback': False, 'progress_bar_refresh_rate': 0}
        return Trainer(max_epochs=epochs, callbacks=[OldCallback()], num_sanity_val_steps=0, **quiet, **arguments)

    module = Old()
    module.set_model(network)
    train, valid = loaders(rows=32).values()
    trainer = trainer_for(1)
    trainer.fit(module, train_dataloader=train, val_dataloaders=[valid, train])
    trainer.test(module, test_dataloaders=valid, verbose=False)
    assert calls == ['start', 0, 'start', [[32, 18], [32]], 'end', 'end', 'start', [32, 18], 'end']

    trainer.save_checkpoint(tmp_path / 'last.ckpt')
    calls.clear()
    trainer_for(2, resume_from_checkpoint=tmp_path / 'last.ckpt').fit(module, train)
    assert calls.count(0) == 1


def test_a_step_end_is_called_though_another_stage_uses_it(tmp_path):
    class Old(Own):
        def validation_step(self, batch, batch_idx):
            return 7.0

        def validation_step_end(self, output):
            super().validation_step_end(output)
            self.log('val_score', output, batch_size=1)

        def test_step_end(self, output):
            return self.validation_step_end(output)

    assert run_trial(Lightning(Old(), Trainer(max_epochs=1), **loaders()), tmp_path)[0] == 7


class Counting(Own):
    ends = 0

    def on_epoch_end(self):
        self.ends += 1


class WithAlias(Counting):
    on_train_epoch_end = Counting.on_epoch_end


class WithDecorator(Counting):
    @torch.no_grad()
    def on_train_epoch_end(self):
        self.on_epoch_end()


class WithComprehension(Counting):
    def on_train_epoch_end(self):
        self.ended = [each.on_epoch_end() for each in (self,)]


class CallsTheModule(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.on_epoch_end()


class ForKeras(pl.Callback):
    def on_epoch_end(self, epoch):
        raise AssertionError


class CallsItsBase(pl.Callback):
    def on_epoch_end(self, trainer, module):
        super().on_epoch_end(trainer, module)


@pytest.mark.parametrize(
    ('module_class', 'callbacks'),
    [
        (WithAlias, []),
        (WithDecorator, []),
        (WithComprehension, []),
        (Counting, [CallsTheModule()]),
        (Counting, [ForKeras(), CallsItsBase()]),
    ],
)
def test_the_end_of_an_epoch_comes_once(tmp_path, module_class, callbacks):
    module = module_class()
    trainer = Trainer(max_epochs=2, callbacks=callbacks)
    run_trial(Lightning(module, trainer, loaders()['train_dataloaders']), tmp_path)
    assert module.ends == 2


def test_settings_that_are_assigned_to_the_trainer_hold_in_a_trial(tmp_path):
    evaluator = Classification(max_epochs=1, **loaders())
    evaluator.trainer.limit_train_batches = 2
    evaluator.trainer.fit_loop.max_epochs = 3
    evaluator = pickle.loads(pickle.dumps(evaluator))
    run_trial(evaluator, tmp_path)
    assert evaluator.trainer.global_step == 6


@pytest.mark.parametrize('is_set_up', [False, True])
def test_an_assigned_logger_logs_the_trial(tmp_path, is_set_up):
    evaluator = Classification(max_epochs=1, default_root_dir=tmp_path, **loaders())
    if is_set_up:
        assert evaluator.trainer.max_epochs == 1
    evaluator.trainer.logger = CSVLogger(tmp_path, name='assigned', version=0)
    run_trial(pickle.loads(pickle.dumps(evaluator)), tmp_path)
    assert 'val_acc' in (tmp_path / 'assigned/version_0/metrics.csv').read_text()


def test_they_are_refused_where_choices_would_undo_them(make_config):
    evaluator = Classification(learning_rate=nn.ValueChoice([0.1, 0.2]), max_epochs=1, **loaders())
    experiment = RetiariiExperiment(Whole(), evaluator)
    evaluator.trainer.fit_loop.max_epochs = 3
    with pytest.raises(ValueError, match="Pass these as arguments: {'max_epochs': 3}"):
        experiment.run(make_config())


def test_an_assigned_trainer_trains_or_is_refused(make_config):
    evaluator = Classification(max_epochs=1, **loaders())
    evaluator.trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    for _ in range(2):
        evaluator.fit(torch.nn.Linear(4, 3))
        assert evaluator.trainer.current_epoch == 2

    evaluator = Classification(learning_rate=nn.ValueChoice([0.1, 0.01]), **loaders())
    evaluator.trainer = Trainer(max_epochs=2)
    with pytest.raises(ValueError, match='without the trainer that was assigned later'):
        RetiariiExperiment(Whole(), evaluator).run(make_config())


def test_only_a_script_for_nni_reads_the_onnx_file_as_a_path(tmp_path, monkeypatch):
    given = [False, True, str(tmp_path)]
    modules = [ClassificationModule(export_onnx=each) for each in given]
    monkeypatch.delitem(sys.modules, 'nni.retiarii', raising=False)
    assert [module.export_onnx for module in modules] == given
    monkeypatch.setitem(sys.modules, 'nni.retiarii', ModuleType('nni.retiarii'))
    assert [module.export_onnx for module in modules] == [None, Path('model.onnx'), tmp_path]


def test_lazy_layers_have_their_shapes_when_the_candidate_is_exported(tmp_path, monkeypatch):
    exported = []
    monkeypatch.setattr(torch.onnx, 'export', lambda model, inputs, path: exported.append((model.in_features, path)))
    run_trial(Classification(export_onnx=True, max_epochs=1, **loaders()), tmp_path, lambda: torch.nn.LazyLinear(3))
    assert exported == [(4, tmp_path / 'model.onnx')]
