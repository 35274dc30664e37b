"""Small models and measures that several profiler tests share."""

import torch
from torch import nn

from retiarii_py.profiler.recording.log import MemoryKind

MiB = 1 << 20


class Lambda(nn.Module):
    """`forward` is `function(self, ...)`. It has a 16 to 16 layer `linear`, and the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.linear = function, nn.Linear(16, 16)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.Dropout(0.1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device='meta')


def figures(result):
    return result.peak_allocated, result.peak_reserved, result.params, result.flops


def operators(result):
    return [op.name.removeprefix('aten.') for op in result._loop.log.operators]


def kept(result):
    """The bytes that the forward pass and the loss leave alive for backward."""
    log = result._loop.log
    end = next(op.start for op in log.operators if op.phase == 'backward')
    live = set(log.created(0, end)) - set(log.freed(0, end))
    return sum(storage.nbytes for storage in live if storage.kind is MemoryKind.ACTIVATIONS)
