"""The arguments of a space without `@model_wrapper`, which NNI's code generator did not need."""

from __future__ import annotations

import dis
import inspect
import sys
import traceback
import weakref
from types import CodeType, FrameType

from .._util.frames import first_argument
from .structure import Args, Kwargs, fresh, is_module

_calls: dict[int, tuple[Args, Kwargs] | None] = {}
"""By the module's id, since one that is half constructed may not have a hash yet."""


def note_outermost_constructor() -> None:
    """At a choice outside any space: keep the arguments of the outermost module that is being constructed."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == '__init__']
    outermost = next((frame for frame in reversed(frames) if is_module(first_argument(frame))), None)
    if outermost is None:
        return
    module = first_argument(outermost)
    if id(module) not in _calls:
        _calls[id(module)] = _call_of(outermost)
        weakref.finalize(module, _calls.pop, id(module))


def constructor_call(module: object) -> tuple[Args, Kwargs] | None:
    """The arguments that `module` was made with, if they are known."""
    return _calls.get(id(module))


def _call_of(frame: FrameType) -> tuple[Args, Kwargs] | None:
    """`None` if the constructor assigns to a parameter or pops a keyword, so that the given value may be gone."""
    names, rest, more_keywords, values = inspect.getargvalues(frame)
    if _assigned_in(frame.f_code) & {*names, rest, more_keywords}:
        return None
    if more_keywords and 'pop' in frame.f_code.co_names:
        return None
    count = frame.f_code.co_argcount
    args = (*(values[name] for name in names[1:count]), *(values[rest] if rest else ()))
    kwargs = {name: values[name] for name in names[count:]} | (values[more_keywords] if more_keywords else {})
    return fresh(args), fresh(kwargs)


def _assigned_in(code: CodeType) -> set[str]:
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == 'STORE_FAST_STORE_FAST':  # Python 3.13 joins instructions in pairs
            names.update(instruction.argval)
        elif instruction.opname == 'STORE_FAST_LOAD_FAST':
            names.add(instruction.argval[0])
        elif instruction.opname in ('STORE_FAST', 'STORE_DEREF', 'DELETE_FAST', 'DELETE_DEREF'):
            names.add(instruction.argval)
    return names
