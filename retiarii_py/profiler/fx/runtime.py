"""Functions that traced graphs call."""

from __future__ import annotations

from collections.abc import Sized

import torch
from torch.fx.node import has_side_effect


@has_side_effect
def expect(value: object, expected: object, where: str) -> None:
    """Refuses inputs for which the model's Python code would have taken another path than the traced one."""
    if (bool(value) if isinstance(expected, bool) else value) != expected:
        raise RuntimeError(
            f'At {where} this module was traced with {expected!r}, but these inputs give {value!r}. Trace it again '
            'with them.'
        )


@has_side_effect
def suspend_grad() -> bool:
    """Opens a `torch.no_grad()` block, and returns what `resume_grad` needs to close it."""
    previous = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    return previous


@has_side_effect
def resume_grad(previous: bool) -> None:
    """Closes the block that `suspend_grad` opened."""
    torch.set_grad_enabled(previous)


def length(value: Sized) -> int:
    """`len`, under a name that torch.fx can trace again when it unpickles a graph."""
    return len(value)
