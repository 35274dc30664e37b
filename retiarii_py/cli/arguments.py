"""What several commands share: their common arguments, and how they fail."""

from __future__ import annotations

import argparse
import re
import sys
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..units import parse_bytes, small_size_warning

if TYPE_CHECKING:
    from torch import Tensor

Subparsers: TypeAlias = 'argparse._SubParsersAction[argparse.ArgumentParser]'

OPTIMIZERS = ('sgd', 'adam', 'adamw')
PRECISIONS = ('fp32', 'fp16', 'bf16')

_DTYPES = ('float32', 'float16', 'bfloat16', 'float64', 'int64', 'int32', 'long', 'uint8', 'bool')
_SIZES = r'[1-9][0-9]*(?:\s*[x×,]\s*[1-9][0-9]*|\s+[1-9][0-9]*)*'
_SHAPE = rf'{_SIZES}|\(\s*{_SIZES}[\s,]*\)|\[\s*{_SIZES}[\s,]*\]|torch\.Size\(\[{_SIZES}\]\)'
_INPUT = re.compile(rf'(?:(\w+)\s*=\s*)?({_SHAPE})(?:\s*:\s*(?:torch\.)?(\w+))?')


class UsageError(Exception):
    """The command line is at fault, not the model."""


class InputSpec(NamedTuple):
    """A tensor argument of `forward`, as `--input` gives it. It is positional if it has no name."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str


def fail(problem: object) -> int:
    """Say why a command cannot do its job, and return its exit code."""
    print(f'retiarii: {problem}', file=sys.stderr)
    return 1


def add_directory(parser: argparse.ArgumentParser) -> None:
    """Add the folder of a run, as `args.directory`."""
    parser.add_argument('directory', metavar='DIR', help="the run's folder")


def add_input(parser: argparse.ArgumentParser, required: bool, help: str) -> None:
    """Add `--input`, as a list of `InputSpec` in `args.input`."""
    parser.add_argument(
        '--input', type=_parse_input, action='append', required=required, metavar='[NAME=]SHAPE[:DTYPE]', help=help
    )


def positive(text: str) -> int:
    """An argument that counts something."""
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f'{text!r} is not a whole number from 1')
    return int(text)


def parse_size(text: str) -> int:
    """An argument such as 8GiB, in bytes."""
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if warning := small_size_warning('size', text):
        print(f'retiarii: {warning}', file=sys.stderr)
    return size


def _parse_input(text: str) -> InputSpec:
    match = _INPUT.fullmatch(text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f'{text!r} is not a shape such as 32x3x224x224 or input_ids=8x512:int64')
    name, sizes, dtype = match.groups()
    if dtype and dtype not in _DTYPES:
        raise argparse.ArgumentTypeError(f'the dtype {dtype!r} is not one of {", ".join(_DTYPES)}')
    shape = tuple(int(size) for size in re.findall('[0-9]+', sizes))
    return InputSpec(name, shape, dtype or 'float32')


def make_inputs(specs: list[InputSpec]) -> tuple[Tensor, ...] | dict[str, Tensor]:
    """The example inputs for a profiler: by name if they have names."""
    if not any(spec.name for spec in specs):
        return tuple(_example_tensor(spec) for spec in specs)
    by_name = {spec.name: spec for spec in specs if spec.name}
    if len(by_name) < len(specs):
        raise UsageError('give every --input a name of its own, or none of them')
    return {name: _example_tensor(spec) for name, spec in by_name.items()}


def _example_tensor(spec: InputSpec) -> Tensor:
    """A meta tensor, but integers and booleans are ones, since a model may read them."""
    import torch

    dtype = getattr(torch, spec.dtype)
    return torch.ones(spec.shape, dtype=dtype, device='meta' if dtype.is_floating_point else 'cpu')
