"""Lend a model meta tensors for a while, then put back everything that a forward pass can change."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._util.calls import Function
from ..._util.state import ModuleState
from ..._util.torch_compat import buffers_of, parameters_of
from .log import MemoryKind
from .storages import StorageTracker
from .values import Value


class _HeldTensor(NamedTuple):
    """A tensor that the module at `path` holds as `table[name]`."""

    path: str
    table: dict[str, Any]
    name: str
    tensor: Tensor


@contextlib.contextmanager
def meta_weights(modules: list[tuple[str, nn.Module]], tracker: StorageTracker) -> Iterator[None]:
    """Swap the tensors of the named `modules` for meta twins, in place so that hooks and closures see them too."""
    state = ModuleState(module for _, module in modules)
    held = [each for path, module in modules for each in _tensors_of(path, module)]
    try:
        _lend(held, tracker)
        yield
    finally:
        for _, table, name, tensor in held:
            if not isinstance(table, dict):  # TorchScript keeps its tensors outside Python
                table[name] = tensor
        state.restore()


def lazy_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A new parameter or buffer of a lazy layer, still without a shape."""
    cls: Function = type(tensor)
    return cls(requires_grad=tensor.requires_grad, device=device, dtype=tensor.dtype)


def _tensors_of(path: str, module: nn.Module) -> Iterator[_HeldTensor]:
    for table in (parameters_of(module), buffers_of(module)):
        for name, tensor in table.items():
            if tensor is not None:
                yield _HeldTensor(path, table, name, tensor)
    attributes = vars(module)
    for name, value in attributes.items():
        if type(value) is Tensor:
            yield _HeldTensor(path, attributes, name, value)


def _shared_storages(held: list[_HeldTensor]) -> dict[int, torch.UntypedStorage]:
    """For the id of each tensor that shares its storage with another, the one meta storage that stands for it."""
    dense = (each.tensor for each in held if not is_lazy(each.tensor) and each.tensor.layout == torch.strided)
    storages = {id(tensor): tensor.untyped_storage() for tensor in dense}
    users = Counter(map(id, storages.values()))
    twins = {
        id(storage): torch.UntypedStorage(storage.nbytes(), device='meta')
        for storage in storages.values()
        if users[id(storage)] > 1
    }
    return {key: twins[id(storage)] for key, storage in storages.items() if id(storage) in twins}


def _lend(held: list[_HeldTensor], tracker: StorageTracker) -> None:
    shared = _shared_storages(held)
    for path, table, name, tensor in held:
        if is_lazy(tensor):
            table[name] = lazy_like(tensor, 'meta')
            continue
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        twin = tracker.twin(tensor, MemoryKind.WEIGHTS, path, known=not is_weight, within=shared.get(id(tensor)))
        table[name] = twin
        if name == 'num_batches_tracked' and tensor.is_meta:  # batch norm reads it when its momentum is None
            tracker.track(twin, MemoryKind.WEIGHTS, path).value = Value.constant(twin, 0)
