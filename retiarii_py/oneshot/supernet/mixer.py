"""Turning a module with choices into one that computes any of its candidates, or a mixture of them."""

from __future__ import annotations

import random
from collections.abc import Mapping
from functools import cached_property

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...nn import Cell, InputChoice, LayerChoice, NasBench101Cell, Repeat
from ...space.blueprint import Blueprint
from ...space.decision import Decision, Sample
from ...space.expressions import ValueChoiceX, resolve
from ...space.guards import Never
from ...space.scan import decisions_in
from .adaptive_width import AdaptiveWidth, make_adaptive
from .cells import MixedCell, needs_mixing
from .choices import MixedInput, MixedLayer, MixedRepeat, Switch
from .drawn import DrawnLabels
from .selection import Path, Selection, Setting, cannot_share
from .sized import SizedLayer, constructor_call, widest


class Mixer:
    """Changes a module with choices in place, so that it computes whatever is selected.

    Attributes:
        decisions: Every decision of the space, by label.
        selection: What `apply` has set. The changed modules read it in each call.
        drawn: The labels of which a step runs one option, even where they are given weights.
        adaptive_widths: The hooks of the layers whose input width differs from path to path.
    """

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({'drawn': DrawnLabels(self)}, **state)  # the first release drew no labels

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.blueprint: Blueprint = vars(model).get('_blueprint') or Blueprint.of(model)
        self.decisions = self.blueprint.decisions
        self.selection = Selection()
        self.drawn = DrawnLabels(self)
        self.never_empty: set[str] = set()
        """The input choices that may be any subset, where the model cannot go on with none."""
        self._mixed: set[str] = set()
        self.adaptive_widths: list[AdaptiveWidth] = []
        for decision in self.decisions.values():
            if decision.kind == 'parameter' and decision.size > 1:
                raise cannot_share([decision.label], 'a ModelParameterChoice changes what the constructor builds')
            if not decision.listable:
                raise cannot_share([decision.label], 'a ValueRange needs a step, and at most 1,000 values')
        modules = list(model.modules())
        self._attributes = [
            (module, key, value)
            for module in modules
            for key, value in vars(module).items()
            if _holds_values(value) and key[0] != '_' and not key.startswith('trace_') and key != 'depth_choice'
        ]
        has_loose_ends = any(isinstance(module, Cell) and module.merge_op == 'loose_end' for module in modules)
        for module in modules:
            self._convert(module, has_loose_ends)
        self.attribute_only = decisions_in([value for *_, value in self._attributes]).keys() - self._mixed
        """The labels that only a module's own `forward` could read."""
        self._refuse_unreached_labels()
        self.apply(self.widest())

    def _refuse_unreached_labels(self) -> None:
        for label, decision in self.decisions.items():
            reached = label in self._mixed or label in self.attribute_only
            if not reached and decision.size > 1 and self.blueprint.places.get(label) and not self._is_unused(label):
                raise cannot_share([label], 'it is neither an argument of a layer nor an attribute of a module')

    def _is_unused(self, label: str) -> bool:
        conditions = self.blueprint.conditions.get(label)
        return conditions is not None and all(any(isinstance(each, Never) for each in guards) for guards in conditions)

    def _convert(self, module: nn.Module, has_loose_ends: bool) -> None:
        """Give `module` the forward pass that reads the selection, if it needs one."""
        fields = vars(module)
        if isinstance(module, NasBench101Cell):
            raise cannot_share([module.label], 'the wiring of a NasBench101Cell decides which layers it has')
        if isinstance(module, LayerChoice):
            fields['forward'] = MixedLayer(module, self.selection)
            self._mixed.add(module.label)
        elif isinstance(module, InputChoice):
            fields['forward'] = MixedInput(module, self.selection)
            self._mixed.add(module.label)
        elif isinstance(module, Repeat):
            repeat = MixedRepeat(module, self.selection)
            fields['forward'] = repeat
            self._mixed.update(repeat.decisions)
        elif isinstance(module, Cell) and needs_mixing(module):
            cell = MixedCell(module, self.selection)
            fields['_run'] = cell
            self._draw(cell.shaping_labels)
        elif isinstance(module, Switch):
            self._draw(module.labels)
        elif constructor_call(module):
            layer = SizedLayer(module, self.selection, has_loose_ends)
            fields['forward'] = layer
            self._mixed.update(layer.decisions)
        elif has_loose_ends or isinstance(module, LazyModuleMixin):
            adaptive_width = make_adaptive(module)
            if adaptive_width:
                self.adaptive_widths.append(adaptive_width)

    def _draw(self, labels: list[str]) -> None:
        for label in labels:
            if label not in self.drawn.labels:
                self.drawn.add(label)

    @cached_property
    def sized_layers(self) -> list[SizedLayer]:
        """The forward passes of the layers that have choices among their arguments."""
        forwards = [vars(module).get('forward') for module in self.model.modules()]
        return [forward for forward in forwards if isinstance(forward, SizedLayer)]

    def widest(self) -> Path:
        """A path with the largest of every number."""
        return {label: widest(decision) for label, decision in self.decisions.items()}

    def random_path(self, rng: random.Random) -> Path:
        """A path drawn by the priors."""
        path = {label: decision.draw(rng) for label, decision in self.decisions.items()}
        for label in sorted(self.never_empty):
            path[label] = path[label] or rng.randrange(1, self.decisions[label].size)
        return path

    def apply(self, settings: Mapping[str, Setting]) -> None:
        """Use `settings`, which has every label, from the next call on."""
        self.select(self.drawn.draw(settings))

    def select(self, settings: Mapping[str, Setting]) -> None:
        """`apply`, without a new draw."""
        self.selection.settings = settings
        for layer in self.sized_layers:
            layer.refresh()
        for module, key, value in self._attributes:
            vars(module)[key] = resolve(value, self._single_option)

    def _single_option(self, decision: Decision) -> int:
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
