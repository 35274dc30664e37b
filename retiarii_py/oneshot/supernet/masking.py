"""Mixing the sizes of one layer. Widths and kernel sizes cost one run at the largest, under a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...space.decision import Chooser
from ...space.expressions import has_choices, resolve
from ...space.scan import decisions_in
from .mixing import blend
from .slicing import LayerSizes, centred, resized

if TYPE_CHECKING:
    from .sized import Arguments, Twin


@dataclass
class Group:
    """The combinations of a layer's arguments that one run stands for."""

    twin: Twin
    rows: list[int]
    """The numbers of its combinations, in the order of `itertools.product`."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The widths that the twin takes and gives."""
    channels: Tensor | None
    """For each row, which output channels it has; `None` if every row has all."""
    kernels: Tensor | None
    """The same for the positions of a kernel."""


def _as_tuple(size: int | Sequence[int] | None, length: int = 1) -> tuple[int, ...]:
    return () if size is None else (size,) * length if isinstance(size, int) else tuple(size)


def _largest(values: list[Any]) -> Any:
    """The value of an argument that covers all of `values`, dimension by dimension."""
    if all(value == values[0] for value in values):
        return values[0]
    if all(isinstance(value, int) for value in values):
        return max(values)
    length = max(len(_as_tuple(value)) for value in values)
    return tuple(map(max, zip(*(_as_tuple(value, length) for value in values), strict=True)))


def _masked_arguments(layer_sizes: LayerSizes, kwargs: dict[str, Any], rows: list[dict[str, Any]]) -> set[str]:
    """The arguments that a mask can mix, given their resolved values in `rows`. Others need a run for each value."""
    names = set(layer_sizes.masked)
    if 'in_channels' in names and any(row.get('groups', 1) != 1 for row in rows):
        if all(row['groups'] == row['in_channels'] == row['out_channels'] for row in rows):
            names.add('groups')
        elif has_choices(kwargs['groups']):
            names -= {'in_channels', 'out_channels'}
    if 'kernel_size' in names:  # a padding that follows the kernel size goes with it
        kernel_labels = decisions_in((kwargs['kernel_size'], kwargs.get('dilation'))).keys()
        numeric_padding = not any(isinstance(row.get('padding'), str) for row in rows)
        if numeric_padding and decisions_in(kwargs.get('padding')).keys() <= kernel_labels:
            names.add('padding')
    return names


def groups_of(
    layer_sizes: LayerSizes, arguments: Arguments, combinations: Sequence[Chooser], make: Callable[[Arguments], Twin]
) -> list[Group]:
    """The runs that mix `combinations`, the widest last."""
    calls = [resolve(arguments, choose) for choose in combinations]
    masked = _masked_arguments(layer_sizes, arguments[1], [kwargs for _, kwargs in calls])
    members: dict[str, list[int]] = {}
    for row, (args, kwargs) in enumerate(calls):
        members.setdefault(repr((args, [kwargs[name] for name in kwargs if name not in masked])), []).append(row)
    groups = []
    for rows in members.values():
        args, first = calls[rows[0]]
        columns = {name: [calls[row][1][name] for row in rows] for name in first if name in masked}
        values = {**first, **{name: _largest(column) for name, column in columns.items()}}
        twin = make((args, values))
        sizes = _as_tuple(values.get(layer_sizes.inputs)), _as_tuple(values.get(layer_sizes.outputs))
        channels = _channels(columns.get(layer_sizes.outputs or '', []))
        groups.append(Group(twin, rows, *sizes, channels, _kernels(columns.get('kernel_size', []), twin)))
    return sorted(groups, key=lambda group: group.outputs)


def _channels(widths: list[int]) -> Tensor | None:
    """For each width, a mask over the channels of the widest. `None` if all are equal."""
    return (torch.arange(max(widths)) < torch.tensor(widths)[:, None]).float() if len(set(widths)) > 1 else None


def _kernels(sizes: list[int | Sequence[int]], twin: Twin) -> Tensor | None:
    """For each kernel size, a mask over the twin's kernel. `None` if all are equal."""
    if all(size == sizes[0] for size in sizes):
        return None
    whole = twin.shapes['weight'][2:]
    kernels = torch.zeros(len(sizes), *whole)
    for kernel, size in zip(kernels, sizes, strict=True):
        kernel[centred(whole, _as_tuple(size, len(whole)))] = 1
    return kernels


def run_groups(
    layer_sizes: LayerSizes, groups: list[Group], joint: Tensor | None, labels: list[str], args: tuple, kwargs: dict
) -> object:
    """The layer's outputs, padded with zeros to the widest and weighted by `joint`."""
    if len(groups) == 1:
        return _run(layer_sizes, groups[0], joint, args, kwargs)
    assert joint is not None
    outputs = []
    shares = []
    for group in groups:
        weights = joint[group.rows]
        shares.append(weights.sum())
        output = _run(
            layer_sizes, group, weights / shares[-1].clamp(min=1e-12), *_cut(layer_sizes, group, args, kwargs)
        )
        module = group.twin.module
        if isinstance(module, nn.MultiheadAttention) and isinstance(output, tuple):
            output = resized(output[0], -1, groups[-1].outputs), *output[1:]
        elif group.outputs and isinstance(output, Tensor):
            output = resized(output, layer_sizes.channel_dim(module), groups[-1].outputs)
        outputs.append(output)
    return blend(outputs, torch.stack(shares), labels)


def _cut(layer_sizes: LayerSizes, group: Group, args: tuple, kwargs: dict) -> Arguments:
    """The arguments of a call, with its inputs cut to the widths that the group's twin takes."""
    module = group.twin.module
    if isinstance(module, nn.MultiheadAttention):
        widths = {'query': module.embed_dim, 'key': module.kdim, 'value': module.vdim}
        inputs = [resized(tensor, -1, [width]) for tensor, width in zip(args, widths.values(), strict=False)]
        named = {name: resized(kwargs[name], -1, [widths[name]]) for name in widths.keys() & kwargs.keys()}
        return (*inputs, *args[len(inputs) :]), {**kwargs, **named}
    if group.inputs and args:
        return (resized(args[0], layer_sizes.channel_dim(module), group.inputs), *args[1:]), kwargs
    return args, kwargs


def _run(layer_sizes: LayerSizes, group: Group, weights: Tensor | None, args: tuple, kwargs: dict) -> Any:
    """One run of the group's twin, with each channel and kernel position scaled by the `weights` of its rows."""
    if weights is None or (group.channels is None and group.kernels is None):
        return group.twin(args, kwargs)
    rows = weights[:, None] if group.channels is None else weights[:, None] * group.channels.to(weights)
    channels = rows.sum(0)
    shapes = group.twin.shapes
    masks = {name: channels.view(-1, *[1] * (len(shapes[name]) - 1)) for name in layer_sizes.masks if name in shapes}
    if group.kernels is not None:
        kernels = group.kernels.to(weights)
        masks['weight'] = (rows[:, :, None] * kernels.flatten(1)[:, None]).sum(0).view(-1, 1, *kernels.shape[1:])
    if masks:
        return group.twin(args, kwargs, masks)
    output = group.twin(args, kwargs)
    trailing = output.dim() - 1 - layer_sizes.channel_dim(group.twin.module) % output.dim()
    return output * channels.to(output.dtype).view(-1, *[1] * trailing)
