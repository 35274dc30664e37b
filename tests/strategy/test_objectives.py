"""Measures and entries of a result, as objectives and as limits."""

import contextlib
import itertools
import math

import numpy as np
import pytest

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, report_final_result, save_weights, strategy
from retiarii_py.strategy.objectives import front_of
from retiarii_py.trial import Trial
from tests.strategy.problems import LEARNERS, Flat, experiment, trained, widths_metric

WIDTHS = {f'w{index}': [8, 16, 32, 64, 128] for index in range(6)}


def doublings(model):
    """From -12 to 12."""
    return sum(math.log2(width / 32) for width in model.values)


def result(sample):
    return {'default': -sample['a'], 'recall': sample['a'] - 10, 'noise': (sample['b'] - 1) ** 2, 'folds': [1, 2]}


def small(searcher):
    return experiment(Flat(a=[1, 2, 3], b=[0, 1, 2]), result, searcher)


def pairs(front):
    return [(sample['a'], sample['b']) for sample in front]


@pytest.mark.parametrize(
    ('name', 'limit'), [('Bayesian', (7, None)), ('RegularizedEvolution', -7), ('PolicyBasedRL', (-7, -6))]
)
def test_a_limit_on_a_measure_is_learned(name, limit, make_config):
    search = experiment(Flat(**WIDTHS), widths_metric, LEARNERS[name](seed=0))
    search.run(make_config(max_trial_number=20, measures={'size': doublings}, limits={'size': limit}))
    assert len(trained(search.trials)) == 20
    assert len(search.trials) < 80  # drawing blindly would take over 400


def test_bayesian_follows_the_direction_of_a_measure_with_negative_values(make_config):
    searcher = strategy.Bayesian(seed=0, objectives={'room': 'maximize'})
    search = experiment(Flat(**WIDTHS), widths_metric, searcher)
    search.run(make_config(max_trial_number=40, measures={'room': lambda model: -doublings(model)}))
    samples = [dict(zip(WIDTHS, widths, strict=True)) for widths in itertools.product(*WIDTHS.values())]
    metrics = np.array([widths_metric(sample) for sample in samples])
    rooms = np.array([-sum(math.log2(width / 32) for width in sample.values()) for sample in samples])
    late = search.trials[20:]
    assert np.mean([metrics[rooms >= trial.measures['room']].max() - trial.metric for trial in late]) < 3  # chance: 7
    assert np.ptp([trial.measures['room'] for trial in late]) >= 8


@pytest.mark.parametrize('name', LEARNERS)
def test_three_objectives_of_which_some_trials_lack_one(name, make_config):
    def report(sample):
        return {'default': widths_metric(sample), 'gap': math.nan if sample['w0'] == 8 else 32 - sample['w1']}

    searcher = LEARNERS[name](seed=0, objectives={'default': 'maximize', 'gap': 'maximize', 'size': 'minimize'})
    search = experiment(Flat(**WIDTHS), report, searcher)
    search.run(make_config(max_trial_number=16, measures={'size': doublings}))
    points = [(t.metric, t.metrics['gap'], -t.measures['size'], t.sample) for t in search.trials if t.sample['w0'] != 8]
    table = np.array([point[:3] for point in points])
    unbeaten = [p[3] for p in points if not ((table >= p[:3]).all(axis=1) & (table > p[:3]).any(axis=1)).any()]
    assert sorted(map(str, search.export_pareto_front())) == sorted(map(str, unbeaten))


def test_an_entry_alone_replaces_the_metric(make_config, capsys):
    def report(sample):
        return {'default': widths_metric(sample), 'loss': widths_metric(sample)}

    search = experiment(Flat(**WIDTHS), report, strategy.Bayesian(seed=0, objectives={'loss': 'minimize'}))
    search.run(make_config(max_trial_number=25))
    assert np.mean([trial.metric for trial in search.trials[15:]]) < 12  # chance gives 27
    assert 'Minimizing loss.' in capsys.readouterr().out


def test_the_best_trials_go_by_the_objective_that_replaces_the_metric(make_config, capsys):
    def train(model_cls):
        model = model_cls()
        save_weights(model)
        (a,) = model.values
        return {'default': a, 'loss': math.nan if a == 1 else a / 10}

    searcher = strategy.GridSearch(objectives={'size': 'maximize', 'loss': 'minimize'})
    search = RetiariiExperiment(Flat(a=[4, 1, 2, 3]), FunctionalEvaluator(train), strategy=searcher)
    search.run(make_config(keep_weights=1, measures={'size': doublings}))
    assert 'trial 3 succeeded: loss 0.2 (best)' in capsys.readouterr().out
    assert [trial.sample['a'] for trial in search.trials if (trial.directory / 'weights.pt').exists()] == [2]
    loaded = RetiariiExperiment.load(search.directory)
    assert [sample['a'] for sample in loaded.export_top_models(4)] == [2, 3, 4, 1]
    assert loaded.export_top_models(optimize_mode='maximize') == [{'a': 4}]
    assert [each.metrics for each in search.retrain(top_k=2, seeds=1)] == [[0.2], [0.3]]


def test_a_strategys_own_attribute_named_objectives_changes_nothing(make_config):
    class Weighted(strategy.GridSearch):
        def __init__(self):
            super().__init__()
            self.objectives = {'recall': 0.7, 'noise': -0.3}

    search = small(Weighted())
    search.run(make_config())
    assert search.export_top_models()[0]['a'] == 1


@pytest.mark.parametrize(('name', 'order'), [('recall', [3, 2, 1]), ('recal', [1, 2, 3])])
def test_a_run_resumed_without_objectives_keeps_those_that_rank_its_trials(name, order, make_config, capsys):
    space = Flat(a=[2, 3, 1], b=[0])
    first = experiment(space, result, strategy.GridSearch(objectives={name: 'maximize'}))
    with pytest.raises(ValueError, match='Did you mean') if name == 'recal' else contextlib.nullcontext():
        first.run(make_config(max_trial_number=2))
    resumed = experiment(space, result, strategy.GridSearch())
    resumed.resume(first.directory, make_config())
    assert [sample['a'] for sample in resumed.export_top_models(3)] == order
    assert ('still picked by maximizing recall.' in capsys.readouterr().out) == (name == 'recall')


def test_a_loaded_run_knows_its_objectives(make_config):
    search = small(strategy.GridSearch(objectives={'default': 'maximize', 'recall': 'maximize', 'noise': 'minimize'}))
    search.run(make_config())
    loaded = RetiariiExperiment.load(search.directory)
    assert pairs(loaded.export_pareto_front()) == [(3, 1), (2, 1), (1, 1)]
    assert pairs(loaded.export_pareto_front(['noise', 'recall'])) == [(3, 1), (2, 1), (1, 1)]
    assert len(loaded.export_pareto_front('recall')) == 9
    assert pairs(loaded.export_pareto_front({'noise': 'maximize', 'recall': 'minimize'})) == [(1, 0), (1, 2)]
    with pytest.raises(ValueError, match=r'config\.profiler'):
        loaded.export_pareto_front('peak_reserved')


def test_the_metrics_direction_comes_from_the_objectives():
    assert strategy.TPE(objectives={'default': 'minimize'}).optimize_mode == 'minimize'


def test_a_trial_that_did_not_succeed_is_on_no_front():
    trials = [Trial(1, 'pruned', {}, metric=2.0), Trial(2, 'succeeded', {}, metric=1.0)]
    assert front_of(trials, {'default': 'maximize'}) == trials[1:]


@pytest.mark.parametrize(('name', 'message'), [('recal', "Did you mean 'recall'"), ('folds', 'must be a number')])
def test_a_wrong_name_stops_the_run_at_its_first_result_which_is_kept(name, message, make_config):
    search = small(strategy.Random(minimize_cost=name))
    with pytest.raises(ValueError, match=message):
        search.run(make_config())
    assert [trial.status for trial in search.trials] == ['succeeded']
    mended = small(strategy.Random(minimize_cost='recall'))
    mended.resume(search.directory)
    assert len(mended.trials) == 9


def test_a_cost_as_objective_needs_a_profiler(make_config):
    with pytest.raises(ValueError, match="objective 'step_time' needs each candidate's cost"):
        small(strategy.NSGA2(objectives={'step_time': 'minimize'})).run(make_config())


def test_the_table_of_best_trials_names_measures_and_entries(make_config, capsys):
    small(strategy.GridSearch()).run(make_config(max_trial_number=1, measures={'depth': lambda model: 0.25}))
    header, row = capsys.readouterr().out.partition('Best trials\n')[2].splitlines()[:2]
    assert header.split() == ['trial', 'metric', 'recall', 'noise', 'depth', 'sample']
    assert row.split()[:5] == ['1', '-1', '-9', '1', '0.25']


def test_the_other_objectives_break_a_tie_in_the_first(make_config):
    search = small(strategy.GridSearch(objectives={'default': 'maximize', 'noise': 'minimize'}))
    search.run(make_config())
    assert pairs(search.export_top_models(3)) == [(1, 1), (1, 0), (1, 2)]
    assert search.export_top_models() == search.export_pareto_front()


@pytest.mark.parametrize('returns', [True, False])
def test_a_result_needs_no_default_if_the_objectives_name_its_entries(returns, make_config):
    def train(model_cls):
        (a,) = model_cls().values
        entries = {'loss': a / 10, 'recall': a}
        return entries if returns else report_final_result(entries)

    searcher = strategy.GridSearch(objectives={'loss': 'minimize', 'recall': 'maximize'})
    search = RetiariiExperiment(Flat(a=[2, 1]), FunctionalEvaluator(train), strategy=searcher)
    search.run(make_config())
    assert [trial.metric for trial in search.trials] == [0.2, 0.1]
    assert search.export_top_models() == [{'a': 1}] and len(search.export_pareto_front()) == 2
    assert [each.metrics for each in search.retrain(top_k=1, seeds=1)] == [[0.1]]
    resumed = RetiariiExperiment(Flat(a=[2, 1]), FunctionalEvaluator(train), strategy=strategy.GridSearch())
    resumed.resume(search.directory)
    for each in searcher, resumed.strategy:
        assert [each.score(trial) for trial in search.trials] == [-0.2, -0.1]


def test_minimize_cost_names_the_front_that_is_exported(make_config):
    search = small(strategy.GridSearch(minimize_cost='noise'))
    search.run(make_config())
    assert pairs(search.export_pareto_front()) == [(1, 1)]
