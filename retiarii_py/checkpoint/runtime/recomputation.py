"""Makes a recomputation see the state that the first run saw, and leave none behind."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy.random
import torch
from torch import nn

from ..._util.state import ModuleState, RandomState
from ..._util.torch_compat import NormBase, buffers_of
from ...profiler.fx.tracer import has_hooks


def _is_plain(module: nn.Module) -> bool:
    """Whether all the state that `module` can change is in its buffers."""
    return type(module).__module__.startswith('torch.nn.modules.') and not has_hooks(module)


class _PythonState:
    """Attributes, and the random generators that torch's checkpoint does not look after."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = ModuleState(modules)
        self._global_generators = RandomState()
        self._own_generators: list[Callable[[], object]] = []  # each call puts one back
        for module in modules:
            for value in vars(module).values():
                if isinstance(value, torch.Generator):
                    self._own_generators.append(partial(value.set_state, value.get_state()))
                elif type(value) is random.Random:
                    self._own_generators.append(partial(value.setstate, value.getstate()))
                elif isinstance(value, numpy.random.Generator):
                    bits = value.bit_generator
                    self._own_generators.append(partial(setattr, bits, 'state', bits.state))

    def restore(self) -> None:
        self._attributes.restore()
        # torch's checkpoint rewinds torch's generator once for a whole segment, so it must run on between calls.
        torch_state = torch.get_rng_state()
        self._global_generators.restore()
        torch.set_rng_state(torch_state)
        for restore_generator in self._own_generators:
            restore_generator()


class Snapshot:
    """What a call of `module` is about to read and may change."""

    def __init__(self, module: nn.Module) -> None:
        self._submodules = list(module.modules())
        self._python = None if all(map(_is_plain, self._submodules)) else _PythonState(self._submodules)
        self._earlier_buffers = []
        for owner in self._submodules:
            is_norm = isinstance(owner, NormBase) and _is_plain(owner)
            for name, buffer in buffers_of(owner).items():
                if buffer is not None and (owner.training or not is_norm):
                    # In training a norm only writes its statistics, so their earlier values are not needed.
                    self._earlier_buffers.append((buffers_of(owner), name, buffer if is_norm else _copied(buffer)))

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """Within the block the module is as it was. Whatever happens to it there is thrown away."""
        present = None if self._python is None else _PythonState(self._submodules)
        buffers = [(table, name, table[name]) for table, name, _ in self._earlier_buffers]
        try:
            if self._python is not None:
                self._python.restore()
            for table, name, earlier in self._earlier_buffers:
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
        self._snapshots: dict[Hashable, Snapshot] = {}
        self._tensors: dict[Hashable, torch.Tensor] = {}

    def call(
        self, key: Hashable, module: nn.Module, function: Callable[..., object], args: tuple, kwargs: dict
    ) -> object:
        """Calls `function`, which runs `module`. Only the first call with `key` has lasting effects."""
        if key not in self._snapshots:
            self._snapshots[key] = Snapshot(module)
            return function(*args, **kwargs)
        with self._snapshots[key].reinstated():
            return function(*args, **kwargs)

    def read(self, key: Hashable, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` the first time, and afterwards copies of what it held then."""
        if key in self._tensors:
            return _copied(self._tensors[key])
        self._tensors[key] = _copied(tensor)
        return tensor
