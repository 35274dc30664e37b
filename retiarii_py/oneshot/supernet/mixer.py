"""Turning a module with choices into one that computes any of its candidates, or a mixture of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...nn import Cell, InputChoice, LayerChoice, Repeat
from ...space.blueprint import Blueprint
from ...space.decision import Decision, Sample
from ...space.expressions import ValueChoiceX, resolve
from ...space.guards import Never
from ...space.scan import decisions_in
from . import adaptive_width
from .cells import MixedCell, needs_mixing
from .choices import MixedInput, MixedLayer, MixedRepeat
from .selection import Path, Selection, Setting, cannot_share
from .sized import SizedLayer, recipe, widest


class Mixer:
    """Changes a module with choices in place, so that it computes whatever is selected."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.blueprint: Blueprint = vars(model).get('_blueprint') or Blueprint.of(model)
        self.decisions = self.blueprint.decisions
        self.selection = Selection()
        self.never_empty: set[str] = set()
        """The input choices that may be any subset, where the model cannot go on with none."""
        self._mixed: set[str] = set()
        self.followers: list[adaptive_width.AdaptiveWidth] = []
        self._sized: list[SizedLayer] = []
        for decision in self.decisions.values():
            if decision.kind == 'parameter' and decision.size > 1:
                raise cannot_share([decision.label], 'a ModelParameterChoice changes what the constructor builds')
        modules = list(model.modules())
        self._attributes = [
            (module, key, value)
            for module in modules
            for key, value in vars(module).items()
            if _holds_values(value) and key[0] != '_' and not key.startswith('trace_') and key != 'depth_choice'
        ]
        loose = any(isinstance(module, Cell) and module.merge_op == 'loose_end' for module in modules)
        for module in modules:
            self._convert(module, loose)
        self.attribute_only = decisions_in([value for *_, value in self._attributes]).keys() - self._mixed
        """The labels that only a module's own `forward` could read."""
        for label, decision in self.decisions.items():
            reached = label in self._mixed or label in self.attribute_only
            if not reached and decision.size > 1 and self.blueprint.places.get(label) and not self._is_unused(label):
                raise cannot_share([label], 'it is neither an argument of a layer nor an attribute of a module')
        self.apply(self.widest())

    def _is_unused(self, label: str) -> bool:
        conditions = self.blueprint.conditions.get(label)
        return conditions is not None and all(any(isinstance(each, Never) for each in guards) for guards in conditions)

    def _convert(self, module: nn.Module, loose: bool) -> None:
        fields = vars(module)
        if isinstance(module, (LayerChoice, InputChoice)):
            mixed: Any = MixedLayer if isinstance(module, LayerChoice) else MixedInput
            fields['forward'] = mixed(module, self.selection)
            self._mixed.add(module.label)
        elif isinstance(module, Repeat):
            fields['forward'] = MixedRepeat(module, self.selection)
            self._mixed.update(fields['forward'].decisions)
        elif isinstance(module, Cell) and needs_mixing(module):
            fields['_run'] = MixedCell(module, self.selection)
        elif recipe(module):
            fields['forward'] = SizedLayer(module, self.selection, loose)
            self._sized.append(fields['forward'])
            self._mixed.update(fields['forward'].decisions)
        elif (loose or isinstance(module, LazyModuleMixin)) and (follower := adaptive_width.follow(module)):
            self.followers.append(follower)

    def widest(self) -> Path:
        """A path with the largest of every number."""
        return {label: widest(decision) for label, decision in self.decisions.items()}

    def apply(self, settings: Mapping[str, Setting]) -> None:
        """Use `settings`, which has every label, from the next call on."""
        self.selection.settings = settings
        for layer in self._sized:
            layer.refresh()
        for module, key, value in self._attributes:
            vars(module)[key] = resolve(value, self._plain)

    def _plain(self, decision: Decision) -> int:
        setting = self.selection[decision.label]
        return setting if isinstance(setting, int) else widest(decision)

    def sample(self, path: Path) -> Sample:
        """The candidate on `path`, without the labels that it does not use."""
        picks = self.blueprint.walk(lambda decision: path[decision.label])
        return {label: decision.stored_option(index) for label, (decision, index) in picks.items()}


def _holds_values(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_holds_values, value.values() if isinstance(value, dict) else value))
    return isinstance(value, ValueChoiceX)
