"""The rotor dynamic program: the cheapest checkpointing schedule of a chain, for every memory budget.

After Beaumont, Eyraud-Dubois, Herrmann, Joly and Shilova, "Optimal checkpointing for heterogeneous chains" (2019).
To differentiate stages `i..j`, either stage `i` keeps what its backward needs and `i+1..j` follows, or `i..k` runs
keeping only its input, `k..j` is differentiated, and then `i..k` is, by the same rule. Two refinements follow what
autograd really holds: a stage's input and output are charged only while something keeps them, and the gradients of
parameters pile up as backward proceeds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

Schedule = tuple[tuple[int, int], ...]
"""The checkpointed ranges of stages, each `(start, stop)`. Ranges nest, and an outer one precedes those it holds."""

_WORK = 1.5e8  # table cells combined in one solve, which sets how finely memory is divided
_FEWEST_SLOTS = 512
_MOST_SLOTS = 4096


@dataclass(frozen=True)
class Stage:
    """One link of a chain. Sizes are in bytes; the last stage of a chain is the loss, which is never recomputed."""

    cost: float = 0.0
    """Of running forward once more."""
    skipped: float = 0.0
    """The part of `cost` after the last tensor that the stage keeps. A recomputation that ends here stops before it."""
    output: int = 0
    """What the stage hands to the next one alone."""
    carried: tuple[tuple[int, int], ...] = ()
    """Outputs that later stages read too, each as its size and its last reader."""
    kept: int = 0
    """What it keeps for backward, apart from its input and outputs."""
    keeps_input: bool = False
    keeps_output: bool = False
    forward_peak: int = 0
    """The most that forward adds to its input."""
    bare_peak: int = 0
    """The same when nothing is kept for backward."""
    backward_peak: int = 0
    """The most that backward adds to what was kept and to `gradient`."""
    gradient: int = 0
    """Of its outputs."""
    parameter_gradients: int = 0
    joined: bool = True
    """Whether a checkpoint may cover this stage together with the one before."""
    recomputable: bool = True

    def in_slots(self, slot: float) -> Stage:
        """The stage with its sizes counted in units of `slot` bytes."""
        return replace(
            self,
            output=round(self.output / slot),
            carried=tuple((round(size / slot), last) for size, last in self.carried),
            kept=round(self.kept / slot),
            forward_peak=round(self.forward_peak / slot),
            bare_peak=round(self.bare_peak / slot),
            backward_peak=round(self.backward_peak / slot),
        )


@dataclass(frozen=True)
class Option:
    """A budget in bytes at which the least possible recomputation drops, and that recomputation."""

    budget: int
    cost: float


class _Subchain(NamedTuple):
    """Stages `start..stop`, to be differentiated in `budget` slots."""

    start: int
    stop: int
    held: bool
    """Whether an earlier stage pays for the input."""
    budget: int


def _gradients(stages: Sequence[Stage]) -> list[int]:
    """For each cut, the gradients that are live when backward has come down to it."""
    piled = [*accumulate((stage.parameter_gradients for stage in reversed(stages)), initial=0)][::-1]
    return [piled[0], *(stage.gradient + later for stage, later in zip(stages, piled[1:], strict=True))]


def _resident(stage: Stage, own_input: int) -> int:
    """What stays allocated between the stage's forward and its backward."""
    carried = sum(size for size, _ in stage.carried)
    return stage.kept + carried + own_input * stage.keeps_input + stage.output * stage.keeps_output


def _unplanned(stages: Sequence[Stage], gradients: Sequence[int]) -> int:
    peak = held = own_input = 0
    for index, stage in enumerate(stages):
        peak = max(peak, held + own_input + stage.forward_peak)
        held += _resident(stage, own_input)
        peak = max(peak, held + stage.backward_peak + gradients[index + 1])
        own_input = 0 if stage.keeps_output else stage.output
    return peak


def _in_slots(stages: Sequence[Stage], slot: float) -> list[Stage]:
    """Each stage passes its rounding error to the next, or a chain of equal stages would multiply it."""
    rounded = []
    error = 0.0
    exact_input = 0
    own_input = 0
    for exact in stages:
        stage = exact.in_slots(slot)
        error += _resident(exact, exact_input) / slot - _resident(stage, own_input)
        correction = max(round(error), -stage.kept)
        error -= correction
        rounded.append(replace(stage, kept=stage.kept + correction))
        exact_input, own_input = (0, 0) if stage.keeps_output else (exact.output, stage.output)
    return rounded


def unplanned_peak(stages: Sequence[Stage]) -> int:
    """What the chain needs when nothing is recomputed."""
    return _unplanned(stages, _gradients(stages))


class Rotor:
    """Solves a chain for all budgets at once. `options` lists the trade-offs, from the most memory to the least."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        count = len(stages)
        peak = unplanned_peak(stages)
        slots = min(max(int(6 * _WORK / count**3), _FEWEST_SLOTS), _MOST_SLOTS)
        self._slot = max(peak / slots, 1)
        self._stages = _in_slots(stages, self._slot)
        self._gradients = [round(size / self._slot) for size in _gradients(stages)]
        self._width = _unplanned(self._stages, self._gradients) + 1
        self._inputs = [0, *(stage.output for stage in self._stages)]
        self._elapsed = [*accumulate((stage.cost for stage in stages), initial=0.0)]
        # _least[held][i][j - i - 1, m]: the least recomputation for stages i..j in m slots. `held` says that someone
        # else pays for the input of stage i.
        self._least: tuple[dict[int, np.ndarray], dict[int, np.ndarray]] = ({}, {})
        for start in reversed(range(count)):
            self._fill(start)

        costs = self._least[True][0][-1]
        drops = np.flatnonzero(costs < np.concatenate(([np.inf], costs[:-1] * (1 - 1e-6))))
        self.options = [Option(round(slot * self._slot), float(costs[slot])) for slot in drops[::-1].tolist()]

    def schedule(self, option: Option) -> Schedule:
        """The schedule behind one of `options`, read back from the tables."""
        segments = []
        pending = [_Subchain(0, len(self._stages), True, round(option.budget / self._slot))]
        while pending:
            subchain = pending.pop()
            start, stop, held, budget = subchain
            if stop - start == 1:
                continue
            own_input = 0 if held else self._inputs[start]
            if cut := self._best_cut(subchain):
                position, carried = cut
                segments.append((start, position))
                pending.append(_Subchain(position, stop, False, budget - own_input - carried))
                pending.append(_Subchain(start, position, True, budget - own_input))
            else:
                stage = self._stages[start]
                pending.append(_Subchain(start + 1, stop, stage.keeps_output, budget - _resident(stage, own_input)))
        return tuple(segments)

    def _best_cut(self, subchain: _Subchain) -> tuple[int, int] | None:
        """The one of `_cuts` that ends the subchain's first checkpoint. `None` if it is best to begin with none."""
        start, stop, held, budget = subchain
        least = self._keeping(start, held)[stop - start - 1, budget]
        if least <= self._least[held][start][stop - start - 1, budget]:
            return None
        left = budget - (0 if held else self._inputs[start])
        best = None
        for cut, carried in self._cuts(start):
            if cut >= stop or carried > left:
                continue
            cost = self._least[True][start][cut - start - 1, left] + self._repeat(start, cut)
            cost += self._least[False][cut][stop - cut - 1, left - carried]
            if cost < least:
                least = cost
                best = cut, carried
        return best

    def _repeat(self, start: int, stop: int) -> np.float32:
        """The cost of running stages `start..stop` once more."""
        return np.float32(self._elapsed[stop] - self._elapsed[start] - self._stages[stop - 1].skipped)

    def _cuts(self, start: int) -> list[tuple[int, int]]:
        """Where a checkpoint from `start` can end, and the size of its long-lived outputs there."""
        cuts = []
        carried: list[tuple[int, int]] = []
        for cut in range(start + 1, len(self._stages)):
            stage = self._stages[cut - 1]
            if not stage.recomputable or (cut > start + 1 and not stage.joined):
                break
            carried = [(size, last) for size, last in (*carried, *stage.carried) if last >= cut]
            cuts.append((cut, sum(size for size, _ in carried)))
        return cuts

    def _keeping(self, start: int, held: bool) -> np.ndarray:
        """The least recomputation for each stop and budget if stage `start` keeps what its backward needs."""
        stage = self._stages[start]
        own_input = 0 if held else self._inputs[start]
        resident = _resident(stage, own_input)
        costs = np.full((len(self._stages) - start, self._width), math.inf, np.float32)
        costs[0] = 0
        if len(costs) > 1 and resident < self._width:
            costs[1:, resident:] = self._least[stage.keeps_output][start + 1][:, : self._width - resident]
        costs[:, : resident + stage.backward_peak + self._gradients[start + 1]] = math.inf
        for row, gradients in zip(costs, self._gradients[start + 1 :], strict=True):
            row[: own_input + stage.forward_peak + gradients] = math.inf
        return costs

    def _fill(self, start: int) -> None:
        """Fills the tables for the subchains that begin at `start`. Those that begin later are filled already."""
        width = self._width
        own_input = self._inputs[start]
        held = self._keeping(start, True)
        unheld = self._keeping(start, False)
        split = np.full_like(held, math.inf)  # the best that begins with a checkpoint
        scratch = np.empty_like(held)
        cuts = dict(self._cuts(start))
        bare_peak = 0
        for row, stop in enumerate(range(start + 1, len(self._stages) + 1)):
            bare_peak = max(bare_peak, self._stages[stop - 1].bare_peak + (self._inputs[stop - 1] if row else 0))
            split[row, : bare_peak + self._gradients[stop]] = math.inf
            np.minimum(held[row], split[row], out=held[row])
            carried = cuts.get(stop, width)
            if carried < width:
                longer = split[row + 1 :, carried:]
                total = scratch[row + 1 :, carried:]
                first = held[row, carried:] + self._repeat(start, stop)
                np.add(self._least[False][stop][:, : width - carried], first, out=total)
                np.minimum(longer, total, out=longer)
        if own_input < width:
            np.minimum(unheld[:, own_input:], split[:, : width - own_input], out=unheld[:, own_input:])
        self._least[True][start] = held
        self._least[False][start] = unheld
