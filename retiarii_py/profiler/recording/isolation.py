"""Make a recording repeatable, and keep it from disturbing the process around it."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    """Draw from fixed seeds, so that figures repeat, and leave the caller's generators where they were."""
    numpy = sys.modules.get('numpy.random')
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.get_state()
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if numpy:
        numpy.seed(0)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.set_state(states[2])


def python_draws() -> tuple[object, ...]:
    """Something that changes whenever Python's or NumPy's global generator is drawn from."""
    numpy = sys.modules.get('numpy.random')
    state = numpy.get_state(legacy=False)['state'] if numpy else {}
    return random.getstate(), state.get('pos'), str(state.get('state'))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector would free tensors at moments that vary from run to run. It is also slow."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Run scripted and compiled code operator by operator, so that no compiler specializes it for meta tensors."""
    compiles = 'torch._dynamo' in sys.modules
    with (
        torch.jit.optimized_execution(False),
        torch.compiler.set_stance('force_eager') if compiles else contextlib.nullcontext(),
    ):
        yield
