"""What the recorder needs to know of an operator, read once from its schema and tags."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..._util.torch_compat import (
    MULTI_TENSOR_PREFIXES,
    PrivateOps,
    has_kernel,
    has_kernel_for_key,
    overload_name_of,
    schema_of,
)
from ..cuda.scratch import CUBLAS

aten = torch.ops.aten

_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}


class Overload(Protocol):
    """An operator as a dispatch mode sees it, such as `aten.add.Tensor`. Torch's class for it is private."""

    is_view: bool

    @property
    def overloadpacket(self) -> object: ...

    @property
    def tags(self) -> list[torch.Tag]: ...

    def __hash__(self) -> int: ...

    def name(self) -> str: ...

    def decompose(self, *args: object, **kwargs: object) -> object: ...

    def __call__(self, *args: object, **kwargs: object) -> Any: ...


@dataclass(frozen=True, slots=True)
class Traits:
    """What an operator's schema and tags say.

    Attributes:
        name: Without the overload, as the log shows it: 'aten.add'.
        overload: The rest of the name: 'Tensor'.
        is_view: Its result shares its argument's memory.
        is_composite: It has no kernel, and is only made of other operators.
        written: The position and name of each argument that it writes to.
        is_multi_tensor_update: It is one of the optimizers' kernels that write to lists of tensors and return nothing.
        reads_values: Its result in Python, or the shape of its result, depends on the values of its arguments.
        is_random: It draws random numbers.
        uses_cublas: CUDA runs it with cuBLAS, which keeps a workspace.
        shape_only: It takes only the shape and type of its tensor argument, as `zeros_like` does.
    """

    name: str
    overload: str
    is_view: bool
    is_composite: bool
    written: tuple[tuple[int, str], ...]
    is_multi_tensor_update: bool
    reads_values: bool
    is_random: bool
    uses_cublas: bool
    shape_only: bool


_known: dict[int, tuple[Overload, Traits]] = {}  # by id, since hashing an operator runs Python


def traits_of(op: Overload) -> Traits:
    """The traits of `op`."""
    known = _known.get(id(op))
    if known is None:
        known = _known[id(op)] = op, _read_traits(op)
    return known[1]


def _read_traits(op: Overload) -> Traits:
    name = str(op.overloadpacket)
    schema = schema_of(op)
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    return Traits(
        name=name,
        overload=overload_name_of(op),
        is_view=op.is_view or op is PrivateOps.unsafe_view.default,
        is_composite=_is_composite(op.name()),
        written=written,
        is_multi_tensor_update=not schema.returns and name.startswith(MULTI_TENSOR_PREFIXES),
        reads_values=torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        uses_cublas=op.overloadpacket in CUBLAS,
        shape_only=op.overloadpacket in _SHAPE_ONLY,
    )


def _is_composite(name: str) -> bool:
    if not has_kernel(name):
        return False
    return has_kernel_for_key(name, 'CompositeImplicitAutograd') and not has_kernel_for_key(name, 'CPU')
