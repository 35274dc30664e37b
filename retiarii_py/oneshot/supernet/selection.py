"""What a supernet computes next: for each label one option, or a mixture of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from ...errors import SpaceError
from ...space.decision import Decision, InputDecision

Path: TypeAlias = dict[str, int]
"""The number of an option for every label of a supernet, in use or not."""


@dataclass(frozen=True)
class Gate:
    """Runs one candidate, and gives `weights` the gradient that they would have if they were its one-hot vector."""

    index: int
    weights: Tensor


Setting: TypeAlias = int | list[int] | Tensor | Gate
"""An option's number, a list of inputs, or a weight for each candidate."""


class Selection:
    """The settings that all parts of one supernet read."""

    def __init__(self) -> None:
        self.settings: Mapping[str, Setting] = {}

    def __getitem__(self, label: str) -> Setting:
        return self.settings[label]

    def index(self, decision: Decision) -> int:
        """The option of a label that is set to one."""
        setting = self[decision.label]
        assert isinstance(setting, int)
        return setting

    def inputs(self, decision: InputDecision) -> list[int]:
        """The inputs of a label that is set to some."""
        setting = self[decision.label]
        return setting if isinstance(setting, list) else decision.inputs(decision.option(self.index(decision)))

    def joint(self, decisions: Iterable[Decision]) -> Tensor | None:
        """The weight of each combination, in the order of `itertools.product`. `None` if no label is mixed."""
        settings = [(decision, self[decision.label]) for decision in decisions]
        mixed = next((setting for _, setting in settings if isinstance(setting, Tensor)), None)
        if mixed is None:
            return None
        factors = [
            setting if isinstance(setting, Tensor) else torch.eye(each.size, device=mixed.device)[self.index(each)]
            for each, setting in settings
        ]
        return functools.reduce(lambda first, second: torch.outer(first, second).flatten(), factors)


class Refusal(SpaceError):
    """One-shot search, or one of its methods, cannot handle a part of a space."""


def _named(labels: Iterable[str]) -> str:
    return ', '.join(map(repr, labels))


def cannot_share(labels: Iterable[str], reason: str) -> Refusal:
    """The error for a choice that no supernet can hold."""
    return Refusal(
        f'A supernet cannot hold {_named(labels)}: {reason}. '
        'A multi-trial strategy, such as Bayesian or RegularizedEvolution, can search it.'
    )


def cannot_mix(labels: Iterable[str], reason: str) -> Refusal:
    """The error for a choice whose options cannot be weighted and added."""
    return Refusal(
        f'The options of {_named(labels)} cannot be mixed, as DARTS, GumbelDARTS and Proxyless must: {reason}. '
        'RandomOneShot and ENAS run one path at a time, and can search it.'
    )
