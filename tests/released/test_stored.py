"""Runs and pickles that b70d4b1 wrote still load, and work."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from retiarii_py import RetiariiExperiment, fixed_arch
from retiarii_py.mutators import SearchSpace
from retiarii_py.store.store import Store
from tests.released import objects, search

STORED = Path(__file__).parent / 'stored'


@pytest.fixture
def copy_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def load(name):
    return torch.load(STORED / 'objects' / f'{name}.pt', weights_only=False)


def assert_finishes(run, config):
    before = [trial for trial in RetiariiExperiment.load(run).trials if trial.status == 'succeeded']
    experiment = search.multi_trial()
    experiment.resume(run, config)

    assert len(before) == 3 and all(trial in experiment.trials for trial in before)
    assert len(experiment.trials) == 8
    for trial in experiment.trials:
        assert trial.status == ('rejected' if trial.sample['width'] == 64 else 'succeeded')
    flops = {(trial.sample['width'], trial.cost.flops) for trial in experiment.trials}
    assert flops == {(width, 2 * 6 * width * search.batch_size(width)) for width in (2, 3, 4, 64)}
    assert experiment.export_top_models() == [{'width': 4, 'activation': 'tanh'}]
    assert experiment.export_top_models(formatter='instance')[0].first.out_features == 4


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason='config.pickle holds the bytecode of Python 3.11')
def test_a_run_resumes_with_its_stored_config(copy_run):
    assert_finishes(copy_run('multi-trial'), None)


def test_a_run_resumes_with_a_new_config(copy_run):
    assert_finishes(copy_run('multi-trial'), search.multi_trial_config())


@pytest.mark.parametrize('method', ['DARTS', 'ENAS'])
def test_a_one_shot_run_resumes_for_one_more_epoch(copy_run, method, capsys):
    def epochs():
        with Store(run) as store:
            return store.attachment('oneshot')['epochs']

    run = copy_run(method)
    before = epochs()
    experiment = search.one_shot(method, epochs=3)
    experiment.resume(run)

    assert len(before) == 2 and epochs()[:-1] == before
    printed = capsys.readouterr().out
    assert '[epoch 3/3]' in printed and '[epoch 2/3]' not in printed
    assert experiment.export_top_models()[0].keys() == {'width', 'activation'}


@pytest.mark.parametrize(('name', 'cls'), [('graph', objects.Traceable), ('modules', objects.Untraceable)])
def test_a_planned_model_recomputes_and_has_the_same_gradients(name, cls):
    planned = load(f'planned-{name}')
    reference = cls()
    reference.load_state_dict(planned.state_dict())
    calls = []
    for block in planned.blocks:
        block[0].register_forward_pre_hook(lambda *call: calls.append(call))

    inputs = torch.randn(8, 4)
    planned(inputs).sum().backward()
    reference(inputs).sum().backward()

    assert len(calls) > len(planned.blocks)
    assert_close([each.grad for each in planned.parameters()], [each.grad for each in reference.parameters()])


@pytest.mark.parametrize('name', ['fixed', 'space', 'cells'])
def test_a_model_with_choices_computes_the_same(name):
    old = load(name)
    new = objects.make(name)
    new.load_state_dict(old.state_dict())
    inputs = torch.randn(8, 4)
    assert_close(old(inputs), new(inputs))


def test_a_space_and_an_evaluator_can_be_searched(make_config):
    experiment = RetiariiExperiment(load('space'), load('evaluator'))
    experiment.run(make_config(max_trial_number=2))
    assert experiment.space.describe() == SearchSpace(objects.Choices(), objects.evaluator()).describe()
    assert [trial.metric for trial in experiment.trials] == [trial.sample['lr'] for trial in experiment.trials]


def test_a_supernet_runs_and_gives_a_candidate_its_weights():
    old = load('supernet')
    new = objects.make('supernet')
    new.load_state_dict(old.state_dict())
    assert_close(old.sub_state_dict(objects.SAMPLE), new.sub_state_dict(objects.SAMPLE))

    with fixed_arch(objects.SAMPLE, verbose=False):
        candidate = objects.Choices()
    candidate.load_state_dict(old.sub_state_dict(objects.SAMPLE))
    old.select(objects.SAMPLE)
    inputs = torch.randn(8, 4)
    assert_close(old(inputs), candidate(inputs))


def test_a_strategy_keeps_its_trained_supernet():
    trained = load('searched')
    inputs = torch.randn(8, 4)
    space = SearchSpace(objects.LooseEnds())
    for second_input in (0, 1):  # the cell has two loose ends, then one
        sample = space.nearest({'width': 2, 'cell/op_1_0': 'linear', 'cell/input_2_0': second_input})
        trained.model.select(sample)
        assert_close(trained.model(inputs), trained.model.inherit(sample, [inputs])(inputs))


def test_a_model_keeps_its_history():
    old = load('model')
    new = objects.make('model')
    assert [(each.label, each.samples) for each in old.history] == [(each.label, each.samples) for each in new.history]
    assert repr(old) == repr(new)


def test_a_profile_has_its_figures():
    old = load('profile')
    new = objects.make('profile')
    assert (old.params, old.flops) == (80, new.flops)
    assert old.fits('1GiB') and not old.fits(1)
    assert 'Live at the peak' in str(old) and 'By module' in str(old)
    with pytest.raises(ValueError, match='made without times'):
        print(old.step_time)
    for name, member in vars(type(old)).items():
        if isinstance(member, property) and not name.startswith(('step_time', 'time_')):
            assert type(getattr(old, name)) is type(getattr(new, name))


def test_trials_equal_those_of_their_run(copy_run):
    assert load('trials') == RetiariiExperiment.load(copy_run('multi-trial')).trials


def test_a_config_runs_a_search(tmp_path):
    config = load('config')
    config.experiment_working_directory = tmp_path
    config.max_trial_number = 1
    experiment = search.multi_trial()
    experiment.run(config)
    assert experiment.trials[0].status == 'succeeded' and experiment.trials[0].cost.params > 0


def test_errors_keep_their_classes_and_messages():
    assert [(type(each), str(each)) for each in load('errors')] == [(type(e), str(e)) for e in objects.errors()]


def test_strategies_search(make_config):
    for old in load('strategies'):
        experiment = RetiariiExperiment(search.Space(), objects.evaluator(), strategy=old)
        experiment.run(make_config(max_trial_number=3))
        assert [trial.status for trial in experiment.trials] == ['succeeded'] * 3


@pytest.mark.parametrize('index', range(5))
def test_one_shot_strategies_search(index, make_config):
    evaluator = load('lightning-evaluator')
    experiment = RetiariiExperiment(search.Space(), evaluator, strategy=load('one-shot-strategies')[index])
    experiment.run(make_config())
    assert experiment.export_top_models()[0].keys() == {'width', 'activation'}


def test_a_lightning_module_keeps_its_settings():
    module = load('lightning-module')
    module.set_model(torch.nn.Linear(4, 2))
    assert module.configure_optimizers().defaults['lr'] == 0.25
