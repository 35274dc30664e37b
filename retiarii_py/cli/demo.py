"""`retiarii demo`: a real search on handwritten digits."""

from __future__ import annotations

import argparse

from .arguments import (
    Subparsers,
    positive,
)


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser(
        'demo', help='search for an accurate and quick digit classifier under a memory limit'
    )
    parser.add_argument('--trials', type=positive, default=16, help='how many candidates to train (default: 16)')
    parser.add_argument('--directory', default='retiarii-runs', help='where the run goes (default: retiarii-runs)')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from .digits import search

    return 0 if search(args.trials, args.directory) else 1
