"""What a space or a sample can get wrong, and where in the user's code."""

from __future__ import annotations

import linecache
import sys
from types import FrameType


class SpaceError(ValueError):
    """The search space is defined wrongly."""


class SampleError(ValueError):
    """A sample does not describe a candidate of this space."""


class InvalidMutation(Exception):
    """These choices do not combine into a network. The search rejects the candidate and goes on."""


class UndecidedChoiceError(RuntimeError):
    """A `ValueChoice` was used where Python needs a plain value at once."""


def user_line() -> str:
    """`file:line` and the source text of the innermost caller outside torch and this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get('__name__', '').partition('.')[0]
        if package not in ('retiarii_py', 'torch') and package not in sys.stdlib_module_names:
            file, line = frame.f_code.co_filename, frame.f_lineno
            source = linecache.getline(file, line).strip()
            return f'{file}:{line}' + (f' (`{source}`)' if source else '')
        frame = frame.f_back
    return 'an unknown line'
