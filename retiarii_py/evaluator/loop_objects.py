"""The objects that a user names to `resumable`: what is saved of each, and how it is put back in place."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from .unchanged import with_unchanged, without_unchanged

_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)


@dataclass(frozen=True)
class _InPlace:
    """Stands in a saved dict or list for an object that is restored in place."""

    position: int


class LoopObjects:
    """Models, optimizers and the like are restored in place, also inside a dict or list: the loop's code holds them.

    Raises:
        TypeError: One of `objects` cannot be restored.
    """

    def __init__(self, objects: Iterable[object]) -> None:
        self._stateful: list[Any] = []
        self._containers: list[dict[Any, Any] | list[Any]] = []
        for each in objects:
            self._add(each)

    def _add(self, value: object) -> None:
        if _is_stateful(value):
            self._note(value)
        elif isinstance(value, dict | list):
            self._containers.append(value)
            _mapped(value, self._note)
        elif isinstance(value, tuple):
            for each in value:
                self._add(each)
        elif isinstance(value, DataLoader):
            for owner in (value, value.sampler, getattr(value.batch_sampler, 'sampler', None)):
                self._note(getattr(owner, 'generator', None))
        elif value is not None:
            raise TypeError(
                f'resumable() cannot restore a {type(value).__name__}. Give it objects with state_dict() and '
                'load_state_dict(), random generators, or a dict that holds other values.'
            )

    def _note(self, value: object) -> None:
        if _is_stateful(value) and not any(value is each for each in self._stateful):
            self._stateful.append(value)

    @property
    def all(self) -> list[object]:
        """What is saved."""
        return [*self._stateful, *self._containers]

    def _parameters(self) -> list[torch.Tensor]:
        modules = [each for each in self._stateful if isinstance(each, torch.nn.Module)]
        loose = [each for each in self._stateful if isinstance(each, torch.Tensor)]
        return [*(parameter for module in modules for parameter in module.parameters()), *loose]

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for each in self._stateful if isinstance(each, torch.optim.Optimizer)]

    def _groups(self) -> list[list[list[int | None]]]:
        """For each group of each optimizer, the positions of its parameters among those that are saved."""
        positions = {id(parameter): position for position, parameter in enumerate(self._parameters())}
        return [
            [[positions.get(id(parameter)) for parameter in group['params']] for group in optimizer.param_groups]
            for optimizer in self._optimizers()
        ]

    def _add_groups(self, saved_groups: list[list[list[int | None]]]) -> None:
        """A step that thaws layers may have added them to an optimizer."""
        parameters = self._parameters()
        for optimizer, groups in zip(self._optimizers(), saved_groups, strict=True):
            for positions in groups[len(optimizer.param_groups) :]:
                if None in positions:
                    raise TypeError('The loop gave an optimizer parameters of a module that resumable() was not given.')
                added: list[Any] = [parameters[each] for each in positions if each is not None]
                if 'param_names' in optimizer.param_groups[0]:  # then all groups need names, which the state brings
                    added = [('', parameter) for parameter in added]
                optimizer.add_param_group({'params': added})

    def state(self, pretrained: Mapping[str, str]) -> dict[str, list[Any]]:
        """What to save. Tensors that still have their digest in `pretrained` may be left out."""
        references = {id(each): _InPlace(position) for position, each in enumerate(self._stateful)}
        return {
            'stateful': [_state_of(each, pretrained) for each in self._stateful],
            'groups': self._groups(),
            'containers': [_mapped(each, lambda item: references.get(id(item), item)) for each in self._containers],
        }

    def restore(self, state: Mapping[str, list[Any]]) -> None:
        """Put back what `state` returned."""
        if 'groups' in state:  # an older version saved none
            self._add_groups(state['groups'])
        for each, saved in zip(self._stateful, state['stateful'], strict=True):
            _restore(each, saved)
        for container, saved in zip(self._containers, state['containers'], strict=True):
            contents = _mapped(saved, self._resolved)
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)

    def _resolved(self, item: object) -> object:
        if isinstance(item, torch.optim.Optimizer):  # it was saved with copies of its parameters
            raise TypeError(
                'resumable() cannot restore an optimizer that was made inside its loop. Make it before the loop, or '
                'give each stage of training a loop of its own.'
            )
        return self._stateful[item.position] if isinstance(item, _InPlace) else item


def _mapped(container: Any, function: Callable[[object], object]) -> Any:
    """A copy with `function` applied to each item, through plain dicts, lists and tuples."""

    def of_item(item: object) -> object:
        return _mapped(item, function) if type(item) in (dict, list, tuple) else function(item)

    if isinstance(container, dict):
        return {key: of_item(item) for key, item in container.items()}
    items = [of_item(item) for item in container]
    return tuple(items) if isinstance(container, tuple) else items


def _is_stateful(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or (value.is_leaf and value.requires_grad)
    return isinstance(value, _GENERATORS) or hasattr(value, 'load_state_dict')


def _state_of(value: Any, pretrained: Mapping[str, str]) -> object:
    if isinstance(value, torch.nn.Module):
        return {
            'weights': without_unchanged(value.state_dict(), pretrained),
            'modes': [module.training for module in value.modules()],
            'learning': [_learning_of(parameter) for parameter in value.parameters()],
        }
    if isinstance(value, torch.Tensor):
        return value.detach(), _learning_of(value)
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return value.get_state()
    if isinstance(value, numpy.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) else value.state_dict()


def _restore(value: Any, state: Any) -> None:
    if isinstance(value, torch.nn.Module):
        value.load_state_dict(with_unchanged(state['weights'], value))
        for module, training in zip(value.modules(), state['modes'], strict=True):
            module.training = training
        for parameter, learning in zip(value.parameters(), state['learning'], strict=True):
            _restore_learning(parameter, *learning)
    elif isinstance(value, torch.Tensor):
        data, learning = state
        value.detach().copy_(data)
        _restore_learning(value, *learning)
    elif isinstance(value, torch.Generator | numpy.random.RandomState):
        value.set_state(state)
    elif isinstance(value, numpy.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    else:
        value.load_state_dict(state)


def _learning_of(parameter: torch.Tensor) -> tuple[bool, torch.Tensor | None]:
    """A step may unfreeze a parameter, and gradients may accumulate over steps."""
    return parameter.requires_grad, parameter.grad


def _restore_learning(parameter: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    parameter.requires_grad = requires_grad
    parameter.grad = None if gradient is None else gradient.to(parameter.device)
