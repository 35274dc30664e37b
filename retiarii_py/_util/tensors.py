"""The one walk over whatever holds tensors: tuples, lists, mappings, dataclasses and plain objects.

A plain object, such as an attention cache or a batch, is one that is no more than its attributes. Modules and other
callables are never entered. What is reached by two routes, or in a circle, is entered once.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import MemberDescriptorType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_MAX_DEPTH = 64  # well within Python's recursion limit, which a long chain of objects would reach
_ATOMS = {int, float, bool, str, bytes, type(None), torch.Size, torch.dtype, torch.device}


def map_tensors(
    function: Callable[[Any], object],
    value: object,
    leaf: type = Tensor,
    *,
    objects: Literal['copy', 'copy_if_needed', 'skip'] = 'copy',
) -> Any:
    """A copy of `value` with `function` applied to each tensor. `value` itself is unchanged.

    Args:
        function: From a tensor to what takes its place.
        value: Anything.
        leaf: The class to look for, if not `Tensor`.
        objects: What becomes of plain objects other than dataclasses. 'copy' gives a snapshot that later changes do
            not reach. 'copy_if_needed' passes on those that hold no tensor as they are, so `is` still knows them.
            'skip' does not look inside any.
    """
    return _Copier(function, leaf, objects).visit(value, _MAX_DEPTH)


def tensors_in(value: object, *, objects: bool = True) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in its order. With `objects=False`, those that it does with 'skip'."""
    if isinstance(value, Tensor):
        return [value]
    return list(_leaves(value, Tensor, objects, {}, _MAX_DEPTH))


class _Copier:
    """One call of `map_tensors`."""

    def __init__(self, function: Callable[[Any], object], leaf: type, objects: str) -> None:
        self._function = function
        self._leaf = leaf
        self._objects = objects
        self._copies: dict[int, tuple[object, object]] = {}  # the original is held, so that its id stays its own

    def visit(self, item: object, depth: int) -> object:
        if isinstance(item, self._leaf):
            return self._function(item)
        if type(item) in _ATOMS or depth == 0:
            return item
        if id(item) in self._copies:
            return self._copies[id(item)][1]
        if isinstance(item, tuple):
            return self._tuple(item, depth - 1)
        if isinstance(item, list):
            return self._list(item, depth - 1)
        if _is_mapping(item):
            return self._mapping(item, depth - 1)
        return self._object(item, depth - 1)

    def _holds_leaf(self, item: object, depth: int) -> bool:
        return next(_leaves(item, self._leaf, True, {}, depth + 1), None) is not None

    def _tuple(self, item: tuple[object, ...], depth: int) -> object:
        if isinstance(item, PackedSequence):
            data, order, inverse = (self.visit(part, depth) for part in _packed_parts(item))
            return item._replace(data=data, sorted_indices=order, unsorted_indices=inverse)  # type: ignore[arg-type]
        parts = [self.visit(part, depth) for part in item]
        return type(item)(*parts) if hasattr(item, '_fields') else type(item)(parts)  # type: ignore[arg-type]

    def _list(self, item: list[object], depth: int) -> object:
        parts: list[object] = []
        self._copies[id(item)] = (item, parts)
        parts.extend([self.visit(part, depth) for part in item])
        if type(item) is not list:
            self._copies[id(item)] = (item, type(item)(parts))
        return self._copies[id(item)][1]

    def _mapping(self, item: Any, depth: int) -> object:
        if not isinstance(item, MutableMapping) and not self._holds_leaf(item, depth):
            return item  # a frozen config, whose class a copy would lose
        duplicate = copy.copy(item) if isinstance(item, MutableMapping) else {}
        self._copies[id(item)] = (item, duplicate)
        for key, part in item.items():
            duplicate[key] = self.visit(part, depth)
        return duplicate

    def _object(self, item: object, depth: int) -> object:
        attributes = _attributes(item, self._objects != 'skip')
        if attributes is None:
            return item
        optional = self._objects == 'copy_if_needed' and not dataclasses.is_dataclass(item)
        if optional and not self._holds_leaf(item, depth):
            return item
        # `copy.copy` would ask the class, which may leave attributes out or, as a logger does, return the original.
        cls: type = type(item)
        duplicate: object = object.__new__(_without_finalizer(cls))
        self._copies[id(item)] = (item, duplicate)
        own = getattr(duplicate, '__dict__', None)
        for name, part in attributes.items():
            if own is not None and name in vars(item):
                own[name] = self.visit(part, depth)
            else:
                object.__setattr__(duplicate, name, self.visit(part, depth))  # a slot, perhaps of a frozen class
        return duplicate


def _finalize_nothing(self: object) -> None:
    pass


@functools.lru_cache(maxsize=256)
def _without_finalizer(cls: type) -> type:
    """`cls`, or a subclass if it has a `__del__`, with which a copy would release what the original still uses."""
    if getattr(cls, '__del__', _finalize_nothing) is _finalize_nothing:
        return cls
    return type(cls.__name__, (cls,), {'__slots__': (), '__module__': cls.__module__, '__del__': _finalize_nothing})


def _leaves(item: object, leaf: type, objects: bool, seen: dict[int, object], depth: int) -> Iterator[Any]:
    if isinstance(item, leaf):
        yield item
    elif type(item) not in _ATOMS and depth and id(item) not in seen:
        if not isinstance(item, tuple):
            seen[id(item)] = item
        for part in _parts(item, objects):
            yield from _leaves(part, leaf, objects, seen, depth - 1)


def _parts(item: Any, objects: bool) -> Iterable[object]:
    if isinstance(item, PackedSequence):
        return _packed_parts(item)
    if isinstance(item, tuple | list):
        return item
    if _is_mapping(item):
        return item.values()
    return (_attributes(item, objects) or {}).values()


def _packed_parts(sequence: PackedSequence) -> tuple[Tensor | None, ...]:
    """All but its batch sizes, which stay on the CPU."""
    return sequence.data, sequence.sorted_indices, sequence.unsorted_indices


def _is_mapping(item: object) -> bool:
    """Whether to walk `item` by its keys."""
    return isinstance(item, Mapping) and not _wraps_its_entries(item)


def _wraps_its_entries(item: object) -> bool:
    """Whether `item` is a mapping whose shallow copy would write through to it. It is walked as an object."""
    return isinstance(item, MutableMapping) and not isinstance(item, dict) and not hasattr(item, '__copy__')


def _attributes(item: object, objects: bool) -> dict[str, object] | None:
    """The attributes of a dataclass or, with `objects`, a plain object. `None` if a copy might not stand for it."""
    cls = type(item)
    if cls.__new__ is not object.__new__ or isinstance(item, torch.nn.Module):
        return None
    if not (dataclasses.is_dataclass(cls) or _wraps_its_entries(item) or (objects and _is_data(item))):
        return None
    if not hasattr(item, '__dict__') and not hasattr(cls, '__slots__'):
        return None
    slots = {name: getattr(item, name) for name in _slot_names(cls) if hasattr(item, name)}
    return {**getattr(item, '__dict__', {}), **slots}


def _is_data(item: object) -> bool:
    """A callable is code, unless it can be moved to a device, as a graph of PyTorch Geometric can."""
    return not callable(item) or hasattr(type(item), 'to')


def _slot_names(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if '__slots__' in vars(base):
            yield from (name for name, member in vars(base).items() if isinstance(member, MemberDescriptorType))
