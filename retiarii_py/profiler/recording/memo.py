"""Run an operator on meta tensors once for each combination of shapes, and remember the outcome.

Most meta kernels are written in Python and take a hundred times longer than making their empty results.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..cuda import convolution
from ..cuda.gpus import Gpu
from ..cuda.reduction import staging_bytes
from ..cuda.scratch import CUBLAS, RULES, Scratch
from .flops import count_flops
from .shapes import KERNELS

aten = torch.ops.aten
MAX_ENTRIES = 16384
META = torch.device('meta')

_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}


@dataclass(frozen=True, slots=True)
class Traits:
    """What an operator's schema and tags say."""

    name: str
    is_view: bool
    is_composite: bool
    written: tuple[tuple[int, str], ...]
    returns_nothing: bool
    reads_values: bool
    is_random: bool
    uses_cublas: bool
    shape_only: bool


@functools.cache
def traits(op: Any) -> Traits:
    """The traits of an operator overload."""
    schema, tags = op._schema, op.tags
    written = tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write)
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    known = torch._C._dispatch_has_kernel(op.name())
    return Traits(
        name=str(op.overloadpacket),
        is_view=op.is_view or op is aten._unsafe_view.default,
        is_composite=known and has_kernel('CompositeImplicitAutograd') and not has_kernel('CPU'),
        written=written,
        returns_nothing=not schema.returns,
        reads_values=torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        uses_cublas=op.overloadpacket in CUBLAS,
        shape_only=op.overloadpacket in _SHAPE_ONLY,
    )


@dataclass(frozen=True, slots=True)
class MemoizedCall:
    """The cost of a call, and how to make its results again.

    Each result is `None`, the position of a tensor argument, or the `(shape, strides, dtype)` of a new tensor.
    """

    flops: int
    scratch: Scratch | None
    container: type | None
    results: tuple[Any, ...] | None


_memo: OrderedDict[tuple[Any, ...], MemoizedCall] = OrderedDict()


def describe(values: Any, key: list[Any], tensors: list[Tensor]) -> None:
    """Append to `key` all that a meta kernel can see of `values`, and to `tensors` the tensors among them."""
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype))
        elif kind is list or kind is tuple:
            key.append((list, len(value)))
            describe(value, key, tensors)
        else:
            key.append((kind, value))  # 1, 1.0 and True are equal, yet promote differently


def _scratch(op: Any, args: Any, result: Any, gpu: Gpu) -> Scratch | None:
    if op is aten.convolution.default:
        return convolution.forward_scratch(args, result, gpu)
    if op is aten.convolution_backward.default:
        return convolution.backward_scratch(args, gpu)
    if op in (aten.sum.dim_IntList, aten.mean.dim):
        return Scratch(buffers=(staging_bytes(args[0], args[1], gpu),))
    rule = RULES.get(op.overloadpacket)
    return rule(args) if rule else None


def _recipe(results: Any, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """How to make `results` again, or `None` if they alias something or are not plain meta tensors."""
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    storages = {id(tensor.untyped_storage()) for tensor in tensors}
    recipe: list[Any] = []
    for result in results:
        if result is None or id(result) in positions:
            recipe.append(positions.get(id(result)))
        elif type(result) is int:
            recipe.append([result])
        elif type(result) is Tensor and result.is_meta and id(result.untyped_storage()) not in storages:
            storages.add(id(result.untyped_storage()))
            recipe.append((result.shape, result.stride(), result.dtype))
        else:
            return None
    return tuple(recipe)


def _make(outcome: MemoizedCall, tensors: list[Tensor]) -> Any:
    results = [
        torch.empty_strided(item[0], item[1], dtype=item[2], device=META)
        if type(item) is tuple
        else (tensors[item] if type(item) is int else item and item[0])
        for item in outcome.results or ()
    ]
    return outcome.container(results) if outcome.container else results[0]


def call(
    op: Any, args: Any, kwargs: dict[str, Any], key: list[Any], tensors: list[Tensor], gpu: Gpu
) -> tuple[Any, MemoizedCall]:
    """The result and cost of `op`. `key` and `tensors` come from `describe`."""
    entry = tuple(key)
    outcome = _memo.get(entry)
    if outcome is not None and outcome.results is not None:
        _memo.move_to_end(entry)
        return _make(outcome, tensors), outcome
    before = [(tensor.shape, tensor.stride()) for tensor in tensors]
    result = KERNELS.get(op, op)(*args, **kwargs)
    if outcome is not None:
        return result, outcome
    container = next((kind for kind in (tuple, list) if isinstance(result, kind)), None)
    reshaped = torch.Tag.inplace_view in op.tags or before != [(tensor.shape, tensor.stride()) for tensor in tensors]
    plain = not reshaped and all(t.layout == torch.strided for t in tree_leaves(result) if isinstance(t, Tensor))
    recipe = _recipe(result if container else [result], tensors) if plain else None
    outcome = MemoizedCall(count_flops(op, args, kwargs, result), _scratch(op, args, result, gpu), container, recipe)
    _memo[entry] = outcome
    if len(_memo) > MAX_ENTRIES:
        _memo.popitem(last=False)
    return (result if recipe is None else _make(outcome, tensors)), outcome
