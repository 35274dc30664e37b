"""Spaces whose metrics and costs are formulas, and a driver that runs a strategy on them without an engine."""

import itertools
import math
import random

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, current_trial, strategy
from retiarii_py.mutators import SearchSpace
from retiarii_py.space import model_wrapper
from retiarii_py.strategy import Proposal
from retiarii_py.trial import Cost, Trial

# With sizes that let each start to learn within a short test.
LEARNERS = {
    'RegularizedEvolution': lambda **options: strategy.RegularizedEvolution(
        population_size=8, sample_size=4, **options
    ),
    'TPE': lambda **options: strategy.TPE(startup_trials=6, **options),
    'NSGA2': lambda **options: strategy.NSGA2(population_size=6, **options),
    'PolicyBasedRL': lambda **options: strategy.PolicyBasedRL(trial_per_collect=6, learning_rate=1, **options),
    'Bayesian': strategy.Bayesian,
}
STRATEGIES = {'Random': strategy.Random, 'GridSearch': strategy.GridSearch, **LEARNERS}


@model_wrapper
class Flat(nn.Module):
    def __init__(self, **choices):
        super().__init__()
        self.values = [nn.ValueChoice(candidates, label=label) for label, candidates in choices.items()]


@model_wrapper
class Tower(nn.Module):
    """Blocks exist up to the chosen depth, and only a convolution has a kernel size."""

    def __init__(self, depth=5):
        super().__init__()
        self.width = nn.ValueChoice([8, 16, 32, 64], label='width')
        self.blocks = nn.Repeat(self.block, (1, depth), label='depth')

    @staticmethod
    def block(index):
        convolution = nn.Conv2d(1, 1, nn.ValueChoice([1, 3, 5], label=f'kernel{index}'))
        return nn.LayerChoice({'skip': nn.Identity(), 'pool': nn.MaxPool2d(1), 'conv': convolution}, label=f'op{index}')


def tower_metric(sample):
    def gain(index):
        if sample[f'op{index}'] == 'conv':
            return 1 - abs(sample[f'kernel{index}'] - (3, 5, 1)[index % 3]) / 4
        return 0 if sample[f'op{index}'] == 'skip' else -0.5

    return sum(map(gain, range(sample['depth']))) - abs(math.log2(sample['width'] / 32)) / 2


def experiment(space, metric, searcher, **options):
    """One in which `metric(sample)` stands for training."""
    evaluator = FunctionalEvaluator(lambda model_cls: metric(current_trial().sample))
    return RetiariiExperiment(space, evaluator, strategy=searcher, **options)


def trained(trials):
    return [trial for trial in trials if trial.status != 'rejected']


def distinct(trials):
    return len({SearchSpace.key(trial.sample) for trial in trials})


def widths_space(labels=6):
    return SearchSpace(Flat(**{f'w{index}': [8, 16, 32, 64, 128] for index in range(labels)}))


def widths_metric(sample):
    """Wider is better, and more so in later layers."""
    return sum((1 + index / 2) * math.log2(sample[f'w{index}'] / 8) for index in range(len(sample)))


def widths_cost(sample):
    """Of a multi-layer perceptron."""
    widths = [32, *(sample[f'w{index}'] for index in range(len(sample))), 10]
    params = sum(a * b for a, b in itertools.pairwise(widths))
    memory = 10_000 + 16 * params + 512 * sum(widths)
    return Cost(memory, -(-memory // 4096) * 4096, params, 128 * params)


def drive(searcher, space, metric, budget, *, seed=0, in_flight=1, cost=None, admits=None, limits=None):
    """The trials of a search, in the order they ended. `metric` returns `None` for a failure."""
    searcher._begin(space, seed, limits or {})
    trials, running, order = [], [], random.Random(seed)
    begun = 0
    while True:
        room = begun < budget and len(running) < in_flight and len(trials) < 5000
        asked = searcher.ask() if room else None
        if asked is not None:
            sample, parent_id = (asked.sample, asked.parent_id) if isinstance(asked, Proposal) else (asked, None)
            searcher._proposed(sample)
            trial = Trial(len(trials) + len(running) + 1, 'running', sample, parent_id=parent_id)
            trial.cost = cost(sample) if cost else None
            within = all(getattr(trial.cost, field) <= limit for field, limit in (limits or {}).items())
            if within and (admits is None or admits(trial)):
                running.append(trial)
                begun += 1
                continue
            trial.status = 'rejected'
        elif running:
            trial = running.pop(order.randrange(len(running)))
            trial.metric = metric(trial.sample)
            trial.status = 'failed' if trial.metric is None else 'succeeded'
        else:
            return trials
        trials.append(trial)
        searcher._ended(trial)
