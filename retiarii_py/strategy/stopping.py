"""Rules that stop a trial early, from its intermediate results."""

from __future__ import annotations


class StoppingRule:
    """Judges trials while they run. Set one as `config.early_stopping`."""

    def reset(self) -> None:
        """Forget all trials. A resumed run then shows the rule the stored results again."""

    def should_stop(self, trial_id: int, step: int, score: float) -> bool:
        """Hear a trial's intermediate result number `step` (from 0), turned so that larger is better. It may be NaN."""
        raise NotImplementedError(f'{type(self).__name__} must implement should_stop().')
