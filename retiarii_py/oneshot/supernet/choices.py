"""The forward passes that a supernet gives to `LayerChoice`, `InputChoice` and `Repeat`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ...nn import ChosenInputs, InputChoice, LayerChoice, Repeat
from ...space.expressions import ValueChoiceX, by_label, resolve
from ...space.scan import decisions_in
from .mixing import Shield, blend, gated
from .selection import Gate, Selection, Setting, cannot_mix


def run_layers(
    candidates: Sequence[nn.Module], setting: Setting, label: str, shield: Shield, args: tuple, kwargs: dict
) -> object:
    """Call the one of `candidates` that `setting` names, or mix them all by its weights."""
    if isinstance(setting, int):
        return candidates[setting](*args, **kwargs)

    def run(index: int) -> object:
        return shield(index, candidates[index], args, kwargs)

    if isinstance(setting, Gate):
        return gated(run, setting, label)
    assert isinstance(setting, Tensor)
    return blend(map(run, range(len(candidates))), setting, [label])


class InputSettings(Protocol):
    """What `mix_inputs` reads of an `InputChoice`, or of a module that has taken its place."""

    @property
    def label(self) -> str: ...
    @property
    def n_chosen(self) -> int | None: ...
    @property
    def reduction(self) -> str: ...


def mix_inputs(choice: InputSettings, inputs: Sequence[Tensor], weights: Tensor) -> object:
    """What an `InputChoice` gives when `weights` are the chances that each input is chosen."""
    if choice.reduction in ('concat', 'none') and choice.n_chosen != 1:
        raise cannot_mix([choice.label], f'reduction={choice.reduction!r} keeps the chosen inputs apart')
    if choice.reduction == 'mean':
        weights = weights / weights.sum()
    mixture = blend(inputs[: len(weights)], weights, [choice.label])
    return [mixture] if choice.reduction == 'none' else mixture


class MixedLayer:
    """The forward pass of a `LayerChoice`."""

    def __init__(self, choice: LayerChoice, selection: Selection) -> None:
        self.choice = choice
        self.selection = selection
        self.shield = Shield()

    def __call__(self, *args: object, **kwargs: object) -> object:
        label = self.choice.label
        return run_layers(list(self.choice), self.selection[label], label, self.shield, args, kwargs)


class MixedInput:
    """The forward pass of an `InputChoice`."""

    def __init__(self, choice: InputChoice, selection: Selection) -> None:
        self.choice = choice
        self.selection = selection

    def __call__(self, candidate_inputs: Sequence[Tensor]) -> object:
        if isinstance(weights := self.selection[self.choice.label], Tensor):
            return mix_inputs(self.choice, candidate_inputs, weights)
        chosen = self.selection.inputs(self.choice._decision)
        if len(chosen) == 1 and self.choice.reduction != 'none':
            return candidate_inputs[chosen[0]]
        return ChosenInputs(chosen, self.choice.reduction)(candidate_inputs)


class Switch(nn.Module):
    """In a supernet, a place where the constructor builds one of two modules, depending on a value choice.

    The labels of `condition` are drawn, so the two need not take inputs of one shape.
    """

    def __init__(self, condition: ValueChoiceX, if_true: nn.Module, if_false: nn.Module) -> None:
        super().__init__()
        self.condition: object = condition  # the mixer sets it to its value on each path
        self.labels = list(decisions_in(condition))
        self.if_true = if_true
        self.if_false = if_false

    @property
    def selected(self) -> nn.Module:
        """The module of the selected path."""
        return self.if_true if self.condition else self.if_false

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.selected(*args, **kwargs)


class MixedRepeat:
    """The forward pass of a `Repeat`. Mixed, it is the weighted sum of the outputs at each depth."""

    def __init__(self, repeat: Repeat, selection: Selection) -> None:
        self.repeat = repeat
        self.selection = selection
        self.shield = Shield()
        self.decisions = decisions_in(repeat.depth_choice)
        combinations = itertools.product(*(range(decision.size) for decision in self.decisions.values()))
        depths = [
            resolve(repeat.depth_choice, by_label(dict(zip(self.decisions, each, strict=True))))
            for each in combinations
        ]
        self.depths = sorted(set(depths))
        # For each depth, which combinations of the decisions give it.
        self.table = torch.tensor([[float(depth == each) for each in depths] for depth in self.depths])

    @property
    def depth(self) -> int:
        """The depth of the selected path."""
        return resolve(self.repeat.depth_choice, self.selection.index)

    def __call__(self, x: object) -> object:
        if (joint := self.selection.joint(self.decisions.values())) is not None:
            return blend(self._outputs(x), (self.table.to(joint) * joint).sum(1), list(self.decisions))
        for block in itertools.islice(self.repeat.blocks, self.depth):
            x = block(x)
        return x

    def _outputs(self, x: object) -> Iterator[object]:
        """The output at each depth that can be chosen."""
        for depth, block in enumerate(self.repeat.blocks):
            if depth in self.depths:
                yield x
            x = self.shield(depth, block, (x,), {}) if depth >= self.depths[0] else block(x)
        yield x
