"""Telling this run's use of a GPU from that of other programs.

NVML's process ids are the host's, so inside a container they match none of ours. `Occupancy` needs none: it reads a
card while no trial is on it, and after that counts as foreign whatever exceeds the trials' claims.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...units import format_bytes
from .cards import Card
from .placement import CONTEXT_BYTES, Demand, Device, PlacementRules, possible_devices, unclaimed

_DESKTOP = 0.1  # the part of a GPU that its driver and a display may take before it counts as in use


class Occupancy:
    """Follows one card."""

    def __init__(self, card: Card, rules: PlacementRules) -> None:
        self.card = card
        self._kind = card.kind
        self._rules = rules
        self._foreign_bytes = 0
        self._foreign_processes = 0

    def read(self, running: tuple[Demand, ...], idle_contexts: int, warm: bool) -> Device:
        """The card now, given our trials on it and how many idle workers keep a CUDA context there."""
        usage = self.card.usage()
        used = max(0, usage.used - idle_contexts * CONTEXT_BYTES)
        processes = max(0, usage.processes - idle_contexts)
        if running:  # part of the reading is ours, so it can only show that others have shrunk
            self._foreign_bytes = min(self._foreign_bytes, used)
            self._foreign_processes = min(self._foreign_processes, processes)
        else:
            self._foreign_bytes = used
            self._foreign_processes = processes
        active = self._foreign_processes > 0 or self._foreign_bytes > _DESKTOP * self.card.memory
        device = Device(self.card.index, self.card.memory, self._foreign_bytes, active, running, warm, self._kind)
        claimed = device.available - unclaimed(device, self._rules)
        return dataclasses.replace(device, others=max(self._foreign_bytes, used - claimed))


def reason_to_wait_for_others(demand: Demand, devices: Sequence[Device], rules: PlacementRules) -> str | None:
    """Why other programs keep a trial from starting, or `None` if they do not."""
    if len(possible_devices(demand, devices, rules)) >= demand.gpus:
        return None
    free = ', '.join(
        f'GPU {device.index} has {format_bytes(max(0, device.available))} of {format_bytes(device.memory)} free'
        for device in devices
    )
    gpus = _count_of_gpus(demand)
    if rules.use_active is False:
        return f'{gpus} that no other program uses (use_active_gpu is False, or a GPU is in exclusive mode): {free}.'
    if demand.reserved is None:
        hint = '' if rules.use_active else ' With a profiler or use_active_gpu = True, less room will do.'
        return f'other programs to make room on {gpus}: {free}.{hint}'
    return f'other programs to leave {format_bytes(demand.reserved + CONTEXT_BYTES)} free on {gpus}: {free}.'


def reason_to_wait_for_trials(demand: Demand, rules: PlacementRules) -> str:
    """Why this run's own trials keep one from starting."""
    if demand.whole:
        return f'earlier trials to end: it takes {_count_of_gpus(demand)} whole.'
    most = f' A GPU takes at most {rules.most_per_gpu} at once.' if rules.most_per_gpu else ''
    if demand.reserved is None:
        hint = most or ' To share GPUs, set config.profiler or config.training_service.max_trial_number_per_gpu.'
        return f'an earlier trial to leave its GPU.{hint}'
    return f'earlier trials to leave room for its {format_bytes(demand.reserved + CONTEXT_BYTES)} on a GPU.{most}'


def _count_of_gpus(demand: Demand) -> str:
    return 'a GPU' if demand.gpus == 1 else f'{demand.gpus} GPUs'
