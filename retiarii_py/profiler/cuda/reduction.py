"""The staging buffer of a reduction that CUDA spreads over several thread blocks.

Summing a tall matrix down its columns, as every bias gradient does, can borrow over 100 MB.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .gpus import Gpu

_BLOCK_THREADS = 512
_WARP = 32
# The launcher aims to give each thread a number of values between these.
_FEWEST_PER_THREAD = 16
_MOST_PER_THREAD = 256


class _Axis(NamedTuple):
    stride: int
    is_reduced: bool
    size: int


def _power_of_two_below(value: int) -> int:
    return 1 << value.bit_length() - 1


def staging_bytes(x: Tensor, dims: Sequence[int] | None, gpu: Gpu) -> int:
    """Bytes borrowed to reduce `x` over `dims`. Only a reduction across rows takes more than a few kilobytes."""
    reduced = {dim % x.dim() for dim in dims or () if x.dim()}
    axes = sorted(_Axis(x.stride(dim), dim in reduced, x.shape[dim]) for dim in range(x.dim()) if x.shape[dim] > 1)
    if not reduced or not axes or axes[0].is_reduced or not x.numel():
        return 0
    innermost, *outer = axes
    outputs = math.prod(axis.size for axis in axes if not axis.is_reduced)
    # A thread computes up to four neighbouring outputs at once, if every row is aligned for that.
    vector = math.gcd(4, innermost.size, *(axis.stride for axis in outer)) if innermost.stride == 1 else 1
    columns = outputs // vector
    rows = x.numel() // outputs
    threads = _BLOCK_THREADS // vector
    height = min(_power_of_two_below(rows), threads // min(_power_of_two_below(columns), _WARP))
    width = min(_power_of_two_below(columns), threads // height)
    per_thread = math.ceil(rows / height)
    blocks = math.ceil(columns / width)
    blocks_to_fill = gpu.multiprocessors * (gpu.threads_per_multiprocessor // (width * height))
    if per_thread < _MOST_PER_THREAD or blocks > blocks_to_fill:
        return 0
    splits = min(math.ceil(blocks_to_fill / blocks), math.ceil(per_thread / _FEWEST_PER_THREAD))
    splits = max(splits, math.ceil(per_thread / _MOST_PER_THREAD))
    return max(4, x.element_size()) * outputs * splits * width * vector if splits > 1 else 0
