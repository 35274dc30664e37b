"""Put back the models, optimizers and schedulers that a run did not make itself."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from ..._util.bytecode import closure_of
from ..._util.calls import Function
from ..._util.state import ModuleState
from ..._util.torch_compat import (
    buffers_of,
    make_subclass,
    no_torch_dispatch,
    no_torch_function,
    parameters_of,
    swap_tensor_contents,
)
from .host import HostTensors


def globals_of(function: Any) -> dict[str, Any]:
    """Those of a function or a method."""
    return getattr(function, '__globals__', {})


def reachable_from(function: Function, arguments: Iterable[object]) -> Iterator[object]:
    """The arguments of a call, and what the function refers to by name, with the items of those that are containers."""
    found = [*arguments]
    if inspect.ismethod(function):  # such as an evaluator's, which holds the user's function and its arguments
        attributes = list(getattr(function.__self__, '__dict__', {}).values())
        found += [function.__self__, *attributes]
        for inner in filter(inspect.isfunction, attributes):
            yield from reachable_from(inner, ())
    if isinstance(function, functools.partial):
        yield from reachable_from(function.func, [*function.args, *function.keywords.values()])
    elif inspect.isfunction(function) or inspect.ismethod(function):
        namespace = globals_of(function)
        found += [namespace[name] for name in function.__code__.co_names if name in namespace]
        found += closure_of(function).values()
    for value in found:
        yield value
        if type(value) in (list, tuple, dict):
            yield from value.values() if isinstance(value, dict) else value  # type: ignore[misc]


class Outsiders:
    """Remembers each object from before the run as the run first touches it. `restore` puts them all back.

    What the run makes itself is not held, so that it frees its memory when the user's code lets go of it.
    """

    def __init__(self, host: HostTensors) -> None:
        self._host = host
        self._seen = WeakIdKeyDictionary()
        self._undo = contextlib.ExitStack()
        self._kept_tensors = WeakIdKeyDictionary()
        self._unwritten: dict[int, torch.UntypedStorage] = {}
        self._own_weights: list[weakref.ref[Tensor]] = []

    def made(self, value: object) -> None:
        """The run has constructed `value`."""
        self._seen[value] = True

    def made_weight(self, tensor: Tensor) -> None:
        """The run has made a parameter that is blank."""
        self._own_weights.append(weakref.ref(tensor))

    def touch(self, value: object) -> None:
        """The run is about to use `value`, which may be anything."""
        if not isinstance(value, nn.Module | Optimizer | LRScheduler | torch.amp.GradScaler) or value in self._seen:
            return
        with no_torch_function(), no_torch_dispatch():
            if isinstance(value, nn.Module):
                self._remember_module(value)
                return
            self._seen[value] = True
            self._undo.callback(set_attributes, value, dict(vars(value)))
            if isinstance(value, Optimizer):
                value.param_groups = [dict(group) for group in value.param_groups]
                value.state = defaultdict(dict)
            elif isinstance(value, LRScheduler):
                self.touch(value.optimizer)

    def _remember_module(self, root: nn.Module) -> None:
        modules = [module for module in root.modules() if module not in self._seen]
        self._undo.callback(ModuleState(modules).restore)
        for module in modules:
            self._seen[module] = True
            if isinstance(module, torch.jit.ScriptModule):  # it keeps its state outside Python
                for name, value in (*parameters_of(module).items(), *buffers_of(module).items()):
                    self._undo.callback(setattr, module, name, value)
                self._undo.callback(setattr, module, 'training', module.training)
                continue
            for tensor in (*parameters_of(module).values(), *buffers_of(module).values()):
                if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
                    self._lend(tensor)

    def _lend(self, tensor: Tensor) -> None:
        """Give `tensor` other contents on the same memory, which puts its gradient and flags out of the run's reach."""
        if tensor not in self._kept_tensors and tensor.is_leaf:
            self.replace_contents(tensor, tensor.detach(), with_gradient=False)
            self._unwritten[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def before_write(self, tensors: list[Tensor]) -> None:
        """Keep a copy of any outside weights among `tensors`, which a CPU operator is about to change."""
        for tensor in tensors if self._unwritten else ():
            storage = self._unwritten.pop(id(tensor.untyped_storage()), None) if not tensor.is_sparse else None
            if storage is not None:
                self._undo.callback(storage.copy_, storage.clone())

    def data_replaced(self, tensor: Tensor) -> None:
        """`tensor.data` has been set, on the side where it was."""
        if not tensor.is_meta and self._host.is_blank(tensor):
            self.made_weight(tensor)

    def replace_contents(self, tensor: Tensor, data: Tensor, with_gradient: bool = True) -> None:
        """Make `tensor` hold `data`, on whichever device that is. The first contents come back after the run."""
        with no_torch_dispatch():
            old = make_subclass(type(tensor), data.detach(), tensor.requires_grad)
            swap_tensor_contents(tensor, old)
        if with_gradient and old.grad is not None:
            tensor.grad = old.grad.to(data.device, data.dtype)
        if tensor not in self._kept_tensors and not self._host.is_blank(old):
            self._kept_tensors[tensor] = old

    def restore(self) -> None:
        """Undo what the run did. A weight that it made and that outlives it is left on the meta device."""
        for tensor, old in list(self._kept_tensors.items()):
            swap_tensor_contents(tensor, old)
        self._undo.close()
        for reference in self._own_weights:
            tensor = reference()
            if tensor is not None and self._host.is_blank(tensor):  # using it must fail, not train on garbage
                swap_tensor_contents(
                    tensor, make_subclass(type(tensor), tensor.detach().to('meta'), tensor.requires_grad)
                )


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    """Give `value` these attributes and no others."""
    vars(value).clear()
    vars(value).update(attributes)
