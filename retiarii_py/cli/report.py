"""`retiarii report`: a run as one HTML file."""

from __future__ import annotations

import argparse

from .arguments import (
    Subparsers,
    add_directory,
    fail,
    positive,
)


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser('report', help='write a run as one HTML file that opens offline')
    add_directory(parser)
    parser.add_argument('-o', '--output', metavar='FILE', help='default: report.html in DIR')
    parser.add_argument(
        '--trials',
        type=positive,
        nargs='+',
        default=[],
        metavar='ID',
        help='keep the pictures of these trials, where a large run leaves some out',
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from ..report import write_report

    try:
        print(write_report(args.directory, args.output, args.trials))
    except (OSError, ValueError, ImportError) as error:
        hint = ' Choose another place with --output.' if isinstance(error, OSError) else ''
        return fail(f'the report cannot be written. {str(error).rstrip(".")}.{hint}')
    return 0
