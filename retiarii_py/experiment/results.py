"""What a run has found."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._util.checks import suggestion
from ..mutators import SearchSpace
from ..store.store import Store
from ..strategy.objectives import METRIC, Objectives, checked, completed, front_of, value_of
from ..trial import COST_NAMES, OptimizeMode, Trial, values_of
from . import fields
from .dataframe import dataframe_of
from .weights import trained_model

if TYPE_CHECKING:
    import pandas

_FORMATTERS = fields.one_of('dict', 'instance', gone={'code': "No code is generated: use 'dict' with fixed_arch."})


class _Unnamed(str):
    """A default name, which can be told from the same name passed in."""


_MEMORY = _Unnamed('peak_reserved')


class Results:
    """The reading half of `RetiariiExperiment`. It follows the store, so it is current during a run too."""

    _space: SearchSpace | None = None
    _directory: Path | None = None
    _trials: list[Trial] | None = None
    _read_at: tuple[int, ...] | None = None
    """The stamp that the store had when `_trials` was read."""

    @property
    def space(self) -> SearchSpace:
        """The candidates: those of the model, of the mutators and of the evaluator."""
        if self._space is None:
            raise RuntimeError(
                'A loaded run has no code to build models with. Make the experiment as the search did, then call '
                'resume(directory): a finished run trains nothing more.'
            )
        return self._space

    @property
    def directory(self) -> Path:
        """The folder that holds everything about the run."""
        if self._directory is None:
            raise RuntimeError('This experiment has not run yet: call run() or resume() first.')
        return self._directory

    @property
    def trials(self) -> list[Trial]:
        """Every trial so far, in id order."""
        if self._directory is None:
            return []
        if self._trials is None or self._read_at != Store.stamp(self._directory):
            with Store(self._directory) as store:
                self._read(store)
        return list(self._trials or ())

    def _read(self, store: Store) -> None:
        self._read_at = Store.stamp(store.directory)
        self._trials = store.trials()

    @property
    def optimize_mode(self) -> OptimizeMode:
        """Whether a larger or a smaller metric is better."""
        with Store(self.directory) as store:
            return store.get('optimize_mode')

    def export_top_models(
        self, top_k: int = 1, optimize_mode: OptimizeMode | None = None, formatter: str = 'dict'
    ) -> list[Any]:
        """The best candidates, best first.

        They go by the metric. If the strategy's `objectives` leave that out, they go by the first of them that is an
        entry of the result. The other objectives break ties.

        Args:
            top_k: How many.
            optimize_mode: By default the run's direction.
            formatter: `'dict'` for samples, which `fixed_arch` takes. `'instance'` for modules that hold the weights
                that their trials saved.
        """
        fields.check_argument('top_k', fields.whole_number(1), top_k)
        with Store(self.directory) as store:
            ranking = store.ranking()
        if optimize_mode:
            ranking = dataclasses.replace(ranking, optimize_mode=optimize_mode)
        return self._export(ranking.best(self.trials)[:top_k], formatter)

    def export_pareto_front(
        self, cost: str | Sequence[str] | Objectives = _MEMORY, formatter: str = 'dict'
    ) -> list[Any]:
        """The candidates that no other beats in every objective, the best in the second objective first.

        Args:
            cost: The name of a cost, a measure or an entry of a dict result, or a list of such names, to trade against
                the metric (or against the first of `objectives` that leave it out). Less is better, unless the
                strategy's `objectives` said otherwise. A dict is read as `objectives` is. By default the strategy's
                `objectives`, or else `'peak_reserved'`.
            formatter: As in `export_top_models`.
        """
        trials = self.trials
        objectives = self._objectives_for(cost, trials)
        names = {METRIC}.union(*map(values_of, trials))
        for name in objectives if trials else ():
            if name in names:
                continue
            if name in COST_NAMES:
                raise ValueError('No trial has a cost, so there is no front: set config.profiler before the search.')
            known = sorted(names.union(COST_NAMES))
            raise ValueError(f'{name!r} is not a cost, a measure or an entry of a result.{suggestion(name, known)}')
        for name in objectives:
            lacking = sum(trial.status == 'succeeded' and math.isnan(value_of(trial, name)) for trial in trials)
            if lacking:
                warnings.warn(f'The front leaves out {lacking} trials that have no {name!r}.', stacklevel=2)
        return self._export(front_of(trials, objectives), formatter)

    def _objectives_for(self, cost: str | Sequence[str] | Objectives, trials: list[Trial]) -> Objectives:
        """What the argument of `export_pareto_front` stands for."""
        if isinstance(cost, Mapping):
            return completed(checked(cost), self.optimize_mode, {name for trial in trials for name in trial.measures})
        with Store(self.directory) as store:
            stored: Objectives = dict(store.get('objectives', []))
        if cost is _MEMORY and stored:
            return stored
        names = [cost] if isinstance(cost, str) else cost
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise TypeError(f'cost must be a name, a list of names or a dict of objectives, not {cost!r}.')
        directions = {METRIC: self.optimize_mode, **stored}
        first = next(iter(stored), METRIC)
        return {name: directions.get(name, 'minimize') for name in (first, *names)}

    def to_dataframe(self) -> pandas.DataFrame:
        """A row for each trial, and a column for each label, entry of a dict result, cost and measure."""
        return dataframe_of(self.trials)

    def _export(self, trials: list[Trial], formatter: str) -> list[Any]:
        fields.check_argument('formatter', _FORMATTERS, formatter)
        if not trials:
            warnings.warn(f'No trial in {self.directory} has succeeded, so there is nothing to export.', stacklevel=3)
        if formatter == 'instance':
            return [trained_model(self.space, trial) for trial in trials]
        space = self._space
        if space is None:
            return [dict(trial.sample) for trial in trials]
        return [space.source.exported(space.revived(trial.sample)) for trial in trials]
