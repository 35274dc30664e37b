"""The verdict of a run's limits on the paths of a supernet."""

from __future__ import annotations

import math

from ..cost.scorer import Scorer
from ..cost.verdict import Filters, Verdict
from ..space.decision import Sample
from .active_run import ActiveRun
from .config import limits_of
from .scoring import required_of

_FAR = 1e12  # the excess of a candidate whose cost shows no way down


class PathVerdicts:
    """Scores a candidate as a multi-trial search would, once, in this process."""

    def __init__(self, run: ActiveRun) -> None:
        self.limits = limits_of(run.config)
        self._space = run.space
        self._filters = Filters(run.strategy.model_filter, run.config.cost_filter)
        self._console = run.console
        self._has_limits = bool(self.limits.names or run.config.cost_filter)
        required = required_of(run.config)
        self._scorer = Scorer(run.space, run.config.profiler, self.limits, required, measures=run.config.measures)
        self._verdicts: dict[bytes, Verdict] = {}

    def of(self, sample: Sample) -> Verdict:
        """The cost of a candidate, and whether the limits or `config.cost_filter` refuse it."""
        key = self._space.key(sample)
        if key not in self._verdicts:
            self._verdicts[key] = self._filters.after_scoring(self._scorer.score(sample))
            if self._has_limits:
                self._console.warn_of(self._verdicts[key])
        return self._verdicts[key]

    def excess(self, sample: Sample) -> float:
        """0 for a candidate that may be exported; otherwise less for one that is nearer to that."""
        if self._filters.model_filter and self._filters.before_scoring(self._space.mutate(sample)[1]):
            return _FAR
        if not self._has_limits:
            return 0.0
        verdict = self.of(sample)
        if verdict.refusal is None:
            return 0.0
        values = verdict.values
        if not values:
            return _FAR
        # Reserved memory moves in steps of megabytes, so the allocated peak shows better which way is down.
        slope = values['peak_allocated'] / self.limits.upper['peak_reserved'] if verdict.only_memory else 0.0
        values.pop('peak_reserved', None)
        return slope + self.limits.excess(values) or values.get('params', _FAR) + 1.0

    def smallest_refused(self) -> str:
        """Why the cheapest candidate so far was refused."""
        if not self._verdicts:
            return 'The model_filter refused them all.'
        smallest = min(self._verdicts.values(), key=lambda each: each.cost.peak_allocated if each.cost else math.inf)
        return f'The smallest that was tried: {smallest.refusal}'
