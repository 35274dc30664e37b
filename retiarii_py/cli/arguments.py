"""Arguments that several commands take."""

from __future__ import annotations

import argparse


def add_directory(parser: argparse.ArgumentParser) -> None:
    """The folder of a run, as `args.directory`."""
    parser.add_argument('directory', metavar='DIR', help="the run's folder")


def positive(text: str) -> int:
    """An argument that counts something."""
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f'{text!r} is not a whole number from 1')
    return int(text)
