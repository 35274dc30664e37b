"""The object that a user runs, and asks for results."""

from __future__ import annotations

import os
import signal
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from typing_extensions import Self

from .. import strategy as strategies
from ..engines.scorers import InlineScorers
from ..engines.workers.worker import refuse_search_on_import
from ..errors import StoreError
from ..evaluator import Evaluator
from ..evaluator.base import Goal, goal_of
from ..mutators import Mutator, SearchSpace
from ..space.decision import Sample
from ..space.outside_changes import warn_of_lost_weights
from ..space.structure import is_module
from ..space.wrapper import is_space
from ..store.schema import STORE_FILE
from ..store.store import Store
from ..strategy import Strategy
from ..strategy.objectives import METRIC
from ..strategy.scheduler import Scheduler
from ..trial import COST_FIELDS, OptimizeMode, Ranking, Trial, values_of
from . import fields, loop, provenance
from .active_run import ActiveRun
from .config import RetiariiExeConfig, copy_of
from .console import Console
from .endings import Ending
from .learning import EarlierRun
from .results import Results
from .retraining import Repeats, Retrained, best_distinct, repeats_config, summarize
from .saved_config import described, save_config, saved_config
from .scoring import check_costs_are_known, times_of
from .trial_log import TrialLog

if TYPE_CHECKING:
    from ..report import Report


class RetiariiExperiment(Results):
    """A search: a space, an evaluator that trains its candidates, and a strategy that picks them.

    Args:
        base_model: An instance of a `@model_wrapper` class, or any module if `applied_mutators` edit it.
        evaluator: Such as `FunctionalEvaluator(train)`.
        applied_mutators: `ModuleMutator`s.
        strategy: By default `strategy.Bayesian()`.
    """

    def __init__(
        self,
        base_model: Any,
        evaluator: Evaluator,
        applied_mutators: Iterable[Mutator] | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        if isinstance(applied_mutators, Strategy):
            raise TypeError('The third argument is applied_mutators: pass the strategy as strategy=...')
        if strategy is not None and not isinstance(strategy, Strategy):
            raise TypeError(f'strategy must be an instance of a Strategy, such as strategy.Random(), not {strategy!r}.')
        if _is_from_nni(base_model) and strategy is not None and strategy.one_shot:
            raise TypeError(
                f'{type(strategy).__name__} needs a @model_wrapper space. For an NNI 3 ModelSpace, use a multi-trial '
                "strategy, or one of NNI's own one-shot strategies."
            )
        model = base_model
        if _is_from_nni(base_model) or _is_from_nni(evaluator):
            from ..compat.nni3 import adapt

            model, evaluator = adapt(base_model, evaluator)
        if not isinstance(evaluator, Evaluator):
            hint = ' Wrap it: FunctionalEvaluator(function).' if callable(evaluator) else ''
            raise TypeError(f'evaluator must be an Evaluator, not {evaluator!r}.{hint}')
        evaluator._check_usable()
        self.base_model = base_model
        self.evaluator = evaluator
        self.strategy = strategies.Bayesian() if strategy is None else strategy
        self._attach(SearchSpace(model, evaluator, applied_mutators), None)
        if is_module(base_model) and not self.strategy.one_shot:  # a supernet takes the instance's weights
            warn_of_lost_weights(base_model)
        self._goal = _direct(self.strategy, self.space)

    def _attach(self, space: SearchSpace | None, directory: Path | None) -> None:
        self._space = space
        self._directory = directory
        self._enqueued: deque[Sample] = deque()
        self._earlier: list[EarlierRun] = []
        self._run: ActiveRun | None = None
        self._config: RetiariiExeConfig | None = None
        self._drawn = False

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Read a run, finished or not, without the user's code. The result can be exported and reported, not run.

        Args:
            directory: The run's folder.
        """
        experiment = cls.__new__(cls)
        with Store(directory) as store:
            experiment._attach(None, store.directory)
            experiment._read(store)
        return experiment

    @property
    def optimize_mode(self) -> OptimizeMode:
        """Whether a larger or a smaller metric is better."""
        return self.strategy.optimize_mode if self._directory is None else super().optimize_mode

    def enqueue(self, sample: Mapping[str, Any]) -> None:
        """Try `sample` before any proposal, unless the run has tried it. The strategy learns from it.

        Args:
            sample: A choice for each label, as `export_top_models` gives.
        """
        if not isinstance(sample, Mapping):
            raise TypeError(f'enqueue takes one sample, a dict of labels and choices, not {sample!r}.')
        self._enqueued.append(self.space.mutate(sample)[0])
        if run := self._run:
            run.wake()

    def learn_from(self, directory: str | os.PathLike[str] | RetiariiExperiment, related: bool = False) -> None:
        """Have the next `run` or `resume` take in the results of another run, whose space may differ.

        Trials that are candidates here count as this run's own, outside its budget, and are not trained again. Those
        that only nearly fit steer the strategy, and the rest are reported.

        Args:
            directory: The other run's folder, or its experiment.
            related: Whether its results are from another task, such as another data set. Then they all only steer.
        """
        if isinstance(directory, RetiariiExperiment):
            directory = directory.directory
        fields.check_argument('directory', fields.path, directory)
        fields.check_argument('related', fields.flag, related)
        if self.strategy.one_shot:
            raise ValueError(
                f'{type(self.strategy).__name__} trains no candidate on its own, so it cannot learn from one.'
            )
        earlier = EarlierRun(directory, related)
        if not related and earlier.optimize_mode != self.strategy.optimize_mode:
            raise ValueError(
                f'{earlier.directory} was run to {earlier.optimize_mode} its metric, and this search is to '
                f'{self.strategy.optimize_mode} it. Give the strategy optimize_mode={earlier.optimize_mode!r}, or if '
                'the metrics differ, pass related=True.'
            )
        self._earlier.append(earlier)

    def run(self, config: RetiariiExeConfig | None = None, port: int | None = None, debug: bool = False) -> None:
        """Search in a new folder, and return when the search has ended. Ctrl-C ends it early.

        With `config.run_directory` it searches in that folder, or resumes the run that is there.

        Args:
            config: The budget, the limits and where trials run. By default `RetiariiExeConfig('local')`.
            port: Serves the report there, on loopback, while the search runs.
            debug: Has no effect. Scripts for NNI pass it.
        """
        config = RetiariiExeConfig() if config is None else config
        if isinstance(config, RetiariiExeConfig) and _holds_run(config.run_directory):
            return self.resume(config.run_directory, config, port)
        config = self._checked(config)
        settings, files = described(config)
        origin = {**provenance.origin(config, self.space, self.strategy), 'config': settings, 'ending': None}
        with Store.create(provenance.new_directory(config, self.space), origin, files) as store:
            self._search(store, config, [], port)

    def resume(
        self, directory: str | os.PathLike[str], config: RetiariiExeConfig | None = None, port: int | None = None
    ) -> None:
        """Continue a run with this experiment's space, evaluator and strategy, and by default its last config.

        Finished trials are kept, and interrupted ones run again in their folders. A larger budget extends the run.

        Args:
            directory: The run's folder.
            config: Replaces the stored one.
            port: As in `run`.
        """
        with Store.take(directory) as store:
            stored = store.trials()
            provenance.check_same_search(store, stored, self.space, self.strategy)
            config = self._checked(saved_config(store) if config is None else config)
            console = Console(config.log_level)
            self._keep_direction(store.get('optimize_mode'), console)
            if warning := provenance.note_changes(store, stored, self.space):
                console.warn(warning)
            store.set('ending', None)
            save_config(store, config)
            self._search(store, config, stored, port)

    def _keep_direction(self, stored: OptimizeMode, console: Console) -> None:
        """A strategy that was given no direction takes that of the run which it resumes."""
        self.strategy.optimize_mode = stored
        if self._goal.optimize_mode not in (None, stored):
            console.warn(
                f"This run was started to {stored} its metric and goes on so, but the evaluator's is one to "
                f'{self._goal.optimize_mode}. Start a new run, or export with '
                f'optimize_mode={self._goal.optimize_mode!r}.'
            )

    def stop(self) -> None:
        """End the search that another thread is running, if any, and leave it resumable. An inline trial ends first."""
        if run := self._run:
            run.stop('stop()')

    def _checked(self, config: RetiariiExeConfig) -> RetiariiExeConfig:
        refuse_search_on_import()
        if not isinstance(config, RetiariiExeConfig):
            raise TypeError(f"config must be a RetiariiExeConfig, such as RetiariiExeConfig('local'), not {config!r}.")
        if self._run is not None:
            raise RuntimeError('This experiment is running already.')
        if config.execution_engine == 'oneshot' and not self.strategy.one_shot:
            raise ValueError(
                f"execution_engine='oneshot' needs a one-shot strategy such as strategy.DARTS(), not "
                f'{type(self.strategy).__name__}.'
            )
        if isinstance(self.strategy, Scheduler) and config.early_stopping is not None:
            raise ValueError(f'{type(self.strategy).__name__} stops trials itself: leave config.early_stopping unset.')
        self.evaluator._check_usable()  # again, as it may have been changed since
        check_costs_are_known(config, self.space, self.strategy)
        return copy_of(config)

    def _search(self, store: Store, config: RetiariiExeConfig, stored: list[Trial], port: int | None) -> None:
        """Run the loop on an open store, and say how it ended."""
        self._directory = store.directory
        self._config = config
        self._trials = None
        self._drawn = False
        console = Console(config.log_level, times_of(config, self.strategy))
        ranking = self._settle_ranking(store, config, stored)
        self.strategy._entry_mode = ranking.optimize_mode if ranking.entry else None
        run = ActiveRun(
            config=config,
            space=self.space,
            strategy=self.strategy,
            base_model=self.base_model,
            seed=store.get('seed'),
            store=store,
            log=TrialLog(store, stored, config.keep_weights, ranking),
            console=console,
            stored=stored,
            enqueued=self._enqueued,
        )
        console.say(f'{"Resuming" if stored else "Searching in"} {store.directory}')
        console.say(self._objective(config, ranking))
        store.notify = console.warn
        self._run = run
        try:
            with console.showing_debug_log(), _served(store, port) as url:
                if url:
                    console.say(f'Follow it at {url}')
                with run.catching_signals():
                    ending = self._loop(run)
                store.set('ending', str(ending))
                store.commit()
                console.conclude(run.log, ending, store.directory)
                if run.log.best and not run.interruption:
                    self._draw_best(store, config, run.scorers)
        finally:
            self._run = None
            if run.scorers:
                run.scorers.close()
        if run.terminated:
            sys.exit(128 + signal.SIGTERM)

    def _settle_ranking(self, store: Store, config: RetiariiExeConfig, stored: list[Trial]) -> Ranking:
        """Store the strategy's objectives. Given none, a resumed run keeps its own, unless they rank no trial."""
        # With one of these as `minimize_cost`, released programs get the front of memory, and ties in order of id.
        if self.strategy._named_objectives() and self.strategy.minimize_cost not in COST_FIELDS:
            objectives = self.strategy._all_objectives(config.measures)
            store.set('objectives', list(objectives.items()))
            return Ranking.of(self.strategy.optimize_mode, objectives)
        ranking = store.ranking()
        if ranking.entry is None or any(ranking.entry in values_of(trial) for trial in stored):
            return ranking
        store.set('objectives', [])
        return Ranking(self.strategy.optimize_mode)

    def _objective(self, config: RetiariiExeConfig, ranking: Ranking) -> str:
        """What is optimized, and which way."""
        metric = self._goal.metric_name or "the evaluator's result"
        objectives = self.strategy._all_objectives(config.measures)
        verbs = {'maximize': 'maximizing', 'minimize': 'minimizing'}
        aims = ', and '.join(f'{verbs[mode]} {metric if name == METRIC else name}' for name, mode in objectives.items())
        sentence = f'{aims[0].upper()}{aims[1:]}.'
        if ranking.entry is None or ranking.entry in objectives:
            return sentence
        return f'{sentence} The best trials are still picked by {verbs[ranking.optimize_mode]} {ranking.entry}.'

    def _draw_best(self, store: Store, config: RetiariiExeConfig, scorers: InlineScorers | None = None) -> None:
        if config.profiler or self.evaluator.knows_its_step:
            from .drawing import store_drawings

            store_drawings(store, self.space, config, scorers=scorers)
        self._drawn = True

    def _loop(self, run: ActiveRun) -> Ending:
        if self.strategy.one_shot:
            from . import oneshot_loop

            return oneshot_loop.search(run)
        return loop.search(run, self._earlier)

    def report(self, path: str | os.PathLike[str] | None = None, trials: Iterable[int] = ()) -> Report:
        """Write the run as one HTML file, by default in its folder. The result also shows inline in a notebook.

        Args:
            path: The file, or a folder for it.
            trials: The ids of trials that must have their pictures, however large the run. The steps that led to them
                are drawn too, unless the experiment comes from `load`, which lacks the code.
        """
        from ..report import write_report
        from .drawing import store_drawings

        wanted = list(trials)
        if wanted and self._space is not None:
            with Store.take(self.directory) as store:
                store_drawings(store, self.space, self._config or RetiariiExeConfig(), wanted)
        elif self._config and not self._drawn:  # the search was interrupted
            with suppress(StoreError), Store.take(self.directory) as store:  # a live run draws when it ends
                self._draw_best(store, self._config)
        return write_report(self.directory, path, wanted)

    def retrain(self, top_k: int = 3, seeds: int = 3, config: RetiariiExeConfig | None = None) -> list[Retrained]:
        """Train the best candidates again with new seeds, and return their results, the best mean first.

        The repeats are a run of their own, in `retrain/` inside this run's folder.

        Args:
            top_k: How many candidates.
            seeds: How many times each.
            config: By default that of the search. Its budget and its early stopping are not used.
        """
        fields.check_argument('top_k', fields.whole_number(1), top_k)
        fields.check_argument('seeds', fields.whole_number(1), seeds)
        space = self.space
        optimize_mode = self.optimize_mode
        with Store.take(self.directory) as store:
            ranking = store.ranking()
            best = best_distinct(store.trials(), ranking)[:top_k]
            config = repeats_config(config or self._config or RetiariiExeConfig(), store)
            strategy = Repeats([trial.sample for trial in best], seeds, optimize_mode, ranking)
            repeats = RetiariiExperiment(space.source, self.evaluator, space.mutators, strategy)
            repeats.run(config)
            results = summarize(best, repeats.trials, ranking)
            for result in results:
                store.attach('retrained', result.metrics, result.trial_id)
        console = Console(config.log_level)
        console.say('\n'.join(['\nRetrained', *map(str, results)]))
        if any(result._seeds_had_no_effect for result in results):
            console.warn(
                'Repeats gave the very same result, so their spread says nothing. If the evaluator sets a seed of its '
                "own, as Hugging Face's Trainer does, give it current_trial().seed."
            )
        return results


def _holds_run(directory: str | os.PathLike[str] | None) -> TypeGuard[str | os.PathLike[str]]:
    return directory is not None and Path(directory, STORE_FILE).expanduser().exists()


def _is_from_nni(value: object) -> bool:
    if is_space(value):  # such as those of `nni.retiarii.hub`
        return False
    return any(cls.__module__.partition('.')[0] == 'nni' for cls in type(value).__mro__)


def _direct(strategy: Strategy, space: SearchSpace) -> Goal:
    """Give a strategy that has no direction that of the evaluator's metric. The goal has a direction only then."""
    named = getattr(strategy, 'reward_metric_name', None)  # one-shot strategies have this
    if strategy._has_direction:
        return Goal(named or space.evaluator.metric_name, None)
    goal = goal_of(space, named, validation_only=strategy.one_shot)
    if goal.optimize_mode:
        strategy.optimize_mode = goal.optimize_mode
    return goal


def _served(store: Store, port: int | None) -> AbstractContextManager[str | None]:
    if port is None:
        return nullcontext()
    from ..report import serving

    return serving(store.directory, port)
