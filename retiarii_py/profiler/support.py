"""Whether the installed torch can do what the profiler needs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from .._util.calls import Args, Function, Kwargs

F = TypeVar('F', bound=Function)

# Of the names that a torch may lack, those without which no model can be profiled.
_NEEDED = ('flash_attention', 'efficient_attention', 'current_autograd_node', 'SetExcludeDispatchKeyGuard')

_logger = logging.getLogger(__name__)


def _trains_on_meta() -> bool:
    # Imported here, since on a torch that is too old or too new even that may fail.
    from .._util.torch_compat import MISSING, EagerDispatchMode, no_torch_function, without_dispatch_modes

    if any(name.endswith(_NEEDED) for name in MISSING) or not hasattr(torch.library.Library, 'fallback'):
        return False
    seen: list[Function] = []

    class ListOperators(EagerDispatchMode):
        def __torch_dispatch__(self, op: Function, _: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with without_dispatch_modes(), no_torch_function(), torch.inference_mode(False):
        weight = torch.empty(2, 2, device='meta', requires_grad=True)
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False), ListOperators():
            (weight @ weight).backward(weight.detach())
    return weight.grad is not None and seen.count(torch.ops.aten.mm.default) == 3


@functools.cache
def is_compatible_with_meta() -> bool:
    """Whether this torch can take a module through a training step on the meta device, under a dispatch mode."""
    try:
        return _trains_on_meta()
    except Exception:  # a torch that we have not seen may fail in any way
        _logger.warning('torch %s cannot train on meta tensors', torch.__version__, exc_info=True)
        return False


def compatibility(is_backward_compatible: bool = False) -> Callable[[F], F]:
    """Mark a function that needs meta tensors.

    Args:
        is_backward_compatible: Whether it works on any torch. If not, calling it on a torch that fails
            `is_compatible_with_meta()` raises `RuntimeError`. Nothing is probed until then.
    """

    def decorate(function: F) -> F:
        if is_backward_compatible:
            return function

        @functools.wraps(function)
        def checked(*args: object, **kwargs: object) -> object:
            if not is_compatible_with_meta():
                raise RuntimeError(
                    f'{function.__qualname__} needs training on meta tensors, which torch {torch.__version__} cannot do'
                )
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate
