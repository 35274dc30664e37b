"""Learns which candidates get trained, from the costs, the measures and the fates of the trials so far."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...trial import COST_FIELDS, Trial, values_of
from .encoding import Encoding, Rows
from .gaussian_process import GaussianProcess, log_cdf

_ROWS = 160  # trials that one Gaussian process is conditioned on


class Bound(NamedTuple):
    """Candidates pass while `side` times the scaled value in the column `field` is below `edge`."""

    field: int
    side: int
    edge: float


class _Record(NamedTuple):
    """A trial, with a value for each column."""

    row: Rows
    values: list[float]
    status: str


class Feasibility:
    """The chance that a candidate is neither rejected nor fails.

    A cost or a measure is a smooth function of the choices, and a rejected trial shows it as exactly as any other. So
    rejections are explained, where they can be, by bounds on those: the run's limits, and the bounds on costs that a
    user's predicate seems to draw. A classifier takes what is left: failures, invalid candidates and a `model_filter`.

    Args:
        encoding: That of the rows.
        upper, lower: The run's limits, by name.
        objectives: Further names for `predict`.
    """

    def __init__(
        self, encoding: Encoding, upper: Mapping[str, float], lower: Mapping[str, float], objectives: Iterable[str]
    ) -> None:
        self.encoding = encoding
        self._names = list(dict.fromkeys([*COST_FIELDS, *upper, *lower, *objectives]))
        """The columns of the table."""
        self._limits = [(name, 1, limit) for name, limit in upper.items()]
        self._limits += [(name, -1, limit) for name, limit in lower.items()]
        self._linear = {name for name, _, limit in self._limits if limit <= 0}
        """The names that have met a value which has no logarithm."""
        self._records: dict[int, _Record] = {}
        """By the trial's id."""
        self._models: dict[int | None, GaussianProcess] = {}
        """One for each column, and the classifier under `None`."""
        self._fitted: set[int | None] = set()
        """The models that have seen every trial."""
        self._updated_for: int | None = None
        """The version of the encoding at the last update, unless a trial has come since."""
        self.refusals = 0
        """How many trials were rejected or failed."""

    def tell(self, row: Rows, trial: Trial) -> None:
        """Record a trial, or how one that was recorded as it ran has ended."""
        values = _smooth_values(trial)
        self._linear.update(name for name, value in values.items() if value <= 0)
        self._records[trial.id] = _Record(row, [values.get(name, np.nan) for name in self._names], trial.status)
        self._updated_for = None
        if trial.status in ('rejected', 'failed'):
            self.refusals += 1

    def log_chance(self, features: np.ndarray) -> np.ndarray:
        """The logarithm of the chance, for each of `encoding.features(rows)`."""
        chance = np.zeros(len(features))
        if not self.refusals:
            return chance
        self._update()
        for field, side, edge in self._bounds:
            mean, deviation = self.predict(self._names[field], features)
            chance += log_cdf((edge - side * mean) / deviation)
        if self._unexplained.any() and self._trained.any():
            model = self._classifier()
            mean, deviation = model.predict(features)
            # Relative to the best odds, so that failures that strike at random hold nothing back.
            chance += np.minimum(log_cdf(mean / np.hypot(deviation, model.noise)) - self._best_odds, 0)
        return chance

    def scaled(self, name: str, values: np.ndarray) -> np.ndarray:
        """Values of `name` as they are modelled: by their logarithm, as long as all have been positive."""
        if name in COST_FIELDS:
            return np.log1p(np.maximum(values, 0))
        return values if name in self._linear else np.log(values)

    def predict(self, name: str, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the `scaled` value of `name`, which at least one trial must have had."""
        self._update()
        field = self._names.index(name)
        model = self._models.setdefault(field, GaussianProcess(self.encoding))
        if field not in self._fitted:
            self._fitted.add(field)
            known = np.flatnonzero(~np.isnan(self._table[:, field]))
            chosen = self._thinned(known, field)
            model.fit(self._stack(chosen), self._table[chosen, field], len(known))
        mean, deviation = model.predict(features)
        return mean, np.hypot(deviation, model.noise)

    def _thinned(self, known: np.ndarray, field: int) -> np.ndarray:
        """Of too many trials with a value: those nearest to a bound on `field`, and the latest."""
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
        if self._updated_for == self.encoding.version:
            return
        self._updated_for = self.encoding.version
        self._fitted.clear()
        records = self._records.values()
        self._rows = [record.row for record in records]
        columns = zip(self._names, np.array([record.values for record in records], dtype=float).T, strict=True)
        self._table = np.column_stack([self.scaled(name, column) for name, column in columns])
        statuses = np.array([record.status for record in records])
        rejected = statuses == 'rejected'
        self._bounds, explained = self._explain(self._table[~rejected], self._table[rejected])
        self._trained = ~rejected & (statuses != 'failed')
        self._unexplained = ~self._trained
        self._unexplained[np.flatnonzero(rejected)[explained]] = False

    def _explain(self, passed: np.ndarray, rejected: np.ndarray) -> tuple[list[Bound], np.ndarray]:
        """Bounds that hold every value that `passed`, and which of the `rejected` lie beyond them. NaN is unknown."""
        bounds = []
        explained = np.zeros(len(rejected), dtype=bool)
        for name, side, limit in self._limits:
            field = self._names.index(name)
            edge = np.nanmax(np.append(side * passed[:, field], side * self.scaled(name, np.array(float(limit)))))
            beyond = side * rejected[:, field] > edge
            if beyond.any():
                bounds.append(Bound(field, side, (edge + (side * rejected[beyond, field]).min()) / 2))
                explained |= beyond
        # A predicate sees only the costs.
        passed = passed[~np.isnan(passed[:, 0])]
        has_cost = ~np.isnan(rejected[:, 0])
        if len(passed):
            while bound := _next_bound(passed, rejected[has_cost & ~explained]):
                bounds.append(bound)
                explained |= _outside(passed, rejected, bound.field, bound.side)
        elif (has_cost & ~explained).any():
            bounds += self._guess(rejected[has_cost & ~explained, : len(COST_FIELDS)])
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


def _smooth_values(trial: Trial) -> dict[str, float]:
    """`values_of(trial)`, with the memory that it would need without a plan: only that is smooth in the choices."""
    values = values_of(trial)
    if trial.cost and (plan := trial.checkpoint_plan):
        values['peak_allocated'] *= plan['unplanned_peak_reserved'] / values['peak_reserved']
        values['peak_reserved'] = plan['unplanned_peak_reserved']
    return values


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
