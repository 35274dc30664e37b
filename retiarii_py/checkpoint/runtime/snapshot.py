"""The state that one call of a module saw, so that a recomputation sees the same and leaves no trace."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._util.state import ModuleState, RandomState
from ..._util.torch_compat import NormBase, buffers_of, no_torch_dispatch, no_torch_function, parameters_of, version_of
from ...profiler.fx.tracer import has_hooks
from ..plan import RecomputationError

_SMALL = 1 << 16  # bytes. A frozen tensor up to this size is copied whether or not it is known to change


def is_plain(module: nn.Module) -> bool:
    """Whether all the state that `module` can change is in its buffers."""
    renormalizes = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
    return type(module).__module__.startswith('torch.nn.modules.') and not has_hooks(module) and not renormalizes


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is no more than its elements."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


class TensorState:
    """One tensor as a call found it.

    Args:
        tensor: A parameter, a buffer or the like.
        changes: Whether to keep a copy. Without one, it must stay as it is until backward.
    """

    def __init__(self, tensor: Tensor, changes: bool) -> None:
        self.tensor = tensor
        self.values = tensor.detach().clone() if changes else None
        with no_torch_function():
            self._requires_grad = tensor.requires_grad
            self._version = self._present_version()

    def _present_version(self) -> int | None:
        return None if self.tensor.is_inference() or not self.tensor.is_leaf else version_of(self.tensor)

    def was_written(self) -> bool:
        """Whether autograd has seen a write since. It sees none through `.data`."""
        with no_torch_function():
            return self._version != self._present_version()

    def as_found(self, name: str, reader: str) -> Tensor:
        """The tensor, or a stand-in that is as it was. The names, of it and of the call, are for the error."""
        if self.values is not None:
            return self._stand_in(self.values.clone())
        if self.was_written():
            raise RecomputationError(
                f'{reader} cannot be recomputed for its checkpointing plan, because {name!r} was changed in place '
                'after the forward pass read it. Change it only after backward, or assign a new tensor.'
            )
        return self.tensor if self.tensor.requires_grad == self._requires_grad else self._stand_in(self.tensor.detach())

    def _stand_in(self, values: Tensor) -> Tensor:
        if type(self.tensor) is not nn.Parameter:
            return values.requires_grad_(self._requires_grad)
        parameter = nn.Parameter(values, self._requires_grad)
        vars(parameter).update(vars(self.tensor))
        return parameter


class _Place(NamedTuple):
    """Where a module holds a tensor: as `table[key]`."""

    table: Any
    key: object
    tensor: Tensor


class Snapshot:
    """What a call of `module` is about to read and may change.

    Args:
        module: It counts with all that is in it.
        arguments: Those of the call, which may hold generators.
        changing: The ids of tensors that the pass is known to update.
        written: What `finding_writes` found for this call in an earlier pass.

    Attributes:
        is_plain: Whether the call runs only torch's own layers.
        state: All but the values of tensors and the global generators.
    """

    def __init__(
        self,
        module: nn.Module,
        arguments: object = None,
        changing: Container[int] = (),
        written: Container[object] = (),
    ) -> None:
        modules = list(module.modules())
        self.is_plain = all(map(is_plain, modules))
        self.state = ModuleState(modules, None if self.is_plain else arguments)
        self._random = None if self.is_plain else RandomState()
        self._places: list[_Place] = []
        self._statistics: list[_Place] = []
        buffers: set[int] = set()
        for owner in modules:
            own_buffers = _places_in(buffers_of(owner))
            # In training a norm only writes its statistics, so their earlier values are not needed.
            only_written = isinstance(owner, NormBase) and owner.training and is_plain(owner)
            (self._statistics if only_written else self._places).extend(own_buffers)
            buffers.update(id(place.tensor) for place in own_buffers)
            self._places += _places_in(parameters_of(owner))
        tables = {id(table(owner)) for owner in modules for table in (buffers_of, parameters_of)}
        for container in self.state.containers():
            if id(container) not in tables and isinstance(container, (dict, list)):
                self._places += _places_in(container)

        self._tensors: dict[int, TensorState] = {}
        for _, key, tensor in self._places:
            if id(tensor) not in self._tensors:
                changes = id(tensor) in buffers or id(tensor) in changing or (key, tensor.shape) in written
                self._tensors[id(tensor)] = TensorState(tensor, changes or self._is_cheap_to_copy(tensor))

    def _is_cheap_to_copy(self, tensor: Tensor) -> bool:
        with no_torch_function():
            return not self.is_plain and not tensor.requires_grad and is_ordinary(tensor) and tensor.nbytes <= _SMALL

    @contextmanager
    def finding_writes(self, written: set[object]) -> Iterator[None]:
        """Around a first call: keeps the values of further tensors that it updates, and adds them to `written`.

        Nothing tells of a write through `.data`, so it compares each with a copy in the host's memory.
        """
        with no_torch_function(), no_torch_dispatch():
            uncopied = [state.tensor for state in self._tensors.values() if state.values is None]
            readable = [tensor for tensor in uncopied if is_ordinary(tensor) and tensor.is_leaf and not tensor.is_meta]
            before = {id(tensor): tensor.detach().to('cpu', copy=True) for tensor in readable}
        yield
        with no_torch_function(), no_torch_dispatch():
            for _, key, tensor in self._places:
                state = self._tensors[id(tensor)]
                earlier = before.pop(id(tensor), None)
                if earlier is not None and (state.was_written() or not torch.equal(earlier, tensor.detach().cpu())):
                    state.values = earlier.to(tensor.device)
                    written.add((key, earlier.shape))

    @contextmanager
    def reinstated(self, name: str) -> Iterator[None]:
        """Within the block the module is as it was, and what happens to it is thrown away. Errors call it `name`."""
        with ExitStack() as undo:
            undo.enter_context(self.state.reinstated())
            if self._random is not None:
                undo.callback(_restore_python_generators, RandomState())
                _restore_python_generators(self._random)
            stand_ins = {id(tensor): tensor.clone() for _, _, tensor in self._statistics}
            for table, key, tensor in [*self._statistics, *self._places]:
                if id(tensor) not in stand_ins:
                    stand_ins[id(tensor)] = self._tensors[id(tensor)].as_found(str(key), name)
                if stand_ins[id(tensor)] is not table[key]:
                    if not isinstance(table, (dict, list)):  # TorchScript's tables are no part of the state
                        undo.callback(table.__setitem__, key, table[key])
                    table[key] = stand_ins[id(tensor)]
            yield


def _places_in(table: Any) -> list[_Place]:
    entries = enumerate(table) if isinstance(table, list) else table.items()
    tensors = [(key, value) for key, value in entries if isinstance(value, Tensor)]
    return [_Place(table, key, tensor) for key, tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _restore_python_generators(state: RandomState) -> None:
    # torch's checkpoint rewinds torch's generator once for a whole segment, so it must run on between calls.
    torch_state = torch.get_rng_state()
    state.restore()
    torch.set_rng_state(torch_state)
