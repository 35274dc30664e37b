"""The doctor's checks, in their order."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ...engines.gpu.cards import Card, pinned_to
from .calibration import calibrate
from .findings import Checkup, Finding
from .gpus import check_gpus
from .predictions import check_plan, check_predictions
from .search import check_search
from .system import check_folder, check_versions


def examine(directory: Path, calibrating: bool = False) -> Checkup:
    """Run all checks. `directory` is where the user's runs go. Afterwards this process sees only one GPU."""
    checkup = Checkup()
    checkup.run('Versions', check_versions())
    folder_works = checkup.run('Folder for runs', check_folder(directory))
    free_cards: list[Card] = []
    checkup.run('GPUs', check_gpus(free_cards))
    # The search comes before this process takes a CUDA context, which would fill a card in exclusive mode.
    checkup.run('A tiny search', check_search(directory if folder_works else None, free_cards))
    if not free_cards:
        checkup.run('A checkpointing plan', check_plan('cpu'))
        checkup.run('Predictions', _skipped('There is no GPU with room to measure on.'))
        if calibrating:
            checkup.run('Calibration', [Finding('problem', 'There is no GPU with room to calibrate on.')])
        return checkup
    os.environ.update(pinned_to(free_cards[:1]))
    checkup.run('A checkpointing plan', check_plan('cuda'))
    if calibrating:
        checkup.run('Calibration', calibrate(free_cards[0]))
    checkup.run(f'Predictions on GPU {free_cards[0].index}', check_predictions(free_cards[0]))
    return checkup


def _skipped(reason: str) -> Iterator[Finding]:
    yield Finding('skipped', reason)
