"""Floating-point operations of an operator: 2 per multiply-add in products, convolutions and attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..cuda import convolution

aten = torch.ops.aten


def _attention(operands: Any, scores: int, values: int) -> int:
    """`scores` products as large as the query's with the keys, and `values` as large as that with the values."""
    query, key, value = operands
    return 2 * query.shape[:3].numel() * key.shape[2] * (scores * query.shape[3] + values * value.shape[3])


def _grouped(args: Any, result: torch.Tensor) -> int:
    """Two matrices are grouped along the dimension that they contract, so the groups share it."""
    a, b = args[:2]
    return 2 * a.shape[-1] * (result.shape[1:].numel() if a.dim() == b.dim() == 2 else result.numel())


def _trilinear(args: Any, _: torch.Tensor) -> int:
    """One multiply-add for each element of the three operands broadcast together."""
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, missing in zip(shapes, args[3:6], strict=True):
        for dim in sorted(missing):
            shape.insert(dim, 1)
    return 2 * math.prod(map(max, *shapes))


_FUSED_ATTENTION = [f'_scaled_dot_product_{kernel}_attention' for kernel in ('flash', 'efficient', 'cudnn')]

# Those that torch's counter lacks, or counts without regard to groups.
_FORMULAS: dict[Any, Any] = {
    aten.convolution: lambda args, y: convolution.flops(args[0], args[1], y, args[6]),
    aten.convolution_backward: lambda args, _: (
        convolution.flops(args[1], args[2], args[0], args[7]) * sum(args[10][:2])
    ),
    aten._grouped_mm: _grouped,
    aten._trilinear: _trilinear,
    aten.mv: lambda args, _: 2 * args[0].numel(),
    aten.dot: lambda args, _: 2 * args[0].numel(),
    aten.addmv: lambda args, _: 2 * args[1].numel(),
    aten.addbmm: lambda args, _: 2 * args[1].numel() * args[2].shape[-1],
    **{getattr(aten, name): lambda args, _: _attention(args[:3], 1, 1) for name in _FUSED_ATTENTION},
    **{getattr(aten, f'{name}_backward'): lambda args, _: _attention(args[1:4], 3, 2) for name in _FUSED_ATTENTION},
}


def count_flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of one call. Formulas registered with `torch.utils.flop_counter` cover custom operators."""
    from torch.utils.flop_counter import flop_registry

    packet = op.overloadpacket
    if packet in _FORMULAS:
        return _FORMULAS[packet](args, result)
    return int(flop_registry[packet](*args, **kwargs, out_val=result)) if packet in flop_registry else 0
