"""The weights that trials save: only the best few stay on disk."""

from __future__ import annotations

import bisect
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..mutators import SearchSpace
from ..trial import WEIGHTS_FILE, Ranking, Trial
from ..units import format_bytes

if TYPE_CHECKING:
    import torch

_LARGE_FILE = 256 << 20


class KeptWeights:
    """Deletes the weights of each trial that is not among the `keep` best. With `None`, it deletes nothing."""

    def __init__(self, keep: int | None, ranking: Ranking) -> None:
        self._keep = keep
        self._ranking = ranking
        self._ranked: list[tuple[tuple[float, ...], Path]] = []

    def ended(self, trial: Trial) -> None:
        """Hear of a trial whose result has been committed."""
        file = _weights_file(trial)
        if self._keep is None or file is None:
            return
        if trial.status == 'succeeded':
            bisect.insort(self._ranked, (self._ranking.key(trial), file))
            if len(self._ranked) <= self._keep:
                return
            _, file = self._ranked.pop()
        with suppress(OSError):
            file.unlink()


class WeightsCheck:
    """Tries the first weights that a search saves on their candidate, so that a failing export is known early.

    It also tells a user whose trials each save a large frozen model how to avoid that.
    """

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._done = False

    def ended(self, trial: Trial) -> None:
        """Hear of a trial whose weights, if it saved any, are still on disk."""
        file = None if self._done or trial.status != 'succeeded' else _weights_file(trial)
        if file is None:
            return
        from ..evaluator.weights import why_unloadable

        self._done = True
        if reason := why_unloadable(file, lambda: self._space.build(trial.sample)):
            warnings.warn(  # whatever the log level, as the whole search may be in vain
                f"Trial {trial.id} saved weights that export_top_models(formatter='instance') could not load. They "
                'must be those of the whole candidate, with the layers that model_cls() gives: add adapters or a new '
                f'head inside the space. {reason}',
                stacklevel=1,
            )
        self._advise_if_mostly_frozen(trial, file.stat().st_size)

    def _advise_if_mostly_frozen(self, trial: Trial, size: int) -> None:
        from ..evaluator.weights import frozen_bytes

        if size < _LARGE_FILE or not self._space.source._saves_whole:
            return
        frozen = frozen_bytes(lambda: self._space.build(trial.sample))
        if size / 2 <= frozen <= size:
            warnings.warn(
                f'Trial {trial.id} saved {format_bytes(size)} of weights, of which {format_bytes(frozen)} are frozen. '
                'If those are pretrained, trials can leave them out: call save_weights(model, whole=False), or put '
                '@model_wrapper on a function that returns the model, and search that.',
                stacklevel=1,
            )


def _weights_file(trial: Trial) -> Path | None:
    """Where the trial's weights are, if it has any on disk."""
    if trial.directory is None:
        return None
    file = trial.directory / WEIGHTS_FILE
    return file if file.exists() else None


def trained_model(space: SearchSpace, trial: Trial) -> torch.nn.Module:
    """The trial's network on the CPU, with its saved weights, in eval mode."""
    from ..evaluator.weights import load_into
    from ..nn.plain import to_plain_torch

    file = _weights_file(trial)
    if file is None:
        raise FileNotFoundError(
            f'Trial {trial.id} has no weights on disk. The evaluator must call retiarii_py.save_weights(model), and '
            'config.keep_weights says how many of the best trials keep theirs.'
        )
    model = space.build(trial.sample)
    load_into(model, file)
    return to_plain_torch(model).eval()
