"""Dropout, normalization and softmax as CUDA runs them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._util.torch_compat import TORCH_VERSION, PrivateOps
from .scratch import memory_format

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

aten = torch.ops.aten

FUSES_RMS_NORM = TORCH_VERSION >= (2, 9)


def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """The fused kernel keeps a boolean mask, where other devices keep noise in the input's dtype."""
    if train and 0 < p < 1 and x.numel():
        return torch.native_dropout(x, p, train)[0]
    return aten.dropout.default(x, p, train)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    """cuDNN works on dense tensors only, so it keeps a copy of a strided input."""
    channels = x.shape[1]
    for name, tensor in (('running_mean', mean), ('running_var', variance), ('weight', weight), ('bias', bias)):
        if tensor is not None and tensor.numel() != channels:
            raise RuntimeError(f'{name} should contain {channels} elements not {tensor.numel()}')
    if weight is not None and bias is not None and cudnn and x.dim() >= 3 and x.numel():
        takes_dtype = x.dtype != torch.bfloat16 and weight.dtype in (torch.float32, torch.float64)
        if takes_dtype and training:
            x = x if x.is_contiguous() else x.contiguous(memory_format=memory_format(x))
            return torch.cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]
    return torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps its input and one fp32 number a row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, dims: int, recorder: Recorder) -> Tensor:
        ctx.recorder = recorder
        recorder.note_kernel('fused_rms_norm', 0, (x, x.shape[-dims:], x))  # it reads and writes that much
        output = x.new_empty(x.shape)
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-dims], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = ctx.saved_tensors
        grad = grad.contiguous()
        ctx.recorder.note_kernel('fused_rms_norm_backward', 0, (grad, x, x))
        wanted = zip((x, weight), ctx.needs_input_grad, strict=False)
        return *(tensor.new_empty(tensor.shape) if needed else None for tensor, needed in wanted), None, None


def rms_norm(
    recorder: Recorder, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """One fused kernel, unless the dtypes differ. The composite also reports shapes that do not fit."""
    fits = list(x.shape[-len(shape) :]) == shape and (weight is None or list(weight.shape) == shape)
    if not FUSES_RMS_NORM or not fits or (weight is not None and weight.dtype != x.dtype):
        return aten.rms_norm.default(x, shape, weight, eps)
    return _FusedRmsNorm.apply(x.contiguous(), weight, len(shape), recorder)


def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    """One elementwise kernel, where the meta device runs seven."""
    return grad * x


def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """CUDA reads fp16 and writes fp32 without a copy between."""
    if x.dtype == torch.float16 and dtype == torch.float32:
        return PrivateOps.softmax(x, dim, True)
    return aten.softmax.int(x, dim, dtype)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """As `softmax`."""
    if x.dtype == torch.float16 and dtype == torch.float32:
        return PrivateOps.log_softmax(x, dim, True)
    return aten.log_softmax.int(x, dim, dtype)
