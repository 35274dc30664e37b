"""Everything that the page shows of a run, as JSON. `page/run.js` reads it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..space.values import from_json
from ..store.gallery import ATTACHMENT
from ..store.lineage import inherited_mutations
from ..store.lock import is_live
from ..store.store import Store
from ..trial import COST_FIELDS, Trial, best_trials, pareto_front
from .importance import importances
from .labels import Labels

_FACTS = ('name', 'created', 'seed', 'optimize_mode', 'strategy', 'model', 'versions', 'git', 'limits', 'ending')

# The page stays small whatever the run holds: past these totals, curves are thinned and tracebacks lose their middle.
_CURVE_POINTS = 300_000
_POINTS_PER_CURVE = 8, 1000
_FULL_CURVES = 10
_ERROR_CHARACTERS = 24_000_000


def content_of(directory: Path) -> str:
    """The run in `directory`, as JSON without a `<`, so that no text in it can end a script element."""
    live = is_live(directory)
    with Store(directory) as store:
        trials, facts = store.trials(), {name: store.get(name) for name in _FACTS}
        labels = Labels(store.get('space', {}))
        budget = store.get('config', {}).get('max_trial_number')
        drawings, one_shot = store.attachment(ATTACHMENT) or {}, store.attachment('oneshot')
        retrained = store.attachments('retrained')

    mode = facts['optimize_mode'] or 'maximize'
    ranked = best_trials(trials, mode)
    by_id = {trial.id: trial for trial in trials}
    rows = {trial.id: _row(trial, by_id, labels, retrained.get(trial.id)) for trial in trials}
    _add_curves(rows, trials, {trial.id for trial in ranked[:_FULL_CURVES]})
    samples, metrics = [rows[trial.id]['sample'] for trial in ranked], [trial.metric or 0.0 for trial in ranked]
    content = {
        **_finite(facts),
        'folder': store.directory.name,
        'live': live and not facts['ending'],
        'budget': budget,
        'ranking': [trial.id for trial in ranked],
        'fronts': [[trial.id for trial in pareto_front(trials, mode, cost)] for cost in COST_FIELDS],
        'errors': _share_errors(rows, trials),
        'trials': list(rows.values()),
        'oneShot': one_shot and _one_shot(_finite(one_shot), labels),
        'labels': labels.table,
        'importance': importances(samples, metrics, len(labels.table)),
        'drawings': {name: drawings.get(name, {}) for name in ('nodes', 'frames', 'trials')},
    }
    return json.dumps(content, separators=(',', ':'), allow_nan=False).replace('<', '\\u003c')


def _finite(value: Any) -> Any:
    """`value` with `None` for NaN and the infinities, which a browser's JSON does not have."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _row(trial: Trial, trials: Mapping[int, Trial], labels: Labels, retrained: Any) -> dict[str, Any]:
    pairs = {label: labels.pair(label, value) for label, value in trial.sample.items()}
    sample = [number for pair in pairs.values() for number in pair]
    added = trial.history[inherited_mutations(trial, trials) :]
    own = [number for each in added for number in pairs.get(each.label) or labels.pair(each.label, each.value)]
    plan = trial.details.get('checkpoint_plan')
    rare = {
        'metrics': {name: value for name, value in trial.metrics.items() if name != 'default'},
        'plan': plan and {**plan, 'segments': len(plan.get('segments', ()))},
        'measured': trial.details.get('measured'),
        'notes': trial.details.get('approximations'),
        'retrained': retrained,
    }
    rare = {name: value for name, value in rare.items() if value}
    row = {
        'id': trial.id,
        'status': trial.status,
        'parent': trial.parent_id,
        'metric': trial.metric if trial.metric is not None and math.isfinite(trial.metric) else None,
        'cost': trial.cost and [getattr(trial.cost, name) for name in COST_FIELDS],
        'seconds': trial.started and trial.finished and round(trial.finished - trial.started, 3),
        'sample': sample,
        'mutations': None if own == sample else own,
        **(rare and _finite(rare)),
    }
    return {name: value for name, value in row.items() if value is not None}


def _add_curves(rows: Mapping[int, dict[str, Any]], trials: list[Trial], in_full: set[int]) -> None:
    """A `curve` is evenly spaced over the trial's `reports`, first and last included."""
    with_curve = [trial for trial in trials if trial.intermediate_metrics]
    least, most = _POINTS_PER_CURVE
    share = min(max(least, _CURVE_POINTS // max(1, len(with_curve))), most)
    for trial in with_curve:
        curve, points = trial.intermediate_metrics, most if trial.id in in_full else share
        if len(curve) > points:
            curve = [curve[int(each * (len(curve) - 1) / (points - 1) + 0.5)] for each in range(points)]
        rows[trial.id]['curve'] = [float(f'{value:.5g}') if math.isfinite(value) else None for value in curve]
        rows[trial.id]['reports'] = len(trial.intermediate_metrics)


def _share_errors(rows: Mapping[int, dict[str, Any]], trials: list[Trial]) -> list[str]:
    """The distinct errors. A row gets the position of its own."""
    places: dict[str, int] = {}
    for trial in trials:
        if trial.error:
            rows[trial.id]['error'] = places.setdefault(trial.error, len(places))
    if sum(map(len, places)) <= _ERROR_CHARACTERS:
        return list(places)
    half = _ERROR_CHARACTERS // len(places) // 2
    gap = "\n... (the rest is in the trial's log) ...\n"
    return [text if len(text) <= 2 * half else text[:half] + gap + text[-half:] for text in places]


def _one_shot(record: dict[str, Any], labels: Labels) -> dict[str, Any]:
    epochs = [
        {
            'epoch': each['epoch'],
            'metric': each.get('metric'),
            'sample': [
                number for label, value in each['sample'].items() for number in labels.pair(label, from_json(value))
            ],
            'probabilities': {
                labels.number(label): [chance and round(chance, 4) for chance in chances]
                for label, chances in each['probabilities'].items()
            },
        }
        for each in record.get('epochs', ())
    ]
    return {**record, 'epochs': epochs}
