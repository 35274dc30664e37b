"""Finding the user's own line in a stack, for an error to name."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, MutableMapping
from types import FrameType
from typing import Any

_LONGEST_ERROR = 20_000
_INSTALLED = ('<frozen', sysconfig.get_path('stdlib') + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def is_users(frame: FrameType) -> bool:
    """Whether `frame` runs code outside torch, the standard library and this package."""
    return is_users_module(frame.f_globals.get('__name__'))


def is_users_module(name: object) -> bool:
    """The same for the name of a Python module."""
    package = str(name).partition('.')[0]
    return package not in ('retiarii_py', 'torch') and package not in sys.stdlib_module_names


def first_argument(frame: FrameType) -> object:
    """The `self` or `cls` of a method's frame, and `None` where the function has no argument."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


@contextlib.contextmanager
def variables_of(frame: FrameType) -> Iterator[MutableMapping[str, Any]]:
    """The variables of a running frame, to read and to assign to. None of them is kept alive afterwards."""
    variables = frame.f_locals
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    yield variables
    if is_snapshot:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        variables.clear()


@functools.cache
def is_installed(path: str) -> bool:
    """Whether a source file or a folder belongs to Python, to an installed library or to this package."""
    return (path + os.sep).startswith(_INSTALLED) or 'site-packages' in path or 'dist-packages' in path


def line_of(frame: FrameType, line: int) -> str:
    """`file:line` and its source text."""
    file = frame.f_code.co_filename
    source = linecache.getline(file, line).strip()
    return f'{file}:{line}' + (f' (`{source}`)' if source else '')


def user_line(error: BaseException | None = None) -> str:
    """The innermost line that is the user's: on the way to where `error` was raised, or else among the callers."""
    frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe())
    if error is not None:
        frames = [*reversed(list(traceback.walk_tb(error.__traceback__))), *frames]
    return next((line_of(frame, line) for frame, line in frames if is_users(frame)), 'an unknown line')


def describe_error(error: BaseException) -> str:
    """The traceback, from the first frame that is not this package's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get('__name__', '').partition('.')[0] == 'retiarii_py':
        frames = frames.tb_next
    text = ''.join(traceback.format_exception(type(error), error, frames)).rstrip()
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f'{text[:half]}\n...\n{text[-half:]}'
