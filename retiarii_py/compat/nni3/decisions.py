"""NNI's mutables as decisions. A sample keeps NNI's spelling, so that NNI can freeze a space with it."""

from __future__ import annotations

import math
import random
from typing import Any, TypeGuard

from nni.mutable import Categorical, CategoricalMultiple, LabeledMutable, Numerical

from ...errors import SampleError
from ...space.decision import Decision, InputDecision
from ...space.values import from_numpy

_QUANTILES = 101


class _InputSubset(InputDecision):
    """Always a list, also of one input."""

    def option(self, index: int) -> list[int]:
        return self.inputs(super().option(index))

    stored_option = option

    def stored(self, value: object) -> list[int]:
        return self.inputs(value)


class _Range(Decision):
    """A `Numerical`. Our strategies see evenly spread quantiles of it, and a sample may hold any of its values."""

    def __init__(self, mutable: Numerical) -> None:
        points = mutable.distribution.ppf([(step + 0.5) / _QUANTILES for step in range(_QUANTILES)])
        self._quantiles = [mutable.qclip(float(point)) for point in points]
        super().__init__(str(mutable.label), 'value', sorted(set(self._quantiles)))
        self._low = mutable.low
        self._high = mutable.high
        self.default = self.index(mutable.default())

    def draw(self, rng: random.Random) -> int:
        return self.index(rng.choice(self._quantiles))

    def index(self, value: object) -> int:
        value = self.stored(value)
        return min(range(self.size), key=lambda index: abs(self.candidates[index] - value))

    def stored(self, value: Any) -> float:
        value = from_numpy(value)
        is_number = type(value) in (int, float) and math.isfinite(value)
        if not is_number or not self._low <= value <= self._high:
            raise SampleError(f'{value!r} is not a candidate of {self.label!r}, which takes {self.allowed()}.')
        return value

    def allowed(self) -> str:
        return f'a number from {self._low} to {self._high}'


def decision_of(mutable: LabeledMutable, inputs: bool = True) -> Decision:
    """The decision that stands for `mutable`. Without `inputs`, its candidates are whole values, never inputs."""
    label = str(mutable.label)
    if isinstance(mutable, Numerical):
        return _Range(mutable)
    if inputs and _picks_inputs(mutable):
        prior = None if mutable.n_chosen is None else _prior(mutable.weights)
        decision: Decision = _InputSubset(label, len(mutable.values), mutable.n_chosen, prior)
    elif isinstance(mutable, Categorical):
        decision = Decision(label, 'value', mutable.values, _prior(mutable.weights))
    else:
        decision = Decision(label, 'value', list(mutable.grid()))
    decision.default = decision.index(mutable.default())
    return decision


def value_of(decision: Decision, value: object) -> object:
    """What NNI expects for `value`, which is in any spelling that a sample may have."""
    if isinstance(decision, (_InputSubset, _Range)):
        return decision.stored(value)
    return decision.candidates[decision.index(value)]


def _picks_inputs(mutable: LabeledMutable) -> TypeGuard[CategoricalMultiple]:
    """Whether it picks some of 0 to n - 1, as the mutable of NNI's `InputChoice` does."""
    return isinstance(mutable, CategoricalMultiple) and mutable.values == list(range(len(mutable.values)))


def _prior(weights: list[float]) -> list[float] | None:
    """NNI gives every choice weights. Even ones are no prior."""
    return weights if len(set(weights)) > 1 else None
