"""Which meta storages are alive, what is known of their contents, and the meta twins of real tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.devices import META, empty_meta, unsupported
from ..._util.torch_compat import base_of, make_subclass, no_torch_dispatch, no_torch_function, without_dispatch_modes
from . import values
from .log import Log, MemoryKind, Storage
from .values import StandIn, Value, View


class LiveStorage(weakref.ref):  # type: ignore[type-arg]
    """A live meta storage: its record in the log, and its contents if they are known."""

    __slots__ = ('key', 'storage', 'value')
    key: int
    storage: Storage
    value: Value | None


class GradientSum(NamedTuple):
    """A sum of two gradients that CUDA does in place, if nothing else holds the first."""

    first: LiveStorage
    total: LiveStorage
    operators: int  # the length of the log just after the sum


class StorageTracker:
    """Writes the birth and death of every meta storage to `log`, and passes assumptions to `report`.

    Attributes:
        entries: The live storages, by the id of torch's own storage object.
        twins: By the id of a tensor from outside the step, a weak reference to it and the meta tensor in its place.
        pending_sum: The latest sum of gradients, until its first operand dies.
    """

    def __init__(self, log: Log, report: Callable[[str], None]) -> None:
        self.log = log
        self._report = report
        self.entries: dict[int, LiveStorage] = {}
        self.twins: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self.pending_sum: GradientSum | None = None
        self._outside_weights: list[Tensor] = []

    def close(self) -> None:
        """Stop logging."""
        self.entries.clear()
        self.twins.clear()
        while self._outside_weights:
            with no_torch_function():
                self._outside_weights.pop().grad = None
        self.pending_sum = None

    def release(self, kind: MemoryKind) -> None:
        """Log every live storage of one kind as freed."""
        for key, entry in list(self.entries.items()):
            if entry.storage.kind is kind:
                self.log.free(self.entries.pop(key).storage)

    def entry(self, tensor: Tensor) -> LiveStorage | None:
        """The entry of a tensor's storage."""
        return self.entries.get(id(tensor.untyped_storage()))

    def track(self, tensor: Tensor, kind: MemoryKind, module: str) -> LiveStorage:
        """The entry of a tensor's storage, logged as allocated now if it is new."""
        data = tensor.untyped_storage()
        key = id(data)
        entry = self.entries.get(key)
        if entry is None:
            entry = self.entries[key] = LiveStorage(data, self._died)
            entry.key = key
            entry.value = None
            entry.storage = self.log.allocate(data.nbytes(), kind, module)
        return entry

    def notice(self, tensors: list[Tensor]) -> None:
        """Count meta tensors that come from outside the step, such as the targets that a loss closes over."""
        for tensor in tensors:
            if tensor.is_meta and id(tensor.untyped_storage()) not in self.entries:
                self.track(tensor, MemoryKind.INPUTS, '')
                base = base_of(tensor)
                owner = tensor if base is None else base
                if owner.requires_grad and owner.is_leaf and owner.grad is None:
                    self._outside_weights.append(owner)

    def _died(self, entry: LiveStorage) -> None:
        if self.entries.pop(entry.key, None) is None:
            return
        if self.pending_sum is not None and self.pending_sum.first is entry:
            # Autograd adds a gradient into one that nothing else holds, except under a dispatch mode such as ours.
            # This one died with the sum, so on CUDA the sum would have taken its place.
            _, total, operators = self.pending_sum
            self.pending_sum = None
            if operators == len(self.log.operators):
                total.storage.nbytes = 0
                self.log.free(total.storage)
                total.storage = entry.storage
                return
        self.log.free(entry.storage)

    def twin(self, tensor: Tensor, kind: MemoryKind, module: str = '', known: bool = False) -> Tensor:
        """The meta tensor that stands for an outside `tensor`, laid out as `.cuda()` would copy it.

        Args:
            tensor: A real or meta tensor. It gets the same twin each time.
            kind: What its memory is for.
            module: The path of the module that holds it.
            known: Whether the model may read its values.
        """
        with no_torch_dispatch(), no_torch_function():
            return self.quiet_twin(tensor, kind, module, known)

    def quiet_twin(
        self, tensor: Tensor, kind: MemoryKind, module: str, known: bool, within: torch.UntypedStorage | None = None
    ) -> Tensor:
        """`twin`, for a caller that has turned all modes off.

        Tensors that share a storage give a meta one as `within`, in which each takes the place that it has in its own.
        """
        key = id(tensor)
        if key in self.twins:
            return self.twins[key][1]
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise unsupported('a sparse, nested or quantized tensor', 'only dense tensors are modelled')
        if within is not None:
            twin = torch.empty(0, dtype=tensor.dtype, device=META)
            twin.set_(within, tensor.storage_offset(), tensor.shape, tensor.stride())
        elif tensor.is_contiguous():
            twin = empty_meta(tensor.shape, tensor.dtype)
        else:
            twin = torch.empty_like(tensor, device=META)
        entry = self.track(twin, kind, module)
        if known and within is None and not tensor.is_meta:
            entry.value = Value.copy_of(twin, tensor.detach())
        if isinstance(tensor, torch.nn.Parameter):
            twin = make_subclass(torch.nn.Parameter, twin, tensor.requires_grad)
            if attributes := vars(tensor):
                vars(twin).update(attributes)
        elif tensor.requires_grad:
            twin.requires_grad_()
        self.twins[key] = (weakref.ref(tensor, lambda _: self.twins.pop(key, None)), twin)
        return twin

    def view(self, tensor: Tensor) -> View | None:
        """A meta tensor's present value, if it has one."""
        entry = self.entry(tensor)
        return None if entry is None or entry.value is None else View.of(tensor, entry.value)

    def stand_in(self, tensor: Tensor) -> StandIn:
        """What takes the place of a meta tensor's values if they are not known. It is the same each time."""
        entry = self.entry(tensor)
        return StandIn(tensor.shape, tensor.dtype, entry.storage.index if entry else 0)

    def read(self, tensor: Tensor, operator: object) -> Tensor:
        """The real tensor behind a meta one, which `operator` needs."""
        if not tensor.is_meta:
            return tensor
        view = self.view(tensor)
        if view is None:
            raise unsupported(
                operator,
                'it reads the values of a tensor, and those that depend on weights, floating-point data or meta '
                'inputs are not known. Keep the computation in tensors (torch.where, masked_fill), or use measure()',
            )
        try:
            with without_dispatch_modes(), no_torch_function(), torch.no_grad():
                return values.read(view, self._report)
        except values.TooLarge:
            raise unsupported(operator, 'it reads values that come from a tensor too large to compute') from None
