"""The `retiarii` command. Each subcommand is a module with `register(subparsers)`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import StoreError
from . import best, demo, doctor, profile, profile_script, replay, report, run, trials, view
from .arguments import fail

__all__ = ['main']

_COMMANDS = (demo, doctor, run, trials, best, replay, report, view, profile)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    Args:
        argv: What follows `retiarii` on the command line, such as `['best', 'runs/mobile']`. By default `sys.argv[1:]`.
    """
    argv = sys.argv[1:] if argv is None else argv
    if profile_script.names_script(argv):
        return profile_script.main(argv[1:])
    parser = argparse.ArgumentParser(prog='retiarii', description='Neural architecture search for PyTorch.')
    parser.add_argument('--version', action='version', version=f'retiarii-py {__version__}')
    subparsers = parser.add_subparsers(title='commands', metavar='COMMAND', required=True)
    for command in _COMMANDS:
        command.register(subparsers)
    args = parser.parse_args(argv or ['--help'])
    try:
        return args.run(args)
    except StoreError as error:
        return fail(error)
    except BrokenPipeError:  # as in `retiarii trials DIR | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
