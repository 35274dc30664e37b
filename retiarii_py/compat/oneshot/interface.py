"""The base class of the one-shot trainers."""

import abc
from typing import Any

__all__ = ['BaseOneShotTrainer']


class BaseOneShotTrainer(abc.ABC):
    """Searches in `fit`, and gives the result in `export`."""

    @abc.abstractmethod
    def fit(self) -> None:
        """Search."""

    @abc.abstractmethod
    def export(self) -> Any:
        """A sample for `fixed_arch`."""
