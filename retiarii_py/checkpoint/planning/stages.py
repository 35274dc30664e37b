"""From measured calls to the stages of a chain."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...profiler.fx.meter import CallMemory, size
from ...profiler.recording.log import Operator, Storage
from .rotor import Stage

MOST_STAGES = 120  # the solver's time is cubic in this, and nested checkpoints use Python's stack
_FLOPS_PER_BYTE = 0.01  # only breaks ties: norms and activations have no FLOPs, but repeating them is not free


@dataclass
class MeasuredCall:
    """A measured call, and how it may be grouped with its neighbours."""

    call_name: str
    usage: CallMemory
    starts_stage: bool = True
    joined: bool = True
    """Whether a checkpoint may cover this call together with the one before."""
    recomputable: bool = True
    input_overwritten: bool = False
    """Whether this call or a later one writes to what it reads."""


def _flops(operator: Operator) -> float:
    return operator.flops


class Chain:
    """Calls grouped into stages. The last call is the loss; stage `i` is `calls[cuts[i] : cuts[i + 1]]`."""

    def __init__(self, calls: list[MeasuredCall], inputs: set[Storage]) -> None:
        self.calls = calls
        self._made_by: dict[Storage, int] = dict.fromkeys(inputs, -1)
        self._last_read: dict[Storage, int] = {}
        for index, call in enumerate(calls):
            for storage in call.usage.reads:
                self._made_by.setdefault(storage, index - 1)  # unmeasured code between two calls counts with the first
                self._last_read[storage] = index
            for storage in call.usage.outputs:
                self._made_by.setdefault(storage, index)
        self._makes: list[set[Storage]] = [set() for _ in calls]
        for storage, index in self._made_by.items():
            if index >= 0:
                self._makes[index].add(storage)
        self._gradient = {storage: nbytes for call in calls for storage, nbytes in call.usage.gradients.items()}
        self.cuts = self._cut()

    def _cut(self) -> list[int]:
        """Where each stage begins, and where the last one ends. The smallest neighbours merge if there are too many."""
        calls = self.calls
        cuts = [0, *(index for index in range(1, len(calls) - 1) if calls[index].starts_stage), len(calls) - 1]

        def weight(start: int, stop: int) -> int:
            return sum(size(self._makes[index] | calls[index].usage.intermediates) for index in range(start, stop))

        def removable(cut: int) -> bool:
            return calls[cut].joined and calls[cut].recomputable and calls[cut - 1].recomputable

        # A view or an in-place call makes nothing, and belongs with the stage that made its storage.
        kept = [cut for cut, stop in pairwise(cuts) if not cut or weight(cut, stop) or not removable(cut)]
        cuts = [*kept, cuts[-1]] if cuts[-1] else [0]
        weights = [weight(start, stop) for start, stop in pairwise(cuts)]
        while len(weights) > MOST_STAGES:
            pairs = [(weights[i - 1] + weights[i], i) for i in range(1, len(weights)) if removable(cuts[i])]
            if not pairs:
                break
            merged, index = min(pairs)
            weights[index - 1 : index + 1] = [merged]
            del cuts[index]
        return [*cuts, len(calls)]

    def stages(
        self, seconds: Mapping[str, float] | None = None, weigh: Callable[[Operator], float] = _flops
    ) -> list[Stage]:
        """The chain for the solver. A call costs what its operators `weigh`, or the `seconds` under its name."""
        counts_flops = weigh is _flops and not seconds
        stages = []
        incoming: set[Storage] = set()
        for start, stop in pairwise(self.cuts):
            made = set().union(*self._makes[start:stop])
            leaving = {storage for storage in made if self._last_read.get(storage, -1) >= stop}
            next_stop = next((cut for cut in self.cuts if cut > stop), stop)
            output = {storage for storage in leaving if self._last_read[storage] < next_stop}
            usages = [call.usage for call in self.calls[start:stop]]
            keeps = set().union(*(usage.keeps for usage in usages))
            intermediates = sum(size(usage.intermediates) for usage in usages)
            cost, skipped = _cost(self.calls[start:stop], seconds, weigh)
            crossing = [
                storage
                for storage in self._gradient
                if self._made_by.get(storage, stop) < stop <= self._last_read[storage]
            ]
            stages.append(
                Stage(
                    cost=cost + (_FLOPS_PER_BYTE * (size(made) + intermediates) if counts_flops else 0),
                    skipped=skipped,
                    output=size(output),
                    carried=tuple(
                        (storage.nbytes, self._stage_of(self._last_read[storage])) for storage in leaving - output
                    ),
                    kept=intermediates + size((keeps & made) - leaving),
                    keeps_input=bool(keeps & incoming),
                    keeps_output=bool(keeps & output),
                    forward_peak=self._forward_peak(start, stop, keeping=True),
                    bare_peak=self._forward_peak(start, stop, keeping=False),
                    backward_peak=self._backward_peak(start, stop, set(crossing), keeps & made),
                    gradient=sum(self._gradient[storage] for storage in crossing),
                    parameter_gradients=sum(usage.parameter_gradients for usage in usages),
                    joined=self.calls[start].joined,
                    recomputable=all(call.recomputable for call in self.calls[start:stop]),
                )
            )
            incoming = output
        return stages

    def _stage_of(self, index: int) -> int:
        return sum(cut <= index for cut in self.cuts) - 1

    def _forward_peak(self, start: int, stop: int, keeping: bool) -> int:
        """The most that calls `start..stop` add to their input, with or without `keeping` what backward needs."""
        peak = intermediates = 0
        live: set[Storage] = set()
        keeps: set[Storage] = set()
        for index in range(start, stop):
            usage = self.calls[index].usage
            own = usage.forward_peak
            if not keeping:  # each intermediate then dies once the next has been made from it
                own -= sum(sorted(storage.nbytes for storage in usage.intermediates)[:-2])
            peak = max(peak, intermediates + size(live) + max(own, size(self._makes[index])))
            if keeping:
                intermediates += size(usage.intermediates)
                keeps |= usage.keeps
            live = {
                storage
                for storage in live | self._makes[index]
                if storage in keeps or self._last_read.get(storage, -1) > index
            }
        return peak

    def _backward_peak(self, start: int, stop: int, with_gradient: set[Storage], kept: set[Storage]) -> int:
        """The most that their backward adds to the `kept` storages and to the gradients of those `with_gradient`."""
        first_keeper = {
            storage: index for index in reversed(range(start, stop)) for storage in self.calls[index].usage.keeps & kept
        }
        level = peak = 0
        for index in reversed(range(start, stop)):
            usage = self.calls[index].usage
            peak = max(peak, level + usage.backward_peak)
            done = self._makes[index] & with_gradient  # these gradients have been passed on, and are freed
            begun = usage.gradients.keys() - with_gradient
            level += usage.parameter_gradients + sum(map(self._gradient.__getitem__, begun))
            level -= sum(map(self._gradient.__getitem__, done)) + size(usage.intermediates)
            level -= size(storage for storage in usage.keeps & kept if first_keeper[storage] == index)
            with_gradient |= begun
        return peak


def _cost(
    calls: Sequence[MeasuredCall], seconds: Mapping[str, float] | None, weigh: Callable[[Operator], float]
) -> tuple[float, float]:
    """What it takes to repeat `calls`, and how much of that comes after the last tensor that they save."""
    total = skipped = 0.0
    for call in calls:
        usage = call.usage
        weight = sum(map(weigh, usage.operators))
        cost = seconds.get(call.call_name, 0.0) if seconds else weight
        total += cost
        if usage.last_save is None:
            skipped += cost
        else:
            skipped = cost * sum(map(weigh, usage.operators[usage.last_save :])) / (weight or 1)
    return total, skipped
