"""Policy-gradient search."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from .._util.checks import at_least
from ..space.decision import Sample
from ..trial import Trial
from .base import Strategy
from .surrogate.encoding import UNUSED, Gene
from .surrogate.observations import Observations, ranks

_EXPLORATION = 0.05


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
        policy_fn: Any = None,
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
        self._guide = Observations(self)
        self._policy: dict[int, np.ndarray] = {}
        self._learned = 0
        self._spent = 0

    def tell(self, trial: Trial) -> None:
        self._guide.tell(trial)
        self._spent += trial.status != 'rejected' and not trial.details.get('interrupted')
        if len(self._guide.rows) >= self._learned + self.trial_per_collect:
            self._learned = len(self._guide.rows)
            self._update()

    def ask(self) -> Sample | None:
        if self._spent + len(self.pending) >= self.max_collect * self.trial_per_collect:
            return None
        if not self._policy:
            return self._guide.random_sample()
        encoding = self._guide.encoding
        row = [self._draw(gene) for gene in encoding.genes]
        return self._guide.amend(encoding.decode(np.array(row)))

    def _probabilities(self, gene: Gene) -> np.ndarray:
        """Values that were met since the last update start with an even share."""
        probabilities = np.full(len(gene.values), 1 / len(gene.values))
        known = self._policy.get(gene.column, probabilities)
        probabilities[: len(known)] = known * len(known) / len(gene.values)
        return probabilities

    def _draw(self, gene: Gene) -> int:
        if self.rng.random() < _EXPLORATION:
            return self.rng.randrange(len(gene.values))
        return self.rng.choices(range(len(gene.values)), self._probabilities(gene).tolist())[0]

    def _update(self) -> None:
        guide = self._guide
        batch = slice(-max(self.trial_per_collect, 8), None)  # a tiny batch is ranked with the results before it
        rows, rewards = guide.encoding.stack(guide.rows[batch]), ranks(guide.fitness(batch)) ** 4
        rewards /= rewards.sum()
        rate = self.learning_rate * min(self.trial_per_collect / 20, 1)
        for gene, codes in zip(guide.encoding.genes, rows.T, strict=True):
            used, size = codes != UNUSED, len(gene.values)
            actions = np.arange(size) == codes[used, None]
            if gene.order is not None:  # a number shares its reward with its neighbours
                actions = np.exp(-(((gene.ranks - gene.ranks[codes[used], None]) * 12 / size) ** 2))
                actions /= actions.sum(axis=1, keepdims=True)
            probabilities = self._probabilities(gene)
            self._policy[gene.column] = probabilities + rate * rewards[used] @ (actions - probabilities)
