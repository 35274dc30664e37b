"""Learns which candidates get trained, from the costs and the fates of the trials so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...trial import COST_FIELDS, Trial
from .encoding import Encoding, Rows
from .gaussian_process import GaussianProcess, log_cdf

_ROWS = 160


class Bound(NamedTuple):
    """Candidates pass while `side` times the logarithm of a cost field is below `edge`."""

    field: int
    side: int
    edge: float


class Feasibility:
    """The chance that a candidate is neither rejected nor fails.

    A cost is a smooth function of the choices, and a rejected trial shows it as exactly as any other. So rejections
    are explained, where they can be, by bounds on costs: the run's limits, and those that a user's predicate seems to
    draw. A classifier takes what is left: failures, invalid candidates and a `model_filter`.
    """

    def __init__(self, encoding: Encoding, limits: Mapping[str, int]) -> None:
        self.encoding = encoding
        self._limits = {COST_FIELDS.index(name): np.log1p(float(limit)) for name, limit in limits.items()}
        self._rows: list[Rows] = []
        self._costs: list[np.ndarray] = []
        self._statuses: list[str] = []
        self._models: dict[int | None, GaussianProcess] = {}
        self._current: set[int | None] = set()
        self._state = (0, 0)
        self.refusals = 0

    def tell(self, row: Rows, trial: Trial) -> None:
        """Record a trial. One that a crash of the run cut short says nothing about its candidate."""
        if trial.details.get('interrupted'):
            return
        self._rows.append(row)
        cost = {name: float(getattr(trial.cost, name, np.nan)) for name in COST_FIELDS}
        if plan := trial.details.get('checkpoint_plan'):  # only the cost without a plan is smooth in the choices
            cost['peak_allocated'] *= plan['unplanned_peak_reserved'] / cost['peak_reserved']
            cost['peak_reserved'] = plan['unplanned_peak_reserved']
        self._costs.append(np.log1p(list(cost.values())))
        self._statuses.append(trial.status)
        self.refusals += trial.status in ('rejected', 'failed')

    def log_chance(self, features: np.ndarray) -> np.ndarray:
        """The logarithm of the chance, for each of `encoding.features(rows)`."""
        chance = np.zeros(len(features))
        if not self.refusals:
            return chance
        self._update()
        for field, side, edge in self._bounds:
            mean, deviation = self.log_cost(field, features)
            chance += log_cdf((edge - side * mean) / deviation)
        if self._lost.any() and self._trained.any():
            model = self._classifier()
            mean, deviation = model.predict(features)
            # Relative to the best odds, so that failures that strike at random hold nothing back.
            chance += np.minimum(log_cdf(mean / np.hypot(deviation, model.noise)) - self._best_odds, 0)
        return chance

    def log_cost(self, field: int, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the logarithm of a cost. At least one trial must have had a cost."""
        self._update()
        model = self._models.setdefault(field, GaussianProcess(self.encoding))
        if field not in self._current:
            self._current.add(field)
            known = chosen = np.flatnonzero(~np.isnan(self._table[:, field]))
            if len(known) > _ROWS:
                edges = [side * edge for each, side, edge in self._bounds if each == field]
                gaps = np.abs(self._table[known, field, None] - edges).min(axis=1, initial=np.inf)
                chosen = np.union1d(known[np.argsort(gaps, kind='stable')[: _ROWS // 2]], known[-_ROWS // 2 :])
            model.fit(self._stack(chosen), self._table[chosen, field], len(known))
        mean, deviation = model.predict(features)
        return mean, np.hypot(deviation, model.noise)

    def _classifier(self) -> GaussianProcess:
        model = self._models.setdefault(None, GaussianProcess(self.encoding))
        if None not in self._current:
            self._current.add(None)
            trained, lost = np.flatnonzero(self._trained), np.flatnonzero(self._lost)
            chosen = np.concatenate([trained[-max(_ROWS // 2, _ROWS - len(lost)) :], lost[::-1]])[:_ROWS]
            model.fit(self._stack(chosen), np.where(self._trained[chosen], 1.0, -1.0), len(trained) + len(lost))
            mean, deviation = model.predict(self.encoding.features(self._stack(trained[-_ROWS // 2 :])))
            self._best_odds = np.median(log_cdf(mean / np.hypot(deviation, model.noise)))
        return model

    def _stack(self, chosen: np.ndarray) -> Rows:
        return self.encoding.stack([self._rows[each] for each in chosen])

    def _update(self) -> None:
        state = len(self._rows), self.encoding.version
        if state == self._state:
            return
        self._state = state
        self._current.clear()
        self._table, statuses = np.array(self._costs), np.array(self._statuses)
        priced, rejected, failed = ~np.isnan(self._table[:, 0]), statuses == 'rejected', statuses == 'failed'
        self._bounds, beyond = self._explain(self._table[priced & ~rejected], self._table[priced & rejected])
        self._trained, self._lost = ~rejected & ~failed, rejected | failed
        self._lost[np.flatnonzero(priced & rejected)[beyond]] = False

    def _explain(self, passed: np.ndarray, rejected: np.ndarray) -> tuple[list[Bound], np.ndarray]:
        """Bounds that hold every cost that `passed`, and which of the `rejected` lie beyond them."""
        bounds, beyond = [], np.zeros(len(rejected), dtype=bool)
        for field, limit in self._limits.items():
            edge = passed[:, field].max(initial=limit)
            if (over := rejected[:, field] > edge).any():
                bounds.append(Bound(field, 1, (edge + rejected[over, field].min()) / 2))
                beyond |= over
        if not len(passed):
            if not beyond.all() and (guess := self._guess(rejected[~beyond])):
                bounds += guess
            return bounds, beyond
        sides = [(field, side) for side in (1, -1) for field in range(len(COST_FIELDS))]
        while True:  # each time, the bound that accounts for most of the remaining rejections
            outside = [(side * rejected[:, field] > (side * passed[:, field]).max()) & ~beyond for field, side in sides]
            best = int(np.argmax([each.sum() for each in outside]))
            if outside[best].sum() < max(1, (~beyond).sum() / 3):
                return bounds, beyond
            field, side = sides[best]
            inner, outer = (side * passed[:, field]).max(), (side * rejected[outside[best], field]).min()
            bounds.append(Bound(field, side, inner + (outer - inner) * 0.75))
            beyond |= outside[best]

    def _guess(self, rejected: np.ndarray) -> list[Bound]:
        """Where a predicate that has passed nothing may yet: most likely below all it refused, or else above."""
        numbers = self.encoding.numbers
        side = numbers.choice((1, -1, 0), p=(0.45, 0.15, 0.4))
        varied = np.flatnonzero(np.ptp(rejected, axis=0))
        if not side or not len(varied):
            return []
        field = int(numbers.choice(varied))
        return [Bound(field, side, (side * rejected[:, field]).min())]
