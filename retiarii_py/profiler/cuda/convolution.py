"""Convolutions as CUDA runs them: the checks, the layout of the results and cuDNN's workspaces."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .scratch import Scratch, dense_copies, memory_format, nbytes


def _empty(shape: Any, like: Tensor, form: torch.memory_format) -> Tensor:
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
    if x.dim() != weight.dim():
        raise RuntimeError(
            f'Expected {weight.dim()}-dimensional input for weight of size {list(weight.shape)}, '
            f'but got input of size {list(x.shape)}'
        )
    inputs, outputs = weight.shape[1] * groups, weight.shape[0]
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
    settings = [_each(values, x.dim() - 2) for values in (stride, padding, dilation, output_padding)]
    sides = []
    for side, kernel, step, pad, gap, extra in zip(x.shape[2:], weight.shape[2:], *settings, strict=True):
        if step < 1 or gap < 1 or pad < 0 or (transposed and extra >= max(step, gap)):
            raise RuntimeError(
                f'Invalid stride {stride}, padding {padding}, dilation {dilation} or output padding {output_padding}'
            )
        reach = gap * (kernel - 1) + 1
        sides.append(
            (side - 1) * step - 2 * pad + reach + extra if transposed else (side + 2 * pad - reach) // step + 1
        )
    if min(sides) < 1:
        raise RuntimeError(
            f"Kernel size can't be greater than actual input size: input {list(x.shape)} with padding {padding} "
            f'and kernel {list(weight.shape[2:])} gives an output of size {sides}'
        )
    return _empty((x.shape[0], outputs, *sides), x, memory_format(x, weight))


def backward(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> tuple[Tensor | None, ...]:
    """The results of `aten.convolution_backward`."""
    form, wanted = memory_format(x, weight), rest[-1]
    return (
        _empty(x.shape, x, form) if wanted[0] else None,
        _empty(weight.shape, weight, form) if wanted[1] else None,
        grad.new_empty(grad.shape[1]) if wanted[2] else None,
    )


def flops(x: Tensor, weight: Tensor, y: Tensor, transposed: bool) -> int:
    """One pass: the forward, the input's gradient or the weight's."""
    return 2 * x.shape[0] * weight.numel() * math.prod((x if transposed else y).shape[2:])


def _workspace(x: Tensor, weight: Tensor, y: Tensor, groups: int, capability: tuple[int, int], which: int) -> int:
    """Tensor cores read channels-last data, so cuDNN transposes all three operands of an NCHW convolution."""
    half = x.dtype in (torch.float16, torch.bfloat16)
    tensor_cores = capability >= (7, 0) if half else capability >= (8, 0) and x.dtype == torch.float32
    depthwise = groups > 1 and groups == x.shape[1]
    if not tensor_cores or depthwise or memory_format(x, weight) != torch.contiguous_format:
        return 0
    return nbytes(x) + nbytes(weight) + nbytes(y)


def forward_scratch(args: Any, y: Tensor, capability: tuple[int, int]) -> Scratch:
    """What `aten.convolution` borrows."""
    x, weight = args[:2]
    copies = dense_copies(x, weight, form=memory_format(x, weight))
    return Scratch(copies, workspaces={0: _workspace(x, weight, y, args[8], capability, 2)})


def backward_scratch(args: Any, capability: tuple[int, int]) -> Scratch:
    """What `aten.convolution_backward` borrows: a workspace for each of the two gradients."""
    grad, x, weight = args[:3]
    copies = dense_copies(x, weight, grad, form=memory_format(x, weight))
    return Scratch(copies, workspaces={i: _workspace(x, weight, grad, args[9], capability, i) for i in (0, 1)})
