"""Questions about the tensors of a call."""

from __future__ import annotations

from collections.abc import Iterable

from ..recording.log import Call, Operand


def operands_in(values: Iterable[object]) -> list[Operand]:
    """The tensors among `values` and in their lists."""
    operands = []
    for value in values:
        if isinstance(value, Operand):
            operands.append(value)
        elif isinstance(value, tuple):
            operands += operands_in(value)
    return operands


def bytes_of(call: Call) -> int:
    """The bytes of reading every argument and writing every result once."""
    return sum(operand.nbytes for operand in operands_in((call.args, call.results)))


def is_channels_last(x: Operand) -> bool:
    """Whether the channels of an image or a filter lie next to each other, and its positions do not."""
    return len(x.shape) >= 4 and x.strides[1] == 1 and x.shape[1] > 1 and x.strides[-1] > 1


def fastest_dimension(x: Operand) -> int | None:
    """The dimension along which neighbours are nearest in memory, counted from the end as in broadcasting."""
    moving = [(x.strides[dim], dim) for dim in range(-len(x.shape), 0) if x.shape[dim] > 1 and x.strides[dim]]
    return min(moving)[1] if moving else None


def is_laid_out_like(x: Operand, other: Operand) -> bool:
    """Whether one running index reaches the same elements of both."""
    if x.shape != other.shape:
        return False
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.strides, other.strides, strict=True))
