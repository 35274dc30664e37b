"""Which of this machine's GPUs a run uses, settled once before its first trial."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ...cost.hardware import GpuKind, Hardware
from ...errors import WorkerError
from ..base import Emit, Notice, Setup
from .cards import VISIBLE, Card, allowed_cards
from .placement import CONTEXT_BYTES
from .probe import describe_unusable, unusable_cards


@dataclass(frozen=True)
class GpuSelection:
    """The GPUs of a run."""

    cards: list[Card] = field(default_factory=list)
    """Those among which trials are placed. With none, all workers are alike."""
    environment: dict[str, str] = field(default_factory=dict)
    """What workers get that are not placed."""
    hardware: Hardware | None = None
    """What costs are predicted for."""


def select_gpus(setup: Setup, emit: Emit) -> GpuSelection:
    """Find the GPUs that the run may use and torch can, and say which are left out.

    Raises:
        WorkerError: They are fewer than the config asks for.
    """
    if setup.gpus_per_trial == 0:  # costs are still those of the GPU here, as `profile` would give them
        return GpuSelection(environment={VISIBLE: ''}, hardware=_first_of(allowed_cards(None, None)))
    indices = setup.resources.gpu_indices
    allowed = allowed_cards(indices, setup.gpus_per_trial)
    if not allowed:
        return GpuSelection()
    found = [card.index for card in allowed]
    if missing := sorted(set(indices or ()) - set(found)):
        emit(Notice(f'Of gpu_indices, {missing} are not visible. Trials use {found}.'))

    cards = _usable(allowed, setup, emit)
    if not cards:  # hidden, or Lightning would believe NVML and pick one
        return GpuSelection(environment={VISIBLE: ''}, hardware=_first_of(allowed))
    if cards == allowed and not _placement_matters(setup):
        return GpuSelection(hardware=_first_of(cards))
    rooms = [(card.kind, card.memory - CONTEXT_BYTES) for card in cards]
    return GpuSelection(cards, hardware=Hardware.of(rooms, setup.gpus_per_trial or 1))


def _usable(allowed: list[Card], setup: Setup, emit: Emit) -> list[Card]:
    reasons = unusable_cards(allowed)
    if not reasons:
        return allowed
    cards = [card for card in allowed if card.index not in reasons]
    needed = setup.gpus_per_trial or (1 if setup.resources.gpu_indices else 0)
    if len(cards) < needed:
        raise WorkerError(
            f'{describe_unusable(reasons)}\nThat leaves {len(cards)} of the {needed} that a trial asks for. '
            'To train on the CPU, set config.trial_gpu_number = 0.'
        )
    where = f'GPU {", ".join(str(card.index) for card in cards)}' if cards else 'the CPU'
    emit(Notice(f'{describe_unusable(reasons)}\nTrials run on {where}.'))
    return cards


def _placement_matters(setup: Setup) -> bool:
    """If it does not, a trial sees what the script sees."""
    resources = setup.resources
    is_narrowed = bool(setup.gpus_per_trial or resources.gpu_indices) or resources.use_active_gpu is False
    return is_narrowed or setup.concurrency > 1 or setup.profiled


def _first_of(cards: list[Card]) -> Hardware | None:
    """For trials that are not placed: the card that `'cuda'` means. Its size is no limit."""
    if not cards:
        return None
    first = cards[0]
    if VISIBLE not in os.environ and os.environ.get('CUDA_DEVICE_ORDER') != 'PCI_BUS_ID':
        # CUDA puts the fastest first, by a rule that it does not publish.
        first = max(cards, key=lambda card: (card.memory, card.capability or (0, 0)))
    return Hardware((GpuKind(first.kind, room=None),))
