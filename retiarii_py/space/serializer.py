"""The other spellings of `trace` that Retiarii had."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .tracing import trace

_Class = TypeVar('_Class', bound=type)


def basic_unit(cls: _Class, basic_unit_tag: bool = True) -> _Class:
    """Let a module class take `ValueChoice` arguments, as the layers of `retiarii_py.nn` do.

    Args:
        cls: A subclass of `torch.nn.Module`. Its constructor then always sees plain values.
        basic_unit_tag: It concerned NNI's graph, and has no effect.
    """
    import torch

    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise TypeError(f'@basic_unit goes on a subclass of torch.nn.Module, not on {cls!r}.')
    return trace(cls)


def serialize(cls: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """The same as `trace(cls)(*args, **kwargs)`."""
    return trace(cls)(*args, **kwargs)


def serialize_cls(cls: Callable[..., object]) -> Any:
    """The same as `trace(cls)`."""
    return trace(cls)
