"""What the profiler can follow: the probe of the installed torch, and the error for the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar('F', bound=Callable[..., Any])

OFFLOADED = 'tensors moved to the CPU are counted as staying on the GPU'
RANDOM = 'the model reads a random number, so the figures hold for one draw'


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
