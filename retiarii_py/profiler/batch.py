"""The largest batch that fits a limit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._util.tensors import map_tensors, tensors_in
from ..units import parse_bytes
from .settings import check_inputs
from .step import profile

MAX_BATCH = 1 << 30


def with_batch(inputs: object, batch: int) -> object:
    """`inputs` with `batch` rows in every tensor that has as many rows as the first."""
    tensors = [*tensors_in(inputs, objects=False), *tensors_in(inputs)]  # an object's may be class weights
    rows = next((len(tensor) for tensor in tensors if tensor.dim()), 0)
    if not rows:
        raise ValueError('inputs have no batch dimension: pass a function from the batch size to the inputs')

    @functools.cache
    def resize(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != rows:
            return tensor
        shape = (batch, *tensor.shape[1:])
        if not tensor.is_floating_point():
            return tensor[:1].expand(shape)
        return torch.empty_like(tensor.detach().to('meta')[:1].expand(shape)).requires_grad_(tensor.requires_grad)

    return map_tensors(resize, inputs, objects='copy_if_needed')


def largest_batch(model: nn.Module, inputs: object, limit: int | float | str, **keywords: Any) -> int:
    """The largest batch size at which `profile(model, inputs, **keywords).fits(limit)`; 0 if there is none.

    The answer fits and the next size does not; fragmentation can let a still larger one fit by luck.

    Args:
        model: A real or meta module.
        inputs: Those of any one batch, whose first dimension is varied, or a function from the batch size to inputs.
        limit: Bytes, or a size such as '8GiB'.
        **keywords: `loss`, `optimizer`, `precision`, `gpu` and `training`, as for `profile`.
    """
    cap = parse_bytes(limit)
    if not callable(inputs):
        check_inputs(inputs)
    make: Callable[[int], object] = inputs if callable(inputs) else functools.partial(with_batch, inputs)

    def fits(batch: int) -> bool:
        return profile(model, make(batch), **keywords).fits(cap)

    if not fits(2):  # batch norm cannot train on a single value, so start at two
        try:
            return int(fits(1))
        except ValueError:
            return 0
    fitting = 2
    too_large = 8
    while fits(too_large):
        if too_large >= MAX_BATCH:
            raise ValueError('memory does not grow with the batch size: check that the model uses these inputs')
        fitting = too_large
        too_large *= 4
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        if fits(middle):
            fitting = middle
        else:
            too_large = middle
    return fitting
