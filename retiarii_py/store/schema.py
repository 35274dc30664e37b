"""The store's tables, and trials as their rows. `docs/store.md` describes the format."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..mutators import Mutation
from ..space.values import from_json, to_json
from ..trial import COST_FIELDS, Cost, Trial

APPLICATION_ID = int.from_bytes(b'Reti')
FORMAT = 1

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    status TEXT NOT NULL,
    sample TEXT NOT NULL,
    mutations TEXT NOT NULL,
    parent_id INTEGER REFERENCES trials,
    metric REAL,
    metrics TEXT NOT NULL,
    cost TEXT,
    error TEXT,
    started REAL,
    finished REAL,
    details TEXT NOT NULL
);
CREATE TABLE intermediates (
    trial_id INTEGER NOT NULL REFERENCES trials,
    step INTEGER NOT NULL,
    value REAL,
    PRIMARY KEY (trial_id, step)
) WITHOUT ROWID;
CREATE TABLE attachments (
    name TEXT NOT NULL,
    trial_id INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (name, trial_id)
);
"""

PUT_TRIAL = f'INSERT OR REPLACE INTO trials VALUES ({", ".join("?" * 12)})'


def dumps(value: Any) -> str:
    """Compact JSON."""
    return json.dumps(value, separators=(',', ':'))


def trial_directory(run_directory: Path, trial_id: int) -> Path:
    """The folder of a trial's log and files."""
    return run_directory / 'trials' / str(trial_id)


def row_of(trial: Trial) -> tuple[Any, ...]:
    """The row of `trial`. Of its history it holds what the trial added to its parent's."""
    own = [each.to_json() for each in trial.history if each.trial_id in (None, trial.id)]
    return (
        trial.id,
        trial.status,
        dumps({label: to_json(value) for label, value in trial.sample.items()}),
        dumps(own),
        trial.parent_id,
        trial.metric,
        dumps(trial.metrics),
        trial.cost and dumps({name: getattr(trial.cost, name) for name in COST_FIELDS}),
        trial.error and trial.error.encode(errors='backslashreplace').decode(),
        trial.started,
        trial.finished,
        dumps(trial.details),
    )


def trials_of(rows: Iterable[tuple[Any, ...]], points: Iterable[tuple[int, float | None]], run: Path) -> list[Trial]:
    """The trials in `rows`, which are in id order, with the intermediate results in `points`."""
    trials: dict[int, Trial] = {}
    for id, status, sample, mutations, parent_id, metric, metrics, cost, error, started, finished, details in rows:
        inherited = trials[parent_id].history if parent_id in trials else []
        trials[id] = Trial(
            id,
            status,
            {label: from_json(value) for label, value in json.loads(sample).items()},
            history=inherited + [Mutation.from_json(each, id) for each in json.loads(mutations)],
            parent_id=parent_id,
            metric=metric,
            metrics=json.loads(metrics),
            cost=cost and Cost(**json.loads(cost)),
            error=error,
            started=started,
            finished=finished,
            details=json.loads(details),
            directory=trial_directory(run, id),
        )
    for trial_id, value in points:
        trials[trial_id].intermediate_metrics.append(math.nan if value is None else value)
    return list(trials.values())
