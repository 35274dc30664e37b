"""Finding the user's own line in a stack, for an error to name."""

from __future__ import annotations

import linecache
import sys
from types import FrameType


def is_users(frame: FrameType) -> bool:
    """Whether `frame` runs code outside torch, the standard library and this package."""
    package = frame.f_globals.get('__name__', '').partition('.')[0]
    return package not in ('retiarii_py', 'torch') and package not in sys.stdlib_module_names


def line_of(frame: FrameType, line: int) -> str:
    """`file:line` and its source text."""
    source = linecache.getline(file := frame.f_code.co_filename, line).strip()
    return f'{file}:{line}' + (f' (`{source}`)' if source else '')


def user_line() -> str:
    """The line of the innermost caller that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return line_of(frame, frame.f_lineno) if frame else 'an unknown line'
