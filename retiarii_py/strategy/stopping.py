"""Rules that stop a trial early, from its intermediate results."""

from __future__ import annotations

import bisect
import math
import statistics
from collections import defaultdict

from .._util.checks import at_least


class StoppingRule:
    """Judges trials while they run. Set one as `config.early_stopping`."""

    def reset(self) -> None:
        """Forget all trials. A resumed run then shows the rule the stored results again."""

    def should_stop(self, trial_id: int, step: int, score: float) -> bool:
        """Hear an intermediate result, and say whether its trial should stop now.

        Args:
            trial_id: The trial that reported it.
            step: The number of the result, from 0.
            score: The result, turned so that larger is better. It may be NaN.
        """
        raise NotImplementedError(f'{type(self).__name__} must implement should_stop().')


class MedianStop(StoppingRule):
    """Stops a trial whose best result so far is below the median of the other trials' at the same step.

    Args:
        startup_trials: How many other trials must have reached a step before it stops any.
        warmup_steps: How many results a trial reports before one can stop it.

    Example:
        >>> rule = MedianStop(startup_trials=2)
        >>> [rule.should_stop(trial_id, 0, score) for trial_id, score in enumerate([0.5, 0.7, 0.4, 0.9])]
        [False, False, True, False]
    """

    def __init__(self, startup_trials: int = 4, warmup_steps: int = 0) -> None:
        self.startup_trials = at_least(1, startup_trials=startup_trials)
        self.warmup_steps = at_least(0, warmup_steps=warmup_steps)
        self.reset()

    def reset(self) -> None:
        self._best: dict[int, float] = {}
        self._steps: dict[int, list[float]] = defaultdict(list)

    def should_stop(self, trial_id: int, step: int, score: float) -> bool:
        if step == 0:  # a trial whose node was lost starts again
            self._best.pop(trial_id, None)
        if math.isnan(score):
            return step >= self.warmup_steps
        best = max(score, self._best.get(trial_id, score))
        self._best[trial_id] = best
        others = self._steps[step]
        can_judge = step >= self.warmup_steps and len(others) >= self.startup_trials
        stop = can_judge and best < statistics.median(others)
        bisect.insort(others, best)
        return stop


class SuccessiveHalving(StoppingRule):
    """Asynchronous successive halving (Li et al., 2020): at each rung, only the best of those to reach it go on.

    Args:
        min_steps: How many results a trial reports to reach the first rung.
        reduction_factor: One trial in this many passes a rung, and the next rung is this many times as far.
    """

    def __init__(self, min_steps: int = 1, reduction_factor: int = 3) -> None:
        self.min_steps = at_least(1, min_steps=min_steps)
        self.reduction_factor = at_least(2, reduction_factor=reduction_factor)
        self.reset()

    def reset(self) -> None:
        self._rungs: dict[int, list[float]] = defaultdict(list)

    def should_stop(self, trial_id: int, step: int, score: float) -> bool:
        reported = step + 1
        if math.isnan(score):
            return reported >= self.min_steps
        rung = self.min_steps
        while rung < reported:
            rung *= self.reduction_factor
        if rung != reported:
            return False
        scores = self._rungs[rung]
        bisect.insort(scores, score)
        promoted = math.ceil(len(scores) / self.reduction_factor)
        return score < scores[-promoted]
