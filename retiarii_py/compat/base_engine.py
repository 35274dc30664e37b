"""The one way of writing an inline choice that only NNI's `base` engine ran: `self.rate()` in `forward`."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from ..mutators.sources import WrappedClass
from ..space.expressions import ValueChoiceX


class _Constant:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


class CallableValues(WrappedClass):
    """A space whose networks call the attributes that hold a `ValueChoice`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._attributes = {
            (type(module).__qualname__, name)
            for module in model.modules()
            for name, value in vars(module).items()
            if isinstance(value, ValueChoiceX) and _is_called(type(module), name)
        }

    def build(self, sample: Mapping[str, Any], **overrides: Any) -> torch.nn.Module:
        network = super().build(sample, **overrides)
        for module in network.modules():
            for owner, name in self._attributes:
                if type(module).__qualname__ == owner and name in vars(module):
                    vars(module)[name] = _Constant(vars(module)[name])
        return network


def _is_called(cls: type, name: str) -> bool:
    """Whether a method of `cls` has `something.name()`: the attribute is loaded, and called with nothing."""
    for owner in cls.__mro__:
        for method in filter(inspect.isfunction, vars(owner).values()):
            steps = (step for step in dis.get_instructions(inspect.unwrap(method)) if step.opname != 'PUSH_NULL')
            for first, second in itertools.pairwise(steps):
                if first.argval == name and second.opname in ('PRECALL', 'CALL') and second.arg == 0:
                    return True
    return False
