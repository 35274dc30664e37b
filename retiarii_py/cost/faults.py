"""Whose fault it is when scoring raises.

A candidate is rejected for good only on evidence that it could never train. Anything else may come from the meta
device, from a stand-in for the training step or from the machine, and only makes its cost unknown.
"""

from __future__ import annotations

import traceback

from .._util.frames import is_users
from ..errors import UnsupportedOperation

_REFUSED_ARGUMENTS = (ValueError, AssertionError, ZeroDivisionError)


def is_candidates_fault(error: BaseException, model_class: type) -> bool:
    """Whether its constructor refused these choices, or torch found that the shapes in its `forward` do not fit."""
    from .._util.torch_compat import is_shape_error

    if isinstance(error, UnsupportedOperation | NotImplementedError) or 'meta' in str(error).lower():
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    methods = {frame.f_code.co_name for frame in frames if isinstance(frame.f_locals.get('self'), model_class)}
    if '__init__' in methods and isinstance(error, _REFUSED_ARGUMENTS):
        return True
    return bool(methods & {'__init__', 'forward'}) and not is_users(frames[-1]) and is_shape_error(error)
