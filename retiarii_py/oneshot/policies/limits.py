"""From the path that a policy likes best to the likeliest one within a run's limits."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from ..supernet.selection import Path
from .base import Policy, count_of, log_likelihood

Excess = Callable[[Path], float]
"""0 for a path within the limits. Otherwise positive, and smaller for a cheaper path."""

_MOST_OPTIONS = 16
_TRIED_IN_ORDER = 32
_RANDOM_TRIES = 200


class PathWithinLimits:
    """Searches for the likeliest path that `excess` admits, by what `policy` believes when this is made."""

    def __init__(self, policy: Policy, excess: Excess) -> None:
        self.policy = policy
        self.excess = excess
        self.probabilities = policy.probabilities()

    def likeliest(self, fallback: Path | None = None) -> Path | None:
        """The path to export, or `None` if none was found within the limits."""
        best = self.policy.best()
        if path := self._first_admitted(self._in_order(best)):
            return path
        path = self._trimmed(best) or fallback or self._from_random_paths()
        return path and self._improved(path)

    def _log_likelihood(self, label: str, option: int) -> float:
        return log_likelihood(self.policy.decisions[label], self.probabilities[label], option)

    def _changes(self, path: Path) -> Iterator[tuple[float, Path]]:
        """The paths that differ in one label, each with the likelihood that it loses."""
        used = self.policy.uses(path)
        for label, decision in self.policy.decisions.items():
            if label not in used:
                continue
            if count_of(decision) is None:
                options = [path[label] ^ (1 << each) for each in decision.candidates]  # one input more or less
            else:
                options = list(range(0, decision.size, math.ceil(decision.size / _MOST_OPTIONS)))
            for option in options:
                if option != path[label] and (option or label not in self.policy.mixer.never_empty):
                    yield (
                        self._log_likelihood(label, path[label]) - self._log_likelihood(label, option),
                        {**path, label: option},
                    )

    def _in_order(self, best: Path) -> Iterator[Path]:
        """The first few paths, likeliest first."""
        queue = [(0.0, 0, best)]
        seen = {tuple(best.values())}
        for _ in range(_TRIED_IN_ORDER):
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

    def _from_random_paths(self) -> Path | None:
        """The first admitted one of many random paths, or else the cheapest of them, trimmed."""
        paths = [self.policy.random_path() for _ in range(_RANDOM_TRIES)]
        return self._first_admitted(paths) or self._trimmed(min(paths, key=self.excess))

    def _first_admitted(self, paths: Iterable[Path]) -> Path | None:
        return next((path for path in paths if not self.excess(path)), None)

    def _improved(self, path: Path) -> Path:
        """Take back changes while the path stays admitted."""
        while True:
            gains = sorted((entry for entry in self._changes(path) if entry[0] < 0), key=lambda entry: entry[0])
            better = self._first_admitted(other for _, other in gains)
            if better is None:
                return path
            path = better
