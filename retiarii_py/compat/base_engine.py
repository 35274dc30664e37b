"""The one way of writing an inline choice that only NNI's `base` engine ran: `self.rate()` in `forward`."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Callable, Mapping

import torch

from ..mutators.sources import WrappedClass
from ..space.expressions import ValueChoiceX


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
        load.argval == name and call.opname in ('PRECALL', 'CALL') and call.arg == 0
        for load, call in itertools.pairwise(instructions)
    )
