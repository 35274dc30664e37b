"""Each one-shot method on scikit-learn's digits, beside random search with the same time.

    python benchmarks/oneshot_digits.py [--seeds 2] [--epochs 12]

A pick is trained again from scratch with two seeds, and scored on 497 images that no search has seen.
"""

from __future__ import annotations

import argparse
import functools
import json
import logging
import statistics
import tempfile
import time
import warnings
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, random_split

import retiarii_py.nn as nn
from retiarii_py import RetiariiExeConfig, RetiariiExperiment, fixed_arch, model_wrapper, strategy
from retiarii_py.evaluator import Classification

METHODS = ('DARTS', 'GumbelDARTS', 'Proxyless', 'ENAS', 'RandomOneShot')
TRIAL_EPOCHS = 12


@model_wrapper
class Net(nn.Module):
    """Four of five operations, and three widths: 1,875 candidates."""

    def __init__(self) -> None:
        super().__init__()
        width = nn.ValueChoice([4, 8, 16], label='width')

        def convolution(inputs: Any, kernel: int, groups: Any = 1) -> torch.nn.Module:
            layer = nn.Conv2d(inputs, width, kernel, padding=kernel // 2, groups=groups, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU())

        def block(index: int) -> torch.nn.Module:
            learned = {'conv3': convolution(width, 3), 'conv1': convolution(width, 1)}
            learned['depthwise'] = convolution(width, 3, width)
            return nn.LayerChoice({**learned, 'pool': nn.AvgPool2d(3, 1, 1), 'skip': nn.Identity()}, label=f'op{index}')

        self.body = nn.Sequential(convolution(1, 3), nn.MaxPool2d(2), *map(block, range(4)))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).mean((2, 3)))


@functools.cache
def splits() -> list[Any]:
    x, y = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(x, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(y))
    return list(random_split(data, [900, 400, 497], torch.Generator().manual_seed(0)))


def evaluator(epochs: int, scored_on: Any) -> Classification:
    train, val = DataLoader(splits()[0], 64, shuffle=True, drop_last=True), DataLoader(scored_on, 64)
    quiet: dict[str, Any] = {'logger': False, 'enable_progress_bar': False, 'enable_checkpointing': False}
    quiet.update(enable_model_summary=False, num_sanity_val_steps=0, check_val_every_n_epoch=epochs)
    return Classification(learning_rate=0.01, train_dataloaders=train, val_dataloaders=val, max_epochs=epochs, **quiet)


@functools.cache
def retrained(sample: str) -> float:
    accuracies = []
    for seed in range(2):
        torch.manual_seed(seed)
        with fixed_arch(json.loads(sample)):
            accuracies.append(evaluator(TRIAL_EPOCHS, splits()[2]).fit(Net()) or 0.0)
    return statistics.mean(accuracies)


def search(method: Any, epochs: int, seconds: float | None = None) -> tuple[float, float, list[Any]]:
    """When it began, how long it took, and the trials that succeeded, best first."""
    experiment = RetiariiExperiment(Net(), evaluator(epochs, splits()[1]), strategy=method)
    with tempfile.TemporaryDirectory() as directory:
        config = RetiariiExeConfig('inline', experiment_working_directory=directory, log_level='error')
        config.max_experiment_duration, began = seconds, time.time()
        experiment.run(config)
        took, trials = time.time() - began, [trial for trial in experiment.trials if trial.status == 'succeeded']
    return began, took, sorted(trials, key=lambda trial: -(trial.metric or 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=2)
    parser.add_argument('--epochs', type=int, default=12)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter('ignore')
    search(strategy.DARTS(), 1)  # so that no method pays for the imports
    rows: dict[str, list[tuple[float, ...]]] = {method: [] for method in METHODS}
    for seed in range(options.seeds):
        results = {method: search(getattr(strategy, method)(seed=seed), options.epochs) for method in METHODS}
        began, _, trials = search(strategy.Random(seed=seed), TRIAL_EPOCHS, max(each[1] for each in results.values()))
        for method, (_, took, [pick, *_]) in results.items():
            in_time = [trial for trial in trials if trial.finished - began <= took] or [min(trials, key=lambda t: t.id)]
            accuracies = (100 * retrained(json.dumps(trial.sample)) for trial in (pick, in_time[0]))
            rows[method].append((took, *accuracies, len(in_time)))
    print('| Method | Time | Its pick | Random search in that time |\n|---|---|---|---|')
    for method, seeds in rows.items():
        took, ours, baseline, count = map(statistics.mean, zip(*seeds, strict=True))
        print(f'| `{method}` | {took:.1f} s | {ours:.1f}% | {baseline:.1f}% ({count:.0f} trials) |')


if __name__ == '__main__':
    main()
