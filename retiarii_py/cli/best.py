"""`retiarii best`: the best samples of a run, as JSON that `fixed_arch` reads."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from ..experiment import RetiariiExperiment
from ..trial import best_trials
from .arguments import add_directory, positive


def register(subparsers: Any) -> None:
    """Add the command."""
    parser = subparsers.add_parser('best', help='print the best sample of a run, as JSON for fixed_arch')
    add_directory(parser)
    parser.add_argument('-k', '--top-k', type=positive, metavar='K', help='print a list of the K best')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    experiment = RetiariiExperiment.load(args.directory)
    best = best_trials(experiment.trials, experiment.optimize_mode)[: args.top_k or 1]
    if not best:
        print(f'retiarii: no trial in {experiment.directory} has succeeded.', file=sys.stderr)
        return 1
    for trial in best:  # apart from the JSON, which can then go to a file
        print(f'trial {trial.id}: {trial.metric:.6g}' + (f' ({trial.cost})' if trial.cost else ''), file=sys.stderr)
    print(json.dumps([trial.sample for trial in best] if args.top_k else best[0].sample, indent=2))
    return 0
