"""Where a space's networks come from."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import SpaceError
from ..space.blueprint import Blueprint, Picks, without_weights
from ..space.branches import Blueprints
from ..space.construction import FIXED
from ..space.context import ContextStack, hidden
from ..space.decision import Chooser, Sample
from ..space.labels import UnscopedLabel
from ..space.scan import decisions_in
from ..space.structure import instances_in, is_module
from ..space.wrapper import BLUEPRINTS, is_space, made_outside

if TYPE_CHECKING:
    import torch


class Source:
    """A family of networks with inline choices. It is pickled for workers."""

    cls: Any
    """The class of the networks, or the function that returns them."""
    kwargs: Mapping[str, Any]
    blueprint: Blueprint
    """The choices that are known before anything is decided."""

    @property
    def _saves_whole(self) -> bool:
        """Whether its trials save pretrained tensors too, by default. Those of a function leave them out."""
        return not inspect.isfunction(self.cls)

    def walk(self, choose: Chooser) -> Picks:
        """Ask `choose` for the decisions of one network, and return those that it uses."""
        return self.blueprint.walk(choose)

    def blueprint_for(self, choose: Chooser) -> Blueprint:
        """The choices that exist, in use or not, when `choose` settles the structure."""
        return self.blueprint

    def build(self, sample: Mapping[str, object], **overrides: object) -> torch.nn.Module:
        """A new network for `sample`. `overrides` replace constructor arguments."""
        raise NotImplementedError

    def exported(self, sample: Sample) -> Sample:
        """`sample` as the user's own code needs it to build the network."""
        return sample

    def outline(self, sample: Mapping[str, object]) -> torch.nn.Module:
        """The same network without weights, where its constructor allows that."""
        return without_weights(lambda: self.build(sample))


class WrappedClass(Source):
    """A `@model_wrapper` class or function, called again for each network."""

    def __init__(self, model: Any) -> None:
        if not is_module(model):
            self._blueprints = Blueprints(model, (), {})
        else:
            unfixed_build = vars(model).get('_blueprint')  # an instance that was built fixed has none
            traced: Any = model
            space = traced.trace_symbol if '_is_model_wrapper' in vars(model) else type(model)
            self._blueprints = Blueprints(space, traced.trace_args, traced.trace_kwargs, unfixed_build)
        self.cls = self._blueprints.cls
        self.kwargs = self._blueprints.kwargs
        self.blueprint = self._blueprints.default
        self._check(model)

    def _check(self, model: object) -> None:
        """Refuse choices that calling the class again would not make again, or not under the same label."""
        import torch

        arguments = self._blueprints.args, self.kwargs
        for module in instances_in(arguments, torch.nn.Module):
            if labels := list(decisions_in(module)):
                raise made_outside(type(module).__name__, labels[0])
        passed = decisions_in(arguments)
        for label in self.blueprint.decisions:
            if isinstance(label, UnscopedLabel) and label not in passed:
                raise SpaceError(
                    f'{self.blueprint.decisions[label]} was created outside {self.cls.__name__}.__init__, so it '
                    'needs a label of its own: pass label=... to it.'
                )
        if added := [label for label in decisions_in(model) if label not in self.blueprint.decisions]:
            raise made_outside(self.cls.__name__, added[0])

    def walk(self, choose: Chooser) -> Picks:
        return self._blueprints.walk(choose)

    def blueprint_for(self, choose: Chooser) -> Blueprint:
        return self._blueprints.select(choose)[0]

    def build(self, sample: Mapping[str, object], **overrides: object) -> torch.nn.Module:
        args, kwargs = self._blueprints.arguments()
        with ContextStack(FIXED, dict(sample)), ContextStack(BLUEPRINTS, None if overrides else self._blueprints):
            return self.cls(*args, **{**kwargs, **overrides})


class PlainModule(Source):
    """A module without choices, copied for each network, weights and all."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.cls = type(module)
        self.kwargs = {}
        self.blueprint = Blueprint.of(module)
        self._module = module

    def build(self, sample: Mapping[str, object], **overrides: object) -> torch.nn.Module:
        if overrides:
            raise TypeError(f'{self.cls.__name__} has no @model_wrapper, so it is copied and takes no arguments.')
        return copy.deepcopy(self._module)

    def outline(self, sample: Mapping[str, object]) -> torch.nn.Module:
        import torch

        tensors = itertools.chain(self._module.parameters(), self._module.buffers())
        # Told that these are the copies, `deepcopy` leaves the weights alone.
        twins = {id(tensor): _meta_twin(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)}
        return copy.deepcopy(self._module, twins)


def _meta_twin(tensor: torch.Tensor) -> torch.Tensor:
    import torch

    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device='meta')
    return torch.nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else empty


def source_of(model: object, has_mutators: bool) -> Source:
    """The source for what a user passes as the base model."""
    if isinstance(model, Source):
        return model
    if is_space(model):
        with hidden(FIXED):
            return WrappedClass(model)
    if not is_module(model):
        raise SpaceError(
            f'A search space is an instance of a class with @model_wrapper, or such a function, not {model!r}.'
        )
    if not has_mutators or decisions_in(model):
        raise SpaceError(
            f'{type(model).__name__} has no @model_wrapper, so its candidates cannot be built. '
            f'Write @model_wrapper above `class {type(model).__name__}`.'
        )
    return PlainModule(model)
