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
from ..store.durations import training_seconds
from ..store.store import Store
from ..trial import COST_FIELDS, Status, Trial, in_seconds
from .arguments import Subparsers, add_directory

_FORMULA_STARTS = ('=', '+', '-', '@', '\t', '\r')


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser('trials', help='list the trials of a run, as a table, CSV or JSON')
    add_directory(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument('--format', choices=['table', *_WRITERS], default='table', help='default: table')
    for name in ('csv', 'json'):
        formats.add_argument(f'--{name}', dest='format', action='store_const', const=name, help=f'--format {name}')
    parser.add_argument('--status', choices=get_args(Status), action='append', help='only these; may be repeated')
    parser.add_argument(
        '--own-history', action='store_true', help="in JSON, leave a trial's ancestors' mutations out of its history"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    with Store(args.directory) as store:
        trials = store.trials()
        times = in_seconds(store.get('config', {}).get('measures', {}))
    if args.status:
        trials = [trial for trial in trials if trial.status in args.status]
    if args.own_history:
        for trial in trials:
            trial.history = [mutation for mutation in trial.history if mutation.trial_id == trial.id]
    if args.format == 'table':
        print_trials(trials, with_status=True, times=times)
    else:
        _WRITERS[args.format](trials)
    return 0


def _write_json(trials: Sequence[Trial]) -> None:
    """A list with one trial on each line. It is never held whole, as long lineages make it large."""
    print(end='[')
    for number, trial in enumerate(trials):
        print(',\n ' if number else '', json.dumps(_as_json(trial)), sep='', end='')
    print(']')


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
    rows = [_as_row(trial) for trial in trials]
    names = dict.fromkeys(name for row in rows for name in row)

    def columns(prefix: str) -> list[str]:
        return [name for name in names if name.startswith(prefix)]

    header = ['id', 'status', 'metric', *COST_FIELDS, 'parent_id', 'seconds', *columns('sample.'), 'error']
    header += [*columns('metrics.'), *columns('measures.'), 'step_time']  # last, so that no older column moves
    writer = csv.writer(sys.stdout)
    writer.writerow(header)
    writer.writerows([_cell(row.get(name)) for name in header] for row in rows)


def _as_row(trial: Trial) -> dict[str, object]:
    return {
        'id': trial.id,
        'status': trial.status,
        'metric': trial.metric,
        **{name: trial.cost[name] for name in COST_FIELDS if trial.cost},
        'step_time': trial.cost and trial.cost.step_time,
        'parent_id': trial.parent_id,
        'seconds': training_seconds(trial),
        **{f'sample.{label}': value for label, value in trial.sample.items()},
        'error': trial.error,
        **{f'metrics.{name}': value for name, value in trial.metrics.items() if name != 'default'},
        **{f'measures.{name}': value for name, value in trial.measures.items()},
    }


_WRITERS = {'csv': _write_csv, 'json': _write_json}
