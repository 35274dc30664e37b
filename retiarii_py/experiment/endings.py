"""When a search gives up before its budget, and what it says then."""

from __future__ import annotations

from collections.abc import Mapping

from ..trial import Trial
from .config import RetiariiExeConfig
from .console import Progress
from .tables import cause, format_sample


class Endings:
    """Watches the trials of one sitting."""

    def __init__(self, config: RetiariiExeConfig, progress: Progress, limits: Mapping[str, int]) -> None:
        self._config, self._progress, self._limits = config, progress, limits
        self._failures = self._rejections = 0
        self._last_failed: Trial | None = None
        self._nearest: Trial | None = None

    def ended(self, trial: Trial) -> None:
        """Hear of a trial that has ended."""
        self._rejections = self._rejections + 1 if trial.status == 'rejected' else 0
        if trial.status == 'failed':
            self._failures += 1
            self._last_failed = trial
        elif trial.status == 'rejected':
            self._nearest = min(self._nearest or trial, trial, key=self._excess)

    def _excess(self, trial: Trial) -> tuple[bool, float]:
        """How far a rejected candidate is from the limits."""
        if trial.cost is None:
            return True, 0.0
        ratios = [getattr(trial.cost, name) / limit for name, limit in self._limits.items()]
        return False, max(ratios, default=trial.cost.peak_reserved)

    @property
    def _nothing_worked(self) -> bool:
        return not (self._progress.counts['succeeded'] or self._progress.counts['pruned'])

    @property
    def hopeless(self) -> str | None:
        """Why no further candidate should be tried, if that is so."""
        most = self._config.max_initial_failures
        if most is not None and self._failures >= most and self._nothing_worked:
            return f'Stopped early: the first {most} trials all failed (config.max_initial_failures).'
        if self._rejections >= self._config.max_rejections:
            return f'Stopped: {self._config.max_rejections} candidates in a row were rejected (config.max_rejections).'
        return None

    def explained(self, reason: str) -> str:
        """`reason`, with what went wrong if the search has nothing to show or gave up."""
        if self._nothing_worked and self._last_failed:
            return f'{reason}\nEvery trial failed. The last error was:\n{self._last_failed.error}'
        if (nearest := self._nearest) is None or not (self._nothing_worked or self.hopeless):
            return reason
        reason += '\nEvery candidate was rejected.' * (not self._progress.trained)
        if nearest.cost is None:
            return f'{reason}\nTrial {nearest.id}, for one:\n{nearest.error}'
        smallest = f'trial {nearest.id} ({nearest.cost}; {format_sample(nearest.sample)})'
        return f'{reason}\nThe smallest rejected candidate was {smallest}. {cause(nearest)}'
