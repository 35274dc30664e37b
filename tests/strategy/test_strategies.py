"""What is particular to one strategy."""

import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from retiarii_py import Trial, strategy
from retiarii_py.mutators import SearchSpace
from retiarii_py.strategy.surrogate.encoding import Encoding
from retiarii_py.strategy.surrogate.gaussian_process import GaussianProcess, log_cdf, log_improvement
from tests.strategy.problems import Flat, Tower, distinct, drive, experiment, tower_metric

ROOT = Path(__file__).resolve().parents[2]
OPERATIONS = ['none', 'skip', 'small', 'large']


def test_a_child_of_evolution_records_its_parent_and_its_mutation(make_config):
    searcher = strategy.RegularizedEvolution(population_size=6, sample_size=3, mutation_prob=0, seed=0)
    exp = experiment(Flat(**{label: range(9) for label in 'abcdef'}), lambda sample: sum(sample.values()), searcher)
    exp.run(make_config(max_trial_number=30, log_level='error'))
    assert [trial.parent_id for trial in exp.trials[:6]] == [None] * 6
    for child in exp.trials[6:]:
        assert child.id - 6 <= child.parent_id < child.id  # the older ones have died
        parent = exp.trials[child.parent_id - 1]
        [changed] = [label for label in child.sample if child.sample[label] != parent.sample[label]]
        assert child.history[:-1] == parent.history
        assert (child.history[-1].label, list(child.history[-1].samples)) == (changed, [child.sample[changed]])


@pytest.mark.parametrize(
    ('searcher', 'count'),
    [
        (strategy.RegularizedEvolution('maximize', 4, 2, 11, 0.05, False, 500, 'worst', None), 11),
        (strategy.PolicyBasedRL(3, 4), 12),
        (strategy.Random(True, False, None), 30),
        (strategy.GridSearch(True), 30),
        (strategy.TPEStrategy(), 30),
    ],
)
def test_the_arguments_of_nni_in_their_order(searcher, count):
    assert len(drive(searcher, SearchSpace(Tower()), tower_metric, 30, in_flight=3)) == count


def test_a_tianshou_policy_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match='policy_fn is ignored'):
        strategy.PolicyBasedRL(policy_fn=print)


@pytest.mark.parametrize(
    ('name', 'arguments', 'message'),
    [
        ('Bayesian', {'optimize_mode': 'max'}, "'maximize' or 'minimize'"),
        ('Bayesian', {'startup_trials': 1}, 'startup_trials must be at least 2'),
        ('Bayesian', {'minimize_cost': ['params']}, 'must be a name'),
        ('Bayesian', {'objectives': ['params']}, 'must be a dict'),
        ('Bayesian', {'objectives': {'params': 'min'}}, "'params' must be 'maximize' or 'minimize'"),
        ('Bayesian', {'objectives': dict.fromkeys('abcd', 'minimize')}, '1 to 3 names'),
        ('NSGA2', {'objectives': {'a': 'minimize'}, 'minimize_cost': 'params'}, 'only objectives'),
        ('TPE', {'objectives': {'default': 'minimize'}, 'optimize_mode': 'maximize'}, 'but objectives has'),
        ('TPE', {'seed': 0.5}, 'seed must be an integer'),
        ('Random', {'model_filter': True}, 'model_filter must be a function'),
        ('NSGA2', {'population_size': 2.0}, 'population_size must be an integer'),
        ('RegularizedEvolution', {'population_size': 4, 'sample_size': 5}, 'cannot exceed'),
        ('RegularizedEvolution', {'on_failure': 'skip'}, "'ignore' or 'worst'"),
        ('RegularizedEvolution', {'mutation_prob': 2}, 'from 0 to 1'),
        ('PolicyBasedRL', {'learning_rate': 0}, 'learning_rate'),
        ('MedianStop', {'warmup_steps': -1}, 'warmup_steps'),
        ('SuccessiveHalving', {'reduction_factor': 1}, 'reduction_factor'),
    ],
)
def test_a_bad_argument_is_named(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(strategy, name)(**arguments)


def test_bayesian_finds_the_best_of_a_conditional_space():
    trials = drive(strategy.Bayesian(), SearchSpace(Tower()), tower_metric, 70)  # of 15,620
    assert max(trial.metric for trial in trials) == 5


def test_bayesian_ignores_the_scale_of_the_metric():
    def run(scale):
        trials = drive(strategy.Bayesian(), SearchSpace(Tower()), lambda sample: tower_metric(sample) * scale, 20)
        return [trial.sample for trial in trials]

    assert run(2.0**-20) == run(2.0**20)


def test_bayesian_uses_thousands_of_results_that_it_did_not_propose():
    searcher, space = strategy.Bayesian(), SearchSpace(Flat(**{f'op{index}': OPERATIONS for index in range(12)}))
    searcher._begin(space, 0, {})
    for id in range(1, 2001):
        sample = searcher.random_sample()
        searcher._ended(Trial(id, 'succeeded', sample, metric=list(sample.values()).count('small')))
    assert list(searcher.ask().values()).count('small') >= 11


def test_the_surrogate_carries_an_operation_over_to_a_place_where_it_has_not_been():
    space, rng = SearchSpace(Flat(**{f'op{index}': OPERATIONS for index in range(6)})), random.Random(0)
    encoding = Encoding(space, rng)
    samples = [{**space.walk(lambda decision: decision.draw(rng)), 'op0': 'none'} for _ in range(30)]
    model = GaussianProcess(encoding)
    targets = np.array([list(sample.values()).count('large') for sample in samples], dtype=float)
    model.fit(encoding.stack([encoding.encode(sample) for sample in samples]), targets, len(samples))
    rows = encoding.stack([encoding.encode({**samples[0], 'op0': each}) for each in ('skip', 'large')])
    skip, large = model.predict(encoding.features(rows))[0]
    assert 0.5 < large - skip < 1.2


def test_the_tails_of_the_normal_distribution():
    assert np.exp(log_cdf(np.array([-1.96, 0, 40]))) == pytest.approx([0.025, 0.5, 1], rel=1e-3)
    assert np.exp(log_improvement(np.array([0, 100]), np.array([2, 1]), 0)) == pytest.approx([0.7979, 100], rel=1e-3)
    assert (np.diff(log_improvement(np.linspace(-60, 60, 500), np.ones(500), 0)) > 0).all()


def test_sample_like_keeps_what_is_valid_and_draws_the_rest():
    searcher = strategy.Random()
    searcher._begin(SearchSpace(Tower()), 0, {})
    sample = searcher.sample_like({'width': 7, 'depth': 1, 'op0': 'conv', 'op3': 'pool'})
    assert sample.pop('width') in (8, 16, 32, 64) and sample.pop('kernel0') in (1, 3, 5)
    assert sample == {'depth': 1, 'op0': 'conv'}


def test_the_custom_strategy_of_the_docs_is_that_of_the_example_and_climbs():
    path = ROOT / 'examples' / 'custom_strategy.py'
    [shown] = re.findall(r'(class HillClimbing.*?)```', (ROOT / 'docs' / 'strategies.md').read_text(), re.DOTALL)
    assert shown in path.read_text()
    trials = drive(runpy.run_path(str(path))['HillClimbing'](), SearchSpace(Tower()), tower_metric, 150)
    assert distinct(trials) == 150
    assert max(trial.metric for trial in trials) >= 4
