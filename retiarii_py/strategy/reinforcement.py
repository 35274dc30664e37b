"""Policy-gradient search."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import Trial
from .base import Strategy
from .surrogate.encoding import UNUSED, Gene, RangeGene
from .surrogate.observations import Observations, ran_its_course, ranks

_EXPLORATION = 0.05  # the chance that a draw ignores the policy
_NARROWNESS = 12  # a number shares its reward with those within about one part in this many of all values
_MIN_RANKED = 8  # a smaller batch is ranked together with the results before it
_FULL_BATCH = 20  # a smaller batch takes a smaller step, in proportion


class PolicyBasedRL(Strategy):
    """Draws each label from a distribution of its own, and moves those along the natural policy gradient.

    A trial's reward is its rank within its batch, so the metric's scale does not matter.

    Args:
        max_collect: The search ends after this many batches.
        trial_per_collect: How many results make a batch, after which the policy is updated.
        policy_fn: NNI's hook for a Tianshou policy. It is ignored, with a warning.
        learning_rate: The size of a step, from 0 to 1.
        **options: Those of `Strategy`.
    """

    def __init__(
        self,
        max_collect: int = 100,
        trial_per_collect: int = 20,
        policy_fn: object = None,
        *,
        learning_rate: float = 0.6,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if policy_fn is not None:
            warnings.warn('policy_fn is ignored: PolicyBasedRL has its own policy, not a Tianshou one.', stacklevel=2)
        if not 0 < learning_rate <= 1:
            raise ValueError(f'learning_rate must be above 0 and at most 1, not {learning_rate}.')
        self.max_collect = at_least(1, max_collect=max_collect)
        self.trial_per_collect = at_least(1, trial_per_collect=trial_per_collect)
        self.learning_rate = learning_rate

    def reset(self) -> None:
        self._observations = Observations(self)
        self._policy: dict[int, np.ndarray] = {}
        """The probability of each value, by the gene's column."""
        self._results_at_update = 0
        self._spent = 0

    def tell(self, trial: Trial) -> None:
        self._observations.tell(trial)
        if ran_its_course(trial):
            self._spent += 1
        results = len(self._observations.rows)
        if results >= self._results_at_update + self.trial_per_collect:
            self._results_at_update = results
            self._update_policy()

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        self._observations.steer(results)

    def ask(self) -> Sample | None:
        if self._spent + len(self.pending) >= self.max_collect * self.trial_per_collect:
            return None
        if suggested := self._observations.suggested():
            return suggested
        if not self._policy:
            return self._observations.random_sample()
        encoding = self._observations.encoding
        row = [self._draw(gene) for gene in encoding.genes]
        return self._observations.amend(encoding.decode(np.array(row)))

    def _probabilities(self, gene: Gene) -> np.ndarray:
        """Values that were met since the last update start with an even share."""
        probabilities = gene.shares()
        known = self._policy.get(gene.column, probabilities)
        probabilities[: len(known)] = known * len(known) / len(gene.values)
        return probabilities

    def _draw(self, gene: Gene) -> int:
        if self.rng.random() < _EXPLORATION:
            return (
                gene.codes_near(self.rng.random())
                if isinstance(gene, RangeGene)
                else self.rng.randrange(len(gene.values))
            )
        return self.rng.choices(range(len(gene.values)), self._probabilities(gene).tolist())[0]

    def _update_policy(self) -> None:
        observations = self._observations
        batch = slice(-max(self.trial_per_collect, _MIN_RANKED), None)
        rows = observations.encoding.stack(observations.rows[batch])
        rewards = ranks(observations.fitness(batch)) ** 4  # the power gives most of the reward to the best few
        rewards /= rewards.sum()
        rate = self.learning_rate * min(self.trial_per_collect / _FULL_BATCH, 1)
        for gene, codes in zip(observations.encoding.genes, rows.T, strict=True):
            used = codes != UNUSED
            probabilities = self._probabilities(gene)
            gradients = _credit(gene, codes[used]) - probabilities
            self._policy[gene.column] = probabilities + rate * rewards[used] @ gradients


def _credit(gene: Gene, codes: np.ndarray) -> np.ndarray:
    """For each of `codes`, how its reward is shared among the gene's values. A number shares with its neighbours."""
    size = len(gene.values)
    if gene.order is None:
        return np.arange(size) == codes[:, None]
    if isinstance(gene, RangeGene):
        shares = gene.shares() * np.exp(-(((gene.positions - gene.positions[codes, None]) * _NARROWNESS) ** 2))
    else:
        shares = np.exp(-(((gene.ranks - gene.ranks[codes, None]) * _NARROWNESS / size) ** 2))
    return shares / shares.sum(axis=1, keepdims=True)
