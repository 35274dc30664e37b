"""Spaces that only NNI's `base` engine ran: without `@model_wrapper`, or with `self.rate()` in `forward`."""

from __future__ import annotations

import dis
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping

import torch

from ..errors import SpaceError
from ..mutators.sources import WrappedClass
from ..space.expressions import ValueChoiceX
from ..space.guards import Branching
from ..space.scan import decisions_in
from ..space.structure import fresh, is_module
from ..space.unwrapped import constructor_call
from ..space.wrapper import is_space, model_wrapper

_CALLS = ('CALL_METHOD', 'PRECALL', 'CALL')  # Python 3.10's, 3.11's, and that of later ones

_wrapped_late: weakref.WeakSet[type] = weakref.WeakSet()


def was_wrapped_late(model: object) -> bool:
    """Whether its class got `@model_wrapper` from `with_wrapper`."""
    return type(model) in _wrapped_late


def with_wrapper(model: torch.nn.Module) -> torch.nn.Module:
    """`model`, or one like it whose class has been given `@model_wrapper`, if no argument has been lost."""
    is_older_than_wrapper = was_wrapped_late(model) and '_blueprint' not in vars(model)
    if not is_module(model) or (is_space(model) and not is_older_than_wrapper) or not decisions_in(model):
        return model
    cls = type(model)
    call = constructor_call(model) if inspect.signature(cls).parameters else ((), {})
    if call is None:
        return model
    _wrapped_late.add(model_wrapper(cls))
    args, kwargs = call
    wrapped = cls(*fresh(args), **fresh(kwargs))
    if (args or kwargs) and not _are_alike(model, wrapped):
        raise SpaceError(
            f'{cls.__name__} gives another network when it is built again, as if its arguments or its layers had been '
            f'changed. Write @model_wrapper above `class {cls.__name__}`, and make every layer in its constructor.'
        )
    return wrapped


def _are_alike(given: torch.nn.Module, rebuilt: torch.nn.Module) -> bool:
    """Whether `given` has the layers of `rebuilt`, and the numbers that those hold."""
    return _layout(given) == _layout(rebuilt) and _numbers(rebuilt) <= _numbers(given)


def _numbers(model: torch.nn.Module) -> set[str]:
    return {
        f'{place}.{name}={value}'
        for place, part in model.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, (int, float)) and name != 'training' and not name.startswith('_')
    }


def _layout(model: torch.nn.Module) -> list[tuple[str, type, str]]:
    """Each module's place, class and settings. Those of choices have automatic labels, which a wrapper changes."""
    return [
        (name, type(part), '' if isinstance(part, Branching) else part.extra_repr())
        for name, part in model.named_modules()
    ]


class _Constant:
    """Stands where the `ValueChoice` stood, and gives the chosen value when it is called."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> object:
        return self.value


class CallableValues(WrappedClass):
    """A space whose networks call the attributes that hold a `ValueChoice`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._called_attributes = {
            (type(module).__qualname__, name)
            for module in model.modules()
            for name, value in vars(module).items()
            if isinstance(value, ValueChoiceX) and _is_called(type(module), name)
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if not is_space(self.cls):  # a worker has imported a class that was wrapped late
            model_wrapper(self.cls)

    def build(self, sample: Mapping[str, object], **overrides: object) -> torch.nn.Module:
        network = super().build(sample, **overrides)
        for module in network.modules():
            for owner, name in self._called_attributes:
                if type(module).__qualname__ == owner and name in vars(module):
                    vars(module)[name] = _Constant(vars(module)[name])
        return network


def _is_called(cls: type, name: str) -> bool:
    """Whether a method of `cls` has `something.name()`."""
    for owner in cls.__mro__:
        for method in filter(inspect.isfunction, vars(owner).values()):
            if _calls_without_arguments(method, name):
                return True
    return False


def _calls_without_arguments(function: Callable[..., object], name: str) -> bool:
    """Whether the bytecode loads the attribute, and next calls it with nothing."""
    instructions = [each for each in dis.get_instructions(inspect.unwrap(function)) if each.opname != 'PUSH_NULL']
    return any(
        load.argval == name and call.opname in _CALLS and call.arg == 0
        for load, call in itertools.pairwise(instructions)
    )
