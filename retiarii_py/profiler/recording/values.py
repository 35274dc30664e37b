"""Values for the meta tensors that have any: integer inputs, buffers, constants and what follows from them.

A value is a recipe. Nothing is computed until the model reads it, so values cost nothing in the usual case.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_BYTES = 1 << 28  # no recipe is worked out through a tensor larger than this


class TooLarge(Exception):
    """Working a value out would take real memory."""


@dataclass(slots=True, eq=False)
class View:
    """Where a tensor lies in a storage whose contents are `value`."""

    value: Value
    dtype: torch.dtype
    geometry: tuple[Any, Any, Any]

    @classmethod
    def of(cls, tensor: Tensor, value: Value) -> View:
        """The place of `tensor` now."""
        return cls(value, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def over(self, data: torch.UntypedStorage | None) -> Tensor:
        """The real tensor at this place in `data`."""
        return torch.empty(0, dtype=self.dtype, device='cpu').set_(data, *self.geometry)  # type: ignore[arg-type]


class Value:
    """The contents of a storage: leaf `output` of `function(*args, **kwargs)`, laid out like the tensor `like`.

    With `output=None` the function writes to its first argument, and the contents are that argument's afterwards.
    A `caveat` is reported if the value is ever read.
    """

    __slots__ = ('arguments', 'caveat', 'data', 'function', 'nbytes', 'output', 'place')

    def __init__(
        self, like: Tensor, function: Callable[..., Any], arguments: Any, output: int | None = 0, caveat: str = ''
    ) -> None:
        self.function, self.arguments, self.output, self.caveat = function, arguments, output, caveat
        self.place = (like.dtype, (like.storage_offset(), like.shape, like.stride()))
        self.nbytes = like.untyped_storage().nbytes()
        self.data: torch.UntypedStorage | None = None

    def _compute(self) -> None:
        if self.nbytes > MAX_BYTES:
            raise TooLarge
        args, kwargs = tree_map_only(View, lambda view: view.over(view.value.data), self.arguments)
        if kwargs.get('device') is not None:
            kwargs = {**kwargs, 'device': torch.device('cpu')}
        if self.output is None:
            target = self.arguments[0][0]
            data = target.value.data.clone()
            self.function(target.over(data), *args[1:], **kwargs)
        else:
            data = torch.zeros(self.nbytes, dtype=torch.uint8, device='cpu').untyped_storage()
            place = View(self, *self.place).over(data)
            place.copy_(tree_leaves(self.function(*args, **kwargs))[self.output].detach())
        self.data = data


def read(view: View, report: Callable[[str], None]) -> Tensor:
    """Work out a real tensor, passing each caveat on the way to `report`."""
    pending = [view.value]
    while pending:
        value = pending[-1]
        if value.data is None:
            needed = [v.value for v in tree_leaves(value.arguments) if isinstance(v, View) and v.value.data is None]
            if needed:
                pending += needed
                continue
            value._compute()
            if value.caveat:
                report(value.caveat)
        pending.pop()
    return view.over(view.value.data).clone()
