"""Strategies that do not learn."""

from __future__ import annotations

from typing import Any

from ..space.decision import Sample
from .base import Strategy, grid


class Random(Strategy):
    """Draws each label at random, following its `prior`.

    `variational` is accepted for NNI's sake and changes nothing: choices that depend on others are always handled.
    """

    def __init__(self, variational: bool = False, dedup: bool = True, model_filter: Any = None, **options: Any) -> None:
        super().__init__(dedup=dedup, model_filter=model_filter, **options)

    def ask(self) -> Sample | None:
        return self.random_sample()


class GridSearch(Strategy):
    """Tries every candidate once, depth-first. With `shuffle`, each label starts from a random option."""

    def __init__(self, shuffle: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.shuffle = shuffle

    def reset(self) -> None:
        self._grid = grid(self.space, self.rng if self.shuffle else None)

    def ask(self) -> Sample | None:
        return next(filter(self.is_new, self._grid), None)
