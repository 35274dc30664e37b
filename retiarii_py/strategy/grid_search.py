"""Grid search."""

from __future__ import annotations

from typing import Any

from ..space.decision import Sample
from .base import Strategy, check_has_steps, grid


class GridSearch(Strategy):
    """Tries every candidate once, depth-first. A `ValueRange` of floats needs a step.

    Args:
        shuffle: Whether each label starts from a random option instead of its first.
        **options: Those of `Strategy`.
    """

    def __init__(self, shuffle: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.shuffle = shuffle

    def reset(self) -> None:
        for decision in self.space.decisions.values():
            check_has_steps(decision)
        self._grid = grid(self.space, self.rng if self.shuffle else None)

    def ask(self) -> Sample | None:
        return next(filter(self.is_new, self._grid), None)
