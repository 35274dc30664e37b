"""Where a smaller layer's weights lie in a larger one's, and what each kind of layer calls its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._util.torch_compat import ConvBase, ConvTransposeBase, NormBase


@dataclass(frozen=True)
class LayerSizes:
    """How layers of one class can be mixed. Choices in any other argument are mixed by running each option."""

    inputs: str | None = None
    outputs: str | None = None
    """The arguments that give the number of channels."""
    channels_last: bool = False
    masked: tuple[str, ...] = ()
    """Arguments that are mixed by one run at the largest value, under a mask."""
    masks: tuple[str, ...] = ()
    """The parameters whose rows take that mask. Without any, the output takes it."""

    def channel_dim(self, layer: nn.Module) -> int:
        """The dimension of the channels in the layer's input and output."""
        if isinstance(layer, ConvBase):
            return -1 - len(layer.kernel_size)
        if isinstance(layer, (nn.LayerNorm, nn.RMSNorm)):
            return -len(layer.normalized_shape)
        return -1 if self.channels_last else 1


_WEIGHT_AND_BIAS = ('weight', 'bias')
_CHANNELS = ('in_channels', 'out_channels')
_SIZES_BY_CLASS = (
    (nn.Linear, LayerSizes('in_features', 'out_features', True, ('in_features', 'out_features'), _WEIGHT_AND_BIAS)),
    (ConvTransposeBase, LayerSizes(*_CHANNELS, masked=_CHANNELS)),
    (ConvBase, LayerSizes(*_CHANNELS, masked=(*_CHANNELS, 'kernel_size'), masks=_WEIGHT_AND_BIAS)),
    (NormBase, LayerSizes('num_features', 'num_features', masked=('num_features',), masks=_WEIGHT_AND_BIAS)),
    (nn.GroupNorm, LayerSizes('num_channels', 'num_channels')),
    ((nn.LayerNorm, nn.RMSNorm), LayerSizes('normalized_shape', 'normalized_shape')),
    (nn.PReLU, LayerSizes('num_parameters', 'num_parameters', masked=('num_parameters',))),
    (nn.Embedding, LayerSizes(None, 'embedding_dim', True, ('embedding_dim',))),
    (nn.MultiheadAttention, LayerSizes('embed_dim', 'embed_dim', True)),  # no mask: each width has other heads
    (nn.TransformerEncoderLayer, LayerSizes('d_model', 'd_model', True)),
)


def layer_sizes_of(layer: nn.Module) -> LayerSizes:
    """What is known about the class of `layer`."""
    return next((sizes for classes, sizes in _SIZES_BY_CLASS if isinstance(layer, classes)), LayerSizes())


def centred(whole: Sequence[int], part: Sequence[int]) -> tuple[slice, ...]:
    """The middle of a kernel."""
    return tuple(slice((big - size) // 2, (big - size) // 2 + size) for big, size in zip(whole, part, strict=True))


def cut(owner: nn.Module, key: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The part of `owner`'s tensor that has `shape`: the first channels, and the middle of a kernel."""
    if tensor.shape == shape:
        return tensor
    if key.startswith('in_proj_'):  # queries, keys and values, one above the other
        return tensor.unflatten(0, (3, -1))[(slice(None), slice(shape[0] // 3), *map(slice, shape[1:]))].flatten(0, 1)
    if isinstance(owner, ConvBase) and key == 'weight':
        return tensor[(*map(slice, shape[:2]), *centred(tensor.shape[2:], shape[2:]))]
    return tensor[tuple(map(slice, shape))]


def resized(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """`tensor`, cut or padded with zeros to `sizes` in the dimensions from `dim` on."""
    dim %= tensor.dim()
    wanted = [*sizes, *tensor.shape[dim + len(sizes) :]]
    changes = [size - now for size, now in zip(wanted, tensor.shape[dim:], strict=True)]
    if all(change <= 0 for change in changes):
        return tensor[tuple(map(slice, [*tensor.shape[:dim], *wanted]))] if any(changes) else tensor
    return nn.functional.pad(tensor, [amount for change in reversed(changes) for amount in (0, change)])


def tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, repeated until it has `shape`."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    return tensor
