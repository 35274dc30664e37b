"""Taking in the results of another run, whose space may have been narrower, wider or otherwise edited.

An earlier trial either counts as a result of this run, or only steers the strategy, or does not fit. It counts only if
it is of the same task, is exactly a candidate here, and passes this run's limits and filters. If it lacks a cost or a
measure that this run works out, it is scored again.
"""

from __future__ import annotations

import dataclasses
import math
import os
import shutil
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..cost.limits import Limits
from ..cost.measures import latency_settings
from ..cost.verdict import Verdict
from ..errors import SampleError
from ..mutators import SearchSpace
from ..space.decision import Sample
from ..space.values import from_json, is_stand_in, to_json
from ..store.store import Store
from ..trial import WEIGHTS_FILE, OptimizeMode, Origin, Trial, known_values, sign_of, was_interrupted
from .active_run import ActiveRun
from .changes import Recipe, differences, recipe_of
from .config import limits_of
from .proposals import Candidate

_STEERING = 'steering'
_REASONS_SHOWN = 5


class _DoesNotFit(Exception):
    """An earlier trial is no candidate of this space. The message says why."""


class EarlierRun:
    """What `learn_from` has read of a run."""

    def __init__(self, directory: str | os.PathLike[str], related: bool) -> None:
        self.related = related
        with Store(directory) as store:
            self.directory = store.directory
            self.created: float = store.get('created')
            self.optimize_mode: OptimizeMode = store.get('optimize_mode')
            self.ranking = store.ranking()
            self.space: dict[str, dict[str, Any]] = store.get('space')
            self.shapes: dict[str, list[int]] = store.get('shapes', {})
            self.recipe: Recipe | None = store.get('recipe')
            self.memory_limit: float | None = store.get('limits', {}).get('peak_reserved')
            self.latencies: dict[str, str] = store.get('latencies', {})
            self.shared_weights = store.attachment('oneshot') is not None
            self.trials = [trial for trial in store.trials() if _has_result(trial)]

    def origin_of(self, trial: Trial) -> Origin:
        """Where a trial of this run was trained."""
        return trial.details.get('origin') or Origin(run=str(self.directory), trial=trial.id)

    def scores(self) -> dict[int, float]:
        """By id; larger is better. An unfinished trial's counts as no better than the median finished one's."""
        sign = sign_of(self.ranking.optimize_mode)
        scores = {trial.id: sign * self.ranking.value(trial) for trial in self.trials}
        # Where an entry of the result ranks them, one that lacks it counts as the worst.
        worst = min(filter(math.isfinite, scores.values()), default=0.0)
        scores = {trial_id: score if math.isfinite(score) else worst for trial_id, score in scores.items()}
        finished = [scores[trial.id] for trial in self.trials if trial.status == 'succeeded']
        for trial in self.trials:
            if finished and trial.status != 'succeeded':
                scores[trial.id] = min(scores[trial.id], statistics.median_low(finished))
        return scores


def _mark(trial: Trial) -> int | str:
    """By which a trial is known to have been taken in. A paused one is taken in again once it has ended."""
    return f'{trial.id} paused' if trial.status == 'paused' else trial.id


def _has_result(trial: Trial) -> bool:
    return trial.metric is not None and trial.status in ('succeeded', 'pruned', 'paused') and not was_interrupted(trial)


def take_in(run: ActiveRun, earlier: EarlierRun, needed: set[str], score: Callable[[Sample], Verdict | None]) -> None:
    """Add the trials of `earlier` that count to the run's own, store those that only steer, and say what was done.

    `score` gives the verdict on one that lacks any of the costs and measures `needed`, or `None` if the run is stopped.
    """
    steering = run.store.attachment(_STEERING) or {}
    source = f'{earlier.created}/{earlier.related}'  # unlike its path, this survives a move
    taken = steering.setdefault(source, {'related': earlier.related, 'seen': [], 'results': []})
    seen = set(taken['seen'])
    trials = [trial for trial in earlier.trials if _mark(trial) not in seen]
    if not trials and seen:  # a script that is run again calls `learn_from` again
        return
    translator = _Translator(earlier, run.space)
    tried = {run.space.key(trial.sample) for trial in run.stored}
    limits = limits_of(run.config)
    latencies = latency_settings(run.config.measures)
    outdated = any(earlier.latencies.get(name) != settings for name, settings in latencies.items())
    scores = earlier.scores()
    misfits: Counter[str] = Counter()
    counted = steers = 0
    for trial in trials:
        try:
            sample, is_exact = translator.translate(trial.sample)
        except _DoesNotFit as reason:
            misfits[str(reason)] += 1
            taken['seen'].append(_mark(trial))
            continue
        counts = is_exact and not (earlier.related or earlier.shared_weights or trial.status == 'paused')
        counts = counts and _passes_model_filter(sample, run)
        known = Verdict(trial.cost, details=trial.details)
        if counts and (outdated or not needed <= known.values.keys()):
            verdict = score(sample)
            if verdict is None:
                break  # the rest are not marked as seen, so the next call takes them in
            counts = verdict.refusal is None
            known = _updated(known, verdict)
        elif counts:
            counts = _is_within(trial, earlier, limits, run)
        taken['seen'].append(_mark(trial))
        if counts:
            if run.space.key(sample) not in tried:
                tried.add(run.space.key(sample))
                run.stored.append(_as_own(run, trial, sample, known, earlier))
                counted += 1
        else:
            taken['results'].append([{label: to_json(value) for label, value in sample.items()}, scores[trial.id]])
            steers += 1
    run.store.attach(_STEERING, steering)
    run.store.commit()
    run.console.say(f'From {earlier.directory}: {counted} trials count as results, and {steers} only steer.')
    _warn(run, earlier, misfits, counted)


def steer(run: ActiveRun) -> None:
    """Give the strategy, once it has begun, the stored results that only steer."""
    for taken in (run.store.attachment(_STEERING) or {}).values():
        results = [
            ({label: from_json(each) for label, each in sample.items()}, score) for sample, score in taken['results']
        ]
        if results:
            run.strategy.steer(results, taken['related'])


def _warn(run: ActiveRun, earlier: EarlierRun, misfits: Counter[str], counted: int) -> None:
    if not earlier.trials:
        run.console.warn(f'{earlier.directory} has no results to learn from.')
    if misfits:
        listed = ''.join(f'\n  {count}: {reason}' for reason, count in misfits.most_common(_REASONS_SHOWN))
        run.console.warn(f'{misfits.total()} trials of {earlier.directory} do not fit this space:{listed}')
    changed = differences(earlier.recipe, recipe_of(run.space), of_model=False) if counted and earlier.recipe else []
    if changed:
        listed = ''.join(f'\n  {difference}' for difference in changed)
        run.console.warn(
            f'The results of {earlier.directory} are ranked with those of this run, but were trained differently. If '
            f'they are not comparable, start again with learn_from(..., related=True).{listed}'
        )


def _is_within(trial: Trial, earlier: EarlierRun, limits: Limits, run: ActiveRun) -> bool:
    """Whether what is stored of a trial shows that this run would have admitted it."""
    values = known_values(trial.cost, trial.details)
    if 'peak_reserved' in values and earlier.memory_limit:  # it fitted under that cap, whatever it reserves without one
        values['peak_reserved'] = min(values['peak_reserved'], earlier.memory_limit)
    if limits.refusal(values):
        return False
    cost_filter = run.config.cost_filter
    return cost_filter is None or (trial.cost is not None and bool(cost_filter(trial.cost)))


def _updated(stored: Verdict, fresh: Verdict) -> Verdict:
    """What is known of a trial that was scored again. Its measures are this run's alone."""
    details = stored.details.copy()
    details.pop('measures', None)
    details.pop('unknown_cost', None)
    return Verdict(fresh.cost or stored.cost, details=details | fresh.details, picture=fresh.picture)


def _passes_model_filter(sample: Sample, run: ActiveRun) -> bool:
    model_filter = run.strategy.model_filter
    return model_filter is None or bool(model_filter(run.space.mutate(sample)[1]))


def _as_own(run: ActiveRun, trial: Trial, sample: Sample, known: Verdict, earlier: EarlierRun) -> Trial:
    """Write a copy of an earlier trial as one of this run, with its weights if they are still there."""
    sample, model = run.space.mutate(sample)
    verdict = known.with_details({'origin': earlier.origin_of(trial)})
    blank = run.log.new_trial(Candidate(sample, model, model.history), verdict)
    own = dataclasses.replace(
        blank,
        status=trial.status,
        metric=trial.metric,
        metrics=trial.metrics,
        error=trial.error,
        started=trial.started,
        finished=trial.finished,
    )
    run.log.put(own)
    for step, value in enumerate(trial.intermediate_metrics):
        run.log.put_intermediate(own, step, value)
    weights = Path(trial.directory or '', WEIGHTS_FILE)
    if own.directory and weights.exists():
        own.directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(weights, own.directory)
    return own


class _Translator:
    """From the samples of an earlier space to those of this one."""

    def __init__(self, earlier: EarlierRun, space: SearchSpace) -> None:
        self._earlier = earlier
        self._space = space
        self._described = space.describe()
        self._shapes = space.source.blueprint.shapes
        self._shapes_compare = not earlier.related and _first_values(earlier.space) == _first_values(self._described)
        """Whether a layer that was not edited has the same shapes in both runs."""

    def translate(self, earlier: Sample) -> tuple[Sample, bool]:
        """The candidate here, and whether it is exactly the earlier one: no label is new, and none is gone."""
        for label, value in earlier.items():
            self._check_is_distinct(label, value)
        renamed = {label: self._layer(label, value) for label, value in earlier.items()}
        try:
            self._space.check(renamed)
        except SampleError as error:
            raise _DoesNotFit(error) from None
        sample = self._space.nearest(renamed)
        if not sample.keys() & earlier.keys():
            raise _DoesNotFit('it has no label in common with this space')
        return sample, sample.keys() == earlier.keys()

    def _check_is_distinct(self, label: str, value: object) -> None:
        """Of candidates that print alike, such as lambdas, only the position is stored, which an edit can shift."""
        if not is_stand_in(value) or label not in self._described:
            return
        before = self._earlier.space.get(label, {}).get('candidates', [])
        now = self._described[label]['candidates']
        twins = [sum(is_stand_in(each) and each['repr'] == value['repr'] for each in side) for side in (before, now)]
        if before != now and max(twins) > 1:
            raise _DoesNotFit(f'the candidates of {label!r} have changed, and several print as {value["repr"]}')

    def _layer(self, label: str, name: object) -> object:
        """The present name of a `LayerChoice`'s candidate. In a list that is a position, which an edit can shift."""
        before, now = self._earlier.space.get(label, {}), self._described.get(label, {})
        if not (before.get('types') and now.get('types')) or name not in before['candidates']:
            return name
        layer_type = before['types'][before['candidates'].index(name)]
        alike = [each for each, its_type in zip(now['candidates'], now['types'], strict=True) if its_type == layer_type]
        shapes = _shapes_of(self._earlier.shapes, before, name)
        looks_unedited = (before['types'], before['candidates']) == (now['types'], now['candidates'])
        was_replaced = self._shapes_compare and bool(shapes) and _shapes_of(self._shapes, now, name) != shapes
        if not str(name).isdigit() or (looks_unedited and not was_replaced):
            alike = [each for each in alike if each == name]
        elif looks_unedited or len(alike) > 1 or before['types'].count(layer_type) > 1:
            alike = [each for each in alike if shapes and _shapes_of(self._shapes, now, each) == shapes]
        if len(alike) != 1:
            raise _DoesNotFit(
                f'the candidate {name!r} of {label!r}, a {layer_type}, is gone or cannot be told from others'
            )
        return alike[0]


def _first_values(space: Mapping[str, Mapping[str, Any]]) -> dict[str, object]:
    """Of a space's description: the values that its stored shapes were built with."""
    return {label: each['candidates'][0] for label, each in space.items() if each['kind'] in ('value', 'parameter')}


def _shapes_of(shapes: Mapping[str, list[int]], choice: Mapping[str, Any], candidate: object) -> list[list[int]]:
    """The shapes of the parameters of one candidate of a `LayerChoice`."""
    prefixes = tuple(f'{place}.{candidate}.'.lstrip('.') for place in choice['places'][:1])
    return [shape for name, shape in shapes.items() if name.startswith(prefixes)]
