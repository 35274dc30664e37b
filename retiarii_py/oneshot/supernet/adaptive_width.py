"""Layers whose input width differs from path to path with no `ValueChoice` to say so.

That happens to a lazy layer, and after a cell with loose ends. Padding the input with zeros is then the same as using
the first channels of the weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..._util.torch_compat import ConvBase, NormBase
from .slicing import layer_sizes_of, resized


def make_adaptive(layer: nn.Module) -> AdaptiveWidth | None:
    """Let `layer` take narrower inputs than it was built for. `None` if it is not of a kind that can."""
    depthwise = isinstance(layer, ConvBase) and 1 < layer.groups == layer.in_channels == layer.out_channels
    channelwise = depthwise or isinstance(layer, NormBase)
    dense = isinstance(layer, nn.Linear) or (isinstance(layer, ConvBase) and layer.groups == 1)
    if not (channelwise or dense):
        return None
    adaptive_width = AdaptiveWidth(layer, channelwise)
    layer.register_forward_pre_hook(adaptive_width.before, prepend=True)
    if channelwise:
        layer.register_forward_hook(adaptive_width.after)
    return adaptive_width


class AdaptiveWidth:
    """The hooks that pad one layer's input to its width. A `channelwise` layer's output is cut back again."""

    def __init__(self, layer: nn.Module, channelwise: bool) -> None:
        self.kind = layer_sizes_of(layer)
        self.channelwise = channelwise
        self.lazy = isinstance(layer, LazyModuleMixin)
        self.grows = False
        """Whether a wider input starts the layer anew at that width. For lazy layers, before training."""
        self.seen = 0
        """The width of the last input."""

    def _input_dim(self, layer: nn.Module) -> int:
        """The dimension of the layer's weight that runs over its input's channels."""
        return 0 if self.channelwise or (isinstance(layer, ConvBase) and layer.transposed) else 1

    def _width(self, layer: nn.Module) -> int | None:
        """The width that the layer has tensors for, if it has any yet."""
        tensor = layer.running_mean if layer.weight is None else layer.weight
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            return None
        return tensor.shape[self._input_dim(layer)]

    def before(self, layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """The forward pre-hook."""
        if not args:
            return None
        dim = self.kind.channel_dim(layer)
        self.seen = args[0].shape[dim]
        width = self._width(layer)
        if width is None:
            return None
        if self.seen < width:
            return resized(args[0], dim, [width]), *args[1:]
        if self.seen > width and self.grows:
            self._widen(layer, self.seen)
        return None

    def after(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """The forward hook."""
        return resized(output, self.kind.channel_dim(layer), [self.seen]) if args else output

    def _widen(self, layer: Any, width: int) -> None:
        tensors = [*layer.parameters(), *layer.buffers()] if self.channelwise else [layer.weight]
        dim = self._input_dim(layer)
        with torch.no_grad():
            for tensor in filter(Tensor.dim, tensors):
                tensor.data = resized(tensor.data, dim, [width])
            setattr(layer, self.kind.inputs or '', width)
            layer.reset_parameters()
