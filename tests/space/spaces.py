"""Spaces that several test modules use."""

import torch

import retiarii_py.nn as nn
from retiarii_py import fixed_arch, model_wrapper
from retiarii_py.mutators import SearchSpace
from retiarii_py.strategy.base import grid


@model_wrapper
class Net(nn.Module):
    """3 widths, each with 2 + 4 + 8 bodies."""

    def __init__(self, classes=10):
        super().__init__()
        width = nn.ValueChoice([4, 8, 16], label='width')
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.body = nn.Repeat(
            lambda i: nn.LayerChoice(
                {'conv': nn.Conv2d(width, width, 3, padding=1), 'skip': nn.Identity()}, label=f'op{i}'
            ),
            (1, 3),
            label='depth',
        )
        self.head = nn.Linear(width * 64, classes)

    def forward(self, x):
        return self.head(self.body(self.stem(x)).flatten(1))


def space_of(make):
    """A space class whose `body` is what `make()` returns."""

    @model_wrapper
    class Space(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = make()

        def forward(self, *inputs):
            return self.body(*inputs)

    return Space


def samples_of(cls, evaluator=None):
    return list(grid(SearchSpace(cls(), evaluator)))


def build(cls, sample):
    with fixed_arch(sample):
        return cls()


def shapes(model):
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def images():
    return torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))
