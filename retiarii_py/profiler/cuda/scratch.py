"""Memory that a CUDA kernel takes from the allocator and returns before it ends. Meta kernels show none of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from ..._util.calls import Args
from ..._util.torch_compat import PrivateOps, suggest_memory_format
from .allocator import round_up

aten = torch.ops.aten


@dataclass(frozen=True)
class Scratch:
    """Bytes borrowed by one call.

    `copies` are taken before the outputs and held to the end. `buffers` are taken after the outputs.
    `workspaces[i]` is borrowed while output `i` is computed, and the kernel can do without it.
    """

    copies: tuple[int, ...] = ()
    buffers: tuple[int, ...] = ()
    workspaces: dict[int, int] = field(default_factory=dict)


_Rule: TypeAlias = Callable[[Args], Scratch]  # from an operator's arguments


def nbytes(tensor: Tensor) -> int:
    """The size of a dense copy."""
    return tensor.numel() * tensor.element_size()


def memory_format(*tensors: Tensor) -> torch.memory_format:
    """Channels-last if the strides of any of `tensors` suggest it."""
    for tensor in tensors:
        if tensor.dim() < 4 or (tensor.stride(1) > tensor.stride(-1) > 0):  # quicker than asking torch
            continue
        if (form := suggest_memory_format(tensor)) != torch.contiguous_format:
            return form
    return torch.contiguous_format


def dense_copies(*tensors: Tensor, form: torch.memory_format = torch.contiguous_format) -> tuple[int, ...]:
    """The copies made by `.contiguous(memory_format=form)`."""
    return tuple(nbytes(tensor) for tensor in tensors if not tensor.is_contiguous(memory_format=form))


def _needs_contiguous(*positions: int) -> _Rule:
    return lambda args: Scratch(dense_copies(*(args[position] for position in positions)))


def _needs_format_of(leader: int, *others: int) -> _Rule:
    return lambda args: Scratch(dense_copies(*(args[i] for i in (leader, *others)), form=memory_format(args[leader])))


def _blas_reads(matrix: Tensor) -> bool:
    """Whether the last two dimensions are row- or column-major with some leading dimension."""
    rows, columns = matrix.shape[-2:]
    down, across = matrix.stride()[-2:]
    by_row = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    by_column = (down == 1 or rows == 1) and (across >= rows or columns == 1)
    return by_row or by_column


def _matmul(*positions: int) -> _Rule:
    return lambda args: Scratch(buffers=tuple(nbytes(args[i]) for i in positions if not _blas_reads(args[i])))


def _embedding_backward(args: Args) -> Scratch:
    """Past 3,072 indices the kernel sorts them, then sums runs of up to ten equal ones into fp32 rows."""
    grad, indices, rows = args[:3]
    count = indices.numel()
    if count <= 3072:
        return Scratch(dense_copies(grad))
    partial_sums = count // 10 + min(count, rows)
    return Scratch((*dense_copies(grad), count * 8, count * 8), (partial_sums * grad.shape[-1] * 4,))


def _grouped_gradients(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    """Keys and values that several heads share get a gradient for each head, and these are then summed."""
    group = query.shape[1] // key.shape[1]
    return (nbytes(key) * group, nbytes(value) * group) if group > 1 else ()


def _flash_backward(args: Args) -> Scratch:
    """An fp32 accumulator for the query's gradient, and a sum per row."""
    grad, query, key, value = args[:4]
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 128)
    grouped = _grouped_gradients(query, key, value)
    return Scratch(dense_copies(grad.transpose(1, 2)), (rows * 4, rows * round_up(width, 32) * 4, *grouped))


def _efficient_backward(args: Args) -> Scratch:
    """An fp32 accumulator for the query's gradient in 64 by 64 tiles, and a sum per row."""
    grad, query, key, value = args[:4]
    batch, heads, length, width = query.shape
    accumulator = batch * heads * round_up(length, 64) * round_up(width, 64) * 4
    # In fp32 the row sums come from a separate product of the output and its gradient, freed before the accumulator.
    product = nbytes(grad) if query.dtype == torch.float32 else 0
    buffers = (*_grouped_gradients(query, key, value), batch * heads * length * 4, max(accumulator, product))
    return Scratch(dense_copies(grad.transpose(1, 2)), buffers)


def _softmax_backward(args: Args) -> Scratch:
    """The kernel starts from the product of the output and its gradient."""
    return Scratch((nbytes(args[0]),))


RULES: dict[object, _Rule] = {
    aten.mm: _matmul(0, 1),
    aten.bmm: _matmul(0, 1),
    aten.addmm: _matmul(1, 2),
    aten.addmm_: _matmul(1, 2),
    aten.baddbmm: _matmul(1, 2),
    aten.baddbmm_: _matmul(1, 2),
    aten.native_layer_norm: _needs_contiguous(0),
    aten.native_layer_norm_backward: _needs_contiguous(0, 1),
    PrivateOps.softmax: _needs_contiguous(0),
    PrivateOps.log_softmax: _needs_contiguous(0),
    PrivateOps.safe_softmax: lambda args: Scratch((nbytes(args[0]), args[0].numel())),  # the plain softmax, and a mask
    PrivateOps.softmax_backward: _softmax_backward,
    PrivateOps.log_softmax_backward: _needs_contiguous(0, 1),
    aten.max_pool2d_with_indices: _needs_format_of(0),
    aten.max_pool2d_with_indices_backward: _needs_format_of(1, 0),
    aten.avg_pool2d: _needs_format_of(0),
    aten.avg_pool2d_backward: _needs_format_of(1, 0),
    aten.embedding_dense_backward: _embedding_backward,
    PrivateOps.flash_attention_backward: _flash_backward,
    PrivateOps.cudnn_attention_backward: _flash_backward,
    PrivateOps.efficient_attention_backward: _efficient_backward,
}

CUBLAS = {
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv, aten.dot, aten.vdot),
    *(aten.addmm_, aten.baddbmm_, aten.addbmm_, aten.addmv_, aten.conv_tbc),
    *(PrivateOps.trilinear, PrivateOps.addmm_activation, PrivateOps.euclidean_dist),
}
