"""Telling this run's use of a GPU from that of other programs.

NVML's process ids are the host's, so inside a container they match none of ours. The ledger needs none: it reads a
card while no trial is on it, and after that counts as foreign whatever exceeds the trials' claims.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...units import format_bytes
from .cards import Card
from .placement import CONTEXT_BYTES, Demand, Device, PlacementRules, hosts, unclaimed

_DESKTOP = 0.1  # the part of a GPU that its driver and a display may take before it counts as in use


class Occupancy:
    """Follows one card."""

    def __init__(self, card: Card, policy: PlacementRules) -> None:
        self.card, self._policy = card, policy
        self._others = self._strangers = 0

    def read(self, running: tuple[Demand, ...], idle_contexts: int, warm: bool) -> Device:
        """The card now, given our trials on it and how many idle workers keep a CUDA context there."""
        usage = self.card.usage()
        used = max(0, usage.used - idle_contexts * CONTEXT_BYTES)
        processes = max(0, usage.processes - idle_contexts)
        self._others = min(self._others, used) if running else used
        self._strangers = min(self._strangers, processes) if running else processes
        active = self._strangers > 0 or self._others > _DESKTOP * self.card.memory
        device = Device(self.card.index, self.card.memory, self._others, active, running, warm)
        claimed = device.available - unclaimed(device, self._policy)
        return dataclasses.replace(device, others=max(self._others, used - claimed))


def wait_for_others(demand: Demand, devices: Sequence[Device], policy: PlacementRules) -> str | None:
    """Why other programs keep a trial from starting, or `None` if they do not."""
    if len(hosts(demand, devices, policy)) >= demand.gpus:
        return None
    free = ', '.join(
        f'GPU {device.index} has {format_bytes(max(0, device.available))} of {format_bytes(device.memory)} free'
        for device in devices
    )
    gpus = 'a GPU' if demand.gpus == 1 else f'{demand.gpus} GPUs'
    if policy.use_active is False:
        return f'{gpus} that no other program uses (use_active_gpu is False, or a GPU is in exclusive mode): {free}.'
    if demand.reserved is None:
        hint = '' if policy.use_active else ' With a profiler or use_active_gpu = True, less room will do.'
        return f'other programs to make room on {gpus}: {free}.{hint}'
    return f'other programs to leave {format_bytes(demand.reserved + CONTEXT_BYTES)} free on {gpus}: {free}.'


def wait_for_trials(demand: Demand, policy: PlacementRules) -> str:
    """Why this run's own trials keep one from starting."""
    if demand.whole:
        return f'earlier trials to end: it takes {"a GPU" if demand.gpus == 1 else f"{demand.gpus} GPUs"} whole.'
    most = f' A GPU takes at most {policy.most_per_gpu} at once.' if policy.most_per_gpu else ''
    if demand.reserved is None:
        hint = most or ' To share GPUs, set config.profiler or config.training_service.max_trial_number_per_gpu.'
        return f'an earlier trial to leave its GPU.{hint}'
    return f'earlier trials to leave room for its {format_bytes(demand.reserved + CONTEXT_BYTES)} on a GPU.{most}'
