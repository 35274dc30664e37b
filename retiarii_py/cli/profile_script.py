"""`retiarii profile SCRIPT [ARGS]`: the GPU memory of a training script, by following it as it is."""

from __future__ import annotations

import argparse
import json
import os
import runpy
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._util.frames import describe_error
from .._util.state import Patch, patched
from ..errors import UnsupportedOperation
from ..units import format_bytes
from .arguments import fail, parse_size, positive

if TYPE_CHECKING:
    from ..profiler import RunProfile

_JSON_FIELDS = (
    *('peak_allocated', 'peak_reserved', 'params', 'flops', 'step_flops', 'step_time', 'breakdown', 'notes'),
    *('peak_part', 'peak_line', 'peak_by_part', 'time_notes'),
)


def names_script(argv: Sequence[str]) -> bool:
    """Whether the command line is this form of `profile`, and not the one for `MODULE:NAME` with its `--input`."""
    scripts = [position for position, word in enumerate(argv) if word.endswith('.py')]
    if not scripts or argv[0] != 'profile':
        return False
    return not any(':' in word or word.startswith(('--input', '--arg')) for word in argv[: scripts[0]])


def main(argv: Sequence[str]) -> int:
    """Run the command with the words after `profile`, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog='retiarii profile', description=f"{__doc__} What follows SCRIPT is the script's.", allow_abbrev=False
    )
    parser.add_argument('--gpu', help='a name such as A100; default: the local GPU, else L40S')
    parser.add_argument('--limit', '--memory-limit', type=parse_size, metavar='SIZE', help='say whether it fits')
    parser.add_argument('--ranks', type=positive, metavar='N', help='follow the first of N processes under torchrun')
    parser.add_argument('--depth', type=positive, help='how many levels of modules the table shows')
    parser.add_argument('--json', action='store_true', help='print the figures as JSON')
    parser.add_argument('script', metavar='SCRIPT')
    parser.add_argument('arguments', nargs=argparse.REMAINDER, metavar='ARGS')
    args = parser.parse_args(argv)
    if not os.path.isfile(args.script):
        parser.error(f'there is no file {args.script}')

    if ',' in (args.gpu or ''):
        parser.error('a script is followed for one --gpu at a time')

    from unittest import mock

    from ..profiler import RunProfiler
    from ..profiler.run.distributed import rank_zero_environment

    try:
        profiler = RunProfiler(args.gpu)
    except ValueError as error:
        return fail(error)
    folder = os.path.dirname(os.path.realpath(args.script))
    environment = rank_zero_environment(args.ranks) if args.ranks else {}
    settings: list[Patch] = [(sys, 'argv', [args.script, *args.arguments]), (sys, 'path', [folder, *sys.path])]
    try:
        with patched(settings), mock.patch.dict(os.environ, environment):
            result = profiler.follow(lambda: runpy.run_path(args.script, run_name='__main__'), name=args.script)
    except UnsupportedOperation as error:
        return fail(error)
    except Exception as error:
        expects_torchrun = isinstance(error, KeyError) and str(error).strip("'") in rank_zero_environment(1)
        hint = '\nThe script expects torchrun: put --ranks N before it.' if expects_torchrun else ''
        return fail(describe_error(error) + hint)
    print(_report(result, args))
    return 0


def _report(result: RunProfile, args: argparse.Namespace) -> str:
    figures = {name: getattr(result, name) for name in _JSON_FIELDS}
    figures.update(holders=[holder._asdict() for holder in result.holders], by_module=result.by_module(args.depth))
    text = result.summary(args.depth)
    if args.limit:
        figures.update(limit=args.limit, fits=result.fits(args.limit))
        text += f'\n\nThe run {"fits" if figures["fits"] else "does not fit"} in {format_bytes(args.limit)}.'
    return json.dumps(figures, indent=2) if args.json else text
