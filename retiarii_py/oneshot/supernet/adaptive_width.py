"""Layers whose input width differs from path to path with no `ValueChoice` to say so.

That happens to a lazy layer, and after a cell with loose ends. Padding the input with zeros is then the same as using
the first channels of the weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin

from .slicing import kind_of, resized


def follow(layer: nn.Module) -> AdaptiveWidth | None:
    """Let `layer` take narrower inputs than it was built for, if it is of a kind that can."""
    depthwise = isinstance(layer, _ConvNd) and 1 < layer.groups == layer.in_channels == layer.out_channels
    channelwise = depthwise or isinstance(layer, _NormBase)
    if not (channelwise or isinstance(layer, nn.Linear) or (isinstance(layer, _ConvNd) and layer.groups == 1)):
        return None
    follower = AdaptiveWidth(layer, channelwise)
    layer.register_forward_pre_hook(follower.before, prepend=True)
    if channelwise:
        layer.register_forward_hook(follower.after)
    return follower


class AdaptiveWidth:
    """The hooks of one such layer."""

    def __init__(self, layer: nn.Module, channelwise: bool) -> None:
        self.kind, self.channelwise = kind_of(layer), channelwise
        self.lazy = isinstance(layer, LazyModuleMixin)
        self.grows = False
        """Whether a wider input starts the layer anew at that width. For lazy layers, before training."""
        self.seen = 0
        """The width of the last input."""

    def _width(self, layer: Any) -> int | None:
        tensor = layer.running_mean if layer.weight is None else layer.weight
        if tensor is None or nn.parameter.is_lazy(tensor):
            return None
        return tensor.shape[0 if self.channelwise or getattr(layer, 'transposed', False) else 1]

    def before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        dim = self.kind.channel_dim(layer)
        if not args:
            return None
        self.seen, width = args[0].shape[dim], self._width(layer)
        if width is not None and self.seen > width and self.grows:
            self._widen(layer, self.seen)
        return (resized(args[0], dim, [width]), *args[1:]) if width is not None and self.seen < width else None

    def after(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return resized(output, self.kind.channel_dim(layer), [self.seen]) if args else output

    def _widen(self, layer: Any, width: int) -> None:
        tensors = [*layer.parameters(), *layer.buffers()] if self.channelwise else [layer.weight]
        dim = 0 if self.channelwise or getattr(layer, 'transposed', False) else 1
        with torch.no_grad():
            for tensor in filter(Tensor.dim, tensors):
                tensor.data = resized(tensor.data, dim, [width])
            setattr(layer, self.kind.inputs or '', width)
            layer.reset_parameters()
