"""`retiarii run`: a script that was written for NNI 2.x."""

from __future__ import annotations

import argparse
import os
from typing import Any

from .inputs import UsageError, make_inputs, parse_input, parse_size


def register(subparsers: Any) -> None:
    """Add the command."""
    parser = subparsers.add_parser(
        'run',
        help='run a Retiarii script that was written for NNI 2.x',
        description="Run a script with nni.retiarii resolving to this package. What follows SCRIPT is the script's.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        '--input',
        type=parse_input,
        action='append',
        metavar='[NAME=]SHAPE[:DTYPE]',
        help="predict each candidate's memory for a batch such as 64x3x32x32; repeat it for more arguments of forward",
    )
    add('--memory-limit', type=parse_size, metavar='SIZE', help='reject the candidates that need more than, say, 8GiB')
    add('--optimizer', choices=('sgd', 'adam', 'adamw'), help='for the prediction (default: adam)')
    add('--precision', choices=('fp32', 'fp16', 'bf16'), help='for the prediction (default: fp32)')
    add('--resume', metavar='DIR', help="continue this run of the script's search")
    add('script', metavar='SCRIPT')
    add('arguments', nargs=argparse.REMAINDER, metavar='ARGS')
    parser.set_defaults(run=lambda args: _run(parser, args))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from ..compat.launcher import Additions, run_script
    from ..store.store import Store

    if not os.path.isfile(args.script):
        parser.error(f'there is no file {args.script}')
    if args.resume:
        with Store(args.resume) as store:  # a wrong folder fails now, not after the script has loaded its data
            args.resume = store.directory
    return run_script(args.script, args.arguments, Additions(_profiler(parser, args), args.memory_limit, args.resume))


def _profiler(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Any:
    settings = {name: value for name in ('optimizer', 'precision') if (value := getattr(args, name))}
    if not args.input:
        return parser.error(f'--{next(iter(settings))} needs --input') if settings else None
    from ..profiler import MemoryProfiler

    try:
        return MemoryProfiler(make_inputs(args.input), **settings)
    except UsageError as error:
        parser.error(str(error))
