"""Run an operator on meta tensors once for each combination of shapes, and remember what it gave.

Most meta kernels are written in Python and take a hundred times longer than making their empty results.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._util.calls import Args, Kwargs
from ..._util.devices import META
from ..._util.tensors import tensors_in
from ..._util.torch_compat import CUDNN_RNN_BACKWARD_NAME, CUDNN_RNN_NAME, allows_tf32
from ..cuda import convolution
from ..cuda.gpus import Gpu
from ..cuda.reduction import staging_bytes
from ..cuda.scratch import RULES, Scratch
from .flops import count_flops
from .log import Call, Operand
from .shapes import KERNELS
from .traits import Overload

aten = torch.ops.aten
MAX_ENTRIES = 16384
_INTEGERS = {int}
_NUMBERS = {bool, float}  # `isinstance` is slow to say that something is no tensor
# The operators that can use TF32, by the library whose setting decides that.
_TF32_LIBRARIES: dict[object, str] = {
    **dict.fromkeys(('aten.mm', 'aten.addmm', 'aten.bmm', 'aten.baddbmm', 'aten.addbmm'), 'cublas'),
    **dict.fromkeys(('aten.convolution', 'aten.convolution_backward'), 'cudnn'),
    **dict.fromkeys((CUDNN_RNN_NAME, CUDNN_RNN_BACKWARD_NAME), 'cudnn'),
}


class _NewTensor(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class _SameAsArgument(NamedTuple):
    position: int  # among the tensors that the call was given


_Result: TypeAlias = _NewTensor | _SameAsArgument | int | None


@dataclass(frozen=True, slots=True)
class MemoizedCall:
    """The cost of a call, and how to make its results again.

    `container` is `tuple` or `list` if there are several results. `results` is `None` if only the kernel can make them.
    `is_discrete` says whether any of them may be a mask or hold indices.
    """

    call: Call
    scratch: Scratch | None
    container: type | None
    results: tuple[_Result, ...] | None
    is_discrete: bool

    @property
    def flops(self) -> int:
        """Those of the call."""
        return self.call.flops


_memo: OrderedDict[tuple[object, ...], MemoizedCall] = OrderedDict()


def describe(values: Iterable[Any], key: list[object], tensors: list[Tensor]) -> None:
    """Append to `key` all that a meta kernel can see of `values`, and to `tensors` the tensors among them."""
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif kind is list or kind is tuple:
            if _INTEGERS.issuperset(map(type, value)):
                key += (list, len(value), *value)
            else:
                key += (list, len(value))
                describe(value, key, tensors)
        elif kind not in _NUMBERS and isinstance(value, Tensor):
            tensors.append(value)
            key += (value.dtype, value.shape, value.stride())
        else:
            key += (kind, value)  # 1, 1.0 and True are equal, yet promote differently


def _plain(value: object) -> object:
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided else (1,) * value.dim()
        return Operand(tuple(value.shape), strides, _dtype_name(value.dtype), value.element_size())
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str) else None


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix('torch.')


def _uses_tf32(name: object) -> bool:
    return name in _TF32_LIBRARIES and allows_tf32(_TF32_LIBRARIES[name])


def plain_call(name: str, args: Iterable[object], result: object = (), flops: int = 0) -> Call:
    """The log's record of a call of the operator `name`, which holds no tensor."""
    results = result if isinstance(result, list | tuple) else (result,)
    return Call(name, tuple(map(_plain, args)), tuple(map(_plain, results)), flops, _uses_tf32(name))


def _scratch(op: Overload, args: Args, result: Any, gpu: Gpu) -> Scratch | None:
    if op is aten.convolution.default:
        return convolution.forward_scratch(args, result, gpu)
    if op is aten.convolution_backward.default:
        return convolution.backward_scratch(args, gpu)
    if op in (aten.sum.dim_IntList, aten.mean.dim):
        return Scratch(buffers=(staging_bytes(args[0], args[1], gpu),))
    rule = RULES.get(op.overloadpacket)
    return rule(args) if rule else None


def _recipe(results: Iterable[object], tensors: list[Tensor]) -> tuple[_Result, ...] | None:
    """How to make `results` again, or `None` if they alias something or are not plain meta tensors."""
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    storages = {id(tensor.untyped_storage()) for tensor in tensors}
    recipe: list[_Result] = []
    for result in results:
        if result is None or type(result) is int:
            recipe.append(result)
        elif id(result) in positions:
            recipe.append(_SameAsArgument(positions[id(result)]))
        elif type(result) is Tensor and result.is_meta and id(result.untyped_storage()) not in storages:
            storages.add(id(result.untyped_storage()))
            recipe.append(_NewTensor(result.shape, result.stride(), result.dtype))
        else:
            return None
    return tuple(recipe)


def _make(memoized: MemoizedCall, tensors: list[Tensor]) -> object:
    results: list[object] = []
    for item in memoized.results or ():
        if type(item) is _NewTensor:
            shape, strides, dtype = item
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device=META))
        elif type(item) is _SameAsArgument:
            results.append(tensors[item.position])
        else:
            results.append(item)
    return memoized.container(results) if memoized.container else results[0]


def _layouts(tensors: list[Tensor]) -> list[tuple[torch.Size, tuple[int, ...]]]:
    return [(tensor.shape, tensor.stride()) for tensor in tensors]


def call(
    op: Overload, args: Args, kwargs: Kwargs, key: list[object], tensors: list[Tensor], gpu: Gpu
) -> tuple[Any, MemoizedCall]:
    """The result and cost of `op`. `key` and `tensors` come from `describe`; `key` starts with the operator's name."""
    entry = (*key, _uses_tf32(key[0]))
    memoized = _memo.get(entry)
    if memoized is not None and memoized.results is not None:
        return _make(memoized, tensors), memoized

    layouts = _layouts(tensors)
    result = KERNELS.get(op, op)(*args, **kwargs)
    if memoized is not None:
        return result, memoized

    container = next((kind for kind in (tuple, list) if isinstance(result, kind)), None)
    reshapes_argument = torch.Tag.inplace_view in op.tags or layouts != _layouts(tensors)
    outputs = tensors_in(result, objects=False)
    is_sparse = any(output.layout != torch.strided for output in outputs)
    # cuDNN's batch norm also returns a reserve of bytes, which only its own backward pass sees.
    is_discrete = op is not aten.cudnn_batch_norm.default and not all(each.is_floating_point() for each in outputs)
    recipe = None if reshapes_argument or is_sparse else _recipe(result if container else [result], tensors)
    plain = plain_call(str(key[0]), args, result, count_flops(op, args, kwargs, result))
    memoized = MemoizedCall(plain, _scratch(op, args, result, gpu), container, recipe, is_discrete)
    _memo[entry] = memoized
    if len(_memo) > MAX_ENTRIES:
        _memo.popitem(last=False)  # the oldest: keeping them in the order of use would hash every key twice
    if recipe is not None:
        result = _make(memoized, tensors)  # so that the first call gives exactly what later ones will
    return result, memoized
