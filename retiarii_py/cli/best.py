"""`retiarii best`: the best samples of a run, as JSON that `fixed_arch` reads."""

from __future__ import annotations

import argparse
import json
import sys

from ..store.store import Store
from .arguments import (
    Subparsers,
    add_directory,
    fail,
    positive,
)


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser('best', help='print the best sample of a run, as JSON for fixed_arch')
    add_directory(parser)
    parser.add_argument('-k', '--top-k', type=positive, metavar='K', help='print a list of the K best')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    with Store(args.directory) as store:
        ranking = store.ranking()
        best = ranking.best(store.trials())[: args.top_k or 1]
    if not best:
        return fail(f'no trial in {store.directory} has succeeded.')
    for trial in best:  # apart from the JSON, which can then go to a file
        cost = f' ({trial.cost})' if trial.cost else ''
        print(f'trial {trial.id}: {ranking.describe(trial)}{cost}', file=sys.stderr)
    samples = [trial.sample for trial in best]
    print(json.dumps(samples if args.top_k else samples[0], indent=2))
    return 0
