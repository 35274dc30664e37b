"""Everything that the page shows of a run, as JSON. `page/run.js` reads it."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ..space.values import from_json
from ..store.durations import training_seconds
from ..store.gallery import Gallery
from ..store.lineage import inherited_mutations, no_such_trial
from ..store.store import Store
from ..trial import COST_FIELDS, Ranking, Trial, cause, in_seconds, values_of
from .drawings import drawings_of
from .importance import importances
from .labels import Labels
from .snippet import constructor_call

_Row: TypeAlias = dict[str, object]

_FACTS = ('name', 'created', 'seed', 'strategy', 'model', 'versions', 'git', 'ending')
_DEFAULT_ENTRY = 'default metric'

# The page stays small whatever the run holds: past these totals, curves are thinned and tracebacks lose their middle.
_CURVE_POINTS = 300_000
_POINTS_PER_CURVE = 8, 1000
_FULL_CURVES = 10
_ERROR_CHARACTERS = 24_000_000
_CAUSE_CHARACTERS = 400


def content_of(directory: Path, live: bool = False, wanted: Sequence[int] = ()) -> str:
    """The run in `directory`, as JSON without a `<`, so that no text in it can end a script element.

    `live` says that a search is going on there. The pictures of the trials `wanted` are never left out.
    """
    with Store(directory) as store:
        ranking = store.ranking()
        trials = [_with_ranked_metric(trial, ranking) for trial in store.trials()]
        objectives = dict(store.get('objectives', []))
        facts = {name: store.get(name) for name in _FACTS}
        changes = store.get('changes', [])
        labels = Labels(store.get('space', {}))
        config = store.get('config', {})
        limits = {'limits': store.get('limits', {}), 'lowerLimits': store.get('lower_limits', {})}
        gallery = Gallery(store, trials)
        one_shot = store.attachment('oneshot')
        retrained = store.attachments('retrained')

    ranked = [trial for trial in ranking.best(trials) if trial.metric is not None]
    by_id = {trial.id: trial for trial in trials}
    for trial_id in wanted:
        if trial_id not in by_id:
            raise ValueError(no_such_trial(trial_id, by_id))
    samples: dict[int, list[int]] = {}
    rows: dict[int, _Row] = {}
    for trial in trials:
        samples[trial.id] = labels.encode(trial.sample.items())
        mutations = labels.encode(_own_mutations(trial, by_id))
        rows[trial.id] = _row(trial, samples[trial.id], mutations, retrained.get(trial.id))
    _add_curves(rows, trials, in_full={trial.id for trial in ranked[:_FULL_CURVES]})
    errors = _share_errors(rows, trials)
    causes = {rows[trial.id]['error']: cause(trial)[:_CAUSE_CHARACTERS] for trial in trials if trial.error}
    if one_shot:
        one_shot = _one_shot(_finite(one_shot), labels)
    importance = importances(  # last, since the steps above add to the labels
        [samples[trial.id] for trial in ranked],
        [trial.metric or 0.0 for trial in ranked],
        len(labels.table),
        labels.scales(),
    )

    content = {
        **_finite(facts),
        **_finite(limits),
        'optimizeMode': ranking.optimize_mode,
        'rankedEntry': ranking.entry,
        'objectives': objectives,
        'folder': store.directory.name,
        'live': live and not facts['ending'],
        'budget': config.get('max_trial_number'),
        'stepBudget': config.get('max_total_steps'),
        'constructorCall': constructor_call(facts['model'], trials),
        'measures': _measure_units(trials, config.get('measures') or {}),
        'changes': changes,
        'ranking': [trial.id for trial in ranked],
        'errors': errors,
        'causes': list(causes.values()),
        'trials': list(rows.values()),
        'oneShot': one_shot,
        'labels': labels.table,
        'importance': importance,
        'drawings': drawings_of(gallery, trials, ranked, wanted),
    }
    return json.dumps(content, separators=(',', ':'), allow_nan=False).replace('<', '\\u003c')


def _with_ranked_metric(trial: Trial, ranking: Ranking) -> Trial:
    """What the page calls the metric is what the best trial is picked by, which may be another entry of the result."""
    if ranking.entry is None:
        return trial
    metrics = {name: value for name, value in trial.metrics.items() if name != 'default'}
    if trial.metric is not None and ('default' in trial.metrics or not trial.metrics):
        metrics[_DEFAULT_ENTRY] = trial.metric
    value = ranking.value(trial)
    return dataclasses.replace(trial, metric=value if math.isfinite(value) else None, metrics=metrics)


def _finite(record: Mapping[str, object]) -> dict[str, Any]:
    """`record` with `None` for NaN and the infinities, which a browser's JSON does not have."""
    return json.loads(json.dumps(record), parse_constant=lambda _: None)


def _measure_units(trials: list[Trial], classes: Mapping[str, str]) -> dict[str, str | None]:
    """The name of each measure, with `'seconds'` if its class says that it is a time."""
    names = dict.fromkeys(name for trial in trials for name in trial.measures)
    times = in_seconds(classes)
    return {name: 'seconds' if name in times else None for name in names}


def _own_mutations(trial: Trial, trials: Mapping[int, Trial]) -> Iterable[tuple[str, object]]:
    """The labels that the trial changed in its parent, with their values as its sample spells them."""
    added = trial.history[inherited_mutations(trial, trials) :]
    return [(mutation.label, trial.sample.get(mutation.label, mutation.value)) for mutation in added]


def _row(trial: Trial, sample: list[int], mutations: list[int], retrained: object) -> _Row:
    """One trial. What it does not have is left out, to keep the page small."""
    row: _Row = {
        'id': trial.id,
        'status': trial.status,
        'parent': trial.parent_id,
        'metric': trial.metric if trial.metric is not None and math.isfinite(trial.metric) else None,
        'cost': trial.cost and [trial.cost[name] for name in COST_FIELDS],
        'seconds': training_seconds(trial),
        'values': _named_values(trial) or None,
        'sample': sample,
        'mutations': None if mutations == sample else mutations,
    }
    if extras := _extras(trial, retrained):
        row.update(_finite(extras))
    return {name: value for name, value in row.items() if value is not None}


def _named_values(trial: Trial) -> dict[str, float]:
    """The numbers that its `metric` and `cost` do not hold: the step time, measures, and entries of a dict result."""
    held = ('default', *COST_FIELDS) if trial.cost else ('default',)
    return {name: value for name, value in values_of(trial).items() if name not in held and math.isfinite(value)}


def _extras(trial: Trial, retrained: object) -> _Row:
    """What only some trials have."""
    plan = trial.checkpoint_plan
    extras = {
        'metrics': {name: value for name, value in trial.metrics.items() if name != 'default'},
        'plan': plan and {**plan, 'segments': len(plan.get('segments', ()))},
        'measured': trial.details.get('measured'),
        'notes': trial.details.get('approximations'),
        'retrained': retrained,
        'origin': trial.details.get('origin'),
        'unknownCost': trial.details.get('unknown_cost'),
        'pauses': [pause['step'] for pause in trial.details.get('pauses', ())],
    }
    return {name: value for name, value in extras.items() if value}


def _add_curves(rows: Mapping[int, _Row], trials: list[Trial], in_full: set[int]) -> None:
    """Give rows their learning `curve`, and the number of `reports` that it was thinned from."""
    with_curve = [trial for trial in trials if trial.intermediate_metrics]
    least, most = _POINTS_PER_CURVE
    share = min(max(least, _CURVE_POINTS // max(1, len(with_curve))), most)
    for trial in with_curve:
        curve = _thinned(trial.intermediate_metrics, most if trial.id in in_full else share)
        rows[trial.id]['curve'] = [float(f'{value:.5g}') if math.isfinite(value) else None for value in curve]
        rows[trial.id]['reports'] = len(trial.intermediate_metrics)


def _thinned(curve: list[float], points: int) -> list[float]:
    """At most that many points, evenly spaced, with the first and the last."""
    if len(curve) <= points:
        return curve
    return [curve[int(point * (len(curve) - 1) / (points - 1) + 0.5)] for point in range(points)]


def _share_errors(rows: Mapping[int, _Row], trials: list[Trial]) -> list[str]:
    """The distinct errors. A row gets the position of its own."""
    positions: dict[str, int] = {}
    for trial in trials:
        if trial.error:
            rows[trial.id]['error'] = positions.setdefault(trial.error, len(positions))
    if sum(map(len, positions)) <= _ERROR_CHARACTERS:
        return list(positions)
    half = _ERROR_CHARACTERS // len(positions) // 2
    gap = "\n... (the rest is in the trial's log) ...\n"
    return [text if len(text) <= 2 * half else text[:half] + gap + text[-half:] for text in positions]


def _one_shot(record: dict[str, Any], labels: Labels) -> dict[str, Any]:
    """The record of a one-shot search, with its labels and options as numbers."""
    epochs = []
    for epoch in record.get('epochs', ()):
        sample = labels.encode((label, from_json(value)) for label, value in epoch['sample'].items())
        probabilities = {
            labels.number(label): [chance and round(chance, 4) for chance in chances]
            for label, chances in epoch['probabilities'].items()
        }
        epochs.append(
            {'epoch': epoch['epoch'], 'metric': epoch.get('metric'), 'sample': sample, 'probabilities': probabilities}
        )
    return {**record, 'epochs': epochs}
