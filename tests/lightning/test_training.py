import copy
import functools
import signal

import cloudpickle
import pytest
import torch
import torch.nn.functional as F

pl = pytest.importorskip('pytorch_lightning')

from retiarii_py.errors import MetricError  # noqa: E402
from retiarii_py.evaluator import (  # noqa: E402
    Classification,
    DataLoader,
    Lightning,
    LightningModule,
    Regression,
    Trainer,
    report_final_result,
    report_intermediate_result,
)
from retiarii_py.evaluator.lightning import AccuracyWithLogits, ClassificationModule  # noqa: E402
from retiarii_py.evaluator.reporting import TrialPruned  # noqa: E402
from retiarii_py.mutators import SearchSpace  # noqa: E402
from retiarii_py.space import ValueChoice  # noqa: E402
from tests.lightning.parts import Net, loaders, module_of, network, points, run_trial  # noqa: E402

Own = module_of(LightningModule)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(directory := tmp_path_factory.mktemp('cwd'))
    return directory


def saved(directory, outputs=3):
    model = network(outputs)
    model.load_state_dict(torch.load(directory / 'weights.pt'))
    return model


def accuracy(model):
    x, y = points(50).tensors
    return (model(x).argmax(1) == y).float().mean().item()


def test_classification_reports_each_validation_and_keeps_the_weights(tmp_path, empty_working_directory, capfd):
    final, curve = run_trial(Classification(learning_rate=0.05, max_epochs=3, **loaders()), tmp_path)
    assert len(curve) == 3
    assert final == curve[-1] == pytest.approx(accuracy(saved(tmp_path)))
    assert final > 0.7
    assert list(tmp_path.glob('lightning_logs/*/*'))
    assert not list(empty_working_directory.iterdir())
    assert capfd.readouterr() == ('', '')


def test_regression_reports_the_mean_squared_error(tmp_path):
    final, _ = run_trial(Regression(max_epochs=1, **loaders(regression=True)), tmp_path, lambda: network(1))
    x, y = points(50, regression=True).tensors
    assert final == pytest.approx((saved(tmp_path, 1)(x) - y).square().mean().item())


@pytest.mark.parametrize(
    ('arguments', 'reports'),
    [({'max_epochs': 2, 'val_check_interval': 1}, 6), ({'max_epochs': 3, 'check_val_every_n_epoch': 2}, 2)],
)
def test_the_result_is_that_of_the_last_weights(tmp_path, arguments, reports):
    final, curve = run_trial(Classification(learning_rate=0.05, **arguments, **loaders()), tmp_path)
    assert len(curve) == reports
    assert final == pytest.approx(accuracy(saved(tmp_path)))


@pytest.mark.parametrize('name', ['pytorch_lightning', 'lightning.pytorch'])
@pytest.mark.parametrize('native_trainer', [False, True])
def test_a_module_and_a_trainer_of_either_package(tmp_path, empty_working_directory, name, native_trainer):
    package = pytest.importorskip(name)
    trainer = (package.Trainer if native_trainer else Trainer)(max_epochs=2)
    evaluator = Lightning(module_of(package.LightningModule)(), trainer, **loaders())
    final, curve = run_trial(cloudpickle.loads(cloudpickle.dumps(evaluator)), tmp_path)
    assert len(curve) == 2
    assert final == pytest.approx(accuracy(saved(tmp_path)))
    assert not list(empty_working_directory.iterdir())


def test_a_module_that_reports_for_itself_is_heard_once(tmp_path):
    class Speaks(Own):
        def on_validation_epoch_end(self):
            report_intermediate_result(self.current_epoch + 10)

        def teardown(self, stage):
            report_final_result(42)

    assert run_trial(Lightning(Speaks(), Trainer(max_epochs=2), **loaders()), tmp_path) == (42, [10, 11])


def test_a_subclass_for_nni_picks_its_result_and_extends_the_evaluation(tmp_path):
    class InPercent(ClassificationModule):
        def _get_validation_metrics(self):
            return 100 * super()._get_validation_metrics()

    class Marking(Lightning):
        def _execute(self, model_cls):
            (tmp_path / 'mark').touch()
            return super()._execute(model_cls)

    final, curve = run_trial(Marking(InPercent(), Trainer(max_epochs=2), **loaders()), tmp_path)
    assert len(curve) == 2 and final == curve[-1] == pytest.approx(100 * accuracy(saved(tmp_path)))
    assert (tmp_path / 'mark').exists()


@pytest.mark.parametrize(
    'criterion',
    [
        functools.partial(torch.nn.CrossEntropyLoss, label_smoothing=0.5),
        lambda: torch.nn.CrossEntropyLoss(label_smoothing=0.5),
        functools.partial(F.cross_entropy, label_smoothing=0.5),
        lambda *tensors: F.cross_entropy(*tensors, label_smoothing=0.5),
    ],
)
def test_a_criterion_is_a_loss_or_makes_one(criterion):
    pair = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    assert Classification(criterion).module.criterion(*pair) == F.cross_entropy(*pair, label_smoothing=0.5)


def test_an_unclear_metric_is_an_error_that_lists_the_names(tmp_path):
    class Two(Own):
        def validation_step(self, batch, batch_idx):
            self.log_dict({'val_a': 1.0, 'val_b': 2.0})

    with pytest.raises(MetricError, match='val_a.*val_b.*metric='):
        run_trial(Lightning(Two(), Trainer(max_epochs=1), **loaders()), tmp_path)
    assert run_trial(Lightning(Two(), Trainer(max_epochs=1), **loaders(), metric='val_b'), tmp_path)[0] == 2


def test_pruning_ends_the_training(tmp_path):
    evaluator = Classification(max_epochs=50, **loaders())
    with pytest.raises(TrialPruned):
        run_trial(evaluator, tmp_path, stop=True)
    assert evaluator.trainer.global_step == 3


def test_ctrl_c_stays_a_keyboard_interrupt(tmp_path):
    class Interrupted(Own):
        def training_step(self, batch, batch_idx):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run_trial(Lightning(Interrupted(), Trainer(max_epochs=1), **loaders()), tmp_path)
    assert signal.getsignal(signal.SIGINT) is handler


def test_choices_in_the_arguments_the_loader_and_the_trainer(tmp_path):
    evaluator = Classification(
        learning_rate=ValueChoice([0.1, 0.01], label='lr'),
        optimizer=ValueChoice([torch.optim.Adam, torch.optim.SGD], label='optimizer'),
        max_epochs=ValueChoice([1, 2], label='epochs'),
        **loaders(batch_size=ValueChoice([8, 48], label='batch')),
    )
    space = SearchSpace(Net(), cloudpickle.loads(cloudpickle.dumps(evaluator)))
    chosen = space.evaluator_for(space.walk(lambda decision: 1))
    run_trial(chosen, tmp_path)
    [optimizer] = chosen.trainer.optimizers
    assert (type(optimizer), optimizer.defaults['lr'], chosen.trainer.global_step) == (torch.optim.SGD, 0.01, 4)


def test_a_data_module(tmp_path):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            self.loaders = loaders()

        def train_dataloader(self):
            return self.loaders['train_dataloaders']

        def val_dataloader(self):
            return self.loaders['val_dataloaders']

    final, _ = run_trial(Classification(datamodule=Data(), max_epochs=1), tmp_path)
    assert final == pytest.approx(accuracy(saved(tmp_path)))


def test_without_training_data_it_only_validates(tmp_path):
    evaluator = Classification(val_dataloaders=DataLoader(points(50), batch_size=16))
    assert run_trial(evaluator, tmp_path)[0] == pytest.approx(accuracy(network()))


def test_fit_works_outside_a_search_and_more_than_once():
    evaluator = Classification(learning_rate=0.05, max_epochs=2, enable_progress_bar=False, **loaders())
    for _ in range(2):
        model = network()
        assert evaluator.fit(model) == pytest.approx(accuracy(model))
        assert accuracy(model) > accuracy(network())


def test_a_script_for_lightning_1(tmp_path):
    class Old(Own):
        def validation_step(self, batch, batch_idx):
            return len(batch[0])

        def validation_epoch_end(self, outputs):
            self.log('val_rows', float(sum(outputs)))

    trainer = Trainer(gpus=0, max_epochs=1, progress_bar_refresh_rate=0, weights_summary=None)
    evaluator = Lightning(Old(), trainer, train_dataloader=DataLoader(points()), val_dataloaders=DataLoader(points(50)))
    assert run_trial(copy.deepcopy(evaluator), tmp_path) == (50, [50])


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (lambda: Classification(max_epoch=1), "Did you mean 'max_epochs'"),
        (lambda: Classification(optimizer='adam'), 'optimizer must be a class'),
        (lambda: Lightning(Own, Trainer()), 'an instance of a LightningModule'),
        (lambda: Lightning(Own(), None), 'trainer must be'),
        (lambda: Classification().fit(network()), 'has no data'),
        (lambda: Classification(train_dataloaders=DataLoader(torch.ones(4, 4))).fit(network()), r'\(input, target\)'),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_accuracy_adds_batches_up_as_a_metric_of_torchmetrics_does():
    accuracy = AccuracyWithLogits()
    logits = torch.tensor([[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    accuracy.update(logits, torch.tensor([1, 1, -100]))
    assert accuracy(logits, torch.tensor([1, 0, 1])) == 1
    assert accuracy.compute() == pytest.approx(4 / 5)
    accuracy.reset()
    accuracy.update(logits[:1], torch.tensor([1]))
    assert accuracy.compute() == 1 and not accuracy.state_dict()
