"""Whether a pause would take longer than the training that it could save."""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter, deque
from typing import Literal, TypeAlias

_Event: TypeAlias = Literal['report', 'pause', 'resume']

_FREE_SECONDS = 0.5  # a pause as short as this is always worth a step of the budget
_LEAST_SAVES = 3  # that must all have been slow before a trial is let run to its end on that account


class PauseClock:
    """Times the steps of a run's trials, and their saving and restoring, from what a scheduler hears."""

    def __init__(self) -> None:
        self._steps: deque[float] = deque(maxlen=50)
        self._saves: deque[float] = deque(maxlen=5)
        self._restarts: deque[float] = deque(maxlen=5)
        self._last: dict[int, tuple[_Event, float]] = {}
        self._steps_since_start: Counter[int] = Counter()

    def reported(self, trial_id: int) -> None:
        """A trial has made a step."""
        self._time_since('report', trial_id, self._steps)
        self._time_since('resume', trial_id, self._restarts)
        self._last[trial_id] = 'report', time.monotonic()
        self._steps_since_start[trial_id] += 1

    def pausing(self, trial_id: int) -> None:
        """A trial is told to pause."""
        self._last[trial_id] = 'pause', time.monotonic()

    def resuming(self, trial_id: int) -> None:
        """A paused trial is to go on."""
        self._last[trial_id] = 'resume', time.monotonic()

    def left_worker(self, trial_id: int) -> None:
        """A trial has paused or ended."""
        self._time_since('pause', trial_id, self._saves)
        self._last.pop(trial_id, None)
        del self._steps_since_start[trial_id]

    def is_worth_pausing(self, trial_id: int, steps_to_go: int) -> bool:
        """Whether the trial has trained for longer than a pause takes since its last one, and has as long to go."""
        step = statistics.median(self._steps or [0.0])
        save = statistics.median(self._saves or [0.0])
        restore = max(0.0, statistics.median(self._restarts) - step) if self._restarts else save
        return save + restore <= max(_FREE_SECONDS, step * min(self._steps_since_start[trial_id], steps_to_go))

    def is_quicker_to_finish(self, steps_to_go: int) -> bool:
        """Whether only saving a trial takes longer than training it to its end."""
        if len(self._saves) < _LEAST_SAVES:
            return False
        return min(self._saves) > max(_FREE_SECONDS, steps_to_go * statistics.median(self._steps or [math.inf]))

    def seconds_for(self, steps: int) -> float:
        """How long a paused trial usually takes to go on for so many steps."""
        return statistics.median(self._restarts or [0.0]) + steps * statistics.median(self._steps or [0.0])

    def _time_since(self, event: _Event, trial_id: int, times: deque[float]) -> None:
        if trial_id in self._last and self._last[trial_id][0] == event:
            times.append(time.monotonic() - self._last[trial_id][1])
