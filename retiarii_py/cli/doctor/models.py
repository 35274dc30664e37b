"""The models whose costs the doctor predicts and measures. Each takes a few hundred MiB to train."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import nn


class Specimen(NamedTuple):
    """A model, and the shape of its batch."""

    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]


def _convolutional() -> nn.Module:
    def unit(inputs: int, groups: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, 64, 3, padding=1, groups=groups), nn.BatchNorm2d(64), nn.ReLU())

    body = [unit(64, groups) for groups in (1, 64, 1, 64, 1, 64, 1)]
    return nn.Sequential(unit(3), *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def _attention() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)))


def _recurrent() -> nn.Module:
    return nn.LSTM(256, 512, num_layers=2, batch_first=True)


CONVOLUTIONAL = Specimen('convolutional', _convolutional, (32, 3, 64, 64))
SPECIMENS = (
    CONVOLUTIONAL,
    Specimen('attention', _attention, (16, 512, 256)),
    Specimen('recurrent', _recurrent, (64, 128, 256)),
)
