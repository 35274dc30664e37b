"""Reading and redirecting the calls by which code chooses a device, and the errors of a device that is absent.

The functions here take a call as a `TorchFunctionMode` sees it.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..errors import UnsupportedOperation
from .calls import Args, Function, Kwargs
from .frames import user_line
from .torch_compat import device_constructors, needs_real_device, no_torch_dispatch

CPU = torch.device('cpu')
META = torch.device('meta')

FROM_DATA: set[Function] = {torch.tensor, torch.as_tensor, torch.asarray}
FACTORIES: set[Function] = {*device_constructors(), torch.normal}
FACTORIES -= FROM_DATA
MOVES: set[Function] = {Tensor.to, Tensor.cuda, Tensor.cpu}

_SIZED = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}
_IN_PLACE_OPERATOR = re.compile(r'__(set|setitem|iadd|isub|imul|itruediv|ifloordiv|imod|ipow|iand|ior|ixor)__|.*[^_]_')


@functools.lru_cache(maxsize=4096)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def empty_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A contiguous meta tensor. `new_empty` and `empty_like` of a meta tensor run Python, and take far longer."""
    return torch.empty_strided(shape, _contiguous_strides(shape), dtype=dtype, device=META)


def writes_first_argument(func: Function) -> bool:
    """Whether `func` works in place."""
    return bool(_IN_PLACE_OPERATOR.fullmatch(getattr(func, '__name__', '')))


def is_factory_call(func: Function, args: Args) -> bool:
    """Whether a call makes a tensor from nothing. `torch.normal` also has a form that takes tensors."""
    return func in FACTORIES and not (func is torch.normal and any(isinstance(arg, Tensor) for arg in args))


def requested_size(func: Function, args: Args, kwargs: Kwargs) -> tuple[int, torch.dtype | None]:
    """The number of elements that a factory call asks for, and their dtype (`None` for the default)."""
    if func in _SIZED and args:
        shape = args[0] if isinstance(args[0], tuple | list) else args
        return math.prod(shape), kwargs.get('dtype')
    with no_torch_dispatch():
        result = func(*args, **{**kwargs, 'device': META})
    return result.numel(), result.dtype


def is_device(value: object) -> bool:
    """Whether an argument of `Tensor.to` names a device."""
    return isinstance(value, str | torch.device) or type(value) is int


def moved(func: Function, args: Args, kwargs: Kwargs, device: torch.device) -> Tensor:
    """The result of one of `MOVES`, with `device` in place of the one that the call names."""
    tensor = args[0]
    if func is not Tensor.to:
        return tensor.to(device, memory_format=kwargs.get('memory_format', torch.preserve_format))
    if len(args) > 1 and is_device(args[1]):
        return func(tensor, device, *args[2:], **kwargs)
    if len(args) > 1 and isinstance(args[1], Tensor):
        return func(tensor, device, args[1].dtype, *args[2:], **kwargs)
    if kwargs.get('device') is not None:
        kwargs = {**kwargs, 'device': device}
    return func(*args, **kwargs)


def unsupported(operator: object, reason: str) -> UnsupportedOperation:
    """The error for an `operator` that needs data or a real device, with the user's line."""
    return UnsupportedOperation(f'cannot profile {operator} at {user_line()}: {reason}')


@contextmanager
def device_errors_as_unsupported() -> Iterator[None]:
    """Raise `UnsupportedOperation` for an error that is only about the missing GPU: the model is not broken."""
    try:
        yield
    except UnsupportedOperation:
        raise
    except Exception as error:
        if not needs_real_device(error):
            raise
        where = user_line(error)
        raise UnsupportedOperation(f'cannot profile the call at {where} without a real device: {error}') from error
