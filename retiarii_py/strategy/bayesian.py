"""Bayesian optimization over the choices."""

from __future__ import annotations

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial
from .base import Strategy
from .surrogate.encoding import UNUSED, Rows
from .surrogate.gaussian_process import GaussianProcess, log_cdf, log_improvement, one_thread
from .surrogate.observations import LIKELY, Observations, ranks

_MAX_MODELLED = 300  # results that the Gaussian process is conditioned on
_MAX_PENDING = 64  # trials in flight that it takes into account
_PARENTS = 8  # the best results, from which the search for a candidate starts
_ELITE = 4  # candidates that go on from one round of that search to the next
_POOL = 200  # mutants in a round
_NEGLIGIBLE = -6.0  # the logarithm of an expected improvement, in standard deviations of the results


class Bayesian(Strategy):
    """Models the metric with a Gaussian process, and tries the candidate with the largest expected improvement.

    Neither the metric's scale nor its outliers matter. With several objectives, an improvement is one in the first,
    over the best result that is no worse in the others.

    Args:
        optimize_mode: Whether a larger or a smaller metric is better.
        startup_trials: How many candidates are drawn at random before the model takes over.
        **options: Those of `Strategy`.
    """

    def __init__(self, optimize_mode: OptimizeMode | None = None, startup_trials: int = 10, **options: Any) -> None:
        super().__init__(optimize_mode=optimize_mode, **options)
        self.startup_trials = at_least(2, startup_trials=startup_trials)

    def reset(self) -> None:
        self._observations = Observations(self)
        self._model = GaussianProcess(self._observations.encoding)

    def tell(self, trial: Trial) -> None:
        self._observations.tell(trial)

    def ask(self) -> Sample | None:
        observations = self._observations
        results = len(observations.rows)
        if results < self.startup_trials // 2 or results + len(self.pending) < self.startup_trials:
            return observations.random_sample()
        scores = observations.scores()
        if scores.min() == scores.max():
            return observations.random_sample()
        with one_thread():
            taken = observations.taken()
            rows, acquisition = self._fit(scores)
            sample = self._maximize(acquisition, rows, taken)
        return observations.random_sample() if sample is None else sample

    def _fit(self, scores: np.ndarray) -> tuple[Rows, _Acquisition]:
        """Fit the model. Returns the modelled results, most promising first, and the acquisition function."""
        observations = self._observations
        trade_off = self._trade_off()
        modelled = self._thinned(np.lexsort((-scores, (trade_off.losses > trade_off.ceilings).any(axis=1))))
        rows = observations.encoding.stack([observations.rows[index] for index in modelled])
        self._model.fit(rows, _warp(scores[modelled]), len(scores))
        pending = observations.pending()[-_MAX_PENDING:]
        if len(pending):
            self._model.expect(pending)
        trade_off = trade_off._replace(losses=trade_off.losses[modelled])
        return rows, _Acquisition(self._model, observations, rows, trade_off)

    def _trade_off(self) -> _TradeOff:
        """Each proposal works on one stretch of the Pareto front: that below a random value of one objective."""
        observations = self._observations
        names, losses = observations.losses()
        ceilings = np.full(len(names), np.inf)
        for column, name in enumerate(names):
            turn = -observations.sign(name)
            losses[:, column] = turn * observations.feasibility.scaled(name, turn * losses[:, column])
        if names:
            column = self.rng.randrange(len(names)) if len(names) > 1 else 0
            ceilings[column] = losses[:, column].min() + np.ptp(losses[:, column]) * self.rng.uniform(0, 1.2)
        return _TradeOff(names, losses, ceilings)

    def _thinned(self, best_first: np.ndarray) -> np.ndarray:
        """Of too many results: the best, the latest, which say where not to look again, and some of the rest."""
        if len(best_first) <= _MAX_MODELLED:
            return best_first
        best, rest = np.split(best_first, [_MAX_MODELLED // 2])
        latest, earlier = np.split(np.argsort(-rest), [_MAX_MODELLED // 3])
        some = self._observations.encoding.numpy_rng.choice(earlier, _MAX_MODELLED // 6, replace=False)
        return np.concatenate([best, rest[np.union1d(latest, some)]])

    def _maximize(self, acquisition: _Acquisition, rows: Rows, taken: set[int]) -> Sample | None:
        """Climb the acquisition from the best of `rows`. Only each round's elite is walked, to make it real."""
        encoding = self._observations.encoding
        version = encoding.version
        first_use = (rows != UNUSED).argmax(axis=0)
        best_codes = rows[first_use, np.arange(rows.shape[1])]  # each gene as in the best result that uses it
        parents = rows[:_PARENTS]
        pool = [encoding.mutants(rows, _POOL // 2, changes=1 + rows.shape[1] / 2)]
        best = None
        best_value = -np.inf
        slow_walks = bool(self.space.mutators)  # each builds a network
        rounds = min(3 + len(encoding.genes) // 10, 6)  # more labels make a longer climb
        for round_number in range(1, rounds + 1):
            pool += [encoding.mutants(parents, _POOL, changes=1.6), encoding.crossovers(parents, _POOL // 4)]
            candidates = self._observations.unseen(np.vstack(pool), taken)
            if not len(candidates):
                break
            parents = candidates[np.argsort(-acquisition(candidates), kind='stable')[:_ELITE]]
            pool = [parents]
            if slow_walks and round_number < rounds:
                continue
            samples = self._decode(parents[:2] if slow_walks else parents, best_codes)
            if encoding.version != version:  # a branch that the model knows nothing of is worth a trial
                return samples[-1] if samples else best
            if not samples:
                continue
            parents = encoding.stack([encoding.encode(sample) for sample in samples])
            pool = [parents]
            values = acquisition(parents)
            if values.max() > best_value:
                best = samples[int(values.argmax())]
                best_value = values.max()
        return best

    def _decode(self, rows: Rows, best_codes: Rows) -> list[Sample]:
        """The new candidates among `rows`. A gene that comes into use mostly takes its best value, not a random one."""
        if self.rng.random() < 0.7:
            rows = np.where(rows == UNUSED, best_codes, rows)
        samples = map(self._observations.encoding.decode, rows)
        return [sample for sample in samples if self._observations.allows(sample)]


class _TradeOff(NamedTuple):
    """The objectives after the first, on the scales on which they are modelled. Smaller is better."""

    names: list[str]
    losses: np.ndarray
    """A row for each result."""
    ceilings: np.ndarray
    """What the next candidate should stay below."""


class _Acquisition:
    """The logarithm of a candidate's expected improvement, weighed by its chance of being trained.

    Args:
        model: Fitted to `rows`.
        observations: Knows the chances and the costs.
        rows: The results to improve on.
        trade_off: Their other objectives.
    """

    def __init__(self, model: GaussianProcess, observations: Observations, rows: Rows, trade_off: _TradeOff) -> None:
        self._model = model
        self._observations = observations
        self._trade_off = trade_off
        self._means, _ = model.predict(observations.encoding.features(rows))

    def __call__(self, candidates: Rows) -> np.ndarray:
        feasibility = self._observations.feasibility
        features = self._observations.encoding.features(candidates)
        log_chance = feasibility.log_chance(features)
        log_chance += 10 * np.minimum(log_chance - LIKELY, 0)  # what lies beyond a limit always looks promising
        is_rival = np.ones((len(candidates), len(self._means)), dtype=bool)  # no worse in the other objectives
        for column, name in enumerate(self._trade_off.names):
            value, spread = feasibility.predict(name, features)
            loss = -self._observations.sign(name) * value
            is_rival &= self._trade_off.losses[:, column] <= (loss + spread / 2)[:, None]
            log_chance += log_cdf((self._trade_off.ceilings[column] - loss) / spread)
        incumbent = np.where(is_rival, self._means, self._means.min()).max(axis=1)
        mean, deviation = self._model.predict(features)
        # Where nothing promises to improve, the best of the rest is worth more than a wild guess.
        runner_up = _NEGLIGIBLE + np.minimum(mean - incumbent, 0)
        return np.logaddexp(log_improvement(mean, deviation, incumbent), runner_up) + log_chance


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
