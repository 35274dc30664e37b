"""What a run loads and saves: data sets are built once, and weights are neither read into memory nor written."""

from __future__ import annotations

import enum
import os
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..._util.calls import Function
from ..._util.state import Patch, RandomState
from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import no_torch_function
from .counters import DueCounter
from .device import GPU
from .files import Overlay
from .recorder import RunRecorder

_MOST_KEPT = 8
_DEEPEST_ARGUMENT = 6
_PLAIN = (str, bytes, int, float, type(None), os.PathLike, enum.Enum, type, torch.dtype, range)


class _NotComparable(Exception):
    """An argument of which it cannot be said whether it is the same as last time."""


def _key(value: Any, depth: int = _DEEPEST_ARGUMENT) -> object:
    """Something hashable that is equal for equal arguments, such as two transforms that were built alike."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if not depth or isinstance(value, Tensor | numpy.ndarray):
        raise _NotComparable
    if isinstance(value, list | tuple | set):
        return type(value), *(_key(item, depth - 1) for item in value)
    if isinstance(value, dict):
        return dict, *((name, _key(item, depth - 1)) for name, item in value.items())
    if hasattr(value, '__code__'):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _key([cells, value.__defaults__, getattr(value, '__self__', None)], depth - 1)
    if type(value).__new__ is not object.__new__ or not hasattr(value, '__dict__'):
        raise _NotComparable
    return type(value), _key(vars(value), depth - 1)


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


class DataCache:
    """The data sets that earlier runs constructed, by class and arguments."""

    def __init__(self) -> None:
        self._attributes: OrderedDict[object, dict[str, Any]] = OrderedDict()

    def patches(self, recorder: RunRecorder, overlay: Overlay, known: set[type]) -> list[Patch]:
        """Replacements for the constructors of the data sets that are not in `known`, which they are added to."""
        classes = {cls for cls in _subclasses(Dataset) if '__init__' in vars(cls)} - known
        known |= classes
        constructing: list[object] = []

        def construct(original: Function, dataset: object, /, *args: object, **kwargs: object) -> None:
            if constructing:
                return original(dataset, *args, **kwargs)
            constructing.append(dataset)
            try:
                with overlay.writing_through():
                    self._construct(recorder, original, dataset, args, kwargs)
            finally:
                constructing.clear()

        return [recorder.scope.wrap(cls, '__init__', construct) for cls in classes if cls.__module__[:6] != 'torch.']

    def _construct(self, recorder: RunRecorder, original: Function, dataset: object, args: Any, kwargs: Any) -> None:
        try:
            key = (type(dataset), _key([args, kwargs]))
        except _NotComparable:
            key = None
        if key in self._attributes:
            vars(dataset).update(self._attributes[key])
            return
        state = RandomState()
        operators = len(recorder.log.operators)
        original(dataset, *args, **kwargs)
        state.restore()  # so that the run goes on alike, whether or not the data set was kept
        with no_torch_function():
            is_on_gpu = any(isinstance(value, Tensor) and value.is_meta for value in vars(dataset).values())
        is_on_gpu |= len(recorder.log.operators) > operators  # what it computed there is made up
        if key is not None and not is_on_gpu and not isinstance(dataset, IterableDataset):
            self._attributes[key] = dict(vars(dataset))
            if len(self._attributes) > _MOST_KEPT:
                self._attributes.popitem(last=False)


def loading_patches(recorder: RunRecorder, overlay: Overlay) -> list[Patch]:
    """Replacements for `torch.load`, which maps a file in place of reading it, and for `torch.save`."""

    def load(original: Function, f: Any, map_location: Any = None, *args: object, **kwargs: Any) -> object:
        f = overlay.for_reading(f)
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            kwargs['mmap'] = True
        loaded = original(f, 'cpu', *args, **kwargs)
        if not isinstance(map_location, str | torch.device) or torch.device(map_location).type != 'cuda':
            return loaded
        if isinstance(loaded, torch.nn.Module):
            return loaded.to(GPU)
        return map_tensors(lambda tensor: tensor.to(GPU), loaded, objects='skip')

    def without_data(tensor: Tensor) -> Tensor:
        """One number that is repeated, which takes no room in the file."""
        if not tensor.is_meta and not recorder.host.is_blank(tensor):
            return tensor
        recorder.has_improvised = True
        return torch.ones((), dtype=tensor.dtype, device='cpu').expand(tensor.shape)

    def save(original: Function, obj: object, *args: object, **kwargs: object) -> None:
        with no_torch_function():
            if tensors_in(obj, objects=False):
                obj = map_tensors(without_data, obj, objects='skip')
        if tensors_in(obj, objects=False) and recorder.counters.are_due:  # `torch.load` would refuse such a number
            obj = map_tensors(int, obj, DueCounter, objects='skip')
        original(obj, *args, **kwargs)

    return [recorder.scope.wrap(torch, 'load', load), recorder.scope.wrap(torch, 'save', save)]
