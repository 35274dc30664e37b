"""`scaled_dot_product_attention` through the kernel that CUDA would pick."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.state import Patch
from ..._util.torch_compat import CAUSAL_MASK_DETECTOR, TORCH_VERSION, PrivateOps
from ...errors import UnsupportedOperation
from .gpus import Gpu
from .layers import dropout

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)

# What torch's choice of a kernel has gained over its versions.
PREFERS_CUDNN = TORCH_VERSION >= (2, 11)  # on compute capability 9 and 10, given the cuDNN of its wheels
EFFICIENT_TAKES_GROUPS = TORCH_VERSION >= (2, 14)
FUSES_UNBATCHED = TORCH_VERSION >= (2, 14)


class _Attention(NamedTuple):
    """What the choice of a kernel depends on. Fused kernels take `(batch, heads, length, width)` tensors."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    grouped: bool

    def is_fusable(self) -> bool:
        q, k, v = self.q, self.k, self.v
        return (
            q.dim() == k.dim() == v.dim() == 4
            and q.shape[0] == k.shape[0] == v.shape[0]
            and k.shape[1] == v.shape[1]
            and all(tensor.stride(-1) == 1 and tensor.numel() for tensor in (q, k, v))
        )

    def suits_cudnn(self, gpu: Gpu) -> bool:
        return (
            self._suits_tensor_cores(gpu)
            and all(tensor.shape[-1] % 8 == 0 and tensor.shape[-1] <= 128 for tensor in (self.q, self.v))
            and self.k.shape[2] > 1
            and (self.mask is None or not self.mask.requires_grad)
        )

    def suits_flash(self, gpu: Gpu) -> bool:
        width = self.q.shape[-1]
        if not self._suits_tensor_cores(gpu) or self.mask is not None or width != self.v.shape[-1] or width > 256:
            return False
        # These cards have too little shared memory for the backward pass of the widest heads.
        cramped = (8, 6) <= gpu.capability <= (8, 9) or gpu.capability[0] == 12
        if cramped and self.q.requires_grad and width > 192 and (width <= 224 or self.dropout > 0):
            return False
        return not self.causal or self.q.shape[2] == self.k.shape[2]

    def suits_efficient(self, gpu: Gpu) -> bool:
        since_ampere = gpu.capability >= (8, 0)
        dtypes = (torch.float32, *_HALF) if since_ampere else (torch.float32, torch.float16)
        alignment = 4 if since_ampere else 1
        if self.q.dtype in _HALF and gpu.capability >= (7, 0):
            alignment = 8
        return (
            self.q.dtype in dtypes
            and (self.q.shape[1] == self.k.shape[1] or (self.grouped and EFFICIENT_TAKES_GROUPS))
            and self.q.shape[-1] % alignment == self.v.shape[-1] % alignment == 0
            and (self.mask is None or self.mask.stride(-1) == 1)
        )

    def _suits_tensor_cores(self, gpu: Gpu) -> bool:
        heads_match = self.grouped or self.q.shape[1] == self.k.shape[1]
        return gpu.capability >= (8, 0) and self.q.dtype in _HALF and heads_match


def _choose_kernel(call: _Attention, gpu: Gpu) -> Literal['cudnn', 'flash', 'efficient', 'math']:
    """The first kernel in torch's order that suits the call and that `torch.nn.attention.sdpa_kernel` allows."""
    backends = torch.backends.cuda
    if call.is_fusable():
        cudnn = backends.cudnn_sdp_enabled() and call.suits_cudnn(gpu)
        if cudnn and PREFERS_CUDNN and gpu.capability[0] in (9, 10):
            return 'cudnn'
        if backends.flash_sdp_enabled() and call.suits_flash(gpu):
            return 'flash'
        if backends.mem_efficient_sdp_enabled() and call.suits_efficient(gpu):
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
    """The unfused kernel, step by step. Only its memory matters, so 1.0 stands for the scale."""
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
    weights = PrivateOps.safe_softmax(weights, -1)
    weights = dropout(weights, p, True)
    returned = weights.to(dtype)  # noqa: F841 - the kernel also returns its weights, which the caller drops
    return (weights @ v).to(dtype)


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
    mask = attn_mask
    p = dropout_p
    _check(q, k, v, mask, enable_gqa)
    if FUSES_UNBATCHED and q.dim() == k.dim() == v.dim() == 3:
        return attention(gpu, q[None], k[None], v[None], mask, p, is_causal, enable_gqa=enable_gqa).squeeze(0)
    kernel = _choose_kernel(_Attention(q, k, v, mask, p, is_causal, enable_gqa), gpu)
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, q.dtype)
    if kernel == 'math':
        return _math(q, k, v, mask, p, is_causal, enable_gqa)
    if kernel == 'flash':
        width = q.shape[-1]
        if width % 8:
            q, k, v = (F.pad(t, (0, -width % 8)) for t in (q, k, v))
        # The scale tells the FLOP count how much of each head is not padding.
        output = PrivateOps.flash_attention(q, k, v, p, is_causal, scale=width**-0.5)[0]
        return output[..., :width] if width % 8 else output
    if mask is not None:
        length = mask.shape[-1]
        if kernel == 'efficient' and any(stride % 8 for stride in mask.stride()[:-1]):
            mask = F.pad(mask, (0, 8 - length % 8))[..., :length]
        mask = mask.expand(*q.shape[:3], k.shape[2])
    training = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    fused = PrivateOps.cudnn_attention if kernel == 'cudnn' else PrivateOps.efficient_attention
    return fused(q, k, v, mask, training, p, is_causal)[0]


def patches(current: Callable[[], Recorder | None]) -> list[Patch]:
    """Replacements for the places where torch's transformer layers read a mask, in a thread that is recording."""
    transformer = torch.nn.modules.transformer
    detect = getattr(transformer, CAUSAL_MASK_DETECTOR)
    fast_path = torch.backends.mha.get_fastpath_enabled

    def is_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        recorder = current()
        if recorder is None or mask is None or is_causal is not None:
            return detect(mask, is_causal, size)
        if not mask.is_meta or recorder.tracker.view(mask):  # otherwise the comparison would be guessed
            with contextlib.suppress(UnsupportedOperation):
                return detect(mask, is_causal, size)
        recorder.note('an attention mask of unknown values was taken not to be causal; pass is_causal= to say')
        return False

    return [
        (transformer, CAUSAL_MASK_DETECTOR, is_causal),
        (torch.backends.mha, 'get_fastpath_enabled', lambda: current() is None and fast_path()),
    ]
