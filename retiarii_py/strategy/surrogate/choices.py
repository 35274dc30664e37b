"""What a candidate's choices say of its learning curve, before it has one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...space.decision import Sample
from ...trial import Trial
from .encoding import Rows
from .gaussian_process import GaussianProcess, one_thread
from .learning_curves import LearningCurves
from .observations import LIKELY, Observations, warp

_MAX_MODELLED = 120  # trials
_REFIT_GROWTH = 1.05
_ALSO_RAN = 0.7  # the standing below which all count the same, or the model would seek the best of the flat curves
_MUTANT_SHARE = 0.15  # of the pools
_POOL = 20  # a new candidate is the best of only so many, so that they stay varied
_PARENTS = 8

_END_POOL = 200
_END_PARENTS = 2
_END_OPTIMISM = 2.0  # standard deviations. Few trials have an end, and slower starters lie beyond all of them


class ChoicesModel:
    """Predicts from a candidate's choices how it will stand among all curves, or how it will end."""

    def __init__(self, observations: Observations, curves: LearningCurves) -> None:
        self._observations = observations
        self._encoding = observations.encoding
        self._curves = curves
        self._standings = GaussianProcess(self._encoding)
        self._ends = GaussianProcess(self._encoding)
        self._rows: dict[int, Rows] = {}
        self._fitted_count = 0
        self._fitted_version = -1

    def add(self, trial: Trial) -> None:
        """Note the choices of a trial that the curves know."""
        if trial.id not in self._rows:
            self._rows[trial.id] = self._encoding.encode(trial.sample)

    def expected(self, trial_id: int) -> float:
        """The standing that the trial's choices predict."""
        return float(self._expected_standings(self._rows_of([trial_id]))[0])

    def propose(self) -> Sample | None:
        """Of a few candidates, which are random or else mutants of the best trials, the one that should stand best."""
        self._fit_standings()
        rng = self._encoding.numpy_rng
        if rng.random() < _MUTANT_SHARE:
            pool = self._encoding.mutants(self._parents, _POOL, changes=1 + len(self._encoding.genes) / 4)
        else:
            columns = [rng.choice(len(gene.values), _POOL, p=gene.shares()) for gene in self._encoding.genes]
            pool = np.array(columns, dtype=np.int64).reshape(-1, _POOL).T
        return self._best_allowed(pool, self._expected_standings(pool))

    def propose_by_ends(self, unfinished: Sequence[Sample]) -> Sample | None:
        """The candidate that could end best, going by whole curves alone. It keeps away from those `unfinished`."""
        encoding = self._encoding
        ends = self._curves.ends
        best_first = sorted(ends, key=ends.__getitem__, reverse=True)[:_MAX_MODELLED]
        awaited = encoding.stack([encoding.encode(sample) for sample in unfinished])
        rows = self._rows_of(best_first)
        mutants = encoding.mutants(rows[:_END_PARENTS], _END_POOL, changes=2)
        pool = self._observations.unseen(mutants, self._observations.taken())
        with one_thread():
            self._ends.fit(rows, warp(np.array([ends[each] for each in best_first])), len(ends))
            self._ends.expect(awaited)
            means, deviations = self._ends.predict(encoding.features(pool))
        return self._best_allowed(pool, means + _END_OPTIMISM * deviations)

    def _best_allowed(self, pool: Rows, values: np.ndarray) -> Sample | None:
        is_likely = self._observations.log_chance(pool) >= LIKELY
        best_first = pool[is_likely][np.argsort(-values[is_likely], kind='stable')]
        return next(filter(self._observations.allows, map(self._encoding.decode, best_first[:3])), None)

    def _rows_of(self, trial_ids: list[int]) -> Rows:
        return self._encoding.stack([self._rows[each] for each in trial_ids])

    def _expected_standings(self, rows: Rows) -> np.ndarray:
        self._fit_standings()
        with one_thread():
            return self._standings.mean(self._encoding.features(rows))

    def _fit_standings(self) -> None:
        if self._fitted_version == self._encoding.version and len(self._rows) <= self._fitted_count * _REFIT_GROWTH:
            return
        self._fitted_version = self._encoding.version
        self._fitted_count = len(self._rows)
        standings = self._curves.standings()
        best_first = sorted(standings, key=standings.__getitem__, reverse=True)
        best, rest = best_first[: _MAX_MODELLED // 3], best_first[_MAX_MODELLED // 3 :]
        modelled = best + self._encoding.rng.sample(rest, min(len(rest), _MAX_MODELLED - len(best)))
        rows = self._rows_of(modelled)
        self._parents = rows[:_PARENTS]
        with one_thread():
            self._standings.fit(rows, np.maximum([standings[each] for each in modelled], _ALSO_RAN), len(self._rows))
