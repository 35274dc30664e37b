"""Which networks are drawn when a search ends, and how long that may take."""

from __future__ import annotations

import logging
import math
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ...engines.workers.lifeline import WorkerDied
from ...errors import WorkerError
from ...mutators import SearchSpace
from ...store.gallery import Frame, Gallery, GalleryWriter
from ...store.lineage import ancestry, inherited_mutations, no_such_trial
from ...store.pictures import Picture
from ...store.store import Store
from ...strategy.objectives import front_of
from ...trial import COST_FIELDS, Cost, PlanJson, Ranking, Trial, is_own, pareto_front
from ..config import RetiariiExeConfig, seconds
from .drawers import InlineDrawer, PictureRequest, WorkerDrawer, open_drawer

if TYPE_CHECKING:
    from ...engines.scorers import InlineScorers

_logger = logging.getLogger(__name__)

_BEST = 3
_MOST_TRIALS = 400
_TRIALS_SECONDS = 60.0
_STEPS_SECONDS = 5.0, 120.0  # between these, the steps get a share of the time that the search took
_STEPS_SHARE = 0.05
_OTHERS_SECONDS = 1.0, 120.0  # the other trials get such a share too, unless it is below the first of these
_PICTURE_SECONDS = 10.0, 30.0  # the least that one picture is given, and the default

_HUNG_OR_CRASHED = (TimeoutError, WorkerDied, WorkerError)


class _HistoryStep(NamedTuple):
    """The network after the first `mutations` of a trial's history."""

    trial: Trial
    mutations: int

    @property
    def is_last(self) -> bool:
        """Whether it is the trial's own network."""
        return self.mutations == len(self.trial.history)

    @property
    def plan(self) -> PlanJson | None:
        return self.trial.checkpoint_plan if self.is_last else None


class _Round(NamedTuple):
    """Networks to draw, the more useful first, and the time that they have together."""

    steps: list[_HistoryStep]
    seconds: float


def store_drawings(
    store: Store,
    space: SearchSpace,
    config: RetiariiExeConfig,
    trials: Iterable[int] | None = None,
    scorers: InlineScorers | None = None,
) -> None:
    """Store the pictures that are missing on the way to some trials.

    Ctrl-C ends it at once, and what has been drawn so far is kept.

    Args:
        store: The run, open for writing.
        space: The run's space, with its evaluator.
        config: It gives the example inputs, the platform and the time that one picture may take.
        trials: Their ids. By default the best and the Pareto front are drawn, and then the others, within a time
            budget, and a failure is only logged.
        scorers: Those of the search, whose warm process is borrowed.
    """
    if config.profiler is None and not (space.evaluator and space.evaluator.knows_its_step):
        if trials is not None:
            warnings.warn('No graph can be drawn without a profiler: set config.profiler.', stacklevel=3)
        return
    stored = store.trials()
    if trials is not None:
        rounds = _rounds_for(stored, list(trials))
        try:
            _draw(store, space, config, scorers, stored, rounds)
        except _HUNG_OR_CRASHED as error:
            _logger.debug('Drawing ended early.', exc_info=True)
            warnings.warn(f'Not every graph could be drawn. {error}', stacklevel=3)
        return
    try:
        rounds = _rounds_for_the_best(stored, store.ranking(), _front(stored, store))
        _draw(store, space, config, scorers, stored, rounds)
    except _HUNG_OR_CRASHED:
        _logger.debug('Drawing ended early.', exc_info=True)
    except Exception:  # the results are safe, and the report does without pictures
        _logger.warning('The best trials could not be drawn for the report.', exc_info=True)


def _rounds_for(trials: list[Trial], ids: list[int]) -> list[_Round]:
    by_id = {trial.id: trial for trial in trials}
    for trial_id in ids:
        if trial_id not in by_id:
            raise ValueError(no_such_trial(trial_id, by_id))
    ends, between = _steps_to([by_id[trial_id] for trial_id in ids], by_id, most_trials=None)
    return [_Round(ends, math.inf), _Round(between, math.inf)]


def _front(trials: list[Trial], store: Store) -> list[Trial]:
    """That of the run's objectives if it has several, and else that of the metric and memory."""
    objectives = dict(store.get('objectives', []))
    return front_of(trials, objectives) if len(objectives) > 1 else pareto_front(trials, store.get('optimize_mode'))


def _rounds_for_the_best(trials: list[Trial], ranking: Ranking, front: list[Trial]) -> list[_Round]:
    wanted = [*ranking.best(trials)[:_BEST], *front]
    by_id = {trial.id: trial for trial in trials}
    ends, between = _steps_to(wanted, by_id, _MOST_TRIALS)
    share = _STEPS_SHARE * _elapsed(trials)
    least, most = _STEPS_SECONDS
    rounds = [_Round(ends, _TRIALS_SECONDS), _Round(between, min(max(least, share), most))]

    least, most = _OTHERS_SECONDS
    if share >= least:
        everyone = _distinct([*ranking.best(trials), *trials])[:_MOST_TRIALS]
        ends, between = _steps_to(everyone, by_id, _MOST_TRIALS)
        rounds.append(_Round([*ends, *between], min(share, most)))
    return rounds


def _steps_to(
    wanted: list[Trial], by_id: Mapping[int, Trial], most_trials: int | None
) -> tuple[list[_HistoryStep], list[_HistoryStep]]:
    """The networks of `wanted` and their ancestors, and those on the way between them. The more useful come first."""
    ancestors = _distinct(ancestor for trial in wanted for ancestor in reversed(ancestry(trial, by_id)))
    drawn = _distinct([*wanted, *ancestors])[:most_trials]
    ends = _own_networks(drawn)

    drawn_ids = {trial.id for trial in drawn}
    between: list[_HistoryStep] = []
    for trial in ancestors:
        if trial.id not in drawn_ids:
            continue
        first = inherited_mutations(trial, by_id)
        if trial.parent_id:  # that network is the parent's own
            first += 1
        between += [_HistoryStep(trial, count) for count in reversed(range(first, len(trial.history)))]
    return ends, between


def _own_networks(trials: list[Trial]) -> list[_HistoryStep]:
    """One that the scorer has failed to profile would only fail again, or hang."""
    profiled = [trial for trial in trials if trial.cost or 'unknown_cost' not in trial.details]
    return [_HistoryStep(trial, len(trial.history)) for trial in profiled]


def _distinct(trials: Iterable[Trial]) -> list[Trial]:
    return list({trial.id: trial for trial in trials}.values())


def _elapsed(trials: list[Trial]) -> float:
    spans = [(trial.started, trial.finished) for trial in trials if trial.started and trial.finished and is_own(trial)]
    return max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0


class _Album:
    """Has the networks drawn that the gallery lacks, each sample once, and writes them."""

    def __init__(self, store: Store, space: SearchSpace, trials: list[Trial]) -> None:
        self._space = space
        self._gallery = Gallery(store, trials)
        self._writer = GalleryWriter(store)
        self._frames: dict[bytes, Frame] = {}  # by the key of their sample

    def lacks(self, step: _HistoryStep) -> bool:
        """A trial that is there is noted, since a step may lead to the same network."""
        frame = self._gallery.frame(*step)
        cost = step.trial.cost
        if frame and 'graph' in frame and 'traced' not in frame and cost and step.is_last and not step.plan:
            self._frames[self._space.key(step.trial.sample)] = Frame(graph=frame['graph'], cost=_figures(cost))
        return frame is None

    def draw(self, step: _HistoryStep, drawer: InlineDrawer | WorkerDrawer, timeout: float) -> None:
        if self._gallery.frame(*step) is not None:  # an earlier round had it too
            return
        trial = step.trial
        if step.is_last:
            request = PictureRequest(trial.sample, plan=step.plan)
        else:
            decided = {mutation.label: mutation.value for mutation in trial.history[: step.mutations]}
            request = PictureRequest(decided, known=set(self._frames))
        drawing = drawer.draw(request, timeout)
        if drawing.traceback:
            _logger.debug('Trial %d, after %d mutations:\n%s', trial.id, step.mutations, drawing.traceback)
        if step.is_last:
            self._gallery.pictures[trial.id] = self._frame_of(drawing.picture, drawing.cost)
            self._writer.put_picture(trial.id, self._gallery.pictures[trial.id])
        if drawing.key not in self._frames:
            self._frames[drawing.key] = self._frame_of(replace(drawing.picture, timeline=None), drawing.cost)
        if not step.is_last:
            steps = self._gallery.steps.setdefault(trial.id, {})
            steps[str(step.mutations)] = self._frames[drawing.key]
            self._writer.put_steps(trial.id, {count: each for count, each in steps.items() if 'traced' not in each})

    def _frame_of(self, picture: Picture, cost: Cost | None) -> Frame:
        frame = self._writer.frame_of(picture)
        if cost:
            frame['cost'] = _figures(cost)
        return frame


def _figures(cost: Cost) -> list[int]:
    return [cost[name] for name in COST_FIELDS]


def _draw(
    store: Store,
    space: SearchSpace,
    config: RetiariiExeConfig,
    scorers: InlineScorers | None,
    trials: list[Trial],
    rounds: list[_Round],
) -> None:
    """Draw what is missing of each round's steps, for as many seconds as the round has."""
    album = _Album(store, space, trials)
    missing = [_Round([step for step in steps if album.lacks(step)], budget) for steps, budget in rounds]
    if not any(steps for steps, _ in missing):
        return
    least, default = _PICTURE_SECONDS
    most = seconds(config.max_scoring_duration) or default
    try:
        with open_drawer(store, space, config, scorers) as drawer:
            for steps, budget in missing:
                deadline = time.monotonic() + budget
                for step in steps:
                    left = deadline - time.monotonic()
                    if left < 0:
                        break
                    album.draw(step, drawer, timeout=max(least, min(left, most)))
    finally:
        store.commit()
