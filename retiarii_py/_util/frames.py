"""Finding the user's own line in a stack, for an error to name."""

from __future__ import annotations

import linecache
import sys
import traceback
from types import FrameType

_LONGEST_ERROR = 20_000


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


def describe_error(error: BaseException) -> str:
    """The traceback, from the first frame that is not this package's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get('__name__', '').partition('.')[0] == 'retiarii_py':
        frames = frames.tb_next
    text = ''.join(traceback.format_exception(type(error), error, frames)).rstrip()
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f'{text[:half]}\n...\n{text[-half:]}'
