"""`retiarii trials`: every trial of a run, as a table, CSV or JSON."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from typing import get_args

from ..experiment.tables import print_trials
from ..store.store import Store
from ..trial import COST_FIELDS, Status, Trial
from .arguments import (
    Subparsers,
    add_directory,
)

_FORMULA_STARTS = ('=', '+', '-', '@', '\t', '\r')


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser('trials', help='list the trials of a run, as a table, CSV or JSON')
    add_directory(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument('--format', choices=list(_WRITERS), default='table', help='default: table')
    for name in ('csv', 'json'):
        formats.add_argument(f'--{name}', dest='format', action='store_const', const=name, help=f'--format {name}')
    parser.add_argument('--status', choices=get_args(Status), action='append', help='only these; may be repeated')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    with Store(args.directory) as store:
        trials = store.trials()
    if args.status:
        trials = [trial for trial in trials if trial.status in args.status]
    _WRITERS[args.format](trials)
    return 0


def _write_table(trials: Sequence[Trial]) -> None:
    print_trials(trials, with_status=True)


def _write_json(trials: Sequence[Trial]) -> None:
    """A list with one trial on each line."""
    lines = [json.dumps(_as_json(trial)) for trial in trials]
    print('[' + ',\n '.join(lines) + ']')


def _as_json(trial: Trial) -> dict[str, object]:
    return {
        **{field.name: getattr(trial, field.name) for field in dataclasses.fields(Trial)},
        'history': [{**mutation.to_json(), 'trial_id': mutation.trial_id} for mutation in trial.history],
        'intermediate_metrics': [value if math.isfinite(value) else None for value in trial.intermediate_metrics],
        'cost': trial.cost and dataclasses.asdict(trial.cost),
        'directory': str(trial.directory),
    }


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _write_csv(trials: Sequence[Trial]) -> None:
    labels = list(dict.fromkeys(label for trial in trials for label in trial.sample))
    sample_columns = [f'sample.{label}' for label in labels]
    writer = csv.writer(sys.stdout)
    writer.writerow(['id', 'status', 'metric', *COST_FIELDS, 'parent_id', 'seconds', *sample_columns, 'error'])
    for trial in trials:
        cost = [trial.cost[name] if trial.cost else None for name in COST_FIELDS]
        seconds = trial.started and trial.finished and round(trial.finished - trial.started, 3)
        choices = map(trial.sample.get, labels)
        row = [trial.id, trial.status, trial.metric, *cost, trial.parent_id, seconds, *choices, trial.error]
        writer.writerow(map(_cell, row))


_WRITERS = {'table': _write_table, 'csv': _write_csv, 'json': _write_json}
