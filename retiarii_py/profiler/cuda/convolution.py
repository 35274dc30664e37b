"""Convolutions as CUDA runs them: the checks, the layout of the results and cuDNN's workspaces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._util.calls import Args
from .allocator import round_up
from .gpus import Gpu
from .reduction import staging_bytes
from .scratch import Scratch, dense_copies, memory_format, nbytes

_IMAGE_CHANNELS = 4
_FLOPS_PER_BYTE = 212  # TF32 arithmetic in the time of one byte of memory traffic: an L40S's 183 TFLOP/s over 864 GB/s


def _empty(shape: Sequence[int], like: Tensor, form: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device='meta', memory_format=form)


def _each(values: list[int], count: int) -> list[int]:
    return values * count if len(values) == 1 else values


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    """The result of `aten.convolution`, refusing what the real kernel refuses."""
    channels = _output_channels(x, weight, bias, transposed, groups)
    settings = [_each(values, x.dim() - 2) for values in (stride, padding, dilation, output_padding)]
    sides = []
    for side, kernel, step, pad, gap, extra in zip(x.shape[2:], weight.shape[2:], *settings, strict=True):
        if step < 1 or gap < 1 or pad < 0 or (transposed and extra >= max(step, gap)):
            raise RuntimeError(
                f'Invalid stride {stride}, padding {padding}, dilation {dilation} or output padding {output_padding}'
            )
        reach = gap * (kernel - 1) + 1
        if transposed:
            sides.append((side - 1) * step - 2 * pad + reach + extra)
        else:
            sides.append((side + 2 * pad - reach) // step + 1)
    if min(sides) < 1:
        raise RuntimeError(
            f"Kernel size can't be greater than actual input size: input {list(x.shape)} with padding {padding} "
            f'and kernel {list(weight.shape[2:])} gives an output of size {sides}'
        )
    return _empty((x.shape[0], channels, *sides), x, memory_format(x, weight))


def _output_channels(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, groups: int) -> int:
    """The number of output channels, if the operands fit together."""
    if x.dim() != weight.dim():
        raise RuntimeError(
            f'Expected {weight.dim()}-dimensional input for weight of size {list(weight.shape)}, '
            f'but got input of size {list(x.shape)}'
        )
    inputs = weight.shape[1] * groups
    outputs = weight.shape[0]
    if transposed:
        inputs, outputs = outputs, inputs
    if x.shape[1] != inputs:
        raise RuntimeError(
            f'Given groups={groups}, weight of size {list(weight.shape)}, expected input{list(x.shape)} '
            f'to have {inputs} channels, but got {x.shape[1]} channels instead'
        )
    if weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(f'weight of size {list(weight.shape)} cannot be split into {groups} groups')
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f'Expected a bias of {outputs} elements, but got one of size {list(bias.shape)}')
    for name, other in (('weight', weight), ('bias', bias)):
        if other is not None and other.dtype != x.dtype:
            raise RuntimeError(f'Input type ({x.dtype}) and {name} type ({other.dtype}) should be the same')
    return outputs


def backward(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: object, *rest: Any) -> tuple[Tensor | None, ...]:
    """The results of `aten.convolution_backward`."""
    form = memory_format(x, weight)
    wants_input, wants_weight, wants_bias = rest[-1]
    return (
        _empty(x.shape, x, form) if wants_input else None,
        _empty(weight.shape, weight, form) if wants_weight else None,
        grad.new_empty(grad.shape[1]) if wants_bias else None,
    )


def flops(x: Tensor, weight: Tensor, y: Tensor, transposed: bool) -> int:
    """One pass: the forward, the input's gradient or the weight's."""
    return 2 * x.shape[0] * weight.numel() * math.prod((x if transposed else y).shape[2:])


def _winograd(x: Tensor, weight: Tensor, y: Tensor) -> int:
    """The workspace of Winograd's F(4x4, 3x3) where it saves more time than it costs, else 0.

    It needs a quarter of the multiplications, but writes and reads back 6x6 tiles of all three operands.
    """
    tiles = x.shape[0] * math.ceil(y.shape[2] / 4) * math.ceil(y.shape[3] / 4)
    transformed = 36 * (tiles * (x.shape[1] + y.shape[1]) + x.shape[1] * y.shape[1]) * x.element_size()
    moved = 2 * transformed + nbytes(x) + nbytes(weight) + nbytes(y)
    return transformed if 0.75 * flops(x, weight, y, False) > moved * _FLOPS_PER_BYTE else 0


def _workspaces(x: Tensor, weight: Tensor, y: Tensor, settings: Args, gpu: Gpu) -> tuple[int, int]:
    """The workspace of the forward pass or the input's gradient, and that of the weight's gradient.

    Tensor cores read channels-last data, so cuDNN transposes all three operands of an NCHW convolution. It pads
    the channels to a 16-byte load, and for the weight's gradient to the 32 bytes of a tensor-core tile.
    """
    stride, _, dilation, _, _, groups = settings
    half = x.dtype in (torch.float16, torch.bfloat16)
    tensor_cores = gpu.capability >= (7, 0) if half else gpu.capability >= (8, 0) and x.dtype == torch.float32
    depthwise = groups > 1 and groups == x.shape[1]  # torch has its own kernel for these
    matrix_product = {*weight.shape[2:], *stride} == {1}  # needs no particular layout
    if not tensor_cores or depthwise or matrix_product or memory_format(x, weight) != torch.contiguous_format:
        return 0, 0
    plain = not half and groups == 1 and weight.shape[2:] == (3, 3) and {*stride, *dilation} == {1}
    if plain and (tiles := _winograd(x, weight, y)):
        return tiles, tiles

    def transposed(alignment: int) -> int:
        operands = ((nbytes(x) + nbytes(weight), x.shape[1]), (nbytes(y), y.shape[1]))
        return sum(size * round_up(count, alignment // x.element_size()) // count for size, count in operands if count)

    return transposed(16), transposed(32)


def forward_scratch(args: Args, y: Tensor, gpu: Gpu) -> Scratch:
    """What `aten.convolution` borrows."""
    x, weight = args[:2]
    copies = dense_copies(x, weight, form=memory_format(x, weight))
    if x.shape[1] <= _IMAGE_CHANNELS:  # too few to fill a tensor core, so transposing the output would not pay
        return Scratch(copies)
    return Scratch(copies, workspaces={0: _workspaces(x, weight, y, args[3:9], gpu)[0]})


def backward_scratch(args: Args, gpu: Gpu) -> Scratch:
    """What `aten.convolution_backward` borrows: a workspace for each of the two gradients, and the bias's sum."""
    grad, x, weight = args[:3]
    copies = dense_copies(x, weight, grad, form=memory_format(x, weight))
    _, _, wants_bias = args[10]
    bias = (staging_bytes(grad, [0, *range(2, grad.dim())], gpu),) if wants_bias else ()
    return Scratch(copies, bias, dict(enumerate(_workspaces(x, weight, grad, args[4:10], gpu))))
