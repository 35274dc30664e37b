"""Regret on made-up problems of several shapes, so that no strategy is judged by one table alone.

    python benchmarks/search_shapes.py --seeds 5

Each seed draws a new problem. Regret is the noise-free distance from the optimum to the trial that scored best, in
standard deviations of the space.
"""

import argparse
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from nas_bench_201 import Choices, search

from retiarii_py import model_wrapper, nn, strategy
from retiarii_py.mutators import SearchSpace

Sample = dict[str, Any]


@dataclass
class Problem:
    space: nn.Module
    value: Callable[[Sample], float]
    optimum: float
    noise: float = 0.0


def numeric(numbers: np.random.Generator) -> Problem:
    """Six numbers of 21 values each: a rotated bowl, with ripples."""
    center, rotation = numbers.integers(3, 18, 6), np.linalg.qr(numbers.normal(size=(6, 6)))[0]

    def value(sample: Sample) -> float:
        offset = rotation @ ([sample[f'x{index}'] for index in range(6)] - center) * np.geomspace(0.03, 0.2, 6)
        return -math.sqrt((offset**2 + 0.1 * np.sin(4 * offset) ** 2).sum())

    return Problem(Choices({f'x{index}': range(21) for index in range(6)}), value, 0.0)


def training(numbers: np.random.Generator) -> Problem:
    """The best learning rate depends on the optimizer and the batch, a large one diverges, and four labels are idle."""
    best_rate = dict(zip(('sgd', 'adam', 'lion'), numbers.uniform(-4, -1.5, 3), strict=True))
    handicap = dict(zip(best_rate, numbers.permutation([0, 0.3, 0.6]), strict=True))
    choices = {
        'optimizer': list(best_rate),
        'rate': [10 ** (step / 4) for step in range(-22, 1)],
        'batch': [16, 32, 64, 128, 256],
        'dropout': [0.0, 0.1, 0.2, 0.3, 0.4, 0.5],
        'width': [32, 64, 128, 256, 512],
        **{f'idle{index}': ['a', 'b', 'c'] for index in range(4)},
    }

    def value(sample: Sample) -> float:
        miss = math.log10(sample['rate'] * 64 / sample['batch']) - best_rate[sample['optimizer']]
        rest = handicap[sample['optimizer']] + 8 * (sample['dropout'] - 0.2) ** 2 + 32 / sample['width'] - 1 / 16
        return -8.0 if miss > 1 else -min(miss**2, 4) - rest

    return Problem(Choices(choices), value, 0.0, noise=0.002)


@model_wrapper
class Stack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Repeat(self.block, (2, 8), label='depth')

    @staticmethod
    def block(index: int) -> nn.Module:
        convolution = nn.Conv2d(1, 1, nn.ValueChoice([1, 3, 5], label=f'kernel{index}'))
        return nn.LayerChoice({'skip': nn.Identity(), 'pool': nn.MaxPool2d(1), 'conv': convolution}, label=f'op{index}')


def conditional(numbers: np.random.Generator) -> Problem:
    """Up to eight blocks, of which only convolutions have a kernel size. Depth has a price."""
    gains = numbers.normal([0, 0, 0.3, 0.5, 0.4], 0.5, (8, 5)) - np.linspace(0, 1.2, 8)[:, None]
    column = {'skip': 0, 'pool': 1, 1: 2, 3: 3, 5: 4}

    def value(sample: Sample) -> float:
        return sum(gains[at, column[sample.get(f'kernel{at}', sample[f'op{at}'])]] for at in range(sample['depth']))

    return Problem(Stack(), value, gains.max(axis=1).cumsum()[1:].max())


def chain(numbers: np.random.Generator, labels: int, size: int, shared: float, pairs: float, noise: float) -> Problem:
    """Layers of unequal weight. An operation has an effect that all layers share, one of its own, and one in a pair."""
    alone = numbers.lognormal(0, 0.5, (labels, 1)) * numbers.normal(
        shared * numbers.normal(size=size), 1, (labels, size)
    )
    together = numbers.normal(0, pairs, (labels - 1, size, size))
    best = alone[0]
    for index in range(1, labels):
        best = (best[:, None] + together[index - 1]).max(axis=0) + alone[index]
    names = [f'op{index}' for index in range(size)]

    def value(sample: Sample) -> float:
        picks, at = [names.index(sample[f'layer{index}']) for index in range(labels)], np.arange(labels)
        return float(alone[at, picks].sum() + together[at[:-1], picks[:-1], picks[1:]].sum())

    return Problem(Choices({f'layer{index}': names for index in range(labels)}), value, best.max(), noise)


def widths(numbers: np.random.Generator) -> Problem:
    """Seven widths with diminishing returns, each of which can overfit."""
    sizes, weights, needs = np.arange(8, 72, 8), numbers.lognormal(0, 0.6, (7, 1)), numbers.uniform(32, 96, (7, 1))
    gains = weights * (np.log(sizes) - sizes / needs)

    def value(sample: Sample) -> float:
        return sum(gains[index, sample[f'width{index}'] // 8 - 1] for index in range(7))

    choices = {f'width{index}': sizes.tolist() for index in range(7)}
    return Problem(Choices(choices), value, gains.max(axis=1).sum(), noise=0.1)


PROBLEMS: dict[str, Callable[[np.random.Generator], Problem]] = {
    'Numeric': numeric,
    'Training': training,
    'Widths': widths,
    'Conditional': conditional,
    'Rugged': lambda numbers: chain(numbers, labels=8, size=4, shared=0, pairs=1, noise=0),
    'Noisy': lambda numbers: chain(numbers, labels=8, size=4, shared=0.7, pairs=0.3, noise=0.5),
    '30 labels': lambda numbers: chain(numbers, labels=30, size=6, shared=0.7, pairs=0.3, noise=0.05),
}


def regret(problem: Problem, name: str, seed: int) -> float:
    """After 100 trials."""
    space, rng = SearchSpace(problem.space), random.Random(seed)
    spread = statistics.stdev(problem.value(space.walk(lambda each: each.draw(rng))) for _ in range(200))
    value, noise = problem.value, problem.noise * spread

    def measure(sample: Sample) -> float:
        return value(sample) + random.Random(SearchSpace.key(sample)).gauss(0, noise)

    trials = search(problem.space, measure, getattr(strategy, name)(seed=seed))
    return (problem.optimum - problem.value(max(trials, key=lambda trial: trial.metric).sample)) / spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--methods', nargs='+', default=('Random', 'RegularizedEvolution', 'TPE', 'Bayesian'))
    parser.add_argument('--seeds', type=int, default=2)
    arguments = parser.parse_args()
    print(f'| Mean regret after 100 trials | {" | ".join(PROBLEMS)} |\n|{"---|" * (len(PROBLEMS) + 1)}')
    for name in arguments.methods:
        means = [
            statistics.mean(regret(make(np.random.default_rng(seed)), name, seed) for seed in range(arguments.seeds))
            for make in PROBLEMS.values()
        ]
        print(f'| `{name}` | {" | ".join(f"{mean:.2f}" for mean in means)} |', flush=True)


if __name__ == '__main__':
    main()
