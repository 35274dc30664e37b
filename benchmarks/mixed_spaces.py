"""Regret after 50 trials on made-up problems with ranges and categories, beside Optuna's samplers.

    python benchmarks/mixed_spaces.py --seeds 10

Each seed draws a new problem, whose least loss is 0. Regret is the least loss found, in hundredths of the median loss.
"""

import argparse
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from nas_bench_201 import search

from retiarii_py import model_wrapper, nn, strategy
from retiarii_py.mutators import SearchSpace

Sample = dict[str, Any]

STRATEGIES = ('Random', 'TPE', 'Bayesian')
PEERS = ('TPESampler', 'GPSampler')
TRIALS = 50


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False


@dataclass
class Problem:
    ranges: dict[str, Range]
    categories: dict[str, list[str]]
    loss: Callable[[Sample], float]


@model_wrapper
class Mixed(nn.Module):
    def __init__(self, ranges: dict[str, Range], categories: dict[str, list[str]]) -> None:
        super().__init__()
        self.numbers = [nn.ValueRange(low, high, log=log, label=label) for label, (low, high, log) in ranges.items()]
        self.names = [nn.ValueChoice(names, label=label) for label, names in categories.items()]


def training(numbers: np.random.Generator) -> Problem:
    """The best learning rate depends on the optimizer, and a large one diverges."""
    best_rate = dict(zip(('sgd', 'adam', 'lion'), numbers.uniform(-4, -1.5, 3), strict=True))
    handicap = dict(zip(best_rate, numbers.permutation([0, 0.3, 0.6]), strict=True))
    activation = dict(zip(('relu', 'gelu', 'tanh'), numbers.permutation([0, 0.1, 0.3]), strict=True))
    best_decay = numbers.uniform(-5, -2)
    best_dropout = numbers.uniform(0.05, 0.4)

    def loss(sample: Sample) -> float:
        miss = math.log10(sample['rate']) - best_rate[sample['optimizer']]
        regularizing = (
            0.1 * (math.log10(sample['decay']) - best_decay) ** 2 + 8 * (sample['dropout'] - best_dropout) ** 2
        )
        rest = handicap[sample['optimizer']] + activation[sample['activation']] + regularizing
        return 8.0 if miss > 1 else min(miss**2, 4) + rest

    ranges = {'rate': Range(1e-5, 1.0, log=True), 'decay': Range(1e-6, 0.1, log=True), 'dropout': Range(0.0, 0.6)}
    return Problem(ranges, {'optimizer': list(best_rate), 'activation': list(activation)}, loss)


def bowl(numbers: np.random.Generator, shift: float, ripples: float) -> Problem:
    """A rotated bowl in four numbers. Each of three categories adds to the loss, and moves the center by `shift`."""
    center = numbers.uniform(-0.5, 0.5, 4)
    rotation = np.linalg.qr(numbers.normal(size=(4, 4)))[0]
    penalties = [numbers.permutation([0, *numbers.uniform(0.1, 0.6, 3)]) for _ in range(3)]
    shifts = numbers.uniform(-shift, shift, (3, 4, 4))

    def loss(sample: Sample) -> float:
        picks = ['abcd'.index(sample[f'c{index}']) for index in range(3)]
        point = np.array([sample[f'x{index}'] for index in range(4)])
        offset = rotation @ (point - center - shifts[range(3), picks].sum(axis=0)) * np.geomspace(0.5, 1.5, 4)
        penalty = sum(each[pick] for each, pick in zip(penalties, picks, strict=True))
        return float((offset**2 + ripples * np.sin(6 * offset) ** 2).sum() + penalty)

    ranges = {f'x{index}': Range(-1.0, 1.0) for index in range(4)}
    return Problem(ranges, {f'c{index}': list('abcd') for index in range(3)}, loss)


PROBLEMS: dict[str, Callable[[np.random.Generator], Problem]] = {
    'Training': training,
    'Bowl': lambda numbers: bowl(numbers, shift=0, ripples=0),
    'Moving bowl': lambda numbers: bowl(numbers, shift=0.16, ripples=0),
    'Rippled bowl': lambda numbers: bowl(numbers, shift=0, ripples=0.15),
}


def run_peer(name: str, problem: Problem, seed: int) -> float:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        for label, (low, high, log) in problem.ranges.items():
            trial.suggest_float(label, low, high, log=log)
        for label, names in problem.categories.items():
            trial.suggest_categorical(label, names)
        return problem.loss(trial.params)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=getattr(optuna.samplers, name)(seed=seed))
    study.optimize(objective, n_trials=TRIALS)
    return study.best_value


def regret(name: str, problem: Problem, seed: int) -> float:
    model = Mixed(problem.ranges, problem.categories)
    space = SearchSpace(model)
    rng = random.Random(seed)
    median = statistics.median(problem.loss(space.walk(lambda decision: decision.draw(rng))) for _ in range(200))
    if name in PEERS:
        return 100 * run_peer(name, problem, seed) / median
    trials = search(model, problem.loss, getattr(strategy, name)(optimize_mode='minimize', seed=seed), TRIALS)
    return 100 * min(trial.metric for trial in trials) / median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--methods', nargs='+', choices=STRATEGIES + PEERS, default=STRATEGIES + PEERS)
    parser.add_argument('--seeds', type=int, default=2)
    parser.add_argument('--first-seed', type=int, default=1000, help='the defaults of Bayesian were set on lower ones')
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(f'| Mean regret after {TRIALS} trials | {" | ".join(PROBLEMS)} |\n|{"---|" * (len(PROBLEMS) + 1)}')
    for name in arguments.methods:
        cells = []
        for make in PROBLEMS.values():
            found = np.array([regret(name, make(np.random.default_rng(seed)), seed) for seed in seeds])
            cells.append(f'{found.mean():.1f} ± {found.std() / max(len(found) - 1, 1) ** 0.5:.1f}')
        title = f"Optuna's `{name}`" if name in PEERS else f'`{name}`'
        print(f'| {title} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
