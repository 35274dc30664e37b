"""A marked place in a network."""

from typing import Any

import torch


class Placeholder(torch.nn.Module):
    """Passes its input through. A `ModuleMutator(types=Placeholder)` can replace it.

    Args:
        label: A name by which the mutator can tell it from others.
        **related_info: Anything else that the mutator needs to know, kept as `related_info`.
    """

    def __init__(self, label: str, **related_info: Any) -> None:
        super().__init__()
        self.label = label
        self.related_info = related_info

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def extra_repr(self) -> str:
        return f'label={self.label!r}'
