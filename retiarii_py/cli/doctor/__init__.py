"""`retiarii doctor`: whether searches work on this machine, and how well their costs are predicted here."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..arguments import Subparsers, fail


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser(
        'doctor',
        help='check that searches work on this machine',
        description='Check versions, GPUs and the folder for runs, try a tiny search, and compare predictions with '
        'measurements. The exit code is 1 if there is a problem.',
    )
    parser.add_argument(
        '--directory', type=Path, default='retiarii-runs', help='where your runs go (default: retiarii-runs)'
    )
    parser.add_argument('--json', type=Path, metavar='FILE', help='also write the findings there, for a bug report')
    parser.add_argument('--calibrate', action='store_true', help='time this GPU, and use that in later predictions')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from .checkup import examine

    checkup = examine(args.directory.expanduser(), args.calibrate)
    print(f'\n{checkup.summary()}')
    if args.json:
        try:
            args.json.expanduser().write_text(checkup.to_json())
        except OSError as error:
            return fail(f'cannot write {args.json}: {error.strerror}')
    return 1 if checkup.count('problem') else 0
