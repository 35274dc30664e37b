"""Values for the meta tensors that have any: integer inputs, buffers, constants and what follows from them.

A value is a recipe. Nothing is computed until the model reads it, so values cost nothing in the usual case.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.calls import Args, Function, Kwargs
from ..._util.torch_compat import tree_leaves, tree_map_only

MAX_BYTES = 1 << 28  # no recipe is worked out through a tensor larger than this
_LARGEST_DRAW = 1 << 22


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage: the last arguments of `Tensor.set_`."""

    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        """That of `tensor` now."""
        return cls(int(tensor.storage_offset()), tensor.shape, tensor.stride())


class TooLarge(Exception):
    """Working a value out would take real memory."""


@dataclass(slots=True, eq=False)
class View:
    """Where a tensor lies in a storage whose contents are `value`."""

    value: Value
    dtype: torch.dtype
    geometry: Geometry

    @classmethod
    def of(cls, tensor: Tensor, value: Value) -> View:
        """The place of `tensor` now."""
        return cls(value, tensor.dtype, Geometry.of(tensor))

    def over(self, data: torch.UntypedStorage | None) -> Tensor:
        """The real tensor at this place in `data`."""
        return torch.empty(0, dtype=self.dtype, device='cpu').set_(data, *self.geometry)  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class StandIn:
    """Takes the place of values that are not known: random numbers between 0 and 1, zero, or true.

    A single number is 1, so that a loss is finite and a count can be divided by.
    """

    shape: torch.Size
    dtype: torch.dtype
    seed: int

    def make(self) -> Tensor:
        """The real tensor. A large one repeats its first row."""
        if self.dtype == torch.bool or not self.shape:
            return torch.ones((), dtype=self.dtype, device='cpu').expand(self.shape)
        if not self.dtype.is_floating_point:
            return torch.zeros((), dtype=self.dtype, device='cpu').expand(self.shape)
        drawn = self.shape if self.shape.numel() <= _LARGEST_DRAW else self.shape[-1:]
        generator = torch.Generator().manual_seed(self.seed)
        numbers = torch.empty(drawn, dtype=torch.float32, device='cpu').uniform_(0.01, 0.99, generator=generator)
        return numbers.to(self.dtype).expand(self.shape)


class Value:
    """The contents of a storage: leaf `output` of `function(*args, **kwargs)`, laid out like the tensor `like`.

    With `output=None` the function writes to its first argument, and the contents are that argument's afterwards.
    A `caveat` is reported if the value is ever read.
    """

    __slots__ = ('arguments', 'caveat', 'data', 'dtype', 'function', 'geometry', 'nbytes', 'output')

    def __init__(
        self, like: Tensor, function: Function, arguments: tuple[Args, Kwargs], output: int | None = 0, caveat: str = ''
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.output = output
        self.caveat = caveat
        self.dtype = like.dtype
        self.geometry = Geometry.of(like)
        self.nbytes = like.untyped_storage().nbytes()
        self.data: torch.UntypedStorage | None = None  # once it has been worked out

    @classmethod
    def constant(cls, like: Tensor, number: int, caveat: str = '') -> Value:
        """`number` in every element."""
        return cls(like, torch.tensor, ((number,), {}), caveat=caveat)

    @classmethod
    def copy_of(cls, like: Tensor, real: Tensor) -> Value:
        """The elements of `real`."""
        return cls(like, Tensor.cpu, ((real,), {}))

    def _unknown_sources(self) -> list[Value]:
        views = (leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, View))
        return [view.value for view in views if view.value.data is None]

    def _compute(self) -> None:
        if self.nbytes > MAX_BYTES:
            raise TooLarge
        args, kwargs = tree_map_only(View, lambda view: view.over(view.value.data), self.arguments)
        args, kwargs = tree_map_only(StandIn, StandIn.make, (args, kwargs))
        if kwargs.get('device') is not None:
            kwargs = {**kwargs, 'device': torch.device('cpu')}
        if self.output is None:
            target = self.arguments[0][0]
            data = target.value.data.clone()
            self.function(target.over(data), *args[1:], **kwargs)
        else:
            data = torch.zeros(self.nbytes, dtype=torch.uint8, device='cpu').untyped_storage()
            place = View(self, self.dtype, self.geometry).over(data)
            place.copy_(tree_leaves(self.function(*args, **kwargs))[self.output].detach())
        self.data = data


def read(view: View, report: Callable[[str], None]) -> Tensor:
    """Work out a real tensor, passing each caveat on the way to `report`."""
    pending = [view.value]  # a stack, since recipes can nest deeper than Python's calls may
    while pending:
        value = pending[-1]
        if value.data is None:
            needed = value._unknown_sources()
            if needed:
                pending += needed
                continue
            value._compute()
            if value.caveat:
                report(value.caveat)
        pending.pop()
    return view.over(view.value.data).clone()
