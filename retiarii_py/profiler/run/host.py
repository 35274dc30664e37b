"""Tensors on the host. Data is real, while large weights are blank: they have addresses but take no memory."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from ..._util.calls import Args, Kwargs
from ..._util.devices import META
from ..._util.torch_compat import lacks_meta_kernel, tree_leaves, tree_map_only
from ..._util.weightless import SMALL
from ..recording.traits import Overload, Traits

aten = torch.ops.aten
_UNINITIALIZED = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_like.default)


def written_by(traits: Traits, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that a call writes to."""
    targets = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
    return [leaf for leaf in tree_leaves(targets) if isinstance(leaf, Tensor)]


class HostTensors:
    """Runs operators on the CPU, but leaves out the work on blank tensors.

    The system gives memory to a page only when it is written. So a weight whose initialization is skipped is a real
    CPU tensor to every library, and costs nothing.

    Attributes:
        loading_weights: Whether large floating-point results are blank, whatever they are made from.
    """

    def __init__(self) -> None:
        self.loading_weights = False
        self._uninitialized: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._blank: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_blank(self, tensor: Tensor) -> bool:
        """Whether a tensor's contents mean nothing."""
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._blank

    def became_weight(self, tensor: Tensor) -> None:
        """A module has taken `tensor` as a parameter. If it is large and still empty, it stays so."""
        if tensor.layout == torch.strided and tensor.untyped_storage() in self._uninitialized:
            self._blank.add(tensor.untyped_storage())

    def blank_like(self, like: Tensor) -> Tensor:
        """A CPU tensor laid out like a meta one. A small one is filled, since code may look at it."""
        real = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device='cpu')
        if real.numel() <= SMALL:
            return real.fill_(real.is_floating_point())
        self._blank.add(real.untyped_storage())
        return real

    def run(self, op: Overload, traits: Traits, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> object:
        """The result of an operator whose arguments, `tensors`, are all on the CPU."""
        if any(map(self._is_weight, tensors)) and not traits.reads_values:
            if not traits.written:
                return self._shapes_only(op, args, kwargs)
            if all(map(self.is_blank, written_by(traits, args, kwargs))) and 'out' not in kwargs:
                return None if traits.is_multi_tensor_update else args[0]
        result = op(*args, **kwargs)
        if op in _UNINITIALIZED and result.numel() > SMALL and result.is_floating_point():
            self._uninitialized.add(result.untyped_storage())
        elif traits.written and self._uninitialized:
            for target in written_by(traits, args, kwargs):
                if target.layout == torch.strided:
                    self._uninitialized.discard(target.untyped_storage())
        return result

    def _is_weight(self, tensor: Tensor) -> bool:
        if tensor.numel() <= SMALL:
            return False
        return self.is_blank(tensor) or (self.loading_weights and tensor.is_floating_point())

    def _shapes_only(self, op: Overload, args: Args, kwargs: Kwargs) -> object:
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(META), (args, kwargs))
        if 'device' in kwargs:
            meta_kwargs['device'] = META
        try:
            result = op(*meta_args, **meta_kwargs)
        except RuntimeError as error:
            if not lacks_meta_kernel(error):
                raise
            return op(*args, **kwargs)
        return tree_map_only(Tensor, self.blank_like, result)
