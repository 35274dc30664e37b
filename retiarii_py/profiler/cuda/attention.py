"""`scaled_dot_product_attention` through the kernel that CUDA would pick."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UnsupportedOperation
from .gpus import Gpu
from .layers import dropout

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)


def choose(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, grouped: bool
) -> str:
    """'cudnn', 'flash', 'efficient' or 'math', honouring `torch.nn.attention.sdpa_kernel`."""
    backends, capability = torch.backends.cuda, gpu.capability
    fusable = (
        q.dim() == k.dim() == v.dim() == 4
        and q.shape[0] == k.shape[0] == v.shape[0]
        and k.shape[1] == v.shape[1]
        and all(t.stride(-1) == 1 and t.numel() for t in (q, k, v))
    )
    if fusable:
        width, value_width = q.shape[-1], v.shape[-1]
        same_heads = q.shape[1] == k.shape[1]
        tensor_cores = capability >= (8, 0) and q.dtype in _HALF and (same_heads or grouped)
        cudnn = (
            tensor_cores
            and backends.cudnn_sdp_enabled()
            and all(size % 8 == 0 and size <= 128 for size in (width, value_width))
            and k.shape[2] > 1
            and (mask is None or not mask.requires_grad)
        )
        if cudnn and capability[0] in (9, 10):
            return 'cudnn'
        if tensor_cores and backends.flash_sdp_enabled() and mask is None and width == value_width <= 256:
            # These cards have too little shared memory for the backward pass of the widest heads.
            cramped = ((8, 6) <= capability <= (8, 9) or capability[0] == 12) and q.requires_grad
            too_wide = cramped and width > 192 and (width <= 224 or p > 0)
            if not too_wide and (not causal or q.shape[2] == k.shape[2]):
                return 'flash'
        dtypes = (torch.float32, *_HALF) if capability >= (8, 0) else (torch.float32, torch.float16)
        half_cores = q.dtype in _HALF and capability >= (7, 0)
        alignment = 8 if half_cores else 4 if capability >= (8, 0) else 1
        if (
            backends.mem_efficient_sdp_enabled()
            and q.dtype in dtypes
            and same_heads
            and width % alignment == value_width % alignment == 0
            and (mask is None or mask.stride(-1) == 1)
        ):
            return 'efficient'
        if cudnn and not backends.math_sdp_enabled():
            return 'cudnn'
    if not backends.math_sdp_enabled():
        raise RuntimeError(f'No available kernel for this attention on a {gpu.name}: the math kernel is disabled')
    return 'math'


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(f'Expected query, key and value of one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}')
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(f'Expected attn_mask to be bool, float or {q.dtype}, but got {mask.dtype}')
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or (grouped and q.shape[-3] % k.shape[-3]):
        raise RuntimeError(
            f'query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)} do not fit together in attention'
        )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    zero, barred = (torch.scalar_tensor(value, dtype=dtype, device=mask.device) for value in (0, -math.inf))
    return torch.where(mask, zero, barred)


def _math(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, grouped: bool) -> Tensor:
    dtype = q.dtype
    if dtype in _HALF and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
        q, k, v = q.float(), k.float(), v.float()
    scaled = q * 1.0
    if causal:
        mask = _additive(torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(), q.dtype)
    if grouped and q.shape[-3] != k.shape[-3]:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], dim=-3) for t in (k, v))
    weights = scaled @ (k.transpose(-2, -1) * 1.0)
    if mask is not None:
        weights.add_(mask)
    weights = aten._safe_softmax(weights, -1)
    weights = dropout(weights, p, True)
    returned = weights.to(dtype)  # the kernel also returns its weights, which the caller drops
    return ((weights @ v).to(dtype), returned)[0]


def attention(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `aten.scaled_dot_product_attention`."""
    mask, p = attn_mask, dropout_p
    _check(q, k, v, mask, enable_gqa)
    kernel = choose(gpu, q, k, v, mask, p, is_causal, enable_gqa)
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, q.dtype)
    if kernel == 'math':
        return _math(q, k, v, mask, p, is_causal, enable_gqa)
    if kernel == 'flash':
        width = q.shape[-1]
        if width % 8:
            q, k, v = (F.pad(t, (0, -width % 8)) for t in (q, k, v))
        output = aten._scaled_dot_product_flash_attention(q, k, v, p, is_causal)[0]
        return output[..., :width] if width % 8 else output
    if mask is not None:
        length = mask.shape[-1]
        if kernel == 'efficient' and any(stride % 8 for stride in mask.stride()[:-1]):
            mask = F.pad(mask, (0, 8 - length % 8))[..., :length]
        mask = mask.expand(*q.shape[:3], k.shape[2])
    training = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    fused = (
        aten._scaled_dot_product_cudnn_attention if kernel == 'cudnn' else aten._scaled_dot_product_efficient_attention
    )
    return fused(q, k, v, mask, training, p, is_causal)[0]


def patches(current: Callable[[], Recorder | None]) -> list[tuple[Any, str, Any]]:
    """Replacements for the places where torch's transformer layers read a mask, in a thread that is recording."""
    transformer, switches = torch.nn.modules.transformer, torch.backends.mha
    detect, fast_path = transformer._detect_is_causal_mask, switches.get_fastpath_enabled

    def is_causal(*args: Any, **kwargs: Any) -> bool:
        if (recorder := current()) is None:
            return detect(*args, **kwargs)
        try:
            return detect(*args, **kwargs)
        except UnsupportedOperation:
            recorder.note('an attention mask of unknown values was taken not to be causal; pass is_causal= to say')
            return False

    return [
        (transformer, '_detect_is_causal_mask', is_causal),
        (switches, 'get_fastpath_enabled', lambda: current() is None and fast_path()),
    ]
