"""Floating-point operations of an operator: 2 per multiply-add in products, convolutions and attention."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from ..._util.calls import Args, Kwargs
from ..._util.torch_compat import PrivateOps
from ..cuda import convolution
from ..cuda.allocator import round_up
from .traits import Overload

aten = torch.ops.aten


_Formula = Callable[[Args, Any], int]  # from an operator's arguments and its result


def _product(position: int) -> _Formula:
    """A matrix product, batched or not, whose operands are the arguments from `position` on."""

    def formula(args: Args, _: object) -> int:
        left, right = args[position : position + 2]
        columns = right.shape[-1] if right.dim() > 1 else 1
        return 2 * left.numel() * columns

    return formula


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


def _conv_tbc(args: Args, result: torch.Tensor) -> int:
    steps, batch, _ = result.shape
    return 2 * steps * batch * args[1].numel()


def _deformable(args: Args, result: torch.Tensor) -> int:
    """The product alone. Sampling the input at the offsets is interpolation, which counts nowhere."""
    x, weight = args[:2]
    return convolution.flops(x, weight, result, transposed=False)


def _deformable_backward(args: Args, _: object) -> int:
    """The kernel works out both gradients, wanted or not."""
    grad, x, weight = args[:3]
    return 2 * convolution.flops(x, weight, grad, transposed=False)


def _unpadded(width: int, scale: float | None) -> int:
    """A head's width before flash attention padded it to a multiple of 8. Only the scale still shows it."""
    if not scale:
        return width
    original = round(scale**-2)
    return original if round_up(original, 8) == width and math.isclose(scale**-2, original) else width


def _attention(packet: object, args: Args, kwargs: Kwargs) -> int:
    """Forward has two products: the scores, and their sum of the values. Backward has the scores and four gradients."""
    is_backward = packet in _ATTENTION_BACKWARD
    query, key, value = args[1:4] if is_backward else args[:3]
    key_width = _unpadded(key.shape[3], kwargs.get('scale'))
    value_width = _unpadded(value.shape[3], kwargs.get('scale'))
    widths = 3 * key_width + 2 * value_width if is_backward else key_width + value_width
    return 2 * query.shape[:3].numel() * key.shape[2] * widths


_ATTENTION_BACKWARD = {
    PrivateOps.flash_attention_backward,
    PrivateOps.efficient_attention_backward,
    PrivateOps.cudnn_attention_backward,
}
_ATTENTION = {
    PrivateOps.flash_attention,
    PrivateOps.efficient_attention,
    PrivateOps.cudnn_attention,
    *_ATTENTION_BACKWARD,
}

# Those that torch's counter lacks, or counts without regard to groups.
_FORMULAS: dict[object, _Formula] = {
    **dict.fromkeys((aten.mv, aten.dot, aten.vdot, PrivateOps.int_mm), _product(0)),
    **dict.fromkeys((aten.addmv, aten.addbmm, PrivateOps.addmm_activation), _product(1)),
    **dict.fromkeys((aten.addmm_, aten.baddbmm_, aten.addmv_, aten.addbmm_), _product(1)),
    PrivateOps.euclidean_dist: lambda args, result: 2 * result.numel() * args[0].shape[-1],
    PrivateOps.grouped_mm: _grouped,
    PrivateOps.trilinear: _trilinear,
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution_backward,
    aten.conv_tbc: _conv_tbc,
}

# By name, since their library need not be installed.
_LIBRARY_FORMULAS: dict[str, _Formula] = {
    'torchvision.deform_conv2d': _deformable,
    'torchvision._deform_conv2d_backward': _deformable_backward,
}

# Words in the names of torch's operators that do much more arithmetic than they have elements.
_HEAVY = re.compile(
    r'(^|_)(mm|addmm|matmul|conv|convolution|attention|linear|rnn|cdist|pdist|fft_[cr]2[cr]|matrix_exp'
    r'|householder|geqrf|ormqr|cholesky|solve|lstsq|svd|qr|lu|ldl|eig|eigh|eigvals|inv|pinv|det|slogdet)([23]d)?(_|$)'
)
# Other libraries' operators that are known only to sample, select or send.
_LIGHT = re.compile(r'(prims?|profiler|_?c10d\w*)\..*|torchvision\..*(nms|roi_).*')


def _formula(packet: object) -> _Formula | None:
    return _FORMULAS.get(packet) or _LIBRARY_FORMULAS.get(str(packet))


def count_flops(op: Overload, args: Args, kwargs: Kwargs, result: Any) -> int:
    """The FLOPs of one call. Formulas registered with `torch.utils.flop_counter` cover custom operators."""
    from torch.utils.flop_counter import flop_registry

    packet = op.overloadpacket
    if packet in _ATTENTION:
        return _attention(packet, args, kwargs)
    if formula := _formula(packet):
        return formula(args, result)
    return int(flop_registry[packet](*args, **kwargs, out_val=result)) if packet in flop_registry else 0


@functools.cache
def _needs_formula(op: Overload) -> bool:
    """Whether `op` may be heavy, and is not counted here."""
    packet = op.overloadpacket
    if packet in _ATTENTION or _formula(packet):
        return False
    library, _, name = str(packet).partition('.')
    if library != 'aten':
        return not _LIGHT.fullmatch(str(packet))
    return bool(_HEAVY.search(name))


def is_uncounted(op: Overload) -> bool:
    """Whether `op` may be heavy although `count_flops` gives it 0, which deserves a note."""
    if not _needs_formula(op):
        return False
    from torch.utils.flop_counter import flop_registry

    return op.overloadpacket not in flop_registry  # not cached: the user may register a formula at any time
