"""Makes a recomputation see the state that the first run saw, and leave none behind."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ...profiler.fx.patches import ModuleState
from ...profiler.fx.tracer import has_hooks


def _is_plain(module: nn.Module) -> bool:
    """Whether all the state that `module` can change is in its buffers."""
    return type(module).__module__.startswith('torch.nn.modules.') and not has_hooks(module)


class _PythonState:
    """Attributes, and the random generators that torch's checkpoint does not look after."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = ModuleState(modules)
        self._python, self._numpy = random.getstate(), np.random.get_state()
        held = [value for module in modules for value in vars(module).values()]
        self._torch = [(value, value.get_state()) for value in held if isinstance(value, torch.Generator)]
        self._own = [(value, value.getstate()) for value in held if type(value) is random.Random]
        self._bits = [
            (value.bit_generator, value.bit_generator.state) for value in held if isinstance(value, np.random.Generator)
        ]

    def restore(self) -> None:
        self._attributes.restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._torch:
            generator.set_state(state)
        for own, own_state in self._own:
            own.setstate(own_state)
        for bits, bits_state in self._bits:
            bits.state = bits_state


class Snapshot:
    """What a call of `module` is about to read and may change."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._python = None if all(map(_is_plain, self._modules)) else _PythonState(self._modules)
        self._buffers = []
        for owner in self._modules:
            norm = isinstance(owner, _NormBase) and _is_plain(owner)
            for name, buffer in owner._buffers.items():
                if buffer is not None and (owner.training or not norm):
                    # In training a norm only writes its statistics, so their earlier values are not needed.
                    self._buffers.append((owner._buffers, name, buffer if norm else _copied(buffer)))

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """Within the block the module is as it was. Whatever happens to it there is thrown away."""
        present = None if self._python is None else _PythonState(self._modules)
        buffers = [(table, name, table[name]) for table, name, _ in self._buffers]
        try:
            if self._python is not None:
                self._python.restore()
            for table, name, earlier in self._buffers:
                table[name] = _copied(earlier)
            yield
        finally:
            for table, name, buffer in buffers:
                table[name] = buffer
            if present is not None:
                present.restore()


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()


class PassSnapshots:
    """The snapshots of one forward pass, each taken when its call first runs."""

    def __init__(self) -> None:
        self._modules: dict[Hashable, Snapshot] = {}
        self._tensors: dict[Hashable, torch.Tensor] = {}

    def call(self, key: Hashable, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function`, which runs `module`. Only the first call with `key` has lasting effects."""
        if key not in self._modules:
            self._modules[key] = Snapshot(module)
            return function(*args, **kwargs)
        with self._modules[key].reinstated():
            return function(*args, **kwargs)

    def read(self, key: Hashable, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` the first time, and afterwards copies of what it held then."""
        if key in self._tensors:
            return _copied(self._tensors[key])
        self._tensors[key] = _copied(tensor)
        return tensor


def map_tensors(function: Callable[[Any], Any], value: Any, leaf: type = torch.Tensor, depth: int = 8) -> Any:
    """Copies the containers and plain objects in `value`, such as an attention cache, and maps the tensors in them."""
    if isinstance(value, leaf):
        return function(value)
    if depth == 0 or callable(value) or isinstance(value, torch.Size):
        return value
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item, leaf, depth - 1) for item in value]
        return type(value)(*items) if hasattr(value, '_fields') else type(value)(items)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item, leaf, depth - 1)
        return mapping
    if hasattr(value, '__dict__') and type(value).__new__ is object.__new__:
        duplicate = copy.copy(value)
        vars(duplicate).update(map_tensors(function, vars(value), leaf, depth - 1))
        return duplicate
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    found: list[torch.Tensor] = []

    def visit(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(visit, value)
    return found
