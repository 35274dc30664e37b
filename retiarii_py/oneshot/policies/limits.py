"""From the path that a policy likes best to the likeliest one within a run's limits."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator

from ..supernet.selection import Path
from .base import Policy, count_of, log_likelihood

Excess = Callable[[Path], float]
"""0 for a path within the limits. Otherwise positive, and smaller for a cheaper path."""

_MOST_OPTIONS = 16
_IN_ORDER = 32
_RANDOM_TRIES = 200


class PathWithinLimits:
    """Searches around one state of a policy."""

    def __init__(self, policy: Policy, excess: Excess) -> None:
        self.policy, self.excess = policy, excess
        self.probabilities = policy.probabilities()

    def likeliest(self, fallback: Path | None = None) -> Path | None:
        """The path to export, or `None` if none was found within the limits."""
        best = self.policy.best()
        if path := next((path for path in self._in_order(best) if not self.excess(path)), None):
            return path
        path = self._trimmed(best) or fallback or self._any()
        return path and self._improved(path)

    def _like(self, label: str, option: int) -> float:
        return log_likelihood(self.policy.decisions[label], self.probabilities[label], option)

    def _changes(self, path: Path) -> Iterator[tuple[float, Path]]:
        """The paths that differ in one label, each with the likelihood that it loses."""
        used = self.policy.uses(path)
        for label, decision in self.policy.decisions.items():
            if label not in used:
                continue
            if count_of(decision) is None:
                options = [path[label] ^ 1 << each for each in decision.candidates]
            else:
                options = list(range(0, decision.size, math.ceil(decision.size / _MOST_OPTIONS)))
            for option in options:
                if option != path[label] and (option or label not in self.policy.mixer.never_empty):
                    yield self._like(label, path[label]) - self._like(label, option), {**path, label: option}

    def _in_order(self, best: Path) -> Iterator[Path]:
        """The first few paths, likeliest first."""
        queue, seen = [(0.0, 0, best)], {tuple(best.values())}
        for _ in range(_IN_ORDER):
            if not queue:
                return
            lost, _, path = heapq.heappop(queue)
            yield path
            for more, other in self._changes(path):
                if (key := tuple(other.values())) not in seen:
                    seen.add(key)
                    heapq.heappush(queue, (lost + more, len(seen), other))

    def _trimmed(self, path: Path) -> Path | None:
        """Make the changes that save the most for the likelihood that they lose, until the path is admitted."""
        while excess := self.excess(path):
            start = path
            savings = [(excess - self.excess(other), lost, other) for lost, other in self._changes(start)]
            useful = [(max(lost, 1e-6) / saved, other) for saved, lost, other in savings if saved > 0]
            for _, other in sorted(useful, key=lambda entry: entry[0]):
                changed = {**path, **{label: option for label, option in other.items() if option != start[label]}}
                if self.excess(changed) < self.excess(path):
                    path = changed
            if path is start:
                return None
        return path

    def _any(self) -> Path | None:
        paths = [self.policy.random_path() for _ in range(_RANDOM_TRIES)]
        return next((path for path in paths if not self.excess(path)), None) or self._trimmed(
            min(paths, key=self.excess)
        )

    def _improved(self, path: Path) -> Path:
        """Take back changes while the path stays admitted."""
        while True:
            gains = sorted((entry for entry in self._changes(path) if entry[0] < 0), key=lambda entry: entry[0])
            if (better := next((other for _, other in gains if not self.excess(other)), None)) is None:
                return path
            path = better
