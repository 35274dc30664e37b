"""Random search."""

from __future__ import annotations

from typing import Any

from ..space.decision import Sample
from .base import ModelFilter, Strategy


class Random(Strategy):
    """Draws each label at random, following its `prior`.

    Args:
        variational: Accepted for NNI's sake. It changes nothing: choices that depend on others are always handled.
        dedup, model_filter, **options: Those of `Strategy`.
    """

    def __init__(
        self, variational: bool = False, dedup: bool = True, model_filter: ModelFilter | None = None, **options: Any
    ) -> None:
        super().__init__(dedup=dedup, model_filter=model_filter, **options)

    def ask(self) -> Sample | None:
        return self.random_sample()
