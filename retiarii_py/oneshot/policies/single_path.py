"""Single-path one-shot (Guo et al., 2020): train random paths, then search among them with the shared weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..supernet.mixer import Mixer
from ..supernet.selection import Path
from .base import HeldOut, Policy, Probabilities, chances, members, standardized

_PATHS_PER_BATCH = 16
_DECAY = 0.5  # how much an epoch's scores count in the next
_SHARPNESS = 4.0
_SEARCH_BATCHES = 4
_GENERATION = 10
_CROSSOVER_CHANCE = 0.25
_FINALISTS = 5


class SinglePath(Policy):
    """Training never favours a path. Scoring random ones after each epoch shows which options are worth having."""

    scores_paths = True

    def __init__(self, mixer: Mixer, candidates: int = 100) -> None:
        super().__init__(mixer)
        self.candidates = candidates
        # For each candidate, the sum of the standardized scores of the paths with it, and their number.
        self.tallies = {str(label): torch.zeros(2, len(each.candidates)) for label, each in self.decisions.items()}

    def end_epoch(self, held_out: HeldOut, steps: int) -> None:
        for tally in self.tallies.values():
            tally *= _DECAY
        for _ in range(max(1, steps // (4 * _PATHS_PER_BATCH))):
            paths = [self.random_path() for _ in range(_PATHS_PER_BATCH)]
            scores = standardized(held_out.scores(held_out.batch(), paths)).tolist()
            for path, score in zip(paths, scores, strict=True):
                for label in self.uses(path) & self.decisions.keys():
                    self.tallies[label][:, members(self.decisions[label], path[label])] += torch.tensor([[score], [1]])

    def probabilities(self) -> Probabilities:
        return {
            label: chances(self.decisions[label], _SHARPNESS * total / (count + 1)).tolist()
            for label, (total, count) in self.tallies.items()
        }

    def finalists(self, held_out: HeldOut, start: Path, admits: Callable[[Path], bool]) -> list[Path]:
        """The best of an evolutionary search that begins at `start`."""
        batches = [held_out.batch() for _ in range(_SEARCH_BATCHES)]
        seen: set[str] = set()
        ranked: list[tuple[float, Path]] = []
        proposals = [start, *(self.random_path() for _ in range(self.candidates // 5))]
        for _ in range(self.candidates):  # a small space runs out of new paths before the budget is spent
            # Paths that differ only in unused labels are one candidate, for which the first stands.
            new = {repr(self.mixer.sample(path)): path for path in reversed(proposals)}
            paths = [path for key, path in reversed(new.items()) if key not in seen and admits(path)]
            paths = paths[: self.candidates - len(ranked)]
            seen.update(new)
            totals = torch.tensor([held_out.scores(batch, paths) for batch in batches] if paths else [[]]).sum(0)
            ranked += zip(totals.nan_to_num(-torch.inf).tolist(), paths, strict=True)
            ranked.sort(key=lambda entry: -entry[0])
            if len(ranked) >= self.candidates:
                break
            parents = [path for _, path in ranked[:_FINALISTS]]
            proposals = [self._child(parents) for _ in range(_GENERATION)]
        return [path for _, path in ranked[:_FINALISTS]]

    def _child(self, parents: list[Path]) -> Path:
        """One of the better parents with a label or two drawn again, or crossed with another."""
        parent = parents[min(self.rng.randrange(len(parents)) for _ in range(2))]
        if self.rng.random() < _CROSSOVER_CHANCE:
            other = self.rng.choice(parents)
            return {label: self.rng.choice((parent, other))[label] for label in parent}
        donor = self.random_path()
        labels = sorted(self.uses(parent) & self.decisions.keys())
        changed = self.rng.sample(labels, min(len(labels), self.rng.choice((1, 1, 2))))
        return {**parent, **{label: donor[label] for label in changed}}

    def state(self) -> dict[str, Any]:
        return dict(self.tallies)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.tallies = {label: state[label].clone() for label in self.tallies}
