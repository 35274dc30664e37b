"""A search while it runs: what its loop works with, and how it is told to stop."""

from __future__ import annotations

import math
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..cost.limits import Limits
from ..cost.measures import latency_settings
from ..engines.base import Event
from ..engines.scorers import InlineScorers
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..store.store import Store
from ..strategy import Strategy
from ..trial import Trial
from .config import RetiariiExeConfig, seconds
from .console import Console
from .endings import Ending
from .trial_log import TrialLog


@dataclass
class ActiveRun:
    """What a loop works with. `RetiariiExperiment.run` or `resume` makes one, and it lasts until that call returns."""

    config: RetiariiExeConfig
    space: SearchSpace
    """With the evaluator."""
    strategy: Strategy
    base_model: object
    seed: int
    store: Store
    """Open for writing."""
    log: TrialLog
    console: Console
    stored: list[Trial]
    """The trials that the store held at the start."""
    enqueued: deque[Sample]

    open_ended: bool = False
    """Whether to wait for `wake` when the strategy has nothing to propose, rather than end."""
    scorers: InlineScorers | None = None
    """Left open by the loop, for drawing the steps to the best trials."""
    events: queue.SimpleQueue[Event | None] = field(default_factory=queue.SimpleQueue)
    """What the loop waits on. `None` only wakes it."""
    interruption: Ending | None = None
    """Set by Ctrl-C, SIGTERM or `stop`. The loop then returns it as soon as it can, and leaves the run resumable."""
    terminated: bool = False
    """Whether SIGTERM came, after which the process is to exit."""
    on_signal: Callable[[], None] | None = None
    """Called in the main thread after a signal has set `interruption`. It may raise, to end work that runs there."""
    _began: float = field(default_factory=time.monotonic)

    @property
    def time_left(self) -> float:
        """Seconds until `max_experiment_duration` is used up."""
        allowed = seconds(self.config.max_experiment_duration) or math.inf
        return allowed - (time.monotonic() - self._began)

    def store_limits(self, limits: Limits) -> None:
        """Note the limits in the store, and say so if earlier rejections were made under others."""
        before = self.store.get('limits', limits.upper), self.store.get('lower_limits', limits.lower)
        if before != (limits.upper, limits.lower) and any(trial.status == 'rejected' for trial in self.stored):
            self.console.warn('The limits have changed. Candidates that this run has rejected stay rejected.')
        self.store.set('limits', dict(limits.upper))
        self.store.set('lower_limits', dict(limits.lower))

    def store_latencies(self) -> None:
        """Note what each latency is of, and say so if stored trials have another under its name."""
        before = self.store.get('latencies', {})
        now = latency_settings(self.config.measures)
        for name in now:
            if before.get(name, now[name]) != now[name] and any(name in trial.measures for trial in self.stored):
                self.console.warn(
                    f'The measure {name!r} was taken with {before[name]}, and is now taken with {now[name]}. Stored '
                    'trials keep their values. To have them taken again, start a new run with learn_from().'
                )
                now[name] = 'several settings'
        if now:
            self.store.set('latencies', before | now)

    def wake(self) -> None:
        """Have the loop look again at the strategy and the queue. Any thread may call this."""
        self.events.put(None)

    def stop(self, cause: str) -> None:
        """Ask the loop to return. Any thread may call this."""
        if self.interruption is None:
            self.interruption = Ending(f'Interrupted by {cause}.', interrupted=True)
        self.wake()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn the first Ctrl-C or SIGTERM into a request to stop. A second Ctrl-C raises, as it always does."""
        if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
            yield
            return
        earlier = {number: signal.signal(number, self._handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            self.terminated = True
            self.stop('SIGTERM')
        elif self.interruption is None:
            self.stop('Ctrl-C')
        else:
            raise KeyboardInterrupt
        if self.on_signal:
            self.on_signal()
