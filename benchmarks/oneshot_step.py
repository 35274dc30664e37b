"""The time of one DARTS step, architecture and weights, beside NNI 3.0's on the same spaces.

    python benchmarks/oneshot_step.py [--rounds 3] [--steps 20] [--space NAME]

Both run inside their Lightning trainer on one thread, in turns. A figure is the median CPU time between two batches.
NNI runs in this process, without its server.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import nni
import nni.nas.nn.pytorch as their_nn
import pytorch_lightning as pl
import torch
from nni.nas import evaluator as their_evaluator
from nni.nas.execution import SequentialExecutionEngine
from nni.nas.space import RawFormatModelSpace
from nni.nas.strategy import DARTS as TheirDarts
from torch import Tensor
from torch.utils.data import TensorDataset

import retiarii_py.nn as nn
from retiarii_py import RetiariiExeConfig, RetiariiExperiment, model_wrapper, strategy
from retiarii_py.evaluator import Classification, DataLoader

BATCH = 32
LAYERS = ('Conv2d', 'BatchNorm2d', 'Linear', 'LayerNorm', 'MultiheadAttention')
OURS = SimpleNamespace(
    choice=lambda label, values: nn.ValueChoice(values, label=label),
    **{name: getattr(nn, name) for name in (*LAYERS, 'LayerChoice', 'Cell')},
)
THEIRS = SimpleNamespace(
    choice=nni.choice,
    LayerChoice=their_nn.LayerChoice,
    Cell=their_nn.Cell,
    **{name: getattr(their_nn, f'Mutable{name}') for name in LAYERS},
)


def operations() -> dict[str, torch.nn.Module]:
    def convolution(kernel: int, groups: int) -> torch.nn.Module:
        layer = nn.Conv2d(16, 16, kernel, padding=kernel // 2, groups=groups)
        return nn.Sequential(nn.ReLU(), layer, nn.BatchNorm2d(16))

    found = {'conv3': convolution(3, 1), 'conv1': convolution(1, 1), 'depthwise5': convolution(5, 16)}
    return {**found, 'pool': nn.AvgPool2d(3, 1, 1), 'skip': nn.Identity()}


def pooled(*layers: torch.nn.Module) -> list[torch.nn.Module]:
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def tiny(library: Any) -> list[torch.nn.Module]:
    choices = [library.LayerChoice([nn.Linear(16, 16), nn.Tanh(), nn.Identity()], label=f'op{i}') for i in range(8)]
    return [*choices, nn.Linear(16, 10)]


def layer_choices(library: Any) -> list[torch.nn.Module]:
    choices = [library.LayerChoice(operations(), label=f'op{i}') for i in range(4)]
    return [*pooled(nn.Conv2d(3, 16, 3, padding=1), *choices), nn.Linear(16, 10)]


def cell(library: Any) -> list[torch.nn.Module]:
    return [*pooled(nn.Conv2d(3, 16, 3, padding=1), library.Cell(operations(), 3, label='cell')), nn.Linear(48, 10)]


def sizes(library: Any) -> list[torch.nn.Module]:
    layers, width = [], 3
    for index in range(4):
        inputs, width = width, library.choice(f'width{index}', [8, 16, 24])
        kernel = library.choice(f'kernel{index}', [3, 5])
        layers += [library.Conv2d(inputs, width, kernel, padding=kernel // 2), library.BatchNorm2d(width), nn.ReLU()]
    return [*pooled(*layers), library.Linear(width, 10)]


class Attend(nn.Module):
    def __init__(self, library: Any, width: Any, hidden: Any) -> None:
        super().__init__()
        self.attention, self.norm = library.MultiheadAttention(width, 4, batch_first=True), library.LayerNorm(width)
        self.mlp = nn.Sequential(library.Linear(width, hidden), nn.GELU(), library.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x + self.attention(x, x, x)[0])
        return x + self.mlp(x)


def attention(library: Any) -> list[torch.nn.Module]:
    width = library.choice('width', [32, 48, 64])
    blocks = [Attend(library, width, library.choice(f'hidden{i}', [64, 96, 128])) for i in range(3)]
    return [library.Linear(8, width), *blocks, library.Linear(width, 10), nn.Flatten(), nn.Linear(320, 10)]


SPACES: dict[str, tuple[Callable[[Any], list[torch.nn.Module]], tuple[int, ...]]] = {
    'Tiny linear layers': (tiny, (16,)),
    'Convolutional layer choices': (layer_choices, (3, 16, 16)),
    'A cell': (cell, (3, 16, 16)),
    'Widths and kernel sizes': (sizes, (3, 16, 16)),
    'Transformer widths': (attention, (32, 8)),
}


@model_wrapper
class Ours(nn.Sequential):
    def __init__(self, build: Callable[[Any], list[torch.nn.Module]]) -> None:
        super().__init__(*build(OURS))


class Theirs(their_nn.ModelSpace):
    def __init__(self, build: Callable[[Any], list[torch.nn.Module]]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*build(THEIRS))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class Clock(pl.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: Any) -> None:
        self.times.append(time.process_time())


def step_times(ours: bool, build: Any, shape: tuple[int, ...], steps: int) -> list[float]:
    data, clock = TensorDataset(torch.randn(steps * BATCH, *shape), torch.randint(10, (steps * BATCH,))), Clock()
    loader = (DataLoader if ours else their_evaluator.pytorch.DataLoader)(data, batch_size=BATCH)
    arguments: dict[str, Any] = {'train_dataloaders': loader, 'val_dataloaders': loader, 'num_classes': 10}
    arguments.update(max_epochs=1, callbacks=[clock], logger=False, accelerator='cpu')
    arguments.update(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    if ours:
        with tempfile.TemporaryDirectory() as directory:
            config = RetiariiExeConfig(experiment_working_directory=directory, log_level='warning')
            RetiariiExperiment(Ours(build), Classification(**arguments), strategy=strategy.DARTS()).run(config)
    else:
        evaluator = their_evaluator.pytorch.Classification(export_onnx=False, **arguments)
        TheirDarts()(RawFormatModelSpace(Theirs(build), evaluator), SequentialExecutionEngine())
    return [after - before for before, after in itertools.pairwise(clock.times[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument('--steps', type=int, default=20)
    parser.add_argument('--space', action='append', choices=SPACES, help='only this row; may be repeated')
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter('ignore')
    print('| Space | retiarii-py | NNI 3.0 | Ratio |\n|---|---|---|---|')
    for name in options.space or SPACES:
        build, shape = SPACES[name]
        times: dict[bool, list[float]] = {True: [], False: []}
        for _, ours in itertools.product(range(options.rounds), times):
            times[ours] += step_times(ours, build, shape, options.steps)
        mine, theirs = (statistics.median(each) * 1000 for each in times.values())
        print(f'| {name} | {mine:.1f} ms | {theirs:.1f} ms | {mine / theirs:.2f} |', flush=True)


if __name__ == '__main__':
    main()
