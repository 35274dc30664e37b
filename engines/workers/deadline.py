"""A time limit that stands still while this process is suspended, as it is by Ctrl-Z."""

from __future__ import annotations

import math
import time

_TURN_SECONDS = 0.25
_SUSPENDED_SECONDS = 1.0


class Deadline:
    """Counts down from `seconds`. Whoever waits for it must do so in the turns that `turn` gives.

    A process cannot see that it is suspended, only that a turn took far too long. A trial that goes on meanwhile may
    be waiting for the driver, or be done, so that time is not held against it.
    """

    def __init__(self, seconds: float | None) -> None:
        self._left = math.inf if seconds is None else seconds
        self._looked = time.monotonic()

    def left(self) -> float:
        """The seconds that remain."""
        now = time.monotonic()
        passed = now - self._looked
        self._looked = now
        if passed < _SUSPENDED_SECONDS:
            self._left -= passed
        return max(0.0, self._left)

    def turn(self) -> float | None:
        """How long to wait before looking again. `None` if there is no limit."""
        return None if self._left == math.inf else min(self.left(), _TURN_SECONDS)
