"""`retiarii trials`: every trial of a run, as a table, CSV or JSON."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from typing import Any, get_args

from ..experiment import RetiariiExperiment
from ..experiment.tables import print_trials
from ..trial import COST_FIELDS, Status, Trial
from .arguments import add_directory

_FORMULA_STARTS = ('=', '+', '-', '@', '\t', '\r')


def register(subparsers: Any) -> None:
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
    trials = RetiariiExperiment.load(args.directory).trials
    _WRITERS[args.format]([trial for trial in trials if not args.status or trial.status in args.status])
    return 0


def _write_json(trials: Sequence[Trial]) -> None:
    records = [
        {
            **{field.name: getattr(trial, field.name) for field in dataclasses.fields(Trial)},
            'history': [{**mutation.to_json(), 'trial_id': mutation.trial_id} for mutation in trial.history],
            'intermediate_metrics': [value if math.isfinite(value) else None for value in trial.intermediate_metrics],
            'cost': trial.cost and dataclasses.asdict(trial.cost),
            'directory': str(trial.directory),
        }
        for trial in trials
    ]
    print('[' + ',\n '.join(map(json.dumps, records)) + ']')


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, (list, tuple, dict)):
        return json.dumps(value)
    is_formula = isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip()[:1] in _FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _write_csv(trials: Sequence[Trial]) -> None:
    labels = list(dict.fromkeys(label for trial in trials for label in trial.sample))
    writer = csv.writer(sys.stdout)
    writer.writerow(
        [
            'id',
            'status',
            'metric',
            *COST_FIELDS,
            'parent_id',
            'seconds',
            *(f'sample.{each}' for each in labels),
            'error',
        ]
    )
    for trial in trials:
        cost = [getattr(trial.cost, name, None) for name in COST_FIELDS]
        seconds = trial.started and trial.finished and round(trial.finished - trial.started, 3)
        choices = map(trial.sample.get, labels)
        row = [trial.id, trial.status, trial.metric, *cost, trial.parent_id, seconds, *choices, trial.error]
        writer.writerow(map(_cell, row))


_WRITERS = {'table': lambda trials: print_trials(trials, with_status=True), 'csv': _write_csv, 'json': _write_json}
