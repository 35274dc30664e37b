"""What the learning strategies share: the trials as arrays, and a way round duplicates and likely rejections."""

from __future__ import annotations

import itertools
import math
from collections import deque
from statistics import NormalDist

import numpy as np

from ...space.decision import Sample
from ...trial import Trial, is_own, sign_of, was_interrupted
from ..base import Strategy
from ..objectives import METRIC, value_of
from .earlier import SourceRun, best_samples, source_of, untried_values
from .encoding import UNUSED, Encoding, Gene, Rows
from .feasibility import Feasibility
from .gaussian_process import one_thread

LIKELY = math.log(0.4)
"""The logarithm of the chance of being trained from which a candidate is worth proposing."""

_BEST_TRIED = 5  # candidates of other runs that a search begins with
_ROUNDS = 10  # of mutation, when a candidate is amended
_POOL = 96  # mutants in a round


class Observations:
    """The trials of one strategy's run, encoded.

    Attributes:
        encoding: Turns samples into rows and back.
        feasibility: Predicts which candidates will be trained.
        rows: The candidates of the trials that have a result, in the order told.
        sources: The results of other runs that only steer.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.encoding = Encoding(strategy.space, strategy.rng)
        self._first, *self._others = strategy._objectives
        self.feasibility = Feasibility(self.encoding, strategy.limits, strategy.lower_limits, self._others)
        self.rows: list[Rows] = []
        self._other_values: list[list[float]] = []
        self._scores: list[float] = []
        self._pruned: list[bool] = []
        self._told: set[int] = set()
        self.sources: list[SourceRun] = []
        self._has_inherited = False
        """Whether another run has given results, as trials or to steer."""
        self._untried: deque[tuple[Gene, int]] | None = None
        self._explores_next = False

    def tell(self, trial: Trial) -> bool:
        """Record a trial, and say whether it has a result."""
        row = self.encoding.encode(trial.sample)
        self._told.add(int(self.encoding.hashes(row)))
        if not was_interrupted(trial):  # a crash of the run says nothing about the candidate
            self.feasibility.tell(row, trial)
        score = self._score(trial)
        if trial.status not in ('succeeded', 'pruned') or score is None or math.isnan(score):
            return False
        self._has_inherited |= not is_own(trial)
        self.rows.append(row)
        self._scores.append(score)
        self._pruned.append(trial.status == 'pruned')
        self._other_values.append([value_of(trial, name) for name in self._others])
        return True

    def began(self, trial: Trial) -> None:
        """Record that a trial has passed the limits, for a strategy whose trials may not end for a long time."""
        self.feasibility.tell(self.encoding.encode(trial.sample), trial)

    def steer(self, results: list[tuple[Sample, float]]) -> None:
        """Record the results of another run."""
        if finite := [(sample, score) for sample, score in results if not math.isnan(score)]:
            self.sources.append(source_of(finite, self.encoding))
            self._has_inherited = True

    def suggested(self, best: int = _BEST_TRIED) -> Sample | None:
        """A candidate that other runs suggest, if one is due.

        First come their `best` candidates. Then every second proposal tries a value that no result has, such as one
        that was added to the space, until none is left.
        """
        if not self._has_inherited:
            return None
        if len(self.rows) < best and (
            sample := next(filter(self.strategy.is_new, best_samples(self.sources, best)), None)
        ):
            return sample
        self._explores_next = not self._explores_next
        return self._with_untried_value() if self._explores_next else None

    def _with_untried_value(self) -> Sample | None:
        """The best result that can take the next untried value, with that value."""
        if self._untried is not None and not self._untried:
            return None
        own = [self.rows[index] for index in np.argsort(-self.scores(), kind='stable')]
        best_first = self.encoding.stack([*own, *(row for source in self.sources for row in source.rows)])
        if self._untried is None:
            self._untried = untried_values(self.encoding, best_first)
        while self._untried:
            gene, code = self._untried.popleft()
            codes = best_first[:, gene.column]
            if code in codes:
                continue
            row = best_first[(codes != UNUSED).argmax()].copy()
            row[gene.column] = code
            sample = self.encoding.decode(row)
            if self.strategy.is_new(sample):
                return sample
        return None

    def _score(self, trial: Trial) -> float | None:
        if self._first == METRIC:
            return self.strategy.score(trial)
        return self.sign(self._first) * value_of(trial, self._first)

    def sign(self, objective: str) -> int:
        """The factor that makes a better value of `objective` a larger number."""
        return sign_of(self.strategy._objectives[objective])

    def losses(self) -> tuple[list[str], np.ndarray]:
        """The objectives after the first that any result has, and a column for each, in which smaller is better.

        A result that lacks one counts as the worst in it.
        """
        if not self._others:
            return [], np.zeros((len(self.rows), 0))
        values = np.array(self._other_values, dtype=float).reshape(-1, len(self._others))
        losses = values * [-self.sign(name) for name in self._others]
        known = ~np.isnan(losses).all(axis=0)
        losses = losses[:, known]
        worst = np.nanmax(losses, axis=0, initial=-np.inf)
        return list(itertools.compress(self._others, known)), np.where(np.isnan(losses), worst, losses)

    def scores(self) -> np.ndarray:
        """The first objective; larger is better. A pruned trial's counts as no better than the median final one."""
        scores = np.clip(self._scores, -1e300, 1e300)  # differences of infinities would be NaN
        pruned = np.array(self._pruned, dtype=bool)
        if pruned.any() and not pruned.all():
            scores[pruned] = np.minimum(scores[pruned], np.median(scores[~pruned]))
        return scores

    def fitness(self, chosen: np.ndarray | slice) -> np.ndarray:
        """One number for each of the `chosen` results. With several objectives: minus how many beat it in all."""
        scores = self.scores()[chosen]
        names, losses = self.losses()
        if not names:
            return scores
        losses = losses[chosen]
        no_worse = (scores >= scores[:, None]) & (losses <= losses[:, None]).all(axis=2)
        dominated_by = no_worse & ~no_worse.T
        return -dominated_by.sum(axis=1)

    def pending(self) -> Rows:
        """The candidates in flight."""
        return self.encoding.stack([self.encoding.encode(sample) for sample in self.strategy.pending.values()])

    def taken(self) -> set[int]:
        """The hashes of the rows that must not be proposed."""
        if not self.strategy.dedup:
            return set()
        return self._told | set(self.encoding.hashes(self.pending()).tolist())

    def unseen(self, rows: Rows, taken: set[int]) -> Rows:
        """`rows` without repeats and without those `taken`, in their order."""
        places = dict(zip(self.encoding.hashes(rows).tolist(), range(len(rows)), strict=True))
        return rows[[place for key, place in places.items() if key not in taken]]

    def allows(self, sample: Sample) -> bool:
        """Whether the strategy may propose `sample`."""
        return not self.strategy.dedup or self.strategy.is_new(sample)

    def log_chance(self, rows: Rows) -> np.ndarray:
        """The logarithm of each row's chance of being trained."""
        if not self.feasibility.refusals:
            return np.zeros(len(rows))
        with one_thread():
            return self.feasibility.log_chance(self.encoding.features(rows))

    def penalty(self, features: np.ndarray) -> np.ndarray:
        """What to take off the logarithm of a candidate's promise, for the risk that it is not trained.

        It grows steeply where training is unlikely, since what lies beyond a limit always looks promising.
        """
        log_chance = self.feasibility.log_chance(features)
        return 10 * np.maximum(LIKELY - log_chance, 0) - log_chance

    def random_sample(self) -> Sample | None:
        """A random candidate that is new and likely to be trained."""
        sample = self.strategy.random_sample()
        return self.amend(sample) if sample is not None and self.feasibility.refusals else sample

    def amend(self, sample: Sample) -> Sample | None:
        """`sample` if it is new and likely to be trained, else a near one that is, else the likeliest new one met."""
        encoding = self.encoding
        parents = encoding.encode(sample)[None]
        best = sample if self.allows(sample) else None
        best_chance = -math.inf if best is None else self.log_chance(parents)[0]
        if best_chance >= LIKELY:
            return best
        taken = self.taken()
        walks = 3 if self.strategy.space.mutators else _ROUNDS  # a walk with module mutators builds a network
        for distance in range(_ROUNDS):
            if best_chance >= LIKELY or not walks:
                break
            parents = encoding.stack(parents)  # a walk may have added genes
            changes = 1 + distance * max(0.25, len(encoding.genes) / 40)
            rows = self.unseen(encoding.mutants(parents, _POOL, changes), taken)
            if not len(rows):
                continue
            chances = np.minimum(self.log_chance(rows), LIKELY)
            parents = rows[np.argsort(-chances, kind='stable')[:3]]
            if chances.max() < LIKELY and distance < _ROUNDS - 1:
                continue
            walks -= 1
            found = encoding.decode(parents[0])
            if not self.allows(found):
                continue
            chance = self.log_chance(encoding.encode(found)[None])[0]
            if chance > best_chance:
                best = found
                best_chance = chance
        return self.strategy.random_sample() if best is None else best


def ran_its_course(trial: Trial) -> bool:
    """Whether `trial` was started and came to its own end: it was neither rejected nor cut short with the run."""
    return trial.status != 'rejected' and not was_interrupted(trial)


def ranks(values: np.ndarray) -> np.ndarray:
    """Each value's quantile among them all, strictly between 0 and 1. Equals share one."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse] / len(values)


def warp(scores: np.ndarray) -> np.ndarray:
    """Scores as a model sees them: half their rank, and half the logarithm of their gap to the best.

    Both keep a diverged trial from flattening the rest, and the gap keeps what ranks lose: how far ahead a result is.
    """
    gaps = scores.max() - scores
    if not gaps.any():
        return gaps
    by_gap = -np.log(gaps + 0.3 * (np.median(gaps) or gaps.mean()))
    by_rank = np.array([NormalDist().inv_cdf(each) for each in ranks(scores).tolist()])
    return (by_gap / by_gap.std() + by_rank / by_rank.std()) / 2
