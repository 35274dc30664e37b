"""What a Lightning module's `self.optimizers()` gives while an architecture learns beside its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def with_architecture(own: Callable[..., Any], architecture: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """`own(*args, **kwargs)`, followed by the architecture's optimizer. A list of several stays as it is."""
    optimizers = own(*args, **kwargs)
    return optimizers if isinstance(optimizers, list) else _OptimizerPair([optimizers, _SteppedElsewhere(architecture)])


class _SteppedElsewhere:
    """The architecture's optimizer, to look at and to tune. The search steps it, so a module's steps do nothing."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, 'optimizer'), name)

    def step(self, *args: object, **kwargs: object) -> None:
        """See the class."""

    zero_grad = step


class _OptimizerPair(list):
    """A list, as scripts for NNI expect, that also is its first optimizer, as plain Lightning modules expect."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks this too, and schedulers insist on an optimizer
        return type(self[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self[0], name, value)

    def __eq__(self, other: object) -> bool:
        return other is self[0] or list.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self[0])
