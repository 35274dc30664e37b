"""What every strategy must do, through the experiment loop."""

import itertools
import statistics

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    InvalidMutation,
    ModuleMutator,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    report_intermediate_result,
)
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.strategy import MedianStop
from retiarii_py.strategy.base import grid
from tests.strategy.problems import (
    LEARNERS,
    STRATEGIES,
    Flat,
    Tower,
    distinct,
    drive,
    experiment,
    tower_metric,
    trained,
)


@pytest.fixture(params=STRATEGIES)
def make(request):
    return STRATEGIES[request.param]


@pytest.fixture(params=LEARNERS)
def learner(request):
    return LEARNERS[request.param]


@pytest.fixture
def search(make_config):
    def run(space, metric, searcher, budget, **fields):
        exp = experiment(space, metric, searcher)
        exp.run(make_config(max_trial_number=budget, log_level='error', seed=0, **fields))
        return exp

    return run


def numbers():
    return Flat(**{label: range(6) for label in 'abcde'})


def total(sample):
    return sum(sample.values())


def samples(exp):
    return [trial.sample for trial in exp.trials]


@model_wrapper
class Branching(nn.Module):
    """Each branch has labels of its own, and its own candidates for a label that they share."""

    def __init__(self):
        super().__init__()
        if nn.ModelParameterChoice(['plain', 'gated', 'mixed'], label='kind') == 'plain':
            self.size = nn.ValueChoice([1, 2, 3], label='size')
        else:
            self.size = nn.ValueChoice([2, 'auto'], label='size')
            self.activation = nn.ValueChoice([torch.nn.ReLU, None], label='activation')
            self.inputs = nn.InputChoice(2, n_chosen=None, label='inputs')


@model_wrapper
class Wiring(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = nn.InputChoice(2, label='one')
        self.two = nn.InputChoice(4, n_chosen=2, label='two')
        self.kernel = nn.ValueChoice([(1, 3), (3, 1)], label='kernel')
        self.constant = nn.ValueChoice([0.5], label='constant')


@pytest.mark.parametrize(
    ('space', 'size'), [(lambda: Tower(depth=1), 20), (Branching, 35), (Wiring, 24), (lambda: Flat(a=[1]), 1)]
)
def test_a_small_space_is_searched_exactly_once_and_the_run_ends(make, search, space, size):
    exp = search(space(), lambda sample: len(str(sample)) % 7, make(), budget=100)
    assert {trial.status for trial in exp.trials} == {'succeeded'}
    assert len(exp.trials) == size
    assert set(map(SearchSpace.key, samples(exp))) == set(map(SearchSpace.key, grid(exp.space)))


class Replacement(ModuleMutator):
    def mutate_module(self, name, module):
        if self.choice(['keep', 'dropout']) == 'dropout':
            return torch.nn.Dropout(self.choice([0.1, 0.2, 0.3]))


def test_the_choices_of_module_mutators_and_of_the_evaluator_are_searched(make, make_config):
    def evaluate(model_cls, rate):
        return rate + sum(getattr(module, 'p', 0) for module in model_cls())

    evaluator = FunctionalEvaluator(evaluate, rate=nn.ValueChoice([1, 2], label='rate'))
    network = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())
    exp = RetiariiExperiment(network, evaluator, [Replacement('*', torch.nn.ReLU)], make())
    exp.run(make_config(max_trial_number=50, log_level='error', seed=0))
    assert len(exp.trials) == distinct(exp.trials) == 32
    assert max(trial.metric for trial in exp.trials) == pytest.approx(2.6)


def test_a_sample_has_only_the_labels_in_use(make, search):
    exp = search(Tower(), tower_metric, make(), budget=25)
    assert distinct(exp.trials) == 25
    for sample in samples(exp):
        blocks = range(sample['depth'])
        kernels = {f'kernel{index}' for index in blocks if sample[f'op{index}'] == 'conv'}
        assert set(sample) == {'width', 'depth', *(f'op{index}' for index in blocks), *kernels}


def test_a_seed_fixes_the_run_even_if_the_strategy_is_used_again(learner, search):
    searcher = learner(seed=3)
    first, again, other = (search(Tower(), tower_metric, each, 16) for each in (searcher, searcher, learner(seed=4)))
    assert samples(first) == samples(again) != samples(other)


def test_it_learns_and_minimizing_mirrors_maximizing(learner, search):
    up = search(numbers(), total, learner(), budget=60)
    down = search(numbers(), lambda sample: -total(sample), learner(optimize_mode='minimize'), budget=60)
    assert samples(up) == samples(down)
    assert statistics.mean(trial.metric for trial in up.trials[40:]) > 16  # chance gives 12.5, give or take 0.9
    assert up.export_top_models() == down.export_top_models()


def test_it_takes_the_direction_of_the_evaluator_unless_it_has_one(make):
    evaluator = experiment(numbers(), total, None).evaluator
    evaluator.optimize_mode = 'minimize'
    for given, expected in ((None, 'minimize'), ('maximize', 'maximize')):
        assert RetiariiExperiment(numbers(), evaluator, strategy=make(optimize_mode=given)).optimize_mode == expected


def test_failures_and_invalid_candidates_do_not_end_the_search(make, search):
    def metric(sample):
        if sample['e'] == 1:
            raise InvalidMutation('Not a network.')
        return {2: float('nan'), 3: None}.get(sample['e'], total(sample))

    exp = search(numbers(), metric, make(), budget=30)
    assert len(trained(exp.trials)) == 30
    assert distinct(exp.trials) == len(exp.trials)
    for trial in exp.trials:
        assert trial.status == {1: 'rejected', 2: 'failed', 3: 'failed'}.get(trial.sample['e'], 'succeeded')


@pytest.mark.parametrize(
    'metric', [lambda sample: 1.0, lambda sample: (-1) ** sample['a'] * 10.0 ** (61 * sample['b'])]
)
@pytest.mark.filterwarnings('error::RuntimeWarning')
def test_constant_and_extreme_metrics(learner, search, metric):
    assert distinct(search(numbers(), metric, learner(), budget=20).trials) == 20


def test_a_model_filter_keeps_candidates_from_training(make, search):
    exp = search(numbers(), total, make(model_filter=lambda model: model.sample['e'] < 2), budget=25)
    assert len(trained(exp.trials)) == 25
    assert all((trial.status == 'rejected') == (trial.sample['e'] >= 2) for trial in exp.trials)


def test_a_filter_that_refuses_everything_ends_the_run(make, search):
    exp = search(numbers(), total, make(model_filter=lambda model: False), budget=5, max_rejections=30)
    assert [trial.status for trial in exp.trials] == ['rejected'] * 30


def test_pruned_trials(learner, search):
    def metric(sample):
        for epoch in range(1, 4):
            report_intermediate_result(total(sample) * epoch / 4)
        return total(sample)

    exp = search(numbers(), metric, learner(), budget=25, early_stopping=MedianStop())
    assert distinct(exp.trials) == 25
    assert {trial.status for trial in exp.trials} == {'succeeded', 'pruned'}


def test_enqueued_samples_run_first_and_are_not_proposed_again(make, make_config):
    exp = experiment(Flat(a=range(4), b=range(4)), total, make())
    exp.enqueue({'a': 3, 'b': 2})
    exp.run(make_config(max_trial_number=50, log_level='error'))
    assert exp.trials[0].sample == {'a': 3, 'b': 2}
    assert len(exp.trials) == distinct(exp.trials) == 16


def test_a_resumed_run_keeps_what_it_learned(learner, search, make_config):
    first = search(numbers(), total, learner(), budget=45)
    before = samples(first)
    exp = experiment(numbers(), total, learner())
    exp.resume(first.directory, make_config(max_trial_number=55, log_level='error'))
    assert samples(exp)[:45] == before
    assert distinct(exp.trials) == 55
    assert statistics.mean(trial.metric for trial in exp.trials[45:]) > 16


def test_an_interrupted_search_of_branches_goes_on_to_cover_the_space(make, make_config):
    def stop_at_the_twentieth(sample):
        if current_trial().id == 20:
            first.stop()
            raise RuntimeError('Cut short.')
        return len(str(sample)) % 7

    first = experiment(Branching(), stop_at_the_twentieth, make())
    first.run(make_config(max_trial_number=100, log_level='error'))
    assert len(first.trials) == 20
    exp = experiment(Branching(), lambda sample: len(str(sample)) % 7, make())
    exp.resume(first.directory)
    assert [trial.status for trial in exp.trials] == ['succeeded'] * 35
    assert distinct(exp.trials) == 35


@model_wrapper
class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [4, *(nn.ValueChoice([8, 16, 32, 64, 128], label=f'w{index}') for index in range(5))]
        self.layers = nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))

    def forward(self, x):
        return self.layers(x)


def test_a_limit_that_admits_two_percent_gives_a_full_search(learner, search):
    def params(widths):
        return sum(a * b + b for a, b in itertools.pairwise([4, *widths]))

    limit = sorted(map(params, itertools.product([8, 16, 32, 64, 128], repeat=5)))[62]
    profiler = MemoryProfiler(torch.empty(2, 4))
    exp = search(Perceptron(), total, learner(), budget=25, profiler=profiler, params_limit=limit)
    assert len(trained(exp.trials)) == 25
    assert all((trial.status == 'rejected') == (trial.cost.params > limit) for trial in exp.trials)
    assert len(exp.trials) < 80  # drawing blindly would take 1,250


def test_trials_in_flight_that_end_in_any_order_are_distinct(make):
    trials = drive(make(), SearchSpace(Tower(depth=2)), tower_metric, budget=200, in_flight=16)
    assert len(trials) == distinct(trials) == 120


def test_it_learns_with_trials_in_flight(learner):
    trials = drive(learner(), SearchSpace(numbers()), total, budget=100, in_flight=8)
    assert statistics.mean(trial.metric for trial in trials[70:]) > 16


def test_without_dedup_a_candidate_can_run_again(learner, search):
    assert len(search(Flat(a=[0, 1], b=[0, 1]), total, learner(dedup=False), budget=20).trials) == 20


def test_the_default_strategy_on_worker_processes(search):
    exp = search(Tower(), tower_metric, None, budget=20, platform='local', trial_concurrency=2)
    assert type(exp.strategy).__name__ == 'Bayesian'
    assert [trial.status for trial in exp.trials] == ['succeeded'] * 20
    assert distinct(exp.trials) == 20
