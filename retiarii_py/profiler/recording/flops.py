"""Floating-point operations of an operator: 2 per multiply-add in products, convolutions and attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ..._util.calls import Args, Kwargs
from ..._util.torch_compat import PrivateOps
from ..cuda import convolution
from .traits import Overload

aten = torch.ops.aten


def _attention(operands: Args, scores: int, values: int) -> int:
    """`scores` products as large as the query's with the keys, and `values` as large as that with the values."""
    query, key, value = operands
    return 2 * query.shape[:3].numel() * key.shape[2] * (scores * query.shape[3] + values * value.shape[3])


def _grouped(args: Args, result: torch.Tensor) -> int:
    """Two matrices are grouped along the dimension that they contract, so the groups share it."""
    a, b = args[:2]
    return 2 * a.shape[-1] * (result.shape[1:].numel() if a.dim() == b.dim() == 2 else result.numel())


def _trilinear(args: Args, _: torch.Tensor) -> int:
    """One multiply-add for each element of the three operands broadcast together."""
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, missing in zip(shapes, args[3:6], strict=True):
        for dim in sorted(missing):
            shape.insert(dim, 1)
    return 2 * math.prod(map(max, *shapes))


def _convolution(args: Args, result: torch.Tensor) -> int:
    x, weight = args[:2]
    return convolution.flops(x, weight, result, transposed=args[6])


def _convolution_backward(args: Args, _: object) -> int:
    grad, x, weight = args[:3]
    wants_input, wants_weight, _ = args[10]
    return convolution.flops(x, weight, grad, transposed=args[7]) * (wants_input + wants_weight)


def _attention_forward(args: Args, _: object) -> int:
    return _attention(args[:3], scores=1, values=1)


def _attention_backward(args: Args, _: object) -> int:
    """The scores are computed again, and each of the two products has two gradients."""
    return _attention(args[1:4], scores=3, values=2)


# Those that torch's counter lacks, or counts without regard to groups.
_FORMULAS: dict[object, Callable[[Args, torch.Tensor], int]] = {
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution_backward,
    PrivateOps.grouped_mm: _grouped,
    PrivateOps.trilinear: _trilinear,
    aten.mv: lambda args, _: 2 * args[0].numel(),
    aten.dot: lambda args, _: 2 * args[0].numel(),
    aten.addmv: lambda args, _: 2 * args[1].numel(),
    aten.addbmm: lambda args, _: 2 * args[1].numel() * args[2].shape[-1],
    PrivateOps.flash_attention: _attention_forward,
    PrivateOps.flash_attention_backward: _attention_backward,
    PrivateOps.efficient_attention: _attention_forward,
    PrivateOps.efficient_attention_backward: _attention_backward,
    PrivateOps.cudnn_attention: _attention_forward,
    PrivateOps.cudnn_attention_backward: _attention_backward,
}


def count_flops(op: Overload, args: Args, kwargs: Kwargs, result: Any) -> int:
    """The FLOPs of one call. Formulas registered with `torch.utils.flop_counter` cover custom operators."""
    from torch.utils.flop_counter import flop_registry

    packet = op.overloadpacket
    if packet in _FORMULAS:
        return _FORMULAS[packet](args, result)
    return int(flop_registry[packet](*args, **kwargs, out_val=result)) if packet in flop_registry else 0
