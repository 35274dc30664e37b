"""The one walk over whatever holds tensors: tuples, lists, mappings, dataclasses and plain objects."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_DEPTH = 16  # plain objects may refer to each other in a circle


def map_tensors(function: Callable[[Any], Any], value: Any, leaf: type = Tensor) -> Any:
    """`value` with `function` applied to each instance of `leaf`. What holds them is copied, and `value` is unchanged.

    Modules and other callables are not entered.
    """

    def visit(item: Any, depth: int) -> Any:
        if isinstance(item, leaf):
            return function(item)
        if depth == 0 or callable(item) or isinstance(item, torch.Size):
            return item
        if isinstance(item, PackedSequence):  # its batch sizes stay on the CPU
            data, order, inverse = visit([item.data, item.sorted_indices, item.unsorted_indices], depth)
            return type(item)(data, item.batch_sizes, order, inverse)
        if isinstance(item, tuple | list):
            parts = [visit(part, depth - 1) for part in item]
            return type(item)(*parts) if hasattr(item, '_fields') else type(item)(parts)
        if isinstance(item, Mapping):
            mapping = copy.copy(item) if isinstance(item, MutableMapping) else {}
            for key, part in item.items():
                mapping[key] = visit(part, depth - 1)
            return mapping
        if (fields := _fields(item)) is None:
            return item
        twin = copy.copy(item)
        for name, part in fields.items():
            object.__setattr__(twin, name, visit(part, depth - 1))  # it may be frozen
        return twin

    return visit(value, _DEPTH)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found


def _fields(value: object) -> dict[str, Any] | None:
    """The attributes of a plain object or a dataclass. `None` for anything that a copy might not stand for."""
    if hasattr(value, '__dict__'):
        return vars(value) if type(value).__new__ is object.__new__ else None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
