"""Where learning curves are heading, compared with each other at equal lengths."""

from __future__ import annotations

import bisect
import math
import statistics
from collections import deque
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from .extrapolation import BOLD_LAW, USUAL_LAW, likeliest_law
from .observations import ranks

_TRUSTED_SHARE = 0.1  # of a whole curve. The order that the forecasts have by then is taken to mean something
_AGREEMENT = 0.5  # the rank correlation with that order from which an earlier one means something too
_REVERSAL = -0.45  # the rank correlation of that order with the ends, below which slow starters are the better ones
_LEAST_ENDS = 3
_LAGGING = 0.4  # a place from which a trial would hardly have gone on
_SMOOTHING = 0.25  # a curve's level at a rung is the median over this share of its steps, the latest
_MAX_JUDGED = 100  # of the latest curves, by which the law is chosen and the starts are judged
_REFRESH_GROWTH = 1.05


class LearningCurves:
    """Says how promising each curve of a run is, from the place of its forecast among the others at the rungs.

    The rungs are lengths that double up to `max_steps`. Only places count, so the metric's unit, a divergence and
    whatever shape the curves share, such as a drop of the learning rate, make no difference. Larger scores are better.

    Attributes:
        rungs: The length of each rung, in steps.
        trusted_rung: The number of the rung whose order is taken on trust.
        ends: By trial, the last level of each whole curve that has not diverged.
        starts_mislead: Whether those curves show that the quickest starters are not the ones that end best.
    """

    def __init__(self, max_steps: int) -> None:
        self.rungs = sorted({1} | {round(max_steps / 2**power) for power in range(max_steps.bit_length())})
        distances = [abs(math.log(steps / max_steps / _TRUSTED_SHARE)) for steps in self.rungs]
        first_with_trend = min(2, len(self.rungs) - 2)
        self.trusted_rung = max(distances.index(min(distances)), first_with_trend)
        self.ends: dict[int, float] = {}
        self.starts_mislead = False
        self._whole_curves: deque[list[float]] = deque(maxlen=_MAX_JUDGED)
        self._law = USUAL_LAW
        self._levels: dict[int, list[float]] = {}
        """Each trial's, at the rungs that it has reached."""
        self._forecasts: dict[int, list[float]] = {}
        """Of its end, as of each of those."""
        self._ordered: list[list[float]] = [[] for _ in self.rungs]
        """The forecasts at each rung."""
        self._bare_results: dict[int, float] = {}
        """Of the trials that reported no curve."""
        self._first_with: dict[tuple[float, ...], int] = {}
        self._long_curves: deque[list[float]] = deque(maxlen=_MAX_JUDGED)
        self._judged_at = 0
        self._largest_gains = [-math.inf] * len(self.rungs)
        self._best_level = -math.inf
        self._best_id: int | None = None
        self._first_agreeing = (0, self.trusted_rung)

    def add(self, trial_id: int, scores: Sequence[float]) -> None:
        """Take in a trial's curve as far as it has grown."""
        levels = self._levels.setdefault(trial_id, [])
        for steps in self.rungs[len(levels) : bisect.bisect_right(self.rungs, len(scores))]:
            levels.append(statistics.median_low(scores[steps - math.ceil(steps * _SMOOTHING) : steps]))
            self._note_level(trial_id, levels)
        self._forecast(trial_id)
        self._choose_law()

    def add_result(self, trial_id: int, score: float) -> None:
        """Take in a trial that has only an end. No early step can be compared with that, so it is at no rung."""
        if trial_id not in self._levels:
            self._bare_results[trial_id] = score

    @property
    def count(self) -> int:
        """How many trials have a standing."""
        return len(self._levels) + len(self._bare_results)

    def _note_level(self, trial_id: int, levels: list[float]) -> None:
        rung = len(levels) - 1
        self._first_with.setdefault(tuple(levels), trial_id)
        if rung == 3:  # three levels to forecast from, and one to check by
            self._long_curves.append(levels)
        if rung and math.isfinite(levels[-2]):
            self._largest_gains[rung] = max(self._largest_gains[rung], levels[-1] - levels[-2])
        if levels[-1] > self._best_level:
            self._best_level = levels[-1]
            self._best_id = trial_id
        if len(levels) == len(self.rungs) and math.isfinite(levels[-1]):
            self._note_end(trial_id, levels)

    def _note_end(self, trial_id: int, levels: list[float]) -> None:
        self.ends[trial_id] = levels[-1]
        self._whole_curves.append(levels)
        table = np.array(self._whole_curves)
        last = table[:, -1]
        is_reversed = len(last) >= _LEAST_ENDS and _rank_correlation(table[:, self.trusted_rung], last) < _REVERSAL
        most_overfit = len(last) > 1 and bool(np.mean(last < table.max(axis=1)) > 0.5)
        self.starts_mislead = is_reversed or most_overfit

    def _forecast(self, trial_id: int) -> None:
        levels = self._levels[trial_id]
        forecasts = self._forecasts.setdefault(trial_id, [])
        for rung in range(len(forecasts), len(levels)):
            forecasts.append(self._law.forecast(levels[: rung + 1], self.rungs, self.rungs[-1]))
            bisect.insort(self._ordered[rung], forecasts[rung])

    def _choose_law(self) -> None:
        checks = sum(map(len, self._ordered[3:]))
        if checks <= self._judged_at * _REFRESH_GROWTH:
            return
        self._judged_at = checks
        law = likeliest_law(self._long_curves, self.rungs)
        if law == self._law:
            return
        self._law = law
        self._forecasts.clear()
        self._ordered = [[] for _ in self.rungs]
        self._first_agreeing = (0, self.trusted_rung)
        for trial_id in self._levels:
            self._forecast(trial_id)

    def rung_of(self, trial_id: int) -> int:
        """The number of the last rung that the trial has reached."""
        return len(self._forecasts[trial_id]) - 1

    def count_at(self, rung: int) -> int:
        """How many trials have reached that rung."""
        return len(self._ordered[rung])

    def promise(self, trial_id: int) -> float:
        """The share of the curves at its rung that the trial is expected to end above.

        One that repeats another to the last digit, as when seeded trials differ in a choice without effect, promises
        nothing new.
        """
        forecasts = self._forecasts[trial_id]
        if len(forecasts) > 1 and self._first_with[tuple(self._levels[trial_id])] != trial_id:
            return 0.0
        return self._place(len(forecasts) - 1, forecasts[-1])

    def _place(self, rung: int, forecast: float) -> float:
        ordered = self._ordered[rung]
        return (bisect.bisect_left(ordered, forecast) + bisect.bisect_right(ordered, forecast)) / 2 / len(ordered)

    def is_dark_horse(self, trial_id: int) -> bool:
        """Whether the trial gains faster than any other at its rung, and at that pace could beat every score so far."""
        levels = self._levels[trial_id]
        rung = len(levels) - 1
        if rung < max(self.trusted_rung, 1) or levels[-1] - levels[-2] < self._largest_gains[rung]:
            return False
        return BOLD_LAW.forecast(levels, self.rungs, self.rungs[-1]) > self._best_level

    def first_telling_rung(self) -> int:
        """The lowest rung at which a trial can be judged.

        Warm-up, for one, can reverse the order at first. And the best trial so far may have been a slow starter.
        """
        if self._best_id is None:
            return self.trusted_rung
        best = self._forecasts[self._best_id][:-1]
        lagged = [rung for rung, forecast in enumerate(best) if self._place(rung, forecast) < _LAGGING]
        return max(self._first_agreeing_rung(), max(lagged, default=-1) + 1)

    def _first_agreeing_rung(self) -> int:
        """From which the order agrees with that at the trusted rung."""
        counted, rung = self._first_agreeing
        if self.count_at(self.trusted_rung) > counted * _REFRESH_GROWTH:
            rung = self.trusted_rung
            table = np.array([each[: rung + 1] for each in self._forecasts.values() if len(each) > rung])
            while rung > 0 and _rank_correlation(table[:, rung - 1], table[:, -1]) > _AGREEMENT:
                rung -= 1
            self._first_agreeing = (len(table), rung)
        return rung

    def standings(self) -> dict[int, float]:
        """One order of all curves, short and long, in standard normal scores.

        The first rung hands out the places. At each later one, those who reach it share theirs out again.
        Trials without a curve are ordered among themselves.
        """
        places = self._places() if self._forecasts else {}
        if self._bare_results:
            places.update(zip(self._bare_results, ranks(np.array([*self._bare_results.values()])), strict=True))
        return dict(zip(places, map(NormalDist().inv_cdf, places.values()), strict=True))

    def _places(self) -> dict[int, float]:
        ids = np.array(list(self._forecasts))
        reached = np.array([len(each) for each in self._forecasts.values()])
        places = ranks(np.array([each[0] for each in self._forecasts.values()]))
        for rung in range(1, reached.max()):
            (here,) = np.nonzero(reached > rung)
            order = np.argsort([self._forecasts[each][rung] for each in ids[here].tolist()], kind='stable')
            places[here[order]] = np.sort(places[here])
        return dict(zip(ids.tolist(), places.tolist(), strict=True))


def _rank_correlation(left: np.ndarray, right: np.ndarray) -> float:
    """Spearman's, and 0 where one side is constant."""
    left = ranks(left) - 0.5
    right = ranks(right) - 0.5
    return float(left @ right) / (float(np.linalg.norm(left) * np.linalg.norm(right)) or 1.0)
