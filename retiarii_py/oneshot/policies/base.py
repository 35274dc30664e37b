"""What a one-shot method adds to a supernet: which settings train next, and which candidate it believes in."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from ...space.decision import Decision, InputDecision
from ..supernet.mixer import Mixer
from ..supernet.selection import Path, Setting

Probabilities: TypeAlias = dict[str, list[float]]
"""By label, the chance that each candidate is chosen."""


class HeldOut(Protocol):
    """The data that the weights do not train on."""

    def batch(self) -> object:
        """The next batch. There always is one."""

    def gradients(self, batch: object, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Those of the training loss, under the current settings."""

    def scores(self, batch: object, paths: Iterable[Path]) -> list[float]:
        """How well each path does. Larger is better."""


def count_of(decision: Decision) -> int | None:
    """How many of its candidates a decision takes; `None` for any number."""
    return decision.n_chosen if isinstance(decision, InputDecision) else 1


def chances(decision: Decision, logits: Tensor) -> Tensor:
    """The weight of each candidate. They add up to the number that are chosen, where that is fixed."""
    if (count := count_of(decision)) is None:
        return logits.sigmoid()
    return logits.softmax(-1) if count == 1 else logits.softmax(-1) * count


def members(decision: Decision, index: int) -> list[int]:
    """The candidates in an option."""
    return decision.inputs(decision.option(index)) if isinstance(decision, InputDecision) else [index]


def log_likelihood(decision: Decision, probabilities: Sequence[float], index: int) -> float:
    """How much a policy likes an option, up to a constant."""
    inside = members(decision, index)
    total = sum(math.log(max(probabilities[each], 1e-12)) for each in inside)
    if count_of(decision) is None:
        total -= sum(math.log(max(1 - probabilities[each], 1e-12)) for each in inside)
    return total


class Policy:
    """Trains every path equally often and learns nothing. Each method overrides a part of that."""

    mixes = False
    """Whether it weights options, so that their outputs must add up."""
    draws_layers = True
    """Whether a step runs one candidate of each `LayerChoice`."""
    scores_paths = False
    """Whether it learns from the validation metric, and not from gradients."""
    warmup_share = 0.0
    """The epochs in which only the weights learn, by default. Where favourites train more, an early lead would last."""
    optimizer: torch.optim.Optimizer | None = None

    def __init__(self, mixer: Mixer) -> None:
        self.mixer = mixer
        self.decisions = {label: each for label, each in mixer.decisions.items() if each.size > 1}
        self.constants = dict.fromkeys(mixer.decisions.keys() - self.decisions.keys(), 0)
        self.device = torch.device('cpu')
        """Where the supernet is. A policy's own parameters stay on the CPU."""
        self.seed(random.getrandbits(31))

    def seed(self, seed: int) -> None:
        """Fix the draws from here on."""
        self.rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def plan(self, steps: float) -> None:
        """Hear how many batches the whole search trains on, which may be infinite."""

    def start_epoch(self, progress: float) -> None:
        """Hear which share of the epochs is done."""

    def learn(self, held_out: HeldOut) -> None:
        """Called before each training batch."""

    def end_epoch(self, held_out: HeldOut, steps: int) -> None:
        """Called after an epoch of `steps` batches, before its validation."""

    def draw(self) -> Mapping[str, Setting]:
        """The settings for the next training batch."""
        return self.random_path()

    def example(self, path: Path, device: torch.device) -> Mapping[str, Setting]:
        """Settings that cost as much as any that it makes around `path`."""
        return path

    def probabilities(self) -> Probabilities:
        """What it believes now."""
        raise NotImplementedError

    def best(self) -> Path:
        """The likeliest path."""
        found = self.probabilities()
        return {**self.constants, **{label: self.option(label, found[label]) for label in self.decisions}}

    def finalists(self, held_out: HeldOut, start: Path, admits: Callable[[Path], bool]) -> list[Path]:
        """The paths to export, given the likeliest that `admits` accepts."""
        return [start]

    def state(self) -> dict[str, Any]:
        """What it has learnt, for `restore`."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state`."""

    def random_path(self) -> Path:
        """A path drawn by the priors."""
        return self.mixer.random_path(self.rng)

    def option(self, label: str, preferences: Sequence[float], threshold: float = 0.5) -> int:
        """The option with the most preferred candidates. Of any number, it takes those above `threshold`."""
        decision = self.decisions[label]
        ranked = sorted(range(len(preferences)), key=lambda each: -preferences[each])
        if not isinstance(decision, InputDecision):
            return ranked[0]
        count = decision.n_chosen
        if count is None:
            fewest = 1 if label in self.mixer.never_empty else 0
            count = max(sum(each > threshold for each in preferences), fewest)
        return decision.index(ranked[:count])

    def uses(self, path: Path) -> set[str]:
        """The labels that make a difference on `path`."""
        return set(self.mixer.blueprint.walk(lambda decision: path[decision.label]))


def rate_for(steps: float, travel: float, most: float) -> float:
    """The learning rate at which Adam can move a parameter by `travel` in `steps`, from 3e-4 to `most`."""
    return min(max(travel / max(steps, 1), 3e-4), most)


def standardized(scores: Sequence[float]) -> Tensor:
    """Scores with mean 0 and, unless they are all equal, deviation 1. One that is no number counts as the worst."""
    values = torch.tensor(scores, dtype=torch.float64)
    finite = values.isfinite()
    values = torch.where(finite, values, values[finite].min() if finite.any() else 0.0)
    return ((values - values.mean()) / (values.std(correction=0) + 1e-12)).float()
