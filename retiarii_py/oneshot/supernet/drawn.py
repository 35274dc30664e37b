"""Labels whose options cannot be mixed layer by layer, and so are weighed against each other at the model's output."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._util.torch_compat import tree_map_only
from .mixing import through_gate
from .selection import Gate, Setting

if TYPE_CHECKING:
    from .mixer import Mixer

_LABELS_PER_STEP = 4  # each costs a forward pass for each of its other options


class DrawnLabels:
    """Runs one option of each of `labels`, drawn by its weights, so that its layers are exactly that candidate's.

    The weights learn as those of a binary gate do. In backward the whole model runs once for each other option,
    without a graph, and each weight's gradient is its option's output times the gradient of the output.
    """

    def __init__(self, mixer: Mixer) -> None:
        self.labels: list[str] = []
        self._mixer = mixer
        self._weights: Mapping[str, Setting] = {}
        self._learning: list[str] = []  # those whose weights get a gradient until the next draw

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), '_weights': {}, '_learning': []}  # they may be in a graph, which cannot be copied

    def add(self, label: str) -> None:
        """Draw `label` from now on."""
        if not self.labels:
            self._mixer.model.register_forward_hook(self._gate_output, with_kwargs=True, prepend=True)
        self.labels.append(label)

    def draw(self, settings: Mapping[str, Setting]) -> Mapping[str, Setting]:
        """`settings`, with one option in place of the weights of each drawn label."""
        options: dict[str, Setting] = {}
        for label in self.labels:
            weights = settings[label]
            if isinstance(weights, Tensor) and weights.is_meta:  # a profile, which wants the heaviest step
                options[label] = self._mixer.widest()[label]
            elif isinstance(weights, Tensor):
                options[label] = int(torch.multinomial(weights.detach().cpu().nan_to_num(1.0), 1))
        self._weights = settings
        self._learning = list(options)
        if len(options) > _LABELS_PER_STEP:
            self._learning = [self._learning[each] for each in torch.randperm(len(options))[:_LABELS_PER_STEP]]
        return ChainMap(options, settings) if options else settings  # type: ignore[arg-type]

    def _gate_output(self, model: nn.Module, args: tuple, kwargs: dict, output: object) -> object:
        selection = self._mixer.selection
        for label in self._learning:
            weights = self._weights[label]
            if isinstance(weights, Tensor) and weights.requires_grad:
                run = partial(self._run_with, selection.settings, args, kwargs, label)
                output = through_gate(output, run, Gate(selection.index(self._mixer.decisions[label]), weights), label)
        return output

    def _run_with(self, settings: Any, args: tuple, kwargs: dict, label: str, option: int) -> object:
        """What the model gives for a call that it had under `settings`, with one label changed."""
        present = self._mixer.selection.settings
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        self._mixer.select(ChainMap({label: option}, settings))
        try:
            return self._mixer.model.forward(*args, **kwargs)
        finally:
            self._mixer.select(present)
