"""How a learning curve goes on, and which of a few laws the curves of a run have followed so far."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_FADING = 2.0  # a curve's slope falls by at least so many factors of e over a whole trial
_USUAL_LEAD = 2.0  # in log-likelihood, that another law needs over the usual one
_LEAST_CURVES = 3


class Law(NamedTuple):
    """The slope of a curve fades exponentially, in a time that lies between the steps and their logarithm."""

    power: float
    """0 makes it a power law of the steps, and 1 an exponential approach."""
    trust: float
    """The share of the extrapolated gain that is believed."""

    def forecast(self, levels: Sequence[float], rungs: Sequence[int], step: int) -> float:
        """The score at `step` of a curve that has these `levels` at the first of `rungs`. Larger is better.

        It follows the last three, which tells a slow starter, whose gains hold up, from a curve that is levelling off.
        """
        if len(levels) < 3 or not all(map(math.isfinite, levels[-3:])) or levels[-1] <= levels[-2]:
            return levels[-1]
        first, middle, last = map(self._time, rungs[len(levels) - 3 : len(levels)])
        earlier_slope = (levels[-2] - levels[-3]) / (middle - first)
        slope = (levels[-1] - levels[-2]) / (last - middle)
        fading = _LEAST_FADING / self._time(rungs[-1])
        if earlier_slope > slope:
            fading = max(fading, math.log(earlier_slope / slope) / ((last - first) / 2))
        present_slope = slope * math.exp(-fading * (last - middle) / 2)
        gain = present_slope * -math.expm1(-fading * (self._time(step) - last)) / fading
        return levels[-1] + self.trust * gain

    def _time(self, step: int) -> float:
        return (step**self.power - 1) / self.power if self.power else math.log(step)


USUAL_LAW = Law(power=0, trust=0.6)
BOLD_LAW = Law(power=1, trust=1)
_LAWS = (USUAL_LAW, Law(power=0, trust=0), Law(power=0, trust=1), Law(power=0.5, trust=1), BOLD_LAW)


def likeliest_law(curves: Sequence[Sequence[float]], rungs: Sequence[int]) -> Law:
    """The law that would best have foretold each of the `curves`' levels from those before it."""
    evidence = np.array([_USUAL_LEAD * (law == USUAL_LAW) for law in _LAWS])
    for rung in range(3, len(rungs)):
        known = [levels for levels in curves if len(levels) > rung and math.isfinite(sum(levels[: rung + 1]))]
        if len(known) < _LEAST_CURVES:
            break
        errors = np.array(
            [[law.forecast(each[:rung], rungs, rungs[rung]) - each[rung] for each in known] for law in _LAWS]
        )
        errors -= np.median(errors, axis=1, keepdims=True)  # what all curves share changes no order
        spreads = np.quantile(np.abs(errors), 0.75, axis=1)
        if spreads.all():
            evidence -= (len(known) - 1) * np.log(spreads)
    return _LAWS[evidence.argmax()]
