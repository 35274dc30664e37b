"""Strategies of NNI 2 that submit models from their own `run`, and the functions that they call.

`run` keeps the caller's thread, where Ctrl-C reaches it wherever it waits, and the loop gets another one.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..experiment import RetiariiExeConfig
from ..experiment.active_run import ActiveRun
from ..experiment.endings import Ending
from ..experiment.results import Results
from ..mutators import Model, ModelStatus, Mutation, Mutator, SearchSpace, extract_mutation_from_pt_module
from ..trial import Trial, awaits_cost, is_own, was_interrupted
from .feed import NniStrategy

__all__ = [
    'budget_exhausted',
    'is_stopped_exec',
    'list_models',
    'query_available_resources',
    'submit_models',
    'wait_models',
]

_PATIENCE = 1.0  # seconds for which a strategy may go on polling a search that is over
_PAUSE = 0.01  # keeps a strategy that polls without sleeping from starving the loop of the GIL

_listed: list[Results] = []  # the latest experiment with a built-in strategy


class _SearchOver(BaseException):
    """Ends a `run` that waits for what will never come. `except Exception` lets it pass."""


class _WatchedModel(Model):
    """A model that can be submitted. Its search sees when the strategy looks for its result."""

    def __init__(self, space: SearchSpace, history: Iterable[Mutation] = ()) -> None:
        super().__init__(space, history)
        self.metric: float | None = None
        self.intermediate_metrics: list[float] = []

    def take_result(self, trial: Trial) -> None:
        """Show how `trial` has ended."""
        self.intermediate_metrics = list(trial.intermediate_metrics)
        self.metric = trial.metric
        self.status = ModelStatus.Failed if trial.metric is None else ModelStatus.Trained  # last, as it is polled

    def __getattribute__(self, name: str) -> Any:
        if name in ('status', 'metric') and vars(self)['status'] is ModelStatus.Training and Submissions.latest:
            Submissions.latest.polled()
        return super().__getattribute__(name)


class Submissions:
    """One search of a strategy that has `run`: the models that it submits, and how far they have come."""

    latest: Submissions | None = None
    """What this module's functions answer from. It outlasts the search, for `list_models`."""

    def __init__(self, run: ActiveRun, feed: NniStrategy) -> None:
        self.models: list[Model] = []
        self._run = run
        self._feed = feed
        self._changed = threading.Condition()
        self._waiting: defaultdict[bytes, deque[_WatchedModel]] = defaultdict(deque)
        self._unfinished: set[_WatchedModel] = set()
        self._budget_left = run.config.max_trial_number or math.inf
        self._has_begun = False
        self._is_over = False
        self._is_in_strategy = False
        self._polled_in_vain_since: float | None = None

        # Trials that the run has without the strategy's asking. Each answers one submission of its sample.
        self._unclaimed: defaultdict[bytes, deque[Trial]] = defaultdict(deque)
        self._restarting: Counter[bytes] = Counter()

    def _recall(self) -> None:
        """Take note of the stored trials of a resumed run, which the loop then need not pass on."""
        self._feed.known = set()
        for trial in self._run.stored:
            if trial.status == 'paused' or was_interrupted(trial) or awaits_cost(trial):
                self._restarting[self._run.space.key(trial.sample)] += 1
            else:
                self._feed.known.add(trial.id)
                self.trial_ended(trial)

    def search(self, strategy: Any) -> Ending:
        """Call `strategy.run` beside the loop, and return when both have ended."""
        Submissions.latest = self
        model, mutators = extract_mutation_from_pt_module(self._run.space.source, self._run.space.evaluator)
        self._recall()
        self._feed.open(self._run)
        with ThreadPoolExecutor(1, 'retiarii-search') as thread:
            ending = thread.submit(self._loop)
            try:
                self._call(strategy, _WatchedModel(model.space), mutators)
            except BaseException:
                self._run.stop('an error in the strategy')
                raise
            self._feed.close()
            return ending.result()

    def _loop(self) -> Ending:
        try:
            return self._feed.search(self._run)
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def _call(self, strategy: Any, base_model: Model, mutators: list[Mutator]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_begun or self._is_over)
        self._run.on_signal = self._interrupt
        try:
            self._is_in_strategy = True
            if not (self._is_over or self._run.interruption):
                strategy.run(base_model, mutators)
        except KeyboardInterrupt:
            self._run.stop('Ctrl-C')
        except _SearchOver:
            self._run.console.say(f'{type(strategy).__name__}.run() was ended, as no more models will be trained.')
        finally:
            self._is_in_strategy = False

    def _interrupt(self) -> None:
        if self._is_in_strategy:
            raise KeyboardInterrupt

    def begun(self) -> None:
        """Hear that the loop has its engine, and takes samples."""
        with self._changed:
            self._has_begun = True
            self._changed.notify_all()

    def trial_ended(self, trial: Trial) -> None:
        """Give the model that was submitted for `trial` its result, or keep that for one that may come."""
        key = self._run.space.key(trial.sample)
        with self._changed:
            if trial.status != 'rejected' and is_own(trial):
                self._budget_left -= 1
            if self._waiting[key]:
                self._finish(self._waiting[key].popleft(), trial)
            else:
                self._unclaimed[key].append(trial)
                if trial.id not in self._feed.known:
                    self._restarting -= Counter([key])
            self._changed.notify_all()

    def _finish(self, model: _WatchedModel, trial: Trial) -> None:
        model.take_result(trial)
        self._unfinished.discard(model)

    def submit(self, model: Model) -> None:
        """Have `model` trained in its turn."""
        if not isinstance(model, _WatchedModel):
            raise TypeError(f'submit_models takes models that mutators have made from base_model, not {model!r}.')
        if self._is_over or self._budget_left <= 0:
            raise _SearchOver if self._is_in_strategy else RuntimeError('The search is over, and takes no models.')
        sample, _ = self._run.space.mutate(model.decided)
        key = self._run.space.key(sample)
        with self._changed:
            self.models.append(model)
            if self._unclaimed[key]:
                self._finish(model, self._unclaimed[key].popleft())
                return
            model.status = ModelStatus.Training
            self._unfinished.add(model)
            self._waiting[key].append(model)
            if self._restarting[key]:
                self._restarting[key] -= 1
            else:
                self._feed.feed(sample)

    def wait(self, models: Iterable[Model]) -> None:
        """Return once none of `models` is unfinished."""
        wanted = set(models)
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or wanted.isdisjoint(self._unfinished))
            if self._is_in_strategy and not wanted.isdisjoint(self._unfinished):
                raise _SearchOver

    def idle_workers(self) -> int:
        """How many more models would start at once."""
        with self._changed:
            busy = len(self._unfinished) + self._restarting.total()
            idle = min(self._run.config.trial_concurrency, self._budget_left) - busy
        if idle > 0 and not self._is_over:
            return int(idle)
        self.polled()
        time.sleep(_PAUSE)
        return 0

    def is_over(self) -> bool:
        """Whether no model will be trained any more. A strategy that is told so finds the rest of them failed."""
        with self._changed:
            is_over = self._is_over or self._budget_left <= 0
            if is_over:
                for model in self._unfinished:
                    model.status = ModelStatus.Failed
                self._unfinished.clear()
        return is_over

    def polled(self) -> None:
        """End a strategy that keeps looking for a worker or a result, if there will be none."""
        if self._is_over and self._is_in_strategy:
            self._polled_in_vain_since = self._polled_in_vain_since or time.monotonic()
            if time.monotonic() - self._polled_in_vain_since > _PATIENCE:
                raise _SearchOver


class SubmittingStrategy(NniStrategy):
    """Stands for the user's strategy in an experiment, and shows its attributes."""

    def __init__(self, strategy: Any) -> None:
        self._original = strategy
        self.name = type(strategy).__name__
        mode = getattr(strategy, 'optimize_mode', None)
        is_chosen = mode == 'minimize' or vars(strategy).get('optimize_mode') == 'maximize'
        super().__init__(lambda trial: self._submissions.trial_ended(trial), mode if is_chosen else None)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get('_original'), name)

    def check(self, config: RetiariiExeConfig, space: SearchSpace) -> None:
        """Refuse a search in which `run` cannot work beside the loop."""
        if space.mutators:  # each thread would build networks, which patches torch for the other too
            raise ValueError(
                f'{self.name}.run() cannot be used with ModuleMutators. Put LayerChoices in the model, or give the '
                'strategy ask() and tell().'
            )
        if config.execution_engine == 'oneshot':
            raise ValueError(
                f"{self.name}.run() cannot train a supernet. With execution_engine='oneshot', use a one-shot strategy "
                'such as strategy.DARTS(), or a trainer such as DartsTrainer.'
            )
        if config.training_service.platform == 'inline':
            raise ValueError(
                f'{self.name}.run() goes on during trials, so it would share the random generators of inline ones. '
                "Use RetiariiExeConfig('local')."
            )

    def export_top_models(self, top_k: int) -> Any:
        """What the user's strategy exports. As in NNI, `NotImplementedError` leaves that to the experiment."""
        if not hasattr(self._original, 'export_top_models'):
            raise NotImplementedError
        return self._original.export_top_models(top_k=top_k)

    def reset(self) -> None:
        self._submissions.begun()

    def drive(self, run: ActiveRun) -> Ending:
        """Let the user's strategy decide what `run` tries."""
        run.store.set('strategy', self.name)
        if run.stored:
            run.console.warn(
                f'{self.name}.run() starts over, and hears of an earlier trial only if it submits that model again. '
                'Seed it, so that it takes the same course.'
            )
        self._submissions = Submissions(run, self)
        return self._submissions.search(self._original)


def list_models_of(experiment: Results) -> None:
    """Have `list_models` answer from the trials of `experiment`, whose strategy submits nothing."""
    Submissions.latest = None
    _listed[:] = [experiment]


def _model_of(trial: Trial, space: SearchSpace) -> Model:
    model = _WatchedModel(space, space.mutate(trial.sample)[1].history)
    model.model_id = trial.id
    model.take_result(trial)
    if trial.status in ('running', 'paused'):
        model.status = ModelStatus.Training
    return model


def _submissions() -> Submissions:
    if Submissions.latest is None:
        raise RuntimeError(
            'This function is for a strategy with a run() of its own, once RetiariiExperiment.run has started it. '
            "The results of any search are in the experiment's `trials`."
        )
    return Submissions.latest


def submit_models(*models: Model) -> None:
    """Have the models trained, each in its turn, and return at once."""
    for model in models:
        _submissions().submit(model)


def wait_models(*models: Model) -> None:
    """Return once each of these submitted models is trained or has failed."""
    _submissions().wait(models)


def list_models() -> list[Model]:
    """Every model that the latest search has submitted or started to train, the first one first."""
    if Submissions.latest is None and _listed:
        [experiment] = _listed
        return [_model_of(trial, experiment.space) for trial in experiment.trials if trial.status != 'rejected']
    return list(_submissions().models)


def query_available_resources() -> int:
    """How many more models would start at once, within `trial_concurrency` and the budget."""
    return _submissions().idle_workers()


def budget_exhausted() -> bool:
    """Whether the search is over."""
    return _submissions().is_over()


def is_stopped_exec(model: Model) -> bool:
    """Whether the model is trained or has failed."""
    return model.status in (ModelStatus.Trained, ModelStatus.Failed)
