"""`ValueRange` goes wherever a `ValueChoice` does, and loses no digit on the way."""

import json
import math
import pickle
import random
import statistics

import numpy as np
import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    ModuleMutator,
    RetiariiExperiment,
    SampleError,
    Sampler,
    SpaceError,
    fixed_arch,
    model_wrapper,
    strategy,
)
from retiarii_py.mutators import SearchSpace, extract_mutation_from_pt_module, replay
from retiarii_py.report.content import content_of
from retiarii_py.space.ranges import RangeDecision
from retiarii_py.space.values import shown
from tests.space.spaces import build, samples_of, space_of


@model_wrapper
class Mlp(nn.Sequential):
    def __init__(self, highest=0.5, log=False):
        width = nn.ValueRange(1, 4, label='width') * 8
        dropout = nn.Dropout(nn.ValueRange(0.01, highest, log=log, label='p'))
        super().__init__(nn.Linear(4, width), nn.LayerChoice([dropout, nn.Identity()], label='op'))


@pytest.mark.parametrize('seed', range(20))
def test_every_draw_is_in_range_and_comes_back_exactly(seed):
    rng = random.Random(seed)
    whole = rng.random() < 0.4
    low = rng.randint(1, 50) if whole else round(10 ** rng.uniform(-4, 2), 5)
    high = low + (rng.randint(0, 10 ** rng.randint(1, 19)) if whole else 10 ** rng.uniform(-3, 3))
    step = rng.choice([None, 3 if whole else 0.001])
    decision = pickle.loads(pickle.dumps(RangeDecision('x', 'value', low, high, rng.random() < 0.5, step)))
    indices = sorted([0, decision.size - 1, *(decision.draw(rng) for _ in range(50))])
    values = list(map(decision.option, indices))
    assert values == sorted(values)
    assert values[0] == low
    assert values[-1] <= high if step else values[-1] == high
    for value in values:
        assert type(value) is (int if whole else float)
        assert decision.stored(json.loads(json.dumps(value))) == value


def test_steps_are_the_numbers_that_one_would_write():
    assert list(nn.ValueRange(0, 0.5, step=0.1).all_options()) == [0, 0.1, 0.2, 0.3, 0.4, 0.5]
    assert list(nn.ValueRange(8, 30, step=8).all_options()) == [8, 16, 24]
    with fixed_arch({'p': 0.1 * 3, 'n': np.float64(16)}):
        assert nn.ValueRange(0, 0.5, step=0.1, label='p') == 0.3
        assert repr(nn.ValueRange(8, 30, step=8, label='n')) == '16'


@pytest.mark.parametrize(('low', 'high', 'median'), [(1e-6, 1e-2, 1e-4), (10, 100_000, 1000)])
def test_a_log_range_is_drawn_evenly_in_the_logarithm(low, high, median):
    decision = RangeDecision('x', 'value', low, high, log=True)
    rng = random.Random(0)
    assert statistics.median(decision.option(decision.draw(rng)) for _ in range(2000)) == pytest.approx(median, rel=0.3)


@pytest.mark.parametrize(
    ('arguments', 'words'),
    [
        ({'low': 2, 'high': 1}, 'above high'),
        ({'low': 0, 'high': 1.0, 'log': True}, 'low above 0'),
        ({'low': 0, 'high': 1, 'step': 0}, 'step must be'),
        ({'low': 0, 'high': math.inf}, 'finite'),
        ({'low': '1e-5', 'high': 1}, 'plain numbers'),
    ],
)
def test_a_wrong_range_is_named(arguments, words):
    with pytest.raises((SpaceError, TypeError), match=f"'lr'.*{words}"):
        nn.ValueRange(**arguments, label='lr')


@pytest.mark.parametrize('wrong', [{'p': 0.6}, {'p': math.nan}, {'p': '0.1'}, {'width': 2.5}, {'width': True}])
def test_a_value_outside_the_range_is_refused(wrong):
    with pytest.raises(SampleError, match=r'which takes an? \w+ from'):
        build(Mlp, {'width': 2, 'op': 0, 'p': 0.1, **wrong})


def test_a_range_is_a_depth_and_finds_sizes_that_a_layer_accepts():
    def make():
        convolution = nn.Conv2d(nn.ValueRange(5, 500, label='a'), nn.ValueRange(5, 500, label='b'), 1, groups=4)
        depth = nn.ValueChoice.to_int(nn.ValueRange(0.5, 1, label='scale') * 4)
        return nn.Sequential(convolution, nn.Repeat(nn.ReLU(), depth))

    Space = space_of(make)
    assert (Space().body[1].min_depth, Space().body[1].max_depth) == (2, 4)
    assert len(build(Space, {'a': 8, 'b': 12, 'scale': 0.8}).body[1]) == 3


def test_a_grid_needs_a_step():
    assert len(samples_of(space_of(lambda: nn.Dropout(nn.ValueRange(0, 0.5, step=0.25))))) == 3
    with pytest.raises(SpaceError, match=r"'p'.*step"):
        strategy.GridSearch()._begin(SearchSpace(Mlp()), 0, {})


def test_a_supernet_holds_steps_and_refuses_the_rest():
    from retiarii_py.oneshot import Supernet

    supernet = Supernet(space_of(lambda: nn.Linear(4, nn.ValueRange(8, 24, step=8, label='width')))())
    supernet.select({'width': 16})
    assert supernet(torch.ones(1, 4)).shape == (1, 16)
    with pytest.raises(SpaceError, match=r"'p'.*step"):
        Supernet(Mlp())


def test_a_sampler_may_answer_between_what_it_is_offered():
    class Between(Sampler):
        def choice(self, candidates, mutator, model, index):
            return 0.123456789 if mutator.label == 'p' else candidates[0]

    model, mutators = extract_mutation_from_pt_module(Mlp())
    for mutator in mutators:
        model = mutator.bind_sampler(Between()).apply(model)
    assert model.build()[1].p == 0.123456789


class Regularize(ModuleMutator):
    def mutate_module(self, name, module):
        slope = self.choice(nn.ValueRange(0.01, 0.3, log=True), label='slope')
        p = nn.ValueRange(0, 0.5)
        return torch.nn.Sequential(torch.nn.LeakyReLU(slope), nn.Dropout(p), nn.Dropout(p / 2))


def test_a_module_mutator_takes_ranges():
    def mlp():
        return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())

    mutator = Regularize(types=torch.nn.ReLU, label='m')
    space = SearchSpace(mlp(), applied_mutators=[mutator])
    rng = random.Random(0)
    sample = space.walk(lambda decision: decision.draw(rng))
    assert list(sample) == ['slope', 'm/0', 'm/1']
    with fixed_arch(sample):
        rewritten = mutator.rewrite(mlp())
    *_, replayed = replay(space, space.mutate(sample)[1].history)
    for network in (space.build(sample), rewritten, replayed.build()):
        activation, first, second = network[1]
        assert (activation.negative_slope, first.p, second.p) == (sample['slope'], sample['m/1'], sample['m/1'] / 2)


def evaluate(model_cls, lr):
    return {'default': -abs(math.log10(lr) + 3), 'lr': lr, 'p': getattr(model_cls()[1], 'p', 0)}


def experiment_on(model):
    evaluator = FunctionalEvaluator(evaluate, lr=nn.ValueRange(1e-5, 1e-1, log=True))
    search = strategy.RegularizedEvolution(population_size=15, mutation_prob=0, seed=0)
    return RetiariiExperiment(model, evaluator, strategy=search)


def test_a_search_stores_resumes_and_reports_ranges(make_config):
    experiment = experiment_on(Mlp())
    first = {'width': 2, 'op': 0, 'p': 1 / 3, 'evaluator_1': 3e-4}
    experiment.enqueue(first)
    experiment.run(make_config(max_trial_number=20))
    resumed = experiment_on(Mlp())
    resumed.resume(experiment.directory, make_config(max_trial_number=30))
    trials = {trial.id: trial for trial in resumed.trials}
    assert resumed.trials[0].sample == first
    for trial in trials.values():
        assert (trial.metrics['lr'], trial.metrics['p']) == (trial.sample['evaluator_1'], trial.sample.get('p', 0))
        assert list(replay(resumed.space, trial.history))[-1].sample == trial.sample
        if trial.parent_id is not None:
            parent = trials[trial.parent_id].sample
            assert sum(parent.get(label, value) != value for label, value in trial.sample.items()) == 1

    content = json.loads(content_of(experiment.directory))
    labels = {label['name']: label for label in content['labels']}
    assert labels['evaluator_1']['candidates'] == ['a number from 1e-05 to 0.1, on a log scale']
    assert '0.3333' in labels['p']['options']
    assert repr(1 / 3) in labels['p']['literals']
    importance = dict(zip(labels, content['importance'], strict=True))
    assert importance['evaluator_1'] > 4 * importance['p']


def test_numbers_are_printed_with_few_digits():
    values = [0.000312345678912, 0.0003125, 12345.678912, 0.99991234567, 1_000_003, 'relu']
    assert list(map(shown, values)) == ['0.0003123', '0.0003125', '12350.0', '0.99991235', '1000003', 'relu']


@pytest.mark.parametrize(
    'width',
    [
        lambda: nn.ValueRange(1e1, 1e2),
        lambda: 32 * nn.ValueChoice([0.5, 1.0]),
        lambda: 32 / nn.ValueChoice([1, 2]),
    ],
)
def test_a_float_for_a_size_is_refused_by_name(width):
    @model_wrapper
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(3, width(), 3))

    with pytest.raises(SpaceError, match=r'out_channels of a Conv2d must be a whole number.*test_ranges.py.*to_int'):
        Net()
