"""Every strategy that learns treats a range as ordered and continuous."""

import math
import statistics

import pytest

import retiarii_py.nn as nn
from retiarii_py import model_wrapper, strategy
from retiarii_py.mutators import SearchSpace
from tests.strategy.problems import LEARNERS, distinct, drive, experiment


@model_wrapper
class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lr = nn.ValueRange(1e-6, 1.0, log=True, label='lr')
        self.width = nn.ValueRange(8, 2048, log=True, label='width')
        self.drop = nn.LayerChoice([nn.Identity(), nn.Dropout(nn.ValueRange(0, 0.9, label='p'))], label='drop')


def mixed_metric(sample):
    penalty = (math.log10(sample['lr']) + 4.3) ** 2 + math.log2(sample['width'] / 48) ** 2 / 2
    return -penalty - (4 * (sample['p'] - 0.3) ** 2 if sample['drop'] else 1)


def late_metric(make):
    runs = [drive(make(), SearchSpace(Mixed()), mixed_metric, 50, seed=seed) for seed in range(2)]
    assert [distinct(trials) for trials in runs] == [50, 50]
    return statistics.median(trial.metric for trials in runs for trial in trials[30:])


@pytest.mark.parametrize('name', LEARNERS)
def test_it_closes_in_on_the_best_numbers(name):
    assert late_metric(LEARNERS[name]) > late_metric(strategy.Random) / 2


@model_wrapper
class Plane(nn.Module):
    def __init__(self):
        super().__init__()
        self.point = [nn.ValueRange(0.0, 1.0, label=label) for label in 'xy']
        self.kinds = [nn.ValueChoice(list('abcd'), label=label) for label in ('first', 'second')]


def test_bayesian_tries_other_categories_before_it_polishes_the_last_digit():
    def metric(sample):
        bonus = (sample['first'] == 'c') + (sample['second'] == 'a')
        return bonus / 50 - (sample['x'] - 0.3) ** 2 - (sample['y'] - 0.6) ** 2

    for seed in range(2):
        trials = drive(strategy.Bayesian(), SearchSpace(Plane()), metric, 45, seed=seed)
        assert max(trial.metric for trial in trials) > 0.038


def test_bayesian_closes_in_on_a_smooth_optimum_despite_diverged_trials():
    def metric(sample):
        return -1e9 if sample['x'] > 0.8 else -((sample['x'] - 0.3) ** 2) - (sample['y'] - 0.6) ** 2

    runs = [drive(strategy.Bayesian(), SearchSpace(Plane()), metric, 45, seed=seed) for seed in range(3)]
    assert statistics.median(max(trial.metric for trial in trials) for trials in runs) > -1e-3


def test_a_range_made_while_training_is_told_where_it_belongs(make_config):
    search = experiment(Plane(), lambda sample: nn.ValueRange(0.0, 1.0, label='lr'), strategy.Random())
    search.run(make_config(max_trial_number=1))
    assert 'arguments of its evaluator' in search.trials[0].error


@model_wrapper
class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        kind = nn.ModelParameterChoice(['low', 'high', 'list'], label='kind')
        if kind == 'list':
            self.x = nn.ValueChoice([0.5, 'none'], label='x')
        else:
            self.x = nn.ValueRange(0.0, 1.0 if kind == 'low' else 10.0, label='x')


@pytest.mark.parametrize('name', LEARNERS)
def test_a_label_may_be_another_range_in_another_branch(name):
    space = SearchSpace(Branches())
    trials = drive(LEARNERS[name](), space, lambda sample: 0 if sample['x'] == 'none' else sample['x'], 25, in_flight=2)
    assert distinct(trials) == 25
    assert all(space.mutate(trial.sample)[0] == trial.sample for trial in trials)
    assert max(trial.metric for trial in trials) > 7
