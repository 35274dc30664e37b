"""Lend a model meta tensors for a while, then put back everything that a forward pass can change."""

from __future__ import annotations

import contextlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .log import MemoryKind
from .storages import StorageTracker
from .values import Value

_CONTAINERS = {dict, OrderedDict, defaultdict, list, set, deque}


def _snapshot(container: Any, saved: list[tuple[Any, Any]], empty: list[Any], depth: int = 3) -> None:
    """Note the contents of a container, and of the containers in it."""
    saved.append((container, container.copy()))
    for item in container.values() if isinstance(container, dict) else container:
        if type(item) in _CONTAINERS:
            if not item:
                empty.append(item)
            elif depth:
                _snapshot(item, saved, empty, depth - 1)


def _restore(saved: list[tuple[Any, Any]], empty: list[Any]) -> None:
    for container, contents in saved:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
    for container in filter(None, empty):
        container.clear()


@contextlib.contextmanager
def meta_weights(modules: list[tuple[str, nn.Module]], ledger: StorageTracker) -> Iterator[None]:
    """Swap the tensors of `modules` for stand-ins, in place so that hooks and closures see them too."""
    saved: list[tuple[Any, Any]] = []
    empty: list[Any] = []
    classes = [type(module) for _, module in modules]  # a lazy layer changes class on its first call
    slots = []
    for path, module in modules:
        attributes = module.__dict__
        _snapshot(attributes, saved, empty)
        for table in (module._parameters, module._buffers):
            slots += [(path, table, name, tensor) for name, tensor in table.items() if tensor is not None]
        slots += [(path, attributes, name, value) for name, value in attributes.items() if type(value) is Tensor]
    try:
        _lend(slots, ledger)
        yield
    finally:
        for _, table, name, tensor in slots:
            if not isinstance(table, dict):  # TorchScript keeps its tensors outside Python
                table[name] = tensor
        _restore(saved, empty)
        for (_, module), kind in zip(modules, classes, strict=True):
            if type(module) is not kind:
                module.__class__ = kind


def lazy_like(tensor: Any, device: torch.device | str) -> Tensor:
    """A new parameter or buffer of a lazy layer, still without a shape."""
    return type(tensor)(requires_grad=tensor.requires_grad, device=device, dtype=tensor.dtype)


def _lend(slots: list[tuple[str, Any, str, Tensor]], ledger: StorageTracker) -> None:
    dense = {id(t): t for *_, t in slots if not is_lazy(t) and t.layout == torch.strided}
    users = Counter(id(tensor.untyped_storage()) for tensor in dense.values())
    shared: dict[int, torch.UntypedStorage] = {}
    for path, table, name, tensor in slots:
        if is_lazy(tensor):
            table[name] = lazy_like(tensor, 'meta')
            continue
        within = None
        if id(tensor) in dense and users[id(data := tensor.untyped_storage())] > 1:
            within = shared.setdefault(id(data), torch.UntypedStorage(data.nbytes(), device='meta'))
        known = not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point())
        twin = table[name] = ledger.twin(tensor, MemoryKind.WEIGHTS, path, known, within)
        if name == 'num_batches_tracked' and tensor.is_meta:  # batch norm reads it when its momentum is None
            ledger.track(twin, MemoryKind.WEIGHTS, path).value = Value(twin, torch.tensor, ((0,), {}))
