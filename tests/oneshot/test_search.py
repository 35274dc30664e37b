import math
import signal

import pytest
import torch

pl = pytest.importorskip('pytorch_lightning')

import retiarii_py.nn as nn  # noqa: E402
from benchmarks.oneshot_planted import METHODS, parallel, recovers  # noqa: E402
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, SpaceError, StoreError, model_wrapper, strategy  # noqa: E402
from retiarii_py.errors import MetricError  # noqa: E402
from retiarii_py.evaluator import Classification, Lightning, LightningModule, Trainer, report_intermediate_result  # noqa: E402
from retiarii_py.oneshot import InheritedWeights, Supernet  # noqa: E402
from retiarii_py.store.store import Store  # noqa: E402
from tests.lightning.parts import module_of  # noqa: E402
from tests.oneshot.spaces import SPACES, Convolutions, Lazy, Wiring, loaders, space_of  # noqa: E402

Own = module_of(LightningModule)


@pytest.fixture
def search(make_config):
    def run(space, method, shape=(4,), evaluator=None, **fields):
        evaluator = evaluator or Classification(max_epochs=2, logger=False, **loaders(shape))
        method = getattr(strategy, method)(seed=0) if isinstance(method, str) else method
        experiment = RetiariiExperiment(space, evaluator, strategy=method)
        experiment.run(make_config('local', **fields))
        return experiment

    return run


def epochs_of(experiment):
    with Store(experiment.directory) as store:
        return store.attachment('oneshot')['epochs']


def accuracy(model, shape):
    x, y = loaders(shape)['val_dataloaders'].dataset.tensors
    return (model(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize('method', METHODS)
def test_a_planted_answer_is_recovered(method):
    assert recovers(method, parallel, seed=0, epochs=15)


@pytest.mark.parametrize(
    ('method', 'name'),
    [
        *(('DARTS', name) for name in SPACES),
        *(('Proxyless', name) for name in ('convolutions', 'reduction')),
        *(('ENAS', name) for name in ('wiring', 'loose ends')),
        ('GumbelDARTS', 'wiring'),
        ('RandomOneShot', 'convolutions'),
    ],
)
def test_a_search_stores_its_epochs_and_a_trained_pick(search, capfd, method, name):
    make, shape = SPACES[name]
    experiment = search(make(), getattr(strategy, method)(**{'num_candidates': 8} if 'Random' in method else {}), shape)
    [model], loaded = experiment.export_top_models(formatter='instance'), RetiariiExperiment.load(experiment.directory)
    assert accuracy(model, shape) == pytest.approx(max(trial.metric for trial in loaded.trials))
    assert all(trial.cost.params and trial.history for trial in loaded.trials)
    assert experiment.strategy.export_top_models() == experiment.export_top_models()
    epochs = epochs_of(experiment)
    assert [epoch['epoch'] for epoch in epochs] == [1, 2]
    last_chances = [chance for chances in epochs[-1]['probabilities'].values() for chance in chances]
    assert sorted(experiment.strategy.model.export_probs().values()) == sorted(last_chances)
    for label, chances in epochs[-1]['probabilities'].items():
        assert len(chances) == len(experiment.space.decisions[label].candidates)
        assert label in ('two', 'some') or math.isclose(sum(chances), 1, abs_tol=1e-4)
    if method != 'RandomOneShot':
        assert loaded.export_top_models() == [epochs[-1]['sample']]
        assert loaded.trials[0].metric == pytest.approx(epochs[-1]['metric'])
    output = capfd.readouterr()
    assert 'Supernet: ' in output.out and '[epoch 2/2]' in output.out and not output.err


def test_lazy_layers_take_the_widest_input_of_any_path(search):
    experiment = search(Lazy(), strategy.RandomOneShot(num_candidates=6), keep_weights=None)
    supernet = Supernet.load(Lazy(), experiment.directory).eval()
    assert supernet.model.head[1].weight.shape == (3, 13)
    assert all(trial.sample['parts'] for trial in experiment.trials)  # the model cannot go on with no input
    x = torch.randn(5, 4)
    for sample in experiment.export_top_models(5):
        candidate = supernet.inherit(sample, [x])
        candidate.load_state_dict(supernet._weights_for(candidate, sample))
        torch.testing.assert_close(candidate(x), supernet(x))


class Interrupt(pl.Callback):
    def __init__(self, step):
        self.step, self.steps = step, []

    def on_train_batch_end(self, trainer, *args):
        self.steps.append(trainer.global_step)
        if trainer.global_step == self.step:
            self.experiment.stop()


@pytest.mark.parametrize('method', ['GumbelDARTS', 'ENAS', 'RandomOneShot'])
def test_an_interrupted_search_resumes_from_its_last_epoch_and_ends_as_an_unbroken_one(make_config, method):
    def experiment(step=None):
        callback = Interrupt(step)
        evaluator = Lightning(Own(), Trainer(max_epochs=4, callbacks=[callback]), **loaders((4,), batch_size=8))
        callback.experiment = RetiariiExperiment(Wiring(), evaluator, strategy=getattr(strategy, method)(seed=1))
        return callback.experiment, callback.steps

    (unbroken, _), (broken, _), (resumed, steps), (again, no_steps) = map(experiment, (None, 14, None, None))
    unbroken.run(make_config())
    broken.run(make_config())
    assert (len(epochs_of(broken)), broken.trials) == (2, [])
    resumed.resume(broken.directory)
    assert steps == list(range(13, 25))
    assert epochs_of(resumed) == epochs_of(unbroken)
    again.resume(broken.directory)
    assert (no_steps, again.export_top_models(5)) == ([], unbroken.export_top_models(5))
    torch.testing.assert_close(again.strategy.model.state_dict(), unbroken.strategy.model.state_dict())


def test_a_finished_search_can_be_extended_or_given_a_new_limit(search, make_config):
    directory = search(Wiring(), 'DARTS').directory
    for limit in (None, 10**6):
        longer = RetiariiExperiment(Wiring(), Classification(max_epochs=3, **loaders((4,))), None, strategy.DARTS())
        longer.resume(directory, make_config(params_limit=limit))
        assert [epoch['epoch'] for epoch in epochs_of(longer)] == [1, 2, 3]
        assert longer.export_top_models(5) == [epochs_of(longer)[-1]['sample']]


def test_a_damaged_file_is_named(search):
    experiment = search(Wiring(), 'DARTS')
    longer = RetiariiExperiment(Wiring(), Classification(max_epochs=3, **loaders((4,))), None, strategy.DARTS())
    weight = experiment.strategy.model.model.head.weight.detach().numpy().tobytes()
    for name, read in [
        ('supernet.pt', lambda: Supernet.load(Wiring(), experiment.directory)),
        ('oneshot/last.ckpt', lambda: longer.resume(experiment.directory)),
    ]:
        whole = (experiment.directory / name).read_bytes()
        for damaged in (b'', whole[: len(whole) // 2], whole.replace(weight, bytes([weight[0] ^ 1]) + weight[1:])):
            (experiment.directory / name).write_bytes(damaged)
            with pytest.raises(StoreError, match=f'{name} is damaged'):
                read()


def test_sigterm_leaves_a_run_that_resumes(make_config):
    class Terminate(pl.Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 4 and first:
                signal.raise_signal(signal.SIGTERM)

    evaluator = Classification(max_epochs=2, callbacks=[Terminate()], **loaders((4,)))
    experiment, first = RetiariiExperiment(Wiring(), evaluator, strategy=strategy.DARTS()), True
    with pytest.raises(SystemExit, match='143'):
        experiment.run(make_config())
    assert len(epochs_of(experiment)) == 1
    first = False
    experiment.resume(experiment.directory)
    assert (len(epochs_of(experiment)), len(experiment.trials)) == (2, 1)


def test_a_path_without_weights_trains_and_the_pick_can_be_retrained(search, make_config):
    space = space_of(lambda: nn.LayerChoice([nn.Linear(4, 4), nn.Identity()], label='op'))
    experiment = search(space, 'RandomOneShot')
    torch.testing.assert_close(space.state_dict(), experiment.strategy.model.model.state_dict())
    experiment = search(Wiring(), 'DARTS', evaluator=experiment.evaluator)
    [result] = experiment.retrain(1, 2, make_config())
    assert len(result.metrics) == 2


def test_the_time_limit_ends_the_training_and_still_exports(search):
    evaluator = Classification(max_epochs=-1, **loaders((4,)))
    assert len(search(Wiring(), 'DARTS', evaluator=evaluator, max_experiment_duration=0.01).export_top_models()) == 1


@pytest.mark.parametrize('method', ['DARTS', 'GumbelDARTS', 'Proxyless'])
def test_a_width_that_masks_get_wrong_is_drawn_and_learns(search, method):
    def build():
        width = nn.ValueChoice([2, 4], label='width')
        return nn.Sequential(nn.Linear(4, 2 * width), nn.GLU(), nn.Linear(width, 3))

    experiment = search(space_of(build), method)
    assert experiment.strategy.model._mixer.drawn.labels == ['width']
    assert epochs_of(experiment)[-1]['probabilities']['width'] != [0.5, 0.5]
    [model] = experiment.export_top_models(formatter='instance')
    assert accuracy(model, (4,)) == pytest.approx(experiment.trials[0].metric)


def test_warmup_leaves_the_architecture_alone(search):
    first, second = epochs_of(search(Wiring(), strategy.DARTS(warmup_epochs=1)))
    assert first['probabilities']['shared'] == [0.5, 0.5] != second['probabilities']['shared']


@pytest.mark.parametrize('method', ['Proxyless', 'ENAS'])
def test_a_module_of_the_other_package_without_validation_in_mixed_precision(search, method):
    module = module_of(pytest.importorskip('lightning.pytorch').LightningModule)
    del module.validation_step
    evaluator = Lightning(module(), Trainer(max_epochs=3, precision='bf16-mixed'), **loaders((4,)))
    experiment = search(Wiring(), method, evaluator=evaluator)
    assert experiment.trials[0].metric < 0  # the loss, negated
    assert epochs_of(experiment)[-1]['probabilities']['shared'] != [0.5, 0.5]


def test_a_loss_is_not_maximized_by_default(search):
    class OnlyLoss(Own):
        def validation_step(self, batch, batch_idx):
            self.log('val_loss', self.training_step(batch, batch_idx)['loss'])

    experiment = search(Wiring(), 'ENAS', evaluator=Lightning(OnlyLoss(), Trainer(max_epochs=1), **loaders((4,))))
    assert experiment.optimize_mode == 'minimize'


class LogsWidth(Own):
    """Logs, under `name`, a value that grows with the width of the path."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def validation_step(self, batch, batch_idx):
        self.log(self.name, float(self.model.hidden(batch[0]).shape[1]))


@model_wrapper
class Widths(nn.Module):
    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([2, 3, 4, 5, 6, 7, 8], label='width')
        self.hidden = nn.Linear(4, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.hidden(x))


def test_a_loss_that_a_callback_wants_larger_is_maximized(search):
    trainer = Trainer(max_epochs=1, callbacks=[pl.callbacks.EarlyStopping('val_loss_saved', mode='max')])
    evaluator = Lightning(LogsWidth('val_loss_saved'), trainer, **loaders((4,)))
    assert search(Widths(), 'RandomOneShot', evaluator=evaluator).export_top_models() == [{'width': 8}]


def test_a_logged_error_keeps_its_direction_beside_a_reported_result(search):
    class Reports(LogsWidth):
        def on_validation_end(self):
            report_intermediate_result(-float(self.trainer.callback_metrics[self.name]))

    def evaluator():
        return Lightning(Reports('val_error'), Trainer(max_epochs=1), **loaders((4,)))

    with pytest.raises(MetricError, match="would maximize 'val_error'"):
        search(Widths(), 'RandomOneShot', evaluator=evaluator())
    method = strategy.RandomOneShot(seed=0, optimize_mode='maximize')
    assert search(Widths(), method, evaluator=evaluator()).export_top_models() == [{'width': 2}]


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_a_multi_trial_strategy_ranks_candidates_with_inherited_weights(search, make_config, platform):
    trained = search(Convolutions(), strategy.RandomOneShot(num_candidates=1), (1, 6, 6))
    supernet = Supernet.load(Convolutions(), trained.directory)
    data = list(loaders((1, 6, 6))['val_dataloaders'])
    inherited = InheritedWeights(trained.strategy, trained.evaluator, data)
    experiment = RetiariiExperiment(Convolutions(), inherited, strategy=strategy.RegularizedEvolution(seed=0))
    experiment.run(make_config(platform, max_trial_number=4, params_limit=3000))
    trials = [trial for trial in experiment.trials if trial.status != 'rejected']
    expected = [accuracy(supernet.inherit(trial.sample, data), (1, 6, 6)) for trial in trials]
    assert [trial.metric for trial in trials] == pytest.approx(expected)
    assert accuracy(experiment.export_top_models(formatter='instance')[0], (1, 6, 6)) == pytest.approx(max(expected))


def test_inherited_weights_with_a_function(make_config):
    supernet, x = Supernet(Wiring()), torch.randn(2, 4)
    experiment = RetiariiExperiment(Wiring(), InheritedWeights(supernet, lambda model: model(x).sum()))
    experiment.run(make_config(max_trial_number=3))
    for trial in experiment.trials:
        supernet.select(trial.sample)
        assert trial.metric == pytest.approx(supernet(x).sum().item())


class Concatenated(nn.Module):
    def __init__(self):
        super().__init__()
        self.choice, self.head = nn.InputChoice(3, 2, 'concat', label='it'), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.choice([x, -x, x.abs()]))


def widths():
    return nn.Sequential(nn.LayerChoice([nn.Linear(4, 3), nn.Linear(4, 5)], label='it'), nn.AdaptiveAvgPool1d(3))


def pooled():
    pool = nn.AvgPool1d(1, nn.ValueChoice([1, 2], label='it'))
    return nn.Sequential(nn.Linear(4, 8), pool, nn.AdaptiveAvgPool1d(3))


@pytest.mark.parametrize(('method', 'build'), [('DARTS', Concatenated), ('Proxyless', widths), ('DARTS', pooled)])
def test_what_cannot_be_mixed_is_refused_before_training_and_the_named_method_can(search, method, build):
    evaluator = Classification(max_epochs=1, **loaders((4,)))
    with pytest.raises(SpaceError, match="'it'.*RandomOneShot"):
        search(space_of(build), method, evaluator=evaluator)
    assert evaluator.trainer.global_step == 0
    assert 'it' in search(space_of(build), 'RandomOneShot').export_top_models()[0]


def test_a_path_that_fails_is_refused_by_its_label(search):
    def build():
        first = nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='fine')
        return nn.Sequential(first, nn.LayerChoice([nn.Linear(4, 3), nn.Linear(5, 3)], label='it'))

    with pytest.raises(SpaceError, match="'it': with it as 1.*cannot be multiplied"):
        search(space_of(build), 'ENAS')


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (lambda: FunctionalEvaluator(lambda model_cls: 0), 'needs a Lightning evaluator'),
        (lambda: Classification(learning_rate=nn.ValueChoice([0.1, 1], label='lr')), "'lr'.*evaluator.*Bayesian"),
        (lambda: Classification(train_dataloaders=[]), 'val_dataloaders for the architecture'),
    ],
)
def test_an_evaluator_that_will_not_do(search, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        search(Wiring(), 'DARTS', evaluator=make())


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (lambda: strategy.DARTS(arc_learning_rate=-1), 'arc_learning_rate must be a number from 0'),
        (lambda: strategy.DARTS(epochs=3), "DARTS takes no argument 'epochs'"),
        (lambda: strategy.ENAS(ctrl_kwargs={'size': 3}), 'lstm_size'),
        (lambda: strategy.RandomOneShot().sub_state_dict({}), 'no supernet yet'),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make()


def test_inherited_weights_reach_lazy_layers(make_config):
    def layers():
        width = nn.ValueChoice([4, 8], label='width')
        return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.LazyLinear(3))

    space = space_of(layers)
    evaluator = Classification(max_epochs=1, **loaders((4,)))
    method = strategy.RandomOneShot(seed=0)
    trained = RetiariiExperiment(space, evaluator, strategy=method)
    trained.run(make_config())
    ranked = RetiariiExperiment(space, InheritedWeights(method, evaluator), strategy=strategy.GridSearch())
    ranked.run(make_config())
    assert [trial.status for trial in ranked.trials] == ['succeeded'] * 2
