"""Learns which candidates get trained, from the costs and the fates of the trials so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...trial import COST_FIELDS, Trial, was_interrupted
from .encoding import Encoding, Rows
from .gaussian_process import GaussianProcess, log_cdf

_ROWS = 160  # trials that one Gaussian process is conditioned on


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
        """One for each cost field, and the classifier under `None`."""
        self._fitted: set[int | None] = set()
        """The models that have seen every trial."""
        self._updated_for = (0, 0)
        """The number of trials and the version of the encoding at the last update."""
        self.refusals = 0
        """How many trials were rejected or failed."""

    def tell(self, row: Rows, trial: Trial) -> None:
        """Record a trial. One that a crash of the run cut short says nothing about its candidate."""
        if was_interrupted(trial):
            return
        self._rows.append(row)
        self._costs.append(_log_costs(trial))
        self._statuses.append(trial.status)
        if trial.status in ('rejected', 'failed'):
            self.refusals += 1

    def log_chance(self, features: np.ndarray) -> np.ndarray:
        """The logarithm of the chance, for each of `encoding.features(rows)`."""
        chance = np.zeros(len(features))
        if not self.refusals:
            return chance
        self._update()
        for field, side, edge in self._bounds:
            mean, deviation = self.log_cost(field, features)
            chance += log_cdf((edge - side * mean) / deviation)
        if self._unexplained.any() and self._trained.any():
            model = self._classifier()
            mean, deviation = model.predict(features)
            # Relative to the best odds, so that failures that strike at random hold nothing back.
            chance += np.minimum(log_cdf(mean / np.hypot(deviation, model.noise)) - self._best_odds, 0)
        return chance

    def log_cost(self, field: int, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the logarithm of a cost. At least one trial must have had a cost."""
        self._update()
        model = self._models.setdefault(field, GaussianProcess(self.encoding))
        if field not in self._fitted:
            self._fitted.add(field)
            known = np.flatnonzero(~np.isnan(self._table[:, field]))
            chosen = self._thinned(known, field)
            model.fit(self._stack(chosen), self._table[chosen, field], len(known))
        mean, deviation = model.predict(features)
        return mean, np.hypot(deviation, model.noise)

    def _thinned(self, known: np.ndarray, field: int) -> np.ndarray:
        """Of too many trials with a cost: those nearest to a bound on `field`, and the latest."""
        if len(known) <= _ROWS:
            return known
        edges = [bound.side * bound.edge for bound in self._bounds if bound.field == field]
        gaps = np.abs(self._table[known, field, None] - edges).min(axis=1, initial=np.inf)
        nearest = known[np.argsort(gaps, kind='stable')[: _ROWS // 2]]
        return np.union1d(nearest, known[-_ROWS // 2 :])

    def _classifier(self) -> GaussianProcess:
        """A model that is positive for what was trained, and negative for the refusals that no bound explains."""
        model = self._models.setdefault(None, GaussianProcess(self.encoding))
        if None not in self._fitted:
            self._fitted.add(None)
            trained = np.flatnonzero(self._trained)
            refused = np.flatnonzero(self._unexplained)
            chosen = np.concatenate([trained[-max(_ROWS // 2, _ROWS - len(refused)) :], refused[::-1]])[:_ROWS]
            model.fit(self._stack(chosen), np.where(self._trained[chosen], 1.0, -1.0), len(trained) + len(refused))
            mean, deviation = model.predict(self.encoding.features(self._stack(trained[-_ROWS // 2 :])))
            self._best_odds = np.median(log_cdf(mean / np.hypot(deviation, model.noise)))
        return model

    def _stack(self, chosen: np.ndarray) -> Rows:
        return self.encoding.stack([self._rows[each] for each in chosen])

    def _update(self) -> None:
        """Find the bounds again, if trials or genes have been added."""
        state = len(self._rows), self.encoding.version
        if state == self._updated_for:
            return
        self._updated_for = state
        self._fitted.clear()
        self._table = np.array(self._costs)
        statuses = np.array(self._statuses)
        has_cost = ~np.isnan(self._table[:, 0])
        rejected = statuses == 'rejected'
        self._bounds, explained = self._explain(self._table[has_cost & ~rejected], self._table[has_cost & rejected])
        self._trained = ~rejected & (statuses != 'failed')
        self._unexplained = ~self._trained
        self._unexplained[np.flatnonzero(has_cost & rejected)[explained]] = False

    def _explain(self, passed: np.ndarray, rejected: np.ndarray) -> tuple[list[Bound], np.ndarray]:
        """Bounds that hold every cost that `passed`, and which of the `rejected` lie beyond them."""
        bounds = []
        explained = np.zeros(len(rejected), dtype=bool)
        for field, limit in self._limits.items():
            edge = passed[:, field].max(initial=limit)
            over = rejected[:, field] > edge
            if over.any():
                bounds.append(Bound(field, 1, (edge + rejected[over, field].min()) / 2))
                explained |= over
        if len(passed):
            while bound := _next_bound(passed, rejected[~explained]):
                bounds.append(bound)
                explained |= _outside(passed, rejected, bound.field, bound.side)
        elif not explained.all():
            bounds += self._guess(rejected[~explained])
        return bounds, explained

    def _guess(self, rejected: np.ndarray) -> list[Bound]:
        """Where a predicate that has passed nothing may yet: most likely below all it refused, or else above."""
        rng = self.encoding.numpy_rng
        side = rng.choice((1, -1, 0), p=(0.45, 0.15, 0.4))
        varied = np.flatnonzero(np.ptp(rejected, axis=0))
        if not side or not len(varied):
            return []
        field = int(rng.choice(varied))
        return [Bound(field, side, (side * rejected[:, field]).min())]


def _log_costs(trial: Trial) -> np.ndarray:
    """The logarithm of each of `COST_FIELDS`, or NaNs for a trial without a cost."""
    if trial.cost is None:
        return np.full(len(COST_FIELDS), np.nan)
    cost = {name: float(getattr(trial.cost, name)) for name in COST_FIELDS}
    if plan := trial.checkpoint_plan:  # only the cost without a plan is smooth in the choices
        cost['peak_allocated'] *= plan['unplanned_peak_reserved'] / cost['peak_reserved']
        cost['peak_reserved'] = plan['unplanned_peak_reserved']
    return np.log1p(list(cost.values()))


def _outside(passed: np.ndarray, rejected: np.ndarray, field: int, side: int) -> np.ndarray:
    """Which of the `rejected` lie further to that side than all that `passed`."""
    return side * rejected[:, field] > (side * passed[:, field]).max()


def _next_bound(passed: np.ndarray, rejected: np.ndarray) -> Bound | None:
    """The bound that accounts for most of the `rejected`, if that is at least a third of them."""
    sides = [(field, side) for side in (1, -1) for field in range(len(COST_FIELDS))]
    field, side = max(sides, key=lambda each: _outside(passed, rejected, *each).sum())
    outside = _outside(passed, rejected, field, side)
    if outside.sum() < max(1, len(rejected) / 3):
        return None
    last_passed = (side * passed[:, field]).max()
    first_rejected = (side * rejected[outside, field]).min()
    return Bound(field, side, last_passed + (first_rejected - last_passed) * 0.75)
