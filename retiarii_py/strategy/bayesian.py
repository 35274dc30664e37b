"""Bayesian optimization over the choices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import OptimizeMode, Trial
from .base import Strategy
from .surrogate.encoding import UNUSED, Rows
from .surrogate.escapes import is_far, swaps
from .surrogate.gaussian_process import GaussianProcess, log_cdf, log_improvement, one_thread
from .surrogate.observations import LIKELY, Observations, warp
from .surrogate.smooth import SmoothProcess, gentle_warp
from .surrogate.transfer import TransferProcess

_MAX_MODELLED = 300  # results that the Gaussian process is conditioned on
_MAX_PENDING = 64  # trials in flight that it takes into account
_PARENTS = 8  # the best results, from which the search for a candidate starts
_ELITE = 4  # candidates that go on from one round of that search to the next
_POOL = 200  # mutants in a round
_GUIDED_STARTUP = 3  # trials before the model takes over, if other runs guide it
_STRIDE_PENALTY = 11.0  # in a guided search: off the logarithm of the promise of a candidate that changes every label
_REACH = (-0.15, 1.2)  # of a bound on an objective, across its results: the front can grow at both ends
_SETTLED = 50  # results, before which a search does not count as stalled
_PATIENCE = 12  # results without a new best, after which it does
_MARGIN = 0.3  # with ranges: the least improvement that counts, in standard deviations of the results
_FINE_MARGINS = (0.2, 0.02, 0.002)  # the same, in turn, for a smooth metric, in gently warped results
_NEGLIGIBLE = -6.0  # the logarithm of an expected improvement, in standard deviations of the results


class Bayesian(Strategy):
    """Models the metric with a Gaussian process, and tries the candidate with the largest expected improvement.

    Neither the metric's scale nor its outliers matter. With several objectives, each proposal draws a bound on
    one of the later ones, and tries to improve the first within it.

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
        self._model = TransferProcess(self._observations.encoding, self._observations.sources)
        self._smooth_model = SmoothProcess(self._observations.encoding)
        self._far_model = GaussianProcess(self._observations.encoding)
        """Of the results that are far from the best."""
        self._inherited: int | None = None
        """How many results there were before its first proposal. They do not show that its own search has stalled."""

    def tell(self, trial: Trial) -> None:
        self._observations.tell(trial)

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        self._observations.steer(results)

    def ask(self) -> Sample | None:
        observations = self._observations
        if self._inherited is None:
            self._inherited = len(observations.rows)
        if suggested := observations.suggested(_GUIDED_STARTUP):
            return suggested
        with one_thread():
            sample = None if self._is_starting() else self._escape() or self._refine() or self._improve()
        return observations.random_sample() if sample is None else sample

    def _is_starting(self) -> bool:
        """Whether there is too little to fit the model to."""
        scores = self._observations.scores()
        startup = min(self.startup_trials, _GUIDED_STARTUP) if self._model.guides() else self.startup_trials
        if len(scores) < startup // 2 or len(scores) + len(self.pending) < startup:
            return True
        return bool(scores.min() == scores.max())

    def _refine(self) -> Sample | None:
        """Close in on an optimum, if the metric has proved smooth along the space's ranges."""
        observations = self._observations
        if not observations.encoding.has_ranges() or self._model.guides() or observations.losses()[0]:
            return None
        margin = _FINE_MARGINS[(len(observations.rows) + len(self.pending)) % len(_FINE_MARGINS)]
        rows, acquisition = self._fit(self._smooth_model, warp=gentle_warp, margin=margin)
        return self._maximize(acquisition, rows, observations.taken()) if self._smooth_model.is_trusted else None

    def _improve(self) -> Sample | None:
        observations = self._observations
        rows, acquisition = self._fit(self._model)
        if not self._model.follows_guides() or observations.losses()[0]:
            return self._maximize(acquisition, rows, observations.taken())

        def in_small_steps(candidates: Rows) -> np.ndarray:
            """Other runs have led to a good region, where few results say little about several changes at once."""
            strides = observations.encoding.differences(candidates, rows[0])[:, rows[0] != UNUSED].mean(axis=1)
            return acquisition(candidates) - _STRIDE_PENALTY * strides

        return self._maximize(in_small_steps, rows, observations.taken())

    def _escape(self) -> Sample | None:
        """In a search that has stalled, most proposals look for another optimum, in one of two ways."""
        observations = self._observations
        scores = observations.scores()
        since_best = len(scores) - max(int(scores.argmax()), self._inherited or 0)
        if len(scores) < _SETTLED or since_best < max(_PATIENCE, len(observations.encoding.genes)):
            return None
        if observations.losses()[0]:  # a front can grow while the best result stays
            return None
        turn = (since_best + len(self.pending)) % 5
        if turn == 0:
            return None
        return self._swap() if turn % 2 else self._leave(observations.rows[scores.argmax()])

    def _swap(self) -> Sample | None:
        """The most promising rearrangement of one of the best results."""
        observations = self._observations
        if not observations.encoding.families():
            return None
        rows, acquisition = self._fit(self._model)
        candidates = observations.unseen(swaps(observations.encoding, rows[:3]), observations.taken())
        candidates = candidates[observations.log_chance(candidates) >= LIKELY]
        if not len(candidates):
            return None
        sample = observations.encoding.decode(candidates[acquisition(candidates).argmax()])
        return sample if observations.allows(sample) else None

    def _leave(self, best: Rows) -> Sample | None:
        """Search on as if there were no candidates near `best`, whose results would draw the model back there."""
        observations = self._observations
        encoding = observations.encoding
        center = encoding.stack([best])[0]
        far = is_far(encoding, encoding.stack(observations.rows), center)
        if len(np.unique(observations.scores()[far])) < _GUIDED_STARTUP:
            return observations.random_sample()
        rows, acquisition = self._fit(self._far_model, far)
        return self._maximize(
            lambda candidates: acquisition(candidates) - 100 * ~is_far(encoding, candidates, center),
            rows,
            observations.taken(),
        )

    def _fit(
        self,
        model: GaussianProcess,
        among: np.ndarray | None = None,
        warp: Callable[[np.ndarray], np.ndarray] = warp,
        margin: float = _MARGIN,
    ) -> tuple[Rows, _Acquisition]:
        """Fit `model` to the results, or to those `among` them. Returns them, best first, and the acquisition."""
        observations = self._observations
        scores = observations.scores()
        trade_off = self._trade_off()
        best_first = np.lexsort((-scores, (trade_off.losses > trade_off.ceilings).any(axis=1)))
        if among is not None:
            best_first = best_first[among[best_first]]
        modelled = self._thinned(best_first)
        rows = observations.encoding.stack([observations.rows[index] for index in modelled])
        model.fit(rows, warp(scores[modelled]), len(best_first))
        pending = observations.pending()[-_MAX_PENDING:]
        if len(pending):
            model.expect(pending)
        trade_off = trade_off._replace(losses=trade_off.losses[modelled])
        return rows, _Acquisition(model, observations, rows, trade_off, margin)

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
            ceilings[column] = losses[:, column].min() + np.ptp(losses[:, column]) * self.rng.uniform(*_REACH)
        return _TradeOff(names, losses, ceilings)

    def _thinned(self, best_first: np.ndarray) -> np.ndarray:
        """Of too many results: the best, the latest, which say where not to look again, and some of the rest."""
        if len(best_first) <= _MAX_MODELLED:
            return best_first
        best, rest = np.split(best_first, [_MAX_MODELLED // 2])
        latest, earlier = np.split(np.argsort(-rest), [_MAX_MODELLED // 3])
        some = self._observations.encoding.numpy_rng.choice(earlier, _MAX_MODELLED // 6, replace=False)
        return np.concatenate([best, rest[np.union1d(latest, some)]])

    def _maximize(self, acquisition: Callable[[Rows], np.ndarray], rows: Rows, taken: set[int]) -> Sample | None:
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
        margin: With ranges, the least improvement that counts.
    """

    def __init__(
        self, model: GaussianProcess, observations: Observations, rows: Rows, trade_off: _TradeOff, margin: float
    ) -> None:
        self._model = model
        self._observations = observations
        self._trade_off = trade_off
        self._margin = margin
        self._means, _ = model.predict(observations.encoding.features(rows))

    def __call__(self, candidates: Rows) -> np.ndarray:
        feasibility = self._observations.feasibility
        features = self._observations.encoding.features(candidates)
        log_chance = -self._observations.penalty(features)
        is_rival = np.ones((len(candidates), len(self._means)), dtype=bool)  # the results that each has to beat
        for column, name in enumerate(self._trade_off.names):
            value, spread = feasibility.predict(name, features)
            loss = -self._observations.sign(name) * value
            ceiling = self._trade_off.ceilings[column]
            if ceiling == np.inf:
                is_rival &= self._trade_off.losses[:, column] <= (loss + spread / 2)[:, None]
            else:  # to beat only the results at its own level, a candidate would fill every small gap in the front
                is_rival &= self._trade_off.losses[:, column] <= ceiling
                log_chance += log_cdf((ceiling - loss) / spread)
        incumbent = np.where(is_rival, self._means, self._means.min()).max(axis=1)
        mean, deviation = self._model.predict(features)
        if self._observations.encoding.has_ranges():
            # There is always a new candidate a hair from the best, whose sure and tiny gain would win every time.
            return log_improvement(mean, deviation, incumbent + self._margin) + log_chance
        # Where nothing promises to improve, the best of the rest is worth more than a wild guess.
        runner_up = _NEGLIGIBLE + np.minimum(mean - incumbent, 0)
        return np.logaddexp(log_improvement(mean, deviation, incumbent), runner_up) + log_chance
