"""Lend a model meta tensors for a while, then put back everything that a forward pass can change."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._util.caches import restored_caches
from ..._util.calls import Function
from ..._util.state import ModuleState
from ..._util.torch_compat import buffers_of, no_torch_dispatch, parameters_of
from .log import MemoryKind
from .storages import StorageTracker
from .values import Value

_HeldTensor: TypeAlias = tuple[str, dict[str, Any], str, Tensor]
"""`(path, table, name, tensor)`: the module at `path` holds the tensor as `table[name]`."""


@contextlib.contextmanager
def meta_weights(modules: list[tuple[str, nn.Module]], tracker: StorageTracker) -> Iterator[None]:
    """Swap the tensors of the named `modules` for meta twins, in place so that hooks and closures see them too."""
    state = ModuleState(module for _, module in modules)
    held = _held_tensors(modules)
    try:
        with restored_caches() as caches:
            caches.note_methods({type(module) for _, module in modules})
            _lend(held, tracker)
            yield
    finally:
        # This is quicker than `restore`, which also cannot reach TorchScript's tensors outside Python.
        for _, table, name, tensor in held:
            table[name] = tensor
        state.restore()


def lazy_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A new parameter or buffer of a lazy layer, still without a shape."""
    cls: Function = type(tensor)
    return cls(requires_grad=tensor.requires_grad, device=device, dtype=tensor.dtype)


def _held_tensors(modules: list[tuple[str, nn.Module]]) -> list[_HeldTensor]:
    held: list[_HeldTensor] = []
    for path, module in modules:
        for table in (parameters_of(module), buffers_of(module)):
            for name, tensor in table.items():
                if tensor is not None:
                    held.append((path, table, name, tensor))
        attributes = vars(module)
        if Tensor in map(type, attributes.values()):
            held += [(path, attributes, name, value) for name, value in attributes.items() if type(value) is Tensor]
    return held


def _shared_storages(held: list[_HeldTensor]) -> dict[int, torch.UntypedStorage]:
    """For the id of each tensor that shares its storage with another, the one meta storage that stands for it."""
    dense = (tensor for _, _, _, tensor in held if not is_lazy(tensor) and tensor.layout is torch.strided)
    storages = {id(tensor): tensor.untyped_storage() for tensor in dense}
    users = Counter(map(id, storages.values()))
    if len(users) == len(storages):
        return {}
    twins = {
        id(storage): torch.UntypedStorage(storage.nbytes(), device='meta')
        for storage in storages.values()
        if users[id(storage)] > 1
    }
    return {key: twins[id(storage)] for key, storage in storages.items() if id(storage) in twins}


def _lend(held: list[_HeldTensor], tracker: StorageTracker) -> None:
    shared = _shared_storages(held)
    with no_torch_dispatch():
        for path, table, name, tensor in held:
            if is_lazy(tensor):
                table[name] = lazy_like(tensor, 'meta')
                continue
            is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            twin = tracker.quiet_twin(tensor, MemoryKind.WEIGHTS, path, not is_weight, shared.get(id(tensor)))
            table[name] = twin
            if name == 'num_batches_tracked' and tensor.is_meta:  # batch norm reads it when its momentum is None
                tracker.track(twin, MemoryKind.WEIGHTS, path).value = Value.constant(twin, 0)
