"""The metric's direction, the best epoch, and a module that must run its candidate."""

import copy
import random

import pytest
import torch

pl = pytest.importorskip('pytorch_lightning')

import torchmetrics  # noqa: E402
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402

from retiarii_py.errors import MetricError  # noqa: E402
from retiarii_py.evaluator import (  # noqa: E402
    Classification,
    Lightning,
    LightningModule,
    Trainer,
    report_final_result,
)
from retiarii_py.evaluator.base import goal_of  # noqa: E402
from retiarii_py.evaluator.metric_names import direction_in_name  # noqa: E402
from retiarii_py.mutators import SearchSpace  # noqa: E402
from retiarii_py.space import ValueChoice  # noqa: E402
from tests.lightning.parts import Net, loaders, module_of, network, run_trial  # noqa: E402

Own = module_of(LightningModule)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(directory := tmp_path_factory.mktemp('cwd'))
    return directory


class Logs(Own):
    def __init__(self, *names):
        super().__init__()
        self.names = names

    def validation_step(self, batch, batch_idx):
        self.log_dict(dict.fromkeys(self.names, self.model(batch[0]).mean()))


def goal(module, callbacks=(), **arguments):
    trainer = Trainer(max_epochs=ValueChoice([2, 3], label='epochs'), callbacks=list(callbacks))
    return goal_of(SearchSpace(Net(), Lightning(module, trainer, **loaders() | arguments)))


@pytest.mark.parametrize(
    ('mode', 'names'),
    [
        ('minimize', 'val_loss val/MSE valRmse top1_error val_dice_loss perplexity val_mae/dataloader_idx_0'),
        ('maximize', 'val_acc val/acc1 valAccuracy val_f1 val_mIoU val_r2'),
        (None, 'val_score default val_neg_loss val_glossary val_terror'),
    ],
)
def test_plain_names(mode, names):
    assert {name: direction_in_name(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    ('names', 'callbacks', 'expected'),
    [
        (['val_loss'], [], ('val_loss', 'minimize')),
        (['val_loss', 'val_acc'], [EarlyStopping('val_loss')], ('val_acc', 'maximize')),
        (['val_score'], [EarlyStopping('val_score', mode='min')], ('val_score', 'minimize')),
        (['val_a', 'val_b'], [ModelCheckpoint('saved', monitor='val_b', mode='max')], ('val_b', 'maximize')),
        (['val_acc'], [ModelCheckpoint(monitor='val_acc')], ('val_acc', 'maximize')),
    ],
)
def test_the_metric_and_its_direction_are_known_before_the_search(names, callbacks, expected, empty_working_directory):
    module = Logs(*names)
    assert goal(module, callbacks) == expected
    assert not list(module.children())
    assert not list(empty_working_directory.iterdir())


def test_finding_the_goal_does_not_start_cuda(monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'get_rng_state_all', lambda: started.append('generators') or [])
    monkeypatch.setattr(torch.optim.Adam, 'step', lambda *args, **kwargs: started.append('step'))
    assert goal(Own(), val_dataloaders=None) == ('train_loss', 'minimize')
    assert not started


def test_a_goal_without_validation_or_without_training():
    assert goal(Own(), val_dataloaders=None) == ('train_loss', 'minimize')
    assert goal(Logs('val_error'), train_dataloaders=None) == ('val_error', 'minimize')


def test_a_callback_of_the_module_gives_the_direction():
    class Stops(Logs):
        def configure_callbacks(self):
            return EarlyStopping('val_gap')

    assert goal(Stops('val_gap'), metric='val_gap') == ('val_gap', 'minimize')


@pytest.mark.parametrize('logged', [lambda metric: metric, lambda metric: metric.compute()])
def test_a_torchmetric_gives_the_direction(logged):
    class Measures(Own):
        def __init__(self):
            super().__init__()
            self.distance = torchmetrics.MeanAbsoluteError()

        def validation_step(self, batch, batch_idx):
            self.distance.update(self.model(batch[0]), batch[0][:, :3].clone())

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                self.log('val_gap', logged(self.distance))

    assert goal(Measures()) == ('val_gap', 'minimize')


def test_an_unknown_direction_is_warned_of():
    class Fails(Own):
        def validation_step(self, batch, batch_idx):
            raise RuntimeError('needs a GPU')

    class Speaks(Logs):
        def teardown(self, stage):
            report_final_result(self.trainer.callback_metrics['val_loss'])

    for module, message in [(Own(), 'val_score'), (Fails(), 'needs a GPU'), (Speaks('val_loss'), 'its own result')]:
        with pytest.warns(UserWarning, match=f'{message}.*optimize_mode='):
            assert goal(module).optimize_mode is None


def announce(accuracy):
    report_final_result(accuracy)


def test_a_result_that_a_helper_reports_is_not_taken_for_the_logged_loss():
    class Speaks(Logs):
        def on_fit_end(self):
            announce(0.9)

    assert goal(Speaks('val_loss')) == (None, None)


def test_shared_weights_are_not_judged_by_what_training_logs():
    space = SearchSpace(Net(), Lightning(Logs(), Trainer(max_epochs=1), **loaders()))
    assert goal_of(space) == ('train_loss', 'minimize')
    assert goal_of(space, validation_only=True) == (None, None)


def test_a_ready_made_evaluator_names_its_metric():
    assert goal_of(SearchSpace(Net(), Classification(**loaders()))) == ('val_acc', 'maximize')


class Follows(Own):
    """Logs a given curve, and marks the weights with the epoch."""

    def __init__(self, curve):
        super().__init__()
        self.curve = curve

    def on_train_batch_end(self, *args):
        self.model[0].bias.data[0] = self.current_epoch

    def validation_step(self, batch, batch_idx):
        self.log_dict({'val_gap': self.curve[self.current_epoch], 'epoch': float(self.current_epoch)})


def epoch_of_weights(directory):
    return torch.load(directory / 'weights.pt')['0.bias'][0].item()


@pytest.mark.parametrize('seed', range(4))
def test_a_monitored_metric_gives_the_best_epoch_and_its_weights(tmp_path, seed):
    curve = [float(value) for value in random.Random(seed).sample(range(50), 6)]
    mode, best_of = [('min', min), ('max', max)][seed % 2]
    callback = (
        EarlyStopping('val_gap', patience=2, mode=mode)
        if seed < 2
        else ModelCheckpoint(None, None, 'val_gap', mode=mode)
    )
    evaluator = Lightning(Follows(curve), Trainer(max_epochs=6, callbacks=[callback]), **loaders(rows=32))
    final, seen = run_trial(evaluator, tmp_path)
    assert seen == curve[: len(seen)]
    assert final == best_of(seen)
    assert epoch_of_weights(tmp_path) == curve.index(final)


def test_the_strategys_own_direction_picks_the_best_epoch(tmp_path):
    trainer = Trainer(max_epochs=3, callbacks=[EarlyStopping('val_gap')])  # whose default mode is 'min'
    evaluator = Lightning(Follows([1.0, 9.0, 5.0]), trainer, **loaders(rows=32))
    assert run_trial(evaluator, tmp_path, optimize_mode='maximize')[0] == 9
    assert epoch_of_weights(tmp_path) == 1


def test_the_last_epoch_counts_if_another_metric_is_monitored_or_the_module_reports(tmp_path):
    class Speaks(Follows):
        def on_fit_end(self):
            report_final_result(9)

    for module, monitor in [(Follows, 'epoch'), (Speaks, 'val_gap')]:
        trainer = Trainer(max_epochs=3, callbacks=[EarlyStopping(monitor)])
        assert run_trial(Lightning(module([5.0, 1.0, 9.0]), trainer, **loaders(rows=32)), tmp_path)[0] == 9
        assert epoch_of_weights(tmp_path) == 2


def test_the_best_epoch_without_validation(tmp_path):
    class Late(Follows):
        def on_train_epoch_end(self):
            self.log('gap', self.curve[self.current_epoch])

    trainer = Trainer(max_epochs=3, callbacks=[EarlyStopping('gap')])
    assert run_trial(Lightning(Late([5.0, 1.0, 9.0]), trainer, loaders()['train_dataloaders']), tmp_path) == (1, [])
    assert epoch_of_weights(tmp_path) == 1


@pytest.mark.parametrize('without', [{}, {'train_dataloaders': None}])
def test_a_module_that_never_runs_the_candidate_fails_after_one_epoch(tmp_path, without):
    class Ignores(Own):
        def set_model(self, model):
            self.unused = model
            self.model = torch.nn.Linear(4, 3)

    evaluator = Lightning(Ignores(), Trainer(max_epochs=9), **loaders() | without)
    with pytest.raises(MetricError, match=r'Ignores never ran the candidate.*Lightning\(None'):
        run_trial(evaluator, tmp_path)
    assert evaluator.trainer.global_step <= 3


class Functional(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, x):
        return torch.nn.functional.linear(x, self.inner[0].weight)


@pytest.mark.parametrize(
    'held',
    [
        Functional,
        copy.deepcopy,
        lambda model: torch.compile(model, backend='eager', fullgraph=True),
        lambda model: torch.nn.Sequential(*model),
        lambda factory: factory(),
        lambda factory: torch.nn.Sequential(factory(), torch.nn.Linear(3, 4), factory()),
    ],
)
def test_the_candidate_is_trained_however_set_model_holds_it(tmp_path, held):
    class Holds(Own):
        def set_model(self, model):
            self.model = held(model)

    run_trial(Lightning(Holds(), Trainer(max_epochs=1), **loaders()), tmp_path)
    saved = torch.load(tmp_path / 'weights.pt')
    assert saved.keys() == network().state_dict().keys()
    assert not torch.equal(saved['0.weight'], network()[0].weight)


@pytest.mark.parametrize('hook', ['set_model', 'setup', 'configure_model'])
def test_set_model_may_store_its_factory(tmp_path, hook):
    class Stores(Own):
        def set_model(self, factory):
            self.factory = factory
            self.build('set_model')

        def setup(self, stage):
            self.build('setup')

        def configure_model(self):
            self.build('configure_model')

        def build(self, now):
            if now == hook:
                self.model = self.factory()
                self.teacher = self.factory()

    # It ends between validations, so a stage of its own validates it.
    trainer = Trainer(max_steps=8, check_val_every_n_epoch=2)
    (tmp_path / 'plain').mkdir()
    expected = run_trial(Lightning(Own(), trainer, **loaders()), tmp_path / 'plain')
    evaluator = Lightning(Stores(), trainer, **loaders())
    assert run_trial(evaluator, tmp_path) == expected
    assert evaluator.module.teacher is not evaluator.module.model
    torch.testing.assert_close(torch.load(tmp_path / 'weights.pt'), evaluator.module.model.state_dict())
    with pytest.raises(TypeError):
        evaluator.module.model()


def test_an_error_of_set_model_is_its_own(tmp_path):
    class Wrong(Own):
        def set_model(self, model):
            self.model = model[7]

    with pytest.raises(IndexError):
        run_trial(Lightning(Wrong(), Trainer(max_epochs=1), **loaders()), tmp_path)
