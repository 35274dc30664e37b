"""The results of one operator on meta tensors: what CUDA would return, and the errors that it would raise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._util.calls import Function
from ..._util.devices import empty_meta
from ..._util.torch_compat import PrivateOps
from ..cuda import convolution
from ..cuda.scratch import memory_format

aten = torch.ops.aten


def _is_plain(x: Tensor) -> bool:
    """Whether `x` is contiguous and could be nothing else, so that what is made like it has just its strides."""
    return x.is_contiguous() and min(x.shape, default=2) > 1


def _empty_like(x: Tensor) -> Tensor:
    return empty_meta(x.shape, x.dtype) if _is_plain(x) else torch.empty_like(x)


def _dense_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device='meta', memory_format=memory_format(x))


def _statistics(x: Tensor) -> Tensor:
    return empty_meta(x.shape[1:2], torch.promote_types(x.dtype, torch.float32))


def _batch_norm(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _empty_like(x), _statistics(x), _statistics(x)


def _cudnn_batch_norm(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _dense_like(x), _statistics(x), _statistics(x), empty_meta((0,), torch.uint8)


def _cudnn_batch_norm_backward(x: Tensor, grad: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _dense_like(x), empty_meta(weight.shape, weight.dtype), empty_meta(weight.shape, weight.dtype)


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    _, mean, _ = aten.native_layer_norm.default(x, shape, weight, bias, eps)
    statistic = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape), x.new_empty(mean.shape, dtype=statistic), x.new_empty(mean.shape, dtype=statistic)


def _layer_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *_, weight, bias, wanted = rest
    return tuple(t.new_empty(t.shape) if needed else None for t, needed in zip((x, weight, bias), wanted, strict=True))


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: list[int], lengths: list[int], *_: object
) -> tuple[Tensor, ...]:
    steps, batch = log_probs.shape[:2]
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 2 * max(lengths) + 1)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Mixtures of experts use it in any precision, while its meta kernel takes only half."""
    if a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
        raise RuntimeError(f'groups of {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)} cannot be multiplied')
    groups = () if a.dim() != b.dim() else (len(a if offs is None else offs),)
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


def _like(position: int) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: torch.empty_like(args[position])


def _activation(op: Function, in_place: bool) -> Function:
    """Its meta kernel is a slow decomposition, which only an unusual argument needs."""

    def kernel(x: Tensor, *rest: Any) -> object:
        is_plain = x.is_floating_point() and x.is_contiguous() and list(rest) == sorted(rest)  # bounds are in order
        if not is_plain:
            return op(x, *rest)
        return x if in_place else _empty_like(x)

    return kernel


def _activation_backward(op: Function) -> Function:
    def kernel(grad: Tensor, x: Tensor, *rest: object) -> object:
        alike = (grad.shape, grad.stride(), grad.dtype) == (x.shape, x.stride(), x.dtype)
        return _empty_like(x) if alike else op(grad, x, *rest)

    return kernel


def _clone(x: Tensor, **kwargs: object) -> Tensor:
    return empty_meta(x.shape, x.dtype) if not kwargs and _is_plain(x) else aten.clone.default(x, **kwargs)


def _add(x: Any, other: Any, **kwargs: object) -> Tensor:
    """The sum of a residual connection, or of two gradients, needs no broadcasting and no promotion."""
    are_tensors = isinstance(x, Tensor) and isinstance(other, Tensor) and x.is_meta and other.is_meta
    alike = are_tensors and (x.shape, x.stride(), x.dtype) == (other.shape, other.stride(), other.dtype)
    if alike and not kwargs and _is_plain(x):
        return empty_meta(x.shape, x.dtype)
    return aten.add.Tensor(x, other, **kwargs)


def _fake_quantize(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return direction.new_empty(direction.shape), length.new_empty(length.shape)


def _same_dtype(op: Function) -> Function:
    def checked(*args: object, **kwargs: object) -> object:
        dtypes = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        if len(set(dtypes)) > 1:
            raise RuntimeError(f'{op} expected operands of the same dtype, but got {", ".join(map(str, dtypes))}')
        return op(*args, **kwargs)

    return checked


_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv)
_ACTIVATIONS = (aten.relu, aten.hardtanh, aten.hardswish, aten.silu)
_IN_PLACE_ACTIVATIONS = (aten.relu_, aten.hardtanh_, aten.hardswish_, aten.silu_)
_ACTIVATION_GRADIENTS = (aten.threshold_backward, aten.hardtanh_backward, aten.hardswish_backward, aten.silu_backward)

KERNELS: dict[object, Function] = {
    aten.convolution.default: convolution.forward,
    aten.convolution_backward.default: convolution.backward,
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    PrivateOps.grouped_mm.default: _grouped_mm,
    aten.clone.default: _clone,
    aten.add.Tensor: _add,
    **{op.default: _activation(op.default, in_place=False) for op in _ACTIVATIONS},
    **{op.default: _activation(op.default, in_place=True) for op in _IN_PLACE_ACTIVATIONS},
    **{op.default: _activation_backward(op.default) for op in _ACTIVATION_GRADIENTS},
    # These have no meta kernel, at least in older versions of torch.
    PrivateOps.weight_norm_backward.default: _weight_norm_backward,
    PrivateOps.ctc_loss.default: _ctc_loss,
    PrivateOps.ctc_loss_backward.default: _like(1),
    aten.multi_margin_loss_backward.default: _like(1),
    aten.multilabel_margin_loss_backward.default: _like(1),
    PrivateOps.standard_gamma_grad.default: _like(0),
    PrivateOps.dirichlet_grad.default: _like(0),
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
    aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantize,
    PrivateOps.fake_quantize.default: _fake_quantize,
    **{op.default: _same_dtype(op.default) for op in _PRODUCTS},
}
