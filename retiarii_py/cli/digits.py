"""The demo's search: a convolutional space on scikit-learn's 8x8 digits (UCI, by E. Alpaydin and C. Kaynak)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import nn, strategy
from ..evaluator import FunctionalEvaluator, report_intermediate_result, save_weights
from ..experiment import RetiariiExeConfig, RetiariiExperiment
from ..experiment.tables import format_sample
from ..profiler import Latency, MemoryProfiler
from ..space import model_wrapper
from ..strategy.objectives import Objectives
from ..units import format_seconds

Split: TypeAlias = tuple[Tensor, Tensor]
"""Images and their labels."""
Size: TypeAlias = Any
"""An integer, or a `ValueChoice` of integers: the layers of `nn` take either."""

BATCH = 64
SERVING_BATCH = 1024
EPOCHS = 8


def _unit(inputs: Size, outputs: Size, size: int, groups: Size = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Block(nn.Module):
    """A residual block with one chosen operation. `expansion` exists only in candidates that choose `inverted`."""

    def __init__(self, width: Size, index: int) -> None:
        super().__init__()
        wide = width * nn.ValueChoice([2, 6], label=f'expansion{index}')
        operations = {
            'conv3': _unit(width, width, 3),
            'conv5': _unit(width, width, 5),
            'inverted': nn.Sequential(_unit(width, wide, 1), _unit(wide, wide, 3, wide), nn.Conv2d(wide, width, 1)),
        }
        self.op = nn.LayerChoice(operations, label=f'op{index}')

    def forward(self, x: Tensor) -> Tensor:
        return x + self.op(x)


@model_wrapper
class DigitsNet(nn.Module):
    """A stem, one to three blocks, a pooling and a linear head."""

    def __init__(self) -> None:
        super().__init__()
        width: Size = nn.ValueChoice([8, 16, 32, 64], label='width')
        self.stem = _unit(1, width, 3)
        self.body = nn.Repeat(lambda index: Block(width, index), (1, 3), label='depth')
        self.pool = nn.LayerChoice({'max': nn.MaxPool2d(2), 'average': nn.AvgPool2d(2)}, label='pool')
        self.head = nn.Linear(width * 16, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.pool(self.body(self.stem(x))).flatten(1))


def load_splits() -> list[Split]:
    """Images and labels for training, for validation and for the final test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(images[part], labels[part]) for part in order.split([1077, 360, 360])]


@torch.no_grad()
def accuracy(model: torch.nn.Module, split: Split) -> float:
    """The share of `split` that `model` gets right."""
    images, labels = split
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def train(model_cls: Callable[[], torch.nn.Module], training: Split, validation: Split, lr: float) -> float:
    """Train one candidate, and return its accuracy on `validation`."""
    model = model_cls()
    images, labels = training
    optimizer = torch.optim.AdamW(model.parameters())
    steps = EPOCHS * math.ceil(len(labels) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps)
    for _ in range(EPOCHS):
        model.train()
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
        result = accuracy(model, validation)
        report_intermediate_result(result)
    save_weights(model)
    return result


def _print_front(experiment: RetiariiExperiment) -> None:
    print(f'\nThe best trade-offs of accuracy against the predicted time for {SERVING_BATCH} images on a T4')
    for sample in experiment.export_pareto_front():
        trial = next(trial for trial in experiment.trials if trial.sample == sample)
        print(f'{trial.metric:7.1%}  {format_seconds(trial.measures["latency"]):>8}  {format_sample(sample)}')


def search(trials: int, directory: str) -> bool:
    """Run the search and test its winner. Returns whether there was one."""
    training, validation, test = load_splits()
    lr = nn.ValueChoice([1e-3, 3e-3, 1e-2], label='lr')
    evaluator = FunctionalEvaluator(train, training=training, validation=validation, lr=lr)
    objectives: Objectives = {'default': 'maximize', 'latency': 'minimize'}
    evolution = strategy.RegularizedEvolution(population_size=6, sample_size=3, seed=0, objectives=objectives)
    experiment = RetiariiExperiment(DigitsNet(), evaluator, strategy=evolution)

    config = RetiariiExeConfig('local', experiment_name='digits', experiment_working_directory=directory)
    config.max_trial_number = trials
    config.trial_concurrency = 2
    config.profiler = MemoryProfiler(torch.empty(BATCH, 1, 8, 8), optimizer='adamw', gpu='L40S')
    config.memory_limit = '32MiB'
    config.measures = {'latency': Latency(torch.empty(SERVING_BATCH, 1, 8, 8), gpu='T4')}
    experiment.run(config)

    if not any(trial.status == 'succeeded' for trial in experiment.trials):
        return False
    _print_front(experiment)
    (winner,) = experiment.export_top_models(formatter='instance')
    print(f'\nThe best network gets {accuracy(winner, test):.1%} of {len(test[1])} held-out images right.')
    print(f'The report is {experiment.report()}')
    return True
