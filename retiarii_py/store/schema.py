"""The store's tables, and trials as their rows. `docs/store.md` describes the format."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..mutators import Mutation
from ..space.values import from_json, to_json
from ..trial import COST_FIELDS, Cost, Status, Trial
from .history import continued

STORE_FILE = 'run.db'
APPLICATION_ID = int.from_bytes(b'Reti', 'big')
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

Row: TypeAlias = tuple[Any, ...]


class _TrialRow(NamedTuple):
    """The columns of `trials`. Those that hold JSON are text here."""

    id: int
    status: Status
    sample: str
    mutations: str
    parent_id: int | None
    metric: float | None
    metrics: str
    cost: str | None
    error: str | None
    started: float | None
    finished: float | None
    details: str


WRITES = {
    'set': 'INSERT OR REPLACE INTO meta VALUES (?, ?)',
    'put': f'INSERT OR REPLACE INTO trials VALUES ({", ".join("?" * len(_TrialRow._fields))})',
    'put_intermediate': 'INSERT OR REPLACE INTO intermediates VALUES (?, ?, ?)',
    'drop_intermediates': 'DELETE FROM intermediates WHERE trial_id = ? AND step >= ?',
    'attach': 'INSERT OR REPLACE INTO attachments VALUES (?, ?, ?)',
}
"""Every statement that changes a store. The names are part of the format, since the spool holds them."""

Write: TypeAlias = tuple[str, Row]
"""A name in `WRITES`, and the arguments of that statement."""


def dumps(value: object) -> str:
    """Compact JSON."""
    return json.dumps(value, separators=(',', ':'))


def trial_directory(run_directory: Path, trial_id: int) -> Path:
    """The folder of a trial's log and files."""
    return run_directory / 'trials' / str(trial_id)


def row_of(trial: Trial) -> Row:
    """The row of `trial`. Of its history it holds what the trial added to its parent's."""
    own_mutations = [each.to_json() for each in trial.history if each.trial_id in (None, trial.id)]
    step_time = trial.cost and trial.cost.step_time  # kept in `details`, since the format's `cost` has four figures
    return _TrialRow(
        id=trial.id,
        status=trial.status,
        sample=dumps({label: to_json(value) for label, value in trial.sample.items()}),
        mutations=dumps(own_mutations),
        parent_id=trial.parent_id,
        metric=trial.metric,
        metrics=dumps(trial.metrics),
        cost=dumps({name: trial.cost[name] for name in COST_FIELDS}) if trial.cost else None,
        error=trial.error and trial.error.encode(errors='backslashreplace').decode(),  # SQLite takes only Unicode
        started=trial.started,
        finished=trial.finished,
        details=dumps({**trial.details, 'step_time': step_time} if step_time else trial.details),
    )


def trials_of(rows: Iterable[Row], points: Iterable[Row], run_directory: Path) -> list[Trial]:
    """The trials in `rows`, which are in id order, with their intermediate results: `(trial_id, value)` in `points`."""
    trials: dict[int, Trial] = {}
    for row in map(_TrialRow._make, rows):
        inherited = trials[row.parent_id].history if row.parent_id in trials else []
        details = json.loads(row.details)
        step_time = details.pop('step_time', None)
        trials[row.id] = Trial(
            row.id,
            row.status,
            {label: from_json(value) for label, value in json.loads(row.sample).items()},
            history=continued(inherited, [Mutation.from_json(each, row.id) for each in json.loads(row.mutations)]),
            parent_id=row.parent_id,
            metric=row.metric,
            metrics=json.loads(row.metrics),
            cost=Cost(**json.loads(row.cost), step_time=step_time) if row.cost else None,
            error=row.error,
            started=row.started,
            finished=row.finished,
            details=details,
            directory=trial_directory(run_directory, row.id),
        )
    for trial_id, value in points:
        trials[trial_id].intermediate_metrics.append(math.nan if value is None else value)
    return list(trials.values())
