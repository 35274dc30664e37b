"""The weights that trials save: only the best few stay on disk."""

from __future__ import annotations

import bisect
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..evaluator.reporting import WEIGHTS_FILE
from ..mutators import SearchSpace
from ..trial import Trial, sign_of

if TYPE_CHECKING:
    import torch


class KeptWeights:
    """Deletes the weights of each trial that is not among the `keep` best. With `None`, it deletes nothing."""

    def __init__(self, keep: int | None, optimize_mode: str) -> None:
        self._keep, self._sign = keep, sign_of(optimize_mode)
        self._ranked: list[tuple[float, int, Path]] = []

    def ended(self, trial: Trial) -> None:
        """Hear of a trial whose result has been committed."""
        if self._keep is None or trial.directory is None or not (file := trial.directory / WEIGHTS_FILE).exists():
            return
        if trial.status == 'succeeded':
            bisect.insort(self._ranked, (-self._sign * (trial.metric or 0.0), trial.id, file))
            if len(self._ranked) <= self._keep:
                return
            file = self._ranked.pop()[2]
        with suppress(OSError):
            file.unlink()


def trained_model(space: SearchSpace, trial: Trial) -> torch.nn.Module:
    """The trial's network on the CPU, with its saved weights, in eval mode."""
    import torch

    if trial.directory is None or not (file := trial.directory / WEIGHTS_FILE).exists():
        raise FileNotFoundError(
            f'Trial {trial.id} has no weights on disk. The evaluator must call retiarii_py.save_weights(model), and '
            'config.keep_weights says how many of the best trials keep theirs.'
        )
    model = space.build(trial.sample)
    model.load_state_dict(torch.load(file, map_location='cpu', weights_only=True))
    return model.eval()
