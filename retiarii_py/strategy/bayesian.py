"""Bayesian optimization over the choices."""

from __future__ import annotations

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import COST_FIELDS, OptimizeMode, Trial
from .base import Strategy
from .surrogate.encoding import UNUSED, Rows
from .surrogate.gaussian_process import GaussianProcess, log_cdf, log_improvement, one_thread
from .surrogate.observations import LIKELY, Observations, ranks

_ROWS = 300
_IN_FLIGHT = 64
_PARENTS = 8
_ELITE = 4
_POOL = 200
_NEGLIGIBLE = -6.0  # the logarithm of an expected improvement, in standard deviations of the results


class Bayesian(Strategy):
    """Models the metric with a Gaussian process, and tries the candidate with the largest expected improvement.

    Neither the metric's scale nor its outliers matter. With `minimize_cost`, an improvement is one over the best
    result that costs no more.

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        startup_trials: How many candidates are drawn at random before the model takes over.
        **options: Those of `Strategy`.
    """

    def __init__(self, optimize_mode: OptimizeMode | None = None, startup_trials: int = 10, **options: Any) -> None:
        super().__init__(optimize_mode=optimize_mode, **options)
        self.startup_trials = at_least(2, startup_trials=startup_trials)

    def reset(self) -> None:
        self._guide = Observations(self)
        self._model = GaussianProcess(self._guide.encoding)

    def tell(self, trial: Trial) -> None:
        self._guide.tell(trial)

    def ask(self) -> Sample | None:
        guide = self._guide
        results = len(guide.rows)
        if results < self.startup_trials // 2 or results + len(self.pending) < self.startup_trials:
            return guide.random_sample()
        scores = guide.scores()
        if scores.min() == scores.max():
            return guide.random_sample()
        with one_thread():
            sample = self._search(scores)
        return guide.random_sample() if sample is None else sample

    def _search(self, scores: np.ndarray) -> Sample | None:
        """Climb the acquisition from the best trials. Only each round's elite is walked, to make it real."""
        guide, encoding = self._guide, self._guide.encoding
        taken = guide.taken()
        rows, worth = self._fit(scores)
        version = encoding.version
        habits = rows[(rows != UNUSED).argmax(axis=0), np.arange(rows.shape[1])]  # each gene's most successful value
        parents = rows[:_PARENTS]
        pool = [encoding.mutants(rows, _POOL // 2, changes=1 + rows.shape[1] / 2)]
        best, best_worth = None, -np.inf
        slow_walks = bool(self.space.mutators)
        rounds = min(3 + len(encoding.genes) // 10, 6)  # more labels make a longer climb
        for round_ in range(rounds):
            pool += [encoding.mutants(parents, _POOL, changes=1.6), encoding.crossings(parents, _POOL // 4)]
            candidates = guide.unseen(np.vstack(pool), taken)
            if not len(candidates):
                break
            parents = candidates[np.argsort(-worth(candidates), kind='stable')[:_ELITE]]
            pool = [parents]
            if slow_walks and round_ < rounds - 1:
                continue
            wishes = np.where((parents == UNUSED) & (self.rng.random() < 0.7), habits, parents)
            samples = [each for each in map(encoding.decode, wishes[: 2 if slow_walks else None]) if guide.allows(each)]
            if encoding.version != version:  # a branch that the model knows nothing of is worth a trial
                return samples[-1] if samples else best
            if samples:
                parents = encoding.stack([encoding.encode(each) for each in samples])
                pool = [parents]
                worths = worth(parents)
                if worths.max() > best_worth:
                    best, best_worth = samples[int(worths.argmax())], worths.max()
        return best

    def _fit(self, scores: np.ndarray) -> tuple[Rows, Callable[[Rows], np.ndarray]]:
        """The modelled trials, most promising first, and the acquisition function."""
        guide, encoding, model = self._guide, self._guide.encoding, self._model
        costs = np.log1p(guide.costs)
        priced = not np.isnan(costs).all()
        ceiling = np.inf
        if priced:
            costs = np.nan_to_num(costs, nan=np.nanmax(costs))
            ceiling = costs.min() + np.ptp(costs) * self.rng.uniform(0, 1.2)  # each proposal works on one stretch
        order = np.lexsort((-scores, costs > ceiling))
        if len(order) > _ROWS:  # the best, the latest, which say where not to look again, and some of the rest
            rest = order[_ROWS // 2 :]
            latest = np.argsort(-rest)
            others = encoding.numbers.choice(latest[_ROWS // 3 :], _ROWS // 6, replace=False)
            order = np.concatenate([order[: _ROWS // 2], rest[np.union1d(latest[: _ROWS // 3], others)]])
        rows = encoding.stack([guide.rows[each] for each in order])
        model.fit(rows, _warp(scores[order]), len(scores))
        expected = guide.pending()[-_IN_FLIGHT:]
        if len(expected):
            model.expect(expected)
        means = model.predict(encoding.features(rows))[0]
        by_cost = np.argsort(costs[order])
        stairs = np.concatenate([[means.min()], np.maximum.accumulate(means[by_cost])])

        def worth(candidates: Rows) -> np.ndarray:
            features = encoding.features(candidates)
            chance = guide.admission.log_chance(features)
            chance += 10 * np.minimum(chance - LIKELY, 0)  # what lies beyond a limit always looks promising
            best = stairs[-1]
            if priced:
                cost, deviation = guide.admission.log_cost(COST_FIELDS.index(self.minimize_cost), features)
                best = stairs[np.searchsorted(costs[order][by_cost], cost + deviation / 2, side='right')]
                chance += log_cdf((ceiling - cost) / deviation)
            mean, spread = model.predict(features)
            # Where nothing promises to improve, the best of the rest is worth more than a wild guess.
            runner_up = _NEGLIGIBLE + np.minimum(mean - best, 0)
            return np.logaddexp(log_improvement(mean, spread, best), runner_up) + chance

        return rows, worth


def _warp(scores: np.ndarray) -> np.ndarray:
    """Scores as the model sees them: half their rank, and half the logarithm of their gap to the best.

    Both keep a diverged trial from flattening the rest, and the gap keeps what ranks lose: how far ahead a result is.
    """
    gaps = scores.max() - scores
    if not gaps.any():
        return gaps
    by_gap = -np.log(gaps + 0.3 * (np.median(gaps) or gaps.mean()))
    by_rank = np.array([NormalDist().inv_cdf(each) for each in ranks(scores).tolist()])
    return (by_gap / by_gap.std() + by_rank / by_rank.std()) / 2
