"""CUDA's autocast for meta tensors, which torch's own never touches.

Whether it is on, and to which dtype, is torch's own thread-local state for 'cuda'. So a model's own
`torch.autocast` blocks and `torch.utils.checkpoint` switch it as they would on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from ..._util.calls import Function, Kwargs
from ..._util.state import Patch
from ..._util.torch_compat import TORCH_VERSION, enable_autocast, is_view

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

# The operators that autocast runs in half precision, in fp32, with an fp32 result, or in their widest argument's type.
_LISTS = {
    'half': """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
        baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
        scaled_dot_product_attention""",
    'float': """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim
        nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa""",
    'float result': """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList""",
    'widest': 'addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add',
    'refused': 'binary_cross_entropy',
}
POLICIES = {name: policy for policy, names in _LISTS.items() for name in names.split()}
if TORCH_VERSION >= (2, 12):
    POLICIES['rms_norm'] = 'float'


def _eligible(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_meta and value.is_floating_point() and value.dtype != torch.float64


class Autocast:
    """Casts an operator's arguments, and caches the half copies of weights."""

    def __init__(self) -> None:
        self.cache: dict[Tensor, Tensor] = {}

    def arguments(self, name: str, args: tuple[object, ...], kwargs: Kwargs) -> tuple[tuple[object, ...], Kwargs]:
        """The arguments that the operator `name` gets under autocast."""
        policy = POLICIES[name]
        half = torch.get_autocast_dtype('cuda')
        if policy == 'refused':
            raise RuntimeError(f'{name} is unsafe to autocast: use {name}_with_logits')
        if policy == 'float result':
            given = kwargs.get('dtype') or any(isinstance(arg, torch.dtype) for arg in args)
            if not given and _eligible(args[0]):
                kwargs = {**kwargs, 'dtype': torch.float32}
            return args, kwargs
        full = policy == 'float' or (policy == 'widest' and any(_eligible(a) and a.dtype != half for a in args))
        dtype = torch.float32 if full else half
        # Last argument first, as the compiled wrappers do. The order decides when backward frees each copy.
        cast = [self._cast(arg, dtype) for arg in reversed(args)]
        return tuple(reversed(cast)), kwargs

    def _cast(self, value: object, dtype: torch.dtype) -> object:
        if isinstance(value, list | tuple):
            return [self._cast(item, dtype) for item in value]
        if not _eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not is_view(value)
        if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
            return value.to(dtype)
        if value not in self.cache:
            with torch.enable_grad():  # a copy made under no_grad may be used again outside it
                self.cache[value] = value.to(dtype)
        return self.cache[value]


def patches(current: Callable[[], Recorder | None]) -> list[Patch]:
    """Replacements that let `torch.autocast` take 'meta' for 'cuda', GPU or not, in a thread that is recording."""
    construct = torch.autocast.__init__
    clear = torch.clear_autocast_cache

    def init(
        self: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if current() is None or device_type not in ('meta', 'cuda'):
            return construct(self, device_type, dtype, enabled, cache_enabled)
        construct(self, 'cuda', dtype, False, cache_enabled)  # if enabled, it would warn that there is no GPU
        enable_autocast(self, enabled)

    def clear_cache() -> None:
        clear()
        if (recorder := current()) is not None:
            recorder.casts.cache.clear()

    def as_cuda(query: Function) -> Function:
        def ask(*args: object, **kwargs: object) -> object:
            if current() is not None and 'meta' in (*args, *kwargs.values()):
                return query('cuda')
            return query(*args, **kwargs)

        return ask

    queries = [(torch, 'is_autocast_enabled'), (torch, 'get_autocast_dtype'), (torch.amp, 'is_autocast_available')]
    return [
        (torch.autocast, '__init__', init),
        (torch, 'clear_autocast_cache', clear_cache),
        *((owner, name, as_cuda(getattr(owner, name))) for owner, name in queries),
    ]
