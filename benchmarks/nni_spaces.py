"""Seeded spaces that mix every kind of choice, written against `nni.retiarii`. Each block keeps the shape (n, WIDTH).

A block's seed alone settles its structure, so a space is the same whichever of its parts a sample builds.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import nni.retiarii.nn.pytorch as nn
import torch
from nni.retiarii import basic_unit, model_wrapper

WIDTH = 7
SETTINGS = {'list_repeats': False}
"""`list_repeats` writes each factory `Repeat` as a list of all its blocks, the form in which NNI shifts no label."""


class Maker:
    """Draws the structure of one block."""

    def __init__(self, seed: str, level: int) -> None:
        self.seed, self.level, self.rng = seed, level, random.Random(seed)

    def label(self, name: str = '') -> str | None:
        return f'{self.seed}{name}' if self.rng.random() < 0.4 else None

    def child(self, name: object) -> Any:
        return block(f'{self.seed}-{name}', self.level - 1)

    def value(self, low: int, high: int) -> Any:
        return nn.ValueChoice(self.rng.sample(range(low, high), 2), label=self.label(f'v{self.rng.getrandbits(20)}'))


@basic_unit
class Scale(nn.Module):
    def __init__(self, factor: float, shift: float = 0.0) -> None:
        super().__init__()
        self.factor, self.shift = factor, shift

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.factor + self.shift


def bottleneck(make: Maker) -> Any:
    a, b = make.value(2, 9), make.value(1, 5)
    width = make.rng.choice(
        [a, a * 2 + b, nn.ValueChoice.max(a, b), nn.ValueChoice.to_int(a * 1.5), round(a / 2) + 1, abs(-a) | b]
    )
    last = nn.ValueChoice.condition(b > 2, True, False)
    return nn.Sequential(nn.Linear(WIDTH, width, bias=a > 4), nn.Tanh(), nn.Linear(width, WIDTH, bias=last))


def shared(make: Maker) -> Any:
    pair = nn.ValueChoice([(3, 0.5), (5, 2.0)], label='shared pair')
    return nn.Sequential(nn.Linear(WIDTH, pair[0]), Scale(pair[1]), nn.Linear(pair[0], WIDTH))


def unit(make: Maker) -> Any:
    return Scale(make.value(1, 6) / 4, shift=make.value(0, 3))


def activation(make: Maker) -> Any:
    return nn.Sequential(nn.Sigmoid(), nn.AutoActivation(make.rng.randint(1, 2), label=make.label()), nn.Tanh())


def layers(make: Maker) -> Any:
    candidates = [make.child(index) for index in range(make.rng.randint(2, 3))]
    if make.rng.random() < 0.5:
        return nn.LayerChoice(candidates, label=make.label())
    return nn.LayerChoice(dict(zip('abc', candidates, strict=False)), label=make.label())


class Inputs(nn.Module):
    def __init__(self, make: Maker) -> None:
        super().__init__()
        self.paths = nn.ModuleList([make.child(0), nn.Linear(WIDTH, WIDTH), nn.Identity()])
        reduction = make.rng.choice(['sum', 'mean', 'concat', 'none'])
        self.pick = nn.InputChoice(3, make.rng.choice([1, 2, None]), reduction, label=make.label())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        picked = self.pick([path(x) for path in self.paths])
        parts = picked if isinstance(picked, list) else [] if picked is None else picked.split(WIDTH, dim=1)
        return sum((part / place for place, part in enumerate(parts, start=1)), x)


def repeat(make: Maker) -> Any:
    form, kind = make.rng.choice(['module', 'list', 'factory']), make.rng.choice(['int', 'range', 'value', 'formula'])
    blocks: Any = make.child
    if form != 'factory':
        blocks = make.child(0) if form == 'module' else [make.child(index) for index in range(2)]
    label = make.label()
    if kind in ('value', 'formula'):
        depth = nn.ValueChoice([2, 0], label=label) if kind == 'value' else nn.ValueChoice([0, 1], label=label) + 1
        label = None
    else:
        depth = 2 if kind == 'int' else (1, 2)
    if form == 'factory' and SETTINGS['list_repeats']:
        if kind == 'range':
            depth, label = nn.ValueChoice([1, 2], label=label), None
        blocks = [make.child(index) for index in range(2)]
    return nn.Repeat(blocks, depth, label=label)


class Graph(nn.Module):
    def __init__(self, make: Maker) -> None:
        super().__init__()
        rng, self.count = make.rng, make.rng.randint(1, 2)
        operations: Any = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), lambda node, op, source: Scale(node / 2, source or 0)]
        operations = dict(zip('abc', operations, strict=True)) if rng.random() < 0.5 else operations
        merge = rng.choice(['all', 'loose_end'])
        self.cell = nn.Cell(operations, rng.randint(1, 3), rng.randint(1, 2), self.count, merge, label=make.label())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return sum(self.cell([x, -x][: self.count]).split(WIDTH, dim=1), x)


def bench_101(make: Maker) -> Any:
    operations: Any = [lambda width: nn.Linear(width, width), lambda width: nn.BatchNorm1d(width)]
    operations = dict(zip('ab', operations, strict=True)) if make.rng.random() < 0.5 else operations
    return nn.NasBench101Cell(operations, WIDTH, WIDTH, nn.Linear, make.rng.randint(3, 6), 9, label=make.label())


def bench_201(make: Maker) -> Any:
    operations = [nn.Linear, lambda inputs, outputs: nn.Tanh()]
    return nn.NasBench201Cell(operations, WIDTH, WIDTH, make.rng.randint(2, 3), label=make.label())


@model_wrapper
class Scope(nn.Module):
    def __init__(self, seed: str, level: int) -> None:
        super().__init__()
        self.first, self.second = block(f'{seed}-0', level), block(f'{seed}-1', level)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x))


def scope(make: Maker) -> Any:
    return Scope(make.seed, make.level - 1)


LEAVES: list[Callable[[Maker], Any]] = [bottleneck, shared, unit, activation, Graph, bench_101, bench_201]
BRANCHES: list[Callable[[Maker], Any]] = [layers, layers, Inputs, repeat, repeat, scope]


def block(seed: str, level: int) -> Any:
    make = Maker(seed, level)
    return make.rng.choice(BRANCHES if level and make.rng.random() < 0.75 else LEAVES)(make)


@model_wrapper
class Space(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        extra = nn.ModelParameterChoice([0, 1, 2])
        self.body = nn.Sequential(*(block(f's{seed}-{index}', 2) for index in range(3)))
        self.tail = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(extra)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.tail(self.body(x))
