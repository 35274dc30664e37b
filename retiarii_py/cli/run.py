"""`retiarii run`: a script that was written for NNI 2.x."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from ..store.store import Store
from .arguments import (
    OPTIMIZERS,
    PRECISIONS,
    Subparsers,
    UsageError,
    add_input,
    make_inputs,
    parse_size,
)

if TYPE_CHECKING:
    from ..profiler import MemoryProfiler


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser(
        'run',
        help='run a Retiarii script that was written for NNI 2.x',
        description="Run a script with nni.retiarii resolving to this package. What follows SCRIPT is the script's.",
        allow_abbrev=False,
    )
    add_input(
        parser,
        required=False,
        help="predict each candidate's memory for a batch such as 64x3x32x32; repeat it for more arguments of forward",
    )
    parser.add_argument(
        '--memory-limit',
        type=parse_size,
        metavar='SIZE',
        help='reject the candidates that need more than, say, 8GiB; without --input, the evaluator itself is followed',
    )
    parser.add_argument('--optimizer', choices=OPTIMIZERS, help='for the prediction (default: adam)')
    parser.add_argument('--precision', choices=PRECISIONS, help='for the prediction (default: fp32)')
    parser.add_argument('--resume', metavar='DIR', help="continue this run of the script's search")
    parser.add_argument(
        '--nas',
        type=int,
        choices=(2, 3),
        help="whose nni.nas the script means: NNI 2.10's or the installed NNI 3.0's (default: read from its imports)",
    )
    parser.add_argument(
        '-m',
        dest='is_module',
        action='store_true',
        help='SCRIPT is a module under the current folder, as for python -m',
    )
    parser.add_argument('script', metavar='SCRIPT')
    parser.add_argument('arguments', nargs=argparse.REMAINDER, metavar='ARGS')
    parser.set_defaults(run=lambda args: _run(parser, args))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from ..compat.launcher import ScriptOptions, run_script

    module = args.script if args.is_module else None
    path = _file_of(module) if module else args.script
    if not os.path.isfile(path):
        parser.error(f'there is no file {path}')
    resume = None
    if args.resume:
        with Store(args.resume) as store:  # a wrong folder fails now, not after the script has loaded its data
            resume = store.directory
    try:
        profiler = _profiler(args)
    except UsageError as error:
        parser.error(str(error))
    return run_script(path, args.arguments, ScriptOptions(profiler, args.memory_limit, resume), args.nas, module)


def _file_of(module: str) -> str:
    """Found without importing its packages, which may import NNI."""
    path = module.replace('.', os.sep)
    return os.path.join(path, '__main__.py') if os.path.isdir(path) else f'{path}.py'


def _profiler(args: argparse.Namespace) -> MemoryProfiler | None:
    settings = {'optimizer': args.optimizer, 'precision': args.precision}
    given = {name: value for name, value in settings.items() if value}
    if args.input:
        from ..profiler import MemoryProfiler

        return MemoryProfiler(make_inputs(args.input), **given)
    if given:
        raise UsageError(f'--{next(iter(given))} needs --input')
    return None
