"""What stands between the loop, which asks for candidates, and a strategy of NNI 2 or 3, which hands them in."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ..experiment import loop
from ..experiment.active_run import ActiveRun
from ..experiment.endings import OUT_OF_TIME, Ending
from ..space.decision import Sample
from ..strategy import Strategy
from ..trial import OptimizeMode, Trial


class NniStrategy(Strategy):
    """Proposes what another thread hands it, repeats included, and passes the results on."""

    def __init__(self, on_result: Callable[[Trial], None], optimize_mode: OptimizeMode | None = None) -> None:
        super().__init__(dedup=False, optimize_mode=optimize_mode)
        self.known: set[int] = set()
        """The stored trials of a resumed run, which are not passed on again."""
        self._queue: deque[Sample] = deque()
        self._on_result = on_result
        self._run: ActiveRun | None = None

    def ask(self) -> Sample | None:
        return self._queue.popleft() if self._queue else None

    def tell(self, trial: Trial) -> None:
        if trial.id not in self.known:
            self._on_result(trial)

    def open(self, run: ActiveRun) -> None:
        """Have the loop of `run` wait for samples, until `close`."""
        self._queue.clear()
        self._run = run
        run.open_ended = True

    def feed(self, sample: Sample) -> None:
        """Have `sample` tried."""
        self._queue.append(sample)
        if self._run:
            self._run.wake()

    def close(self) -> None:
        """Let the search end after the samples that it has."""
        if self._run:
            self._run.open_ended = False
            self._run.wake()

    def search(self, run: ActiveRun) -> Ending:
        """Run the loop. If that runs out of samples, it is not the space that is exhausted."""
        ending = loop.search(run)
        is_cut_short = self._queue or ending.interrupted or ending.reason == OUT_OF_TIME.reason
        if run.open_ended or is_cut_short or ending.diagnosis:
            return ending
        return Ending("NNI's strategy has finished.")
