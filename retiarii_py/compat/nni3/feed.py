"""A search whose candidates come from another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...experiment import RetiariiExeConfig, RetiariiExperiment
from ...experiment.active_run import ActiveRun
from ...experiment.endings import Ending
from ...trial import Trial
from ..feed import NniStrategy


class FedExperiment(RetiariiExperiment):
    """Runs in a thread of its own, and waits for samples until it is told that there are no more."""

    strategy: NniStrategy

    def __init__(self, model: Any, evaluator: Any, on_result: Callable[[Trial], None]) -> None:
        super().__init__(model, evaluator, strategy=NniStrategy(on_result))
        self.thread: threading.Thread | None = None
        self.error: BaseException | None = None
        self._ready = threading.Event()

    def begin(
        self,
        config: RetiariiExeConfig,
        directory: Path | None,
        on_stored: Callable[[Trial], bool],
        on_end: Callable[[], None],
    ) -> None:
        """Start the search, or resume that in `directory`, and return once it takes samples.

        `on_stored` gets each stored trial of a resumed run, and says whether it has ended for good.
        """

        def search() -> None:
            try:
                if directory:
                    self.resume(directory, config)
                else:
                    self.run(config)
            except BaseException as error:
                self.error = error
            finally:
                on_end()
                self._ready.set()

        self._on_stored = on_stored
        self.thread = threading.Thread(target=search, name='retiarii-search', daemon=True)
        self.thread.start()
        self._ready.wait()

    def _loop(self, run: ActiveRun) -> Ending:
        self.strategy.open(run)
        self.strategy.known = {trial.id for trial in run.stored if self._on_stored(trial)}
        self._ready.set()
        return self.strategy.search(run)

    def end(self, interrupt: bool) -> None:
        """Return once the search is over: after the samples that it has, or with `interrupt` at once."""
        if interrupt:
            self.stop()
        else:
            self.strategy.close()
        if self.thread is not None and self.thread is not threading.current_thread():
            self.thread.join()
