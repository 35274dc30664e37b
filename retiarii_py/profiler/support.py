"""What the profiler can follow: the probe of the installed torch, and the error for the rest."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from ..errors import RetiariiError

F = TypeVar('F', bound=Callable[..., Any])

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__, functools.__file__))
_DEVICE_TROUBLE = (
    *('meta device', 'meta tensor', 'device meta', "'meta' backend", 'autocastipu'),
    *('nvidia driver', 'compiled with cuda', 'type torch.cuda.', 'no cuda gpus'),
)
OFFLOADED = 'tensors moved to the CPU are counted as staying on the GPU'
RANDOM = 'the model reads a random number, so the figures hold for one draw'


class UnsupportedOperation(RetiariiError, RuntimeError):
    """The profiler cannot follow this model without data. The model itself may be fine."""


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    import linecache

    for frame, line in frames:
        path = frame.f_code.co_filename
        standard = path.startswith(_LIBRARIES[2]) and '-packages' not in path
        if not standard and not path.startswith(_LIBRARIES[:2]):
            source = linecache.getline(path, line).strip()
            return f'{path}:{line}' + (f' ({source})' if source else '')
    return 'an unknown line'


def user_line() -> str:
    """The innermost line on the stack outside torch and the profiler, as `file:line (source)`."""
    return _first_of_user(traceback.walk_stack(sys._getframe()))


def unsupported(operator: object, reason: str) -> UnsupportedOperation:
    """The error for `operator`, with the user's line."""
    return UnsupportedOperation(f'cannot profile {operator} at {user_line()}: {reason}')


@contextlib.contextmanager
def device_errors_as_unsupported() -> Iterator[None]:
    """An error that is only about the missing GPU does not mean that the model is broken."""
    try:
        yield
    except UnsupportedOperation:
        raise
    except Exception as error:
        if not any(words in str(error).lower() for words in _DEVICE_TROUBLE):
            raise
        inner = reversed(list(traceback.walk_tb(error.__traceback__)))
        where = _first_of_user([*inner, *traceback.walk_stack(sys._getframe())])
        raise UnsupportedOperation(f'cannot profile the call at {where} without a real device: {error}') from error


@functools.cache
def is_compatible_with_meta() -> bool:
    """Whether this torch can take a module through a training step on the meta device, under a dispatch mode."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

        seen = []

        class Probe(TorchDispatchMode):
            @classmethod
            def _should_skip_dynamo(cls) -> bool:
                return False

            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                seen.append(func)
                return func(*args, **(kwargs or {}))

        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
            weight = torch.empty(2, 2, device='meta', requires_grad=True)
            with torch.enable_grad(), Probe():
                (weight @ weight).backward(weight.detach())
        needed = (
            torch.ops.aten._scaled_dot_product_flash_attention,
            torch.ops.aten._scaled_dot_product_efficient_attention,
            torch.library.Library.fallback,
            torch._C._current_autograd_node,
            torch._C._SetExcludeDispatchKeyGuard,
        )
        return all(needed) and weight.grad is not None and seen.count(torch.ops.aten.mm.default) == 3
    except Exception:
        return False


def compatibility(is_backward_compatible: bool = False) -> Callable[[F], F]:
    """Mark a function that needs meta tensors.

    Unless it `is_backward_compatible`, calling it on a torch that fails `is_compatible_with_meta()` raises
    `RuntimeError`. Nothing is probed until then.
    """

    def decorate(function: F) -> F:
        if is_backward_compatible:
            return function

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not is_compatible_with_meta():
                raise RuntimeError(
                    f'{function.__qualname__} needs training on meta tensors, which torch {torch.__version__} cannot do'
                )
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate
