"""An NNI 3 `ModelSpace` as a source of networks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from nni.mutable import Constraint, LabeledMutable, Mutable, MutableExpression, SampleValidationError
from nni.nas.nn.pytorch import LayerChoice, ModelSpace, MutableModule, Repeat
from nni.nas.space import model_context

from ...errors import InvalidMutation, SpaceError
from ...mutators.sources import Source
from ...space.blueprint import Blueprint
from ...space.construction import missing_label
from ...space.decision import Chooser, Decision, Sample
from ...space.guards import Picked
from ...space.scan import Condition
from ...space.structure import fresh
from .channel import route_reports
from .decisions import decision_of, value_of


@dataclass(frozen=True, eq=False)
class _Deeper:
    """Holds when the depth of a `Repeat` is above `index`."""

    depth: MutableExpression
    decisions: list[Decision]
    index: int

    def holds(self, choose: Chooser) -> bool:
        values = {decision.label: decision.candidates[choose(decision)] for decision in self.decisions}
        return self.depth.evaluate(values) > self.index

    def describe(self) -> dict[str, object]:
        labels = [each.label for each in self.decisions]
        formula = labels[0] if isinstance(self.depth, LabeledMutable) else f'({self.depth!r})'
        return {'labels': labels, 'formula': f'{formula} > {self.index}'}


class ModelSpaceSource(Source):
    """Calls the space's class again for each network. With `keep_weights`, it freezes the given instance instead."""

    def __init__(self, space: ModelSpace, keep_weights: bool = False) -> None:
        if not isinstance(space, ModelSpace):
            raise SpaceError(f"{type(space).__name__} is no search space: derive it from NNI's ModelSpace.")
        self.cls = type(space)
        self._args = space.trace_args
        self.kwargs = space.trace_kwargs
        self._weighted = space if keep_weights else None
        mutables = space.simplify()
        self._constraints = {label: each for label, each in mutables.items() if isinstance(each, Constraint)}
        decisions = [decision_of(each) for label, each in mutables.items() if label not in self._constraints]
        self.blueprint = Blueprint({decision.label: decision for decision in decisions})
        self._uses: dict[str, list[Condition]] = {}
        self._note_uses(space)
        route_reports()

    def _note_uses(self, space: ModelSpace) -> None:
        """Find where each label is used, and under which conditions."""
        for label, path, condition in self._scan(space, '', ()):
            self._uses.setdefault(label, []).append(condition)
            if label not in self.blueprint.decisions:  # a constraint
                continue
            places = self.blueprint.places.setdefault(label, [])
            if path not in places:
                places.append(path)
        always: Condition = ()
        self.blueprint.conditions = {
            label: uses for label, uses in self._uses.items() if always not in uses and label not in self._constraints
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        route_reports()  # an evaluator of ours may report through `nni` too

    def _scan(self, module: torch.nn.Module, path: str, condition: Condition) -> Iterator[tuple[str, str, Condition]]:
        """Each use of a label: in which module, and under which condition."""
        if isinstance(module, MutableModule):
            lists_its_own = type(module).leaf_mutables is not MutableModule.leaf_mutables
            for mutable in [module] if lists_its_own else module.mutables:
                yield from ((str(label), path, condition) for label in mutable.simplify())
        for name, child, guards in self._children(module):
            yield from self._scan(child, f'{path}.{name}' if path else name, (*condition, *guards))

    def _children(self, module: torch.nn.Module) -> list[tuple[str, torch.nn.Module, Condition]]:
        """Each child with its name, and the condition under which `module` uses it."""
        decisions = self.blueprint.decisions
        if isinstance(module, LayerChoice):
            choice = decisions[module.label]
            choice.kind = 'layer'  # its mutable alone looked like a choice of values
            choice.types = [type(candidate).__name__ for candidate in module]
            return [(str(name), module[name], (Picked(choice, choice.index(name)),)) for name in module.names]
        children: list[tuple[str, torch.nn.Module, Condition]] = []
        if isinstance(module, Repeat) and isinstance(module.depth_choice, Mutable):
            depth = module.depth_choice
            of_depth = [decisions[label] for label in depth.simplify()]
            for index, block in enumerate(module.blocks):
                guards = (_Deeper(depth, of_depth, index),) if index >= module.min_depth else ()
                children.append((f'blocks.{index}', block, guards))
            return children + [(name, child, ()) for name, child in module.named_children() if name != 'blocks']
        return [(name, child, ()) for name, child in module.named_children()]

    def exported(self, sample: Mapping[str, object]) -> Sample:
        """`sample` with defaults for the labels that it does not use, since NNI's constructors ask for them too."""
        defaults = {label: each.option(each.default) for label, each in self.blueprint.decisions.items()}
        return {**defaults, **sample}

    def _complete(self, sample: Mapping[str, object]) -> Sample:
        """The values that NNI needs. Raises `InvalidMutation` if they break a constraint that is in use."""

        def choose(decision: Decision) -> int:
            if decision.label not in sample:
                raise missing_label(decision, sample, self.blueprint.decisions)
            return decision.index(sample[decision.label])

        values = {label: value_of(each, each.option(each.default)) for label, each in self.blueprint.decisions.items()}
        for label, (decision, _) in self.blueprint.walk(choose).items():
            values[label] = value_of(decision, sample[label])
        for label, constraint in self._constraints.items():
            in_use = any(all(guard.holds(choose) for guard in use) for use in self._uses.get(label, [()]))
            if in_use and (violation := constraint.check_contains(values)):
                raise InvalidMutation(str(violation))
        return values

    def build(self, sample: Mapping[str, object], **overrides: object) -> torch.nn.Module:
        values = self._complete(sample)
        try:
            if self._weighted is not None and not overrides:
                return copy.deepcopy(self._weighted.freeze(values))
            args, kwargs = fresh((self._args, dict(self.kwargs)), {})
            with model_context(values):
                return self.cls(*args, **{**kwargs, **overrides})
        except SampleValidationError as error:
            raise InvalidMutation(str(error)) from error
