"""The `--input` and memory arguments of the commands that profile a model."""

from __future__ import annotations

import argparse
import re
from typing import Any, NamedTuple

from ..units import parse_bytes

_DTYPES = ('float32', 'float16', 'bfloat16', 'float64', 'int64', 'int32', 'long', 'uint8', 'bool')
_INPUT = re.compile(r'(?:(\w+)=)?([1-9][0-9]*(?:[x,][1-9][0-9]*)*)(?::(\w+))?')


class UsageError(Exception):
    """The command line is at fault, not the model."""


class Input(NamedTuple):
    """A tensor argument of `forward`. It is positional if it has no name."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str


def parse_input(text: str) -> Input:
    """An argument of the form `[NAME=]SHAPE[:DTYPE]`."""
    match = _INPUT.fullmatch(text)
    if not match:
        raise argparse.ArgumentTypeError(f'{text!r} is not a shape such as 32x3x224x224 or input_ids=8x512:int64')
    if match[3] and match[3] not in _DTYPES:
        raise argparse.ArgumentTypeError(f'the dtype {match[3]!r} is not one of {", ".join(_DTYPES)}')
    return Input(match[1], tuple(map(int, re.split('[x,]', match[2]))), match[3] or 'float32')


def parse_size(text: str) -> int:
    """An argument such as 8GiB, in bytes."""
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_inputs(inputs: list[Input]) -> Any:
    """Meta tensors, but integers and booleans are ones, since a model may read them."""
    import torch

    names = [each.name for each in inputs]
    if any(names) and (not all(names) or len(set(names)) < len(names)):
        raise UsageError('give every --input a name of its own, or none of them')
    tensors = []
    for each in inputs:
        dtype = getattr(torch, each.dtype)
        tensors.append(torch.ones(each.shape, dtype=dtype, device='meta' if dtype.is_floating_point else 'cpu'))
    return dict(zip(names, tensors, strict=True)) if any(names) else tuple(tensors)
