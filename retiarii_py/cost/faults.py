"""Whose fault it is when scoring raises.

A candidate is rejected for good only on evidence that it could never train. Anything else may come from the meta
device, from a stand-in for the training step or from the machine, and only makes its cost unknown.
"""

from __future__ import annotations

import inspect
import linecache
import re
import traceback
from collections.abc import Callable
from types import FrameType

from .._util.frames import is_users
from ..errors import UnsupportedOperation
from ..space.structure import is_module

_REFUSED_ARGUMENTS = (ValueError, AssertionError, ZeroDivisionError)  # not subclasses, such as a `JSONDecodeError`
# A scorer has no weights and sees no GPU, and on a cluster it may lack the files that trials have.
_SURROUNDINGS = re.compile(r'meta|cuda|gpu|device|exist|is_?file|is_?dir|not found', re.IGNORECASE)


def is_candidates_fault(error: BaseException, space: Callable[..., object]) -> bool:
    """Whether its constructor refused these choices, or torch found that the shapes in its `forward` do not fit."""
    from .._util.torch_compat import is_shape_error, needs_larger_batch

    if isinstance(error, UnsupportedOperation | NotImplementedError) or needs_larger_batch(error):
        return False
    stack = list(traceback.walk_tb(error.__traceback__))
    last_frame, last_line = stack[-1]
    users_source = linecache.getline(last_frame.f_code.co_filename, last_line) if is_users(last_frame) else ''
    if _SURROUNDINGS.search(f'{error} {users_source}'):
        return False
    methods = _methods_running([frame for frame, _ in stack], space)
    if '__init__' in methods and type(error) in _REFUSED_ARGUMENTS:
        return True
    return bool(methods & {'__init__', 'forward'}) and not is_users(last_frame) and is_shape_error(error)


def _methods_running(frames: list[FrameType], space: Callable[..., object]) -> set[str]:
    """Those of the candidate. A space that is a function counts as its constructor."""
    if isinstance(space, type):
        return {frame.f_code.co_name for frame in frames if isinstance(frame.f_locals.get('self'), space)}
    if any(frame.f_code is inspect.unwrap(space).__code__ for frame in frames):
        return {'__init__'}
    return {frame.f_code.co_name for frame in frames if is_module(frame.f_locals.get('self'))} & {'forward'}
