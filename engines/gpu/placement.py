"""Which waiting trials start on which GPUs: a pure function of devices and costs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..base import Job

CONTEXT_BYTES = 512 * 1024**2
"""What a process takes from a GPU outside torch's allocator."""

_NEARLY = 0.95  # cards of one model differ by a few MiB, and so do readings of one card
_ROOM_FOR_UNKNOWN_COST = 0.25  # the free part of a GPU below which a trial of unknown cost stays away


@dataclass(frozen=True)
class Demand:
    """What one trial asks for."""

    reserved: int | None
    """Its predicted peak of reserved bytes on each GPU, if that is known."""
    gpus: int = 1
    alone: bool = False
    """Whether it has run out of memory beside other work, and now gets the most room that there is."""
    reserved_by_kind: Mapping[str, int] = field(default_factory=dict)
    """If GPUs are of several kinds: those that it may run on, each with its prediction, in place of `reserved`."""
    avoids: frozenset[int] = frozenset()
    """The indices of GPUs that it stays off."""

    @classmethod
    def of(cls, job: Job, gpus: int) -> Demand:
        """What `job` asks for at first."""
        by_kind = {kind: cost.peak_reserved for kind, cost in job.costs_by_gpu.items()}
        return cls(job.reserved, gpus, reserved_by_kind=by_kind)

    def runs_on(self, kind: str) -> bool:
        """Whether it is within the limits on that kind of GPU."""
        return not self.reserved_by_kind or kind in self.reserved_by_kind

    def need_on(self, kind: str) -> int:
        """The bytes that it takes from a GPU of that kind, with its context. Its cost must be known."""
        assert self.reserved is not None
        return self.reserved_by_kind.get(kind, self.reserved) + CONTEXT_BYTES

    @property
    def whole(self) -> bool:
        """Whether it shares its GPUs with no other trial."""
        return self.alone or self.gpus > 1


@dataclass(frozen=True)
class Device:
    """A GPU at one moment."""

    index: int
    memory: int
    others: int = 0
    """Bytes that are taken by anything but this run's trials."""
    active: bool = False
    """Whether another program computes on it."""
    running: tuple[Demand, ...] = ()
    warm: bool = False
    """Whether an idle worker is pinned to it."""
    kind: str = ''

    @property
    def available(self) -> int:
        """The bytes that this run's trials divide."""
        return self.memory - self.others


@dataclass(frozen=True)
class PlacementRules:
    """The user's settings."""

    use_active: bool | None = None
    """Whether trials may join other programs on a GPU. With `None`, they may where there is ample room."""
    most_per_gpu: int | None = None
    """How many trials share a GPU at most, whatever their cost."""
    blind_per_gpu: int = 1
    """How many trials of unknown cost share a GPU."""
    optional: bool = False
    """Whether trials never asked for a GPU. Then one of unknown cost does not wait for other programs' memory."""


def claim(demand: Demand, device: Device, rules: PlacementRules) -> int:
    """The bytes of `device` that are set aside for a trial."""
    if demand.whole:
        return device.available
    if demand.reserved is None:
        return device.available // rules.blind_per_gpu
    return demand.need_on(device.kind)


def unclaimed(device: Device, rules: PlacementRules) -> int:
    """The bytes of `device` that are left for more trials."""
    return device.available - sum(claim(each, device, rules) for each in device.running)


def possible_devices(demand: Demand, devices: Sequence[Device], rules: PlacementRules) -> list[Device]:
    """The devices that could take a trial once this run's other trials have left them."""
    devices = [device for device in devices if demand.runs_on(device.kind)]
    allowed = [device for device in devices if device.index not in demand.avoids]
    if rules.use_active is False:
        allowed = [device for device in allowed if not device.active]
    if len(allowed) < demand.gpus:
        return []
    # For a trial on several GPUs, the least roomy of its best choice is what counts.
    roomiest = sorted(device.available for device in allowed)[-demand.gpus]
    if demand.alone:
        allowed = [device for device in allowed if device.available >= _NEARLY * roomiest]
    if demand.reserved is None:
        if rules.use_active:
            return [device for device in allowed if device.available >= min(2 * CONTEXT_BYTES, device.memory // 2)]
        roomy = [device for device in allowed if device.available >= _ROOM_FOR_UNKNOWN_COST * device.memory]
        return roomy or [device for device in allowed if rules.optional and device.available == roomiest]
    largest = sorted(device.memory for device in devices)[-demand.gpus]
    return [device for device in allowed if _could_hold(device, demand.need_on(device.kind), largest)]


def _could_hold(device: Device, need: int, largest: int) -> bool:
    # An unused GPU never has more room than it has now, and a trial that finds it short gives up its cache first.
    return device.available >= need or (not device.active and device.memory >= min(need, _NEARLY * largest))


def has_more_room(memory: int, than: int) -> bool:
    """Whether a GPU of one size is really larger than one of another."""
    return _NEARLY * memory > than


def place(waiting: Sequence[Demand], devices: Sequence[Device], rules: PlacementRules) -> list[tuple[int, ...]]:
    """For each waiting trial, oldest first, the indices of the GPUs on which it starts now: none if it must wait.

    Trials spread before they stack. The oldest trial that has to wait for others of this run keeps later ones off the
    GPUs that are nearest to having room for it, so small candidates cannot starve a large one.
    """
    state = {device.index: device for device in devices}
    held_back: set[int] = set()
    places = []
    for demand in waiting:
        possible = possible_devices(demand, list(state.values()), rules)
        ready = [device for device in possible if device.index not in held_back and _has_room(device, demand, rules)]
        ready.sort(key=lambda device: _preference(device, rules))
        chosen = ready[: demand.gpus] if len(ready) >= demand.gpus else []
        for device in chosen:
            state[device.index] = dataclasses.replace(device, running=(*device.running, demand))
        if not chosen and not held_back and len(possible) >= demand.gpus:
            possible.sort(key=lambda device: len(device.running) if demand.whole else -unclaimed(device, rules))
            held_back = {device.index for device in possible[: demand.gpus]}
        places.append(tuple(sorted(device.index for device in chosen)))
    return places


def _preference(device: Device, rules: PlacementRules) -> tuple[int, bool, bool, int]:
    """Sorts first the device with the fewest trials, then one with no other program, a warm worker, the most room."""
    return len(device.running), device.active, not device.warm, -unclaimed(device, rules)


def _has_room(device: Device, demand: Demand, rules: PlacementRules) -> bool:
    if not device.running:
        return True
    if demand.whole or any(each.whole for each in device.running) or len(device.running) == rules.most_per_gpu:
        return False
    return claim(demand, device, rules) <= unclaimed(device, rules)
