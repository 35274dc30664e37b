"""How often each one-shot method, with its defaults, finds an answer that was planted in the data.

    python benchmarks/oneshot_planted.py [--seeds 10] [--epochs 15]

In each task one option of every choice can fit the data. The seed moves it, and draws the data and the weights.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import retiarii_py.nn as nn
from retiarii_py import RetiariiExeConfig, RetiariiExperiment, model_wrapper, strategy
from retiarii_py.evaluator import Classification, Lightning, Regression

METHODS = ('DARTS', 'GumbelDARTS', 'Proxyless', 'ENAS', 'RandomOneShot')
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    'identity': lambda x: x,
    'abs': lambda x: 2 * x.abs() - 1.6,  # about centred, as the others are
    'sine': lambda x: torch.sin(3 * x),
    'cosine': lambda x: torch.cos(3 * x),
}
Task = tuple[torch.nn.Module, Lightning, dict[str, Any]]


class Feature(nn.Module):
    """A linear map of a fixed function of the input."""

    def __init__(self, name: str, inputs: int, outputs: int) -> None:
        super().__init__()
        self.name, self.linear = name, nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(FUNCTIONS[self.name](x))


@model_wrapper
class Parallel(nn.Module):
    """Four layer choices side by side, and a choice of the columns that a fifth branch reads: 1,024 candidates."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.LayerChoice({name: Feature(name, 2, 1) for name in FUNCTIONS}, label=f'op{index}') for index in range(4)
        )
        self.source = nn.InputChoice(4, label='source')
        self.direct = nn.Linear(2, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = x.split(2, 1)
        return self.direct(self.source(list(parts[4:]))) + sum(op(parts[i]) for i, op in enumerate(self.branches))


class Keep(nn.Module):
    """A linear map of one of three blocks of columns."""

    def __init__(self, block: int) -> None:
        super().__init__()
        self.block, self.linear = block, nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.split(4, 1)[self.block])


@model_wrapper
class Serial(nn.Module):
    """Three choices in a row, so that no signal arrives unless all are right: 27 candidates."""

    def __init__(self, answer: list[int]) -> None:
        super().__init__()
        self.answer = answer
        self.layers = nn.ModuleList(nn.LayerChoice([Keep(k) for k in range(3)], label=f'op{i}') for i in range(3))

    def forward(self, x: Tensor) -> Tensor:
        signal, *noise = x.split(4, 1)
        for layer, place in zip(self.layers, self.answer, strict=True):
            blocks = [noise.pop(), noise.pop()]
            signal = layer(torch.cat([*blocks[:place], signal, *blocks[place:]], 1))
        return signal


def training(x: Tensor, y: Tensor, epochs: int) -> dict[str, Any]:
    train, val = (TensorDataset(*half) for half in zip(x.chunk(2), y.chunk(2), strict=True))
    loaders = {'train_dataloaders': DataLoader(train, 32, True), 'val_dataloaders': DataLoader(val, 32, True)}
    quick = {'logger': False, 'num_sanity_val_steps': 0, 'check_val_every_n_epoch': epochs}
    return {'learning_rate': 0.02, 'max_epochs': epochs, **loaders, **quick}


def parallel(rng: random.Random, epochs: int) -> Task:
    answer: dict[str, Any] = {f'op{index}': rng.choice(list(FUNCTIONS)) for index in range(4)}
    answer['source'] = rng.randrange(4)
    x = torch.randn(1280, 16)
    parts = x.split(2, 1)
    terms = [FUNCTIONS[answer[f'op{index}']](parts[index]) for index in range(4)] + [parts[4 + answer['source']]]
    y = sum(term.sum(1, keepdim=True) / term.std() for term in terms) / 3
    return Parallel(), Regression(**training(x, y, epochs)), answer


def serial(rng: random.Random, epochs: int) -> Task:
    places = [rng.randrange(3) for _ in range(3)]
    x = torch.randn(1280, 28)
    evaluator = Classification(**training(x, x[:, :4].argmax(1), epochs))
    return Serial(places), evaluator, {f'op{index}': place for index, place in enumerate(places)}


def recovers(method: str, task: Callable[[random.Random, int], Task], seed: int, epochs: int) -> bool:
    torch.manual_seed(seed)
    space, evaluator, answer = task(random.Random(seed), epochs)
    experiment = RetiariiExperiment(space, evaluator, strategy=getattr(strategy, method)(seed=seed))
    with tempfile.TemporaryDirectory() as directory:
        experiment.run(RetiariiExeConfig(experiment_working_directory=directory, log_level='warning'))
        return experiment.export_top_models() == [answer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=10)
    parser.add_argument('--epochs', type=int, default=15)
    parser.add_argument('--methods', nargs='+', choices=METHODS, default=METHODS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print('| Method | Parallel | Serial |\n|---|---|---|')
    for method in options.methods:
        hits = [
            sum(recovers(method, task, seed, options.epochs) for seed in range(options.seeds))
            for task in (parallel, serial)
        ]
        print(f'| `{method}` |', *(f'{count} of {options.seeds} |' for count in hits), flush=True)


if __name__ == '__main__':
    main()
