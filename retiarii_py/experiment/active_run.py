"""One sitting of a search: what its loop works with, and how it is told to stop."""

from __future__ import annotations

import math
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..engines.scorers import InlineScorers
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..store.store import Store
from ..strategy import Strategy
from ..trial import Trial
from .config import RetiariiExeConfig, seconds
from .console import Progress


@dataclass
class ActiveRun:
    """What `RetiariiExperiment` hands to a loop, which returns a sentence that says why it ended."""

    config: RetiariiExeConfig
    space: SearchSpace
    """With the evaluator."""
    strategy: Strategy
    store: Store
    """Open for writing."""
    progress: Progress
    seed: int
    base_model: Any
    stored: list[Trial] = field(default_factory=list)
    """The trials of earlier sittings."""
    enqueued: deque[Sample] = field(default_factory=deque)
    open_ended: bool = False
    """Whether to wait for `wake` when the strategy has nothing to propose, rather than end."""

    scorers: InlineScorers | None = None
    """Left open by the loop, for drawing the best trials."""
    events: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    stop_reason: str | None = None
    """Set by Ctrl-C, SIGTERM or `stop`. The loop then returns as soon as it can, and leaves the run resumable."""
    terminated: bool = False
    on_signal: Callable[[], None] | None = None
    """Called in the main thread after a signal has set `stop_reason`. It may raise, to end work that runs there."""
    _began: float = field(default_factory=time.monotonic)

    @property
    def time_left(self) -> float:
        """Seconds until `max_experiment_duration` is used up."""
        return (seconds(self.config.max_experiment_duration) or math.inf) - (time.monotonic() - self._began)

    def wake(self) -> None:
        """Have the loop look again at the strategy and the queue. Any thread may call this."""
        self.events.put(None)

    def stop(self, reason: str) -> None:
        """Ask the loop to return. Any thread may call this."""
        self.stop_reason = self.stop_reason or reason
        self.wake()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn the first Ctrl-C or SIGTERM into a request to stop. A second Ctrl-C raises, as it always does."""

        def handle(number: int, frame: object) -> None:
            if number == signal.SIGINT and self.stop_reason:
                raise KeyboardInterrupt
            self.terminated |= number == signal.SIGTERM
            self.stop('Interrupted by Ctrl-C.' if number == signal.SIGINT else 'Interrupted by SIGTERM.')
            if self.on_signal:
                self.on_signal()

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def conclude(self, reason: str) -> None:
        """Print the best trials and why the sitting ended. After SIGTERM, exit."""
        progress = self.progress
        progress.print_best()
        progress.say(f'\nTrials: {progress.tally()}.')
        if self.stop_reason:
            progress.warn(
                f'{reason} Finished trials are kept. To go on, call\n  exp.resume({str(self.store.directory)!r})'
            )
        elif '\n' in reason:
            progress.warn(reason)
        else:
            progress.say(f'{reason} The run is in {self.store.directory}')
        if self.terminated:
            sys.exit(128 + signal.SIGTERM)
