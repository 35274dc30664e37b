"""What scripts import or define, and cloudpickle cannot send as it is."""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from .handles import Reduction


def reduce_import(obj: object) -> Reduction | None:
    """By name, for what a library has and cloudpickle would copy. `None` for anything else."""
    from ..._util.torch_compat import operator_path

    if isinstance(obj, ModuleType):
        return _reduce_module(obj)
    if isinstance(obj, type):
        return _reduce_renamed_class(obj)
    if obj is os.environ:  # a copy would show the driver's GPUs, and setting a variable would not reach `os.environ`
        return getattr, (os, 'environ')
    path = operator_path(obj)
    return None if path is None else (pkgutil.resolve_name, (path,))


def _reduce_module(module: ModuleType) -> Reduction | None:
    """cloudpickle sends no subclass by name, such as those of `torch.backends.cudnn` and `torch.ops`."""
    if type(module) is ModuleType:
        return None
    for name, each in sys.modules.copy().items():
        if each is module:
            return import_module, (name,)
    with suppress(ImportError, AttributeError, ValueError):  # `torch.ops.aten` is only an attribute of a module
        if pkgutil.resolve_name(module.__name__) is module:
            return pkgutil.resolve_name, (module.__name__,)
    return None


def _reduce_renamed_class(cls: type) -> Reduction | None:
    """For one that its module has under another name than its own, as with `torch.nn.attention.SDPBackend`."""
    members = getattr(sys.modules.get(cls.__module__), '__dict__', {})
    if members.get(cls.__qualname__) is cls or '<locals>' in cls.__qualname__:  # importing may not make a local one
        return None
    names = [name for name, member in list(members.items()) if member is cls]
    return (pkgutil.resolve_name, (f'{cls.__module__}:{names[0]}',)) if names else None


def reduce_decorated(obj: object) -> Reduction | None:
    """For a function or a method of the script whose decorator holds a lock or the compiler's state."""
    from ..._util.torch_compat import compiler_decoration

    if isinstance(obj, functools.cached_property):
        return _cached_property, (type(obj), obj.func, obj.attrname)
    if isinstance(obj, FunctionType) and (decoration := compiler_decoration(obj)):
        return _decorated, decoration
    return None


def _cached_property(cls: type[Any], function: Callable[..., object], name: str | None) -> object:
    cached = cls(function)
    cached.attrname = name
    return cached


def _decorated(make_decorator: Callable[[], Any], function: object) -> object:
    return make_decorator()(function)
