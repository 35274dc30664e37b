"""Make a recording repeatable, and keep it from disturbing the process around it."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterator

import torch

from ..._util.state import preserved_random_state
from ..._util.torch_compat import is_compiler_imported

# A recording or a trace borrows the model's attributes and the global random state, so threads take turns.
BORROWING_LOCK = threading.RLock()


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    """Draw from fixed seeds, so that figures repeat, and leave the caller's generators where they were."""
    with preserved_random_state():
        torch.default_generator.manual_seed(0)
        random.seed(0)
        if numpy_random := sys.modules.get('numpy.random'):
            numpy_random.seed(0)
        yield


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Run scripted and compiled code operator by operator, so that no compiler specializes it for meta tensors."""
    with (
        torch.jit.optimized_execution(False),
        torch.compiler.set_stance('force_eager') if is_compiler_imported() else contextlib.nullcontext(),
    ):
        yield
