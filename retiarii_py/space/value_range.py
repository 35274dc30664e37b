"""A choice of any number between two."""

from __future__ import annotations

from typing import Any

from . import construction
from .context import hidden
from .expressions import ValueChoice, _leaf
from .labels import NAMESPACE, label_or_next
from .ranges import RangeDecision


class ValueRange(ValueChoice):
    """Any number from `low` to `high` inclusive. It goes wherever a `ValueChoice` does.

    While a sample is fixed, the call returns the chosen number itself. Until then `low` stands in for it.

    Args:
        low: The smallest value.
        high: The largest. If both are integers, and `step` is none or one too, so are all values.
        log: Whether the search is even in the logarithm, as suits a learning rate.
        step: Only `low`, `low + step`, and so on. A grid and a supernet need one, unless the values are integers.
        label: Its name in a sample. Choices with one label share a decision. By default it is numbered.

    Example:
        >>> from retiarii_py import fixed_arch
        >>> with fixed_arch({'lr': 3e-4}):
        ...     ValueRange(1e-5, 1e-2, log=True, label='lr')
        0.0003
        >>> list(ValueRange(0, 0.3, step=0.1, label='dropout').all_options())
        [0.0, 0.1, 0.2, 0.3]
    """

    def __new__(
        cls, low: float, high: float, *, log: bool = False, step: float | None = None, label: str | None = None
    ) -> Any:
        if construction.range_decider():  # the mutator names and decides it, where it is used
            with hidden(NAMESPACE):
                return _leaf(RangeDecision(label_or_next(label), 'value', low, high, log, step), ValueRange)
        decision = RangeDecision(label_or_next(label), 'value', low, high, log, step)
        if construction.is_fixed():
            return decision.option(construction.fixed_index(decision))
        construction.register(decision)
        return _leaf(decision, ValueRange)

    def __init__(
        self, low: float, high: float, *, log: bool = False, step: float | None = None, label: str | None = None
    ) -> None:
        pass  # `__new__` has done it all
