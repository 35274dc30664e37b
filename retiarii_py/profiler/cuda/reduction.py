"""The staging buffer of a reduction that CUDA spreads over several thread blocks.

Summing a tall matrix down its columns, as every bias gradient does, can borrow over 100 MB.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from .gpus import Gpu

_BLOCK_THREADS = 512
_WARP = 32
_FEWEST_PER_THREAD, _MOST_PER_THREAD = 16, 256  # the launcher aims for this many values a thread


def _power_of_two_below(value: int) -> int:
    return 1 << value.bit_length() - 1


def staging_bytes(x: Tensor, dims: Sequence[int] | None, gpu: Gpu) -> int:
    """Bytes borrowed to reduce `x` over `dims`. Only a reduction across rows takes more than a few kilobytes."""
    reduced = {dim % x.dim() for dim in dims or () if x.dim()}
    axes = sorted((x.stride(dim), dim in reduced, x.shape[dim]) for dim in range(x.dim()) if x.shape[dim] > 1)
    if not reduced or not axes or axes[0][1] or not x.numel():
        return 0
    outputs = math.prod(size for _, is_reduced, size in axes if not is_reduced)
    vector = math.gcd(4, axes[0][2], *(stride for stride, *_ in axes[1:])) if axes[0][0] == 1 else 1
    columns, rows, threads = outputs // vector, x.numel() // outputs, _BLOCK_THREADS // vector
    height = min(_power_of_two_below(rows), threads // min(_power_of_two_below(columns), _WARP))
    width = min(_power_of_two_below(columns), threads // height)
    per_thread, blocks = math.ceil(rows / height), math.ceil(columns / width)
    blocks_to_fill = gpu.multiprocessors * (gpu.threads_per_multiprocessor // (width * height))
    if per_thread < _MOST_PER_THREAD or blocks > blocks_to_fill:
        return 0
    splits = min(math.ceil(blocks_to_fill / blocks), math.ceil(per_thread / _FEWEST_PER_THREAD))
    splits = max(splits, math.ceil(per_thread / _MOST_PER_THREAD))
    return max(4, x.element_size()) * outputs * splits * width * vector if splits > 1 else 0
