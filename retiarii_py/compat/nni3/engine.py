"""An execution engine for NNI's strategies."""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nni.nas.execution import ExecutionEngine, FinalMetricEvent, IntermediateMetricEvent, TrainingEndEvent
from nni.nas.space import ExecutableModelSpace, ModelStatus, RawFormatModelSpace, SimplifiedModelSpace

from ...experiment import RetiariiExeConfig, RetiariiExperiment
from ...experiment.config import copy_of
from ...space.blueprint import without_weights
from ...trial import Trial, was_interrupted
from .feed import FedExperiment
from .source import ModelSpaceSource

_STATUSES = {'failed': ModelStatus.Failed, 'rejected': ModelStatus.Invalid}
_PATIENCE = 1.0  # NNI's strategies sleep this long when no worker is idle; waiting here ends as soon as one is


def _source_of(space: ExecutableModelSpace) -> ModelSpaceSource:
    if isinstance(space, SimplifiedModelSpace):
        return ModelSpaceSource(without_weights(lambda: space.model.trace_copy().get(traceable=False)))
    if isinstance(space, RawFormatModelSpace):
        return ModelSpaceSource(space.model_space, keep_weights=True)
    raise TypeError(
        f'RetiariiEngine takes a SimplifiedModelSpace or a RawFormatModelSpace, not a {type(space).__name__}. '
        "Use SimplifiedModelSpace.from_model(space, evaluator), or the model format 'simplified'."
    )


def _status_of(trial: Trial) -> ModelStatus:
    return _STATUSES.get(trial.status, ModelStatus.Interrupted if trial.metric is None else ModelStatus.Trained)


class RetiariiEngine(ExecutionEngine):
    """Trains the models that an NNI strategy submits in warm workers, and records them as a run.

    A candidate that the config's limits reject ends as `ModelStatus.Invalid` and uses no budget. Call `shutdown` at
    the end. Callbacks run in the engine's thread, and a model's intermediate results arrive when it ends.

    Args:
        model_space: The space with its evaluator, as the strategy gets it.
        config: The budget, concurrency, limits and folder.
    """

    def __init__(self, model_space: ExecutableModelSpace, config: RetiariiExeConfig | None = None) -> None:
        super().__init__()
        self._model_space = model_space
        self._config = copy_of(config or RetiariiExeConfig())
        self._search = FedExperiment(_source_of(model_space), model_space.evaluator, self._trial_ended)
        self._resumed: Path | None = None
        self._changed = threading.Condition()
        self._models: list[ExecutableModelSpace] = []
        self._waiting: defaultdict[bytes, deque[ExecutableModelSpace]] = defaultdict(deque)
        self._recalled: set[int] = set()
        self._earlier: dict[bytes, tuple[int, Trial]] = {}
        """The results that a resumed run had already, each with its place in `_models`."""
        self._unfinished = self._spent = 0
        self._over = False

    @property
    def experiment(self) -> RetiariiExperiment:
        """The run, for its `trials`, `directory` and `report()`."""
        return self._search

    def submit_models(self, *models: ExecutableModelSpace) -> None:
        self._start()
        for model in models:
            if not model.status.frozen() or model.status.completed() or model.sample is None:
                raise ValueError(f'Only a model that is frozen and not yet trained can be submitted, not {model}.')
            for event in self._submit(model):
                self.dispatch_model_event(event)

    def _submit(self, model: ExecutableModelSpace) -> list[Any]:
        """Start `model`, or else return the events that end it at once."""
        sample, _ = self._search.space.mutate(model.sample)
        key = self._search.space.key(sample)
        with self._changed:
            if key in self._earlier:  # a strategy whose process was killed starts over, and need not train again
                place, trial = self._earlier.pop(key)
                self._models[place] = model
                return _events(model, trial)
            self._models.append(model)
            if self._over:
                return [TrainingEndEvent(model, ModelStatus.Interrupted)]
            self._expect(model, key)
        self._search.strategy.feed(sample)
        return []

    def list_models(self, status: ModelStatus | None = None) -> list[ExecutableModelSpace]:
        return [model for model in list(self._models) if status in (None, model.status)]

    def wait_models(self, *models: ExecutableModelSpace) -> None:
        self._wait(lambda: not self._unfinished or (bool(models) and all(each.status.completed() for each in models)))

    def idle_worker_available(self) -> bool:
        return self._wait(lambda: self._unfinished < self._config.trial_concurrency, _PATIENCE)

    def budget_available(self) -> bool:
        budget = self._config.max_trial_number or math.inf
        # A model that is yet to be rejected would give its part of the budget back.
        self._wait(lambda: self._spent < budget or not self._unfinished)
        return self._spent < budget and not self._over

    def shutdown(self) -> None:
        """End the workers and the run. Models that are still training run again when it is resumed."""
        self._search.end(interrupt=self._unfinished > 0)
        self._over = True

    def state_dict(self) -> dict[str, Any]:
        self._start()  # so that the first checkpoint names the run, whatever happens later
        return {'directory': str(self._search.directory) if self._search.thread else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._search.thread is not None:
            raise RuntimeError('This engine has started a run already: load the state into a new one.')
        self._resumed = state_dict['directory'] and Path(state_dict['directory'])
        self._start()

    def _start(self) -> None:
        if self._search.thread is None and not self._over:
            self._search.begin(self._config, self._resumed, self._recall, self._search_ended)
        self._raise_error()

    def _raise_error(self) -> None:
        if self._search.error is not None:
            raise self._search.error

    def _wait(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        if threading.current_thread() is self._search.thread:  # a callback, which nothing else could wake
            timeout = 0
        with self._changed:
            holds = self._changed.wait_for(condition, timeout)
        self._raise_error()
        return holds

    def _expect(self, model: ExecutableModelSpace, key: bytes) -> None:
        model.status = ModelStatus.Training
        self._waiting[key].append(model)
        self._unfinished += 1
        self._spent += 1

    def _recall(self, trial: Trial) -> bool:
        """List a stored trial of a resumed run as a model, and return whether it has ended for good."""
        space = self._search.space
        if trial.status == 'rejected':  # it may break a constraint, and then NNI refuses to freeze it
            return True
        model = self._model_space.freeze(space.source.exported(space.revived(trial.sample)))
        self._models.append(model)
        if was_interrupted(trial):
            self._expect(model, space.key(trial.sample))
            self._recalled.add(id(model))
            return False
        self._spent += 1
        self._earlier[space.key(trial.sample)] = len(self._models) - 1, trial
        for event in _events(model, trial):
            self.default_callback(event)
        return True

    def _trial_ended(self, trial: Trial) -> None:
        with self._changed:
            model = self._waiting[self._search.space.key(trial.sample)].popleft()
        self._finish(model, _events(model, trial), spent=trial.status != 'rejected')

    def _search_ended(self) -> None:
        with self._changed:
            self._over = True
            left = [model for models in self._waiting.values() for model in models]
            self._waiting.clear()
        for model in left:
            self._finish(model, [TrainingEndEvent(model, ModelStatus.Interrupted)], spent=False)

    def _finish(self, model: ExecutableModelSpace, events: list[Any], spent: bool) -> None:
        # The strategy never submitted a recalled model, and its callbacks would not know it.
        announce = self.default_callback if id(model) in self._recalled else self.dispatch_model_event
        try:
            for event in events:
                announce(event)
        finally:
            with self._changed:
                self._unfinished -= 1
                self._spent -= not spent
                self._changed.notify_all()


def _events(model: ExecutableModelSpace, trial: Trial) -> list[Any]:
    events = [IntermediateMetricEvent(model, value) for value in trial.intermediate_metrics]
    if trial.metric is not None:
        events.append(FinalMetricEvent(model, trial.metric))
    return [*events, TrainingEndEvent(model, _status_of(trial))]
