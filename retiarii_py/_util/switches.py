"""Torch's global switches and the seeds: what workers take from the driver, and what a shared process puts back."""

from __future__ import annotations

import functools
import operator
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

# Each inherits its `fp32_precision` from those before it, unless it has its own.
_PRECISION_OWNERS = (
    'backends',
    'backends.cudnn',
    'backends.cuda.matmul',
    'backends.cudnn.conv',
    'backends.cudnn.rnn',
    'backends.mkldnn.matmul',
    'backends.mkldnn.conv',
    'backends.mkldnn.rnn',
)


class _Switch(NamedTuple):
    read: Callable[[], object]
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Switch:
    return _Switch(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


@functools.cache
def _switches() -> dict[str, _Switch]:
    import torch

    from .torch_compat import default_device, set_default_device

    switches = {
        'dtype': _Switch(torch.get_default_dtype, torch.set_default_dtype),
        'device': _Switch(
            lambda: str(default_device() or 'cpu'),
            lambda device: set_default_device(None if device == 'cpu' else device),
        ),
        'grad': _Switch(torch.is_grad_enabled, torch.set_grad_enabled),
        'anomaly': _Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        'deterministic': _Switch(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        'matmul': _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        'threads': _Switch(torch.get_num_threads, torch.set_num_threads),
        'sharing': _Switch(torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
        'mkldnn': _attribute(torch.backends.mkldnn, 'enabled'),
    }
    for name in ('enabled', 'benchmark', 'deterministic', 'allow_tf32'):
        switches[f'cudnn {name}'] = _attribute(torch.backends.cudnn, name)
    for name in ('allow_fp16_reduced_precision_reduction', 'allow_bf16_reduced_precision_reduction'):
        switches[name] = _attribute(torch.backends.cuda.matmul, name)
    if hasattr(torch.backends, 'fp32_precision'):  # from torch 2.9, and it overrides the older spellings above
        for path in _PRECISION_OWNERS:
            switches[f'{path} precision'] = _attribute(operator.attrgetter(path)(torch), 'fp32_precision')
    for name in ('flash', 'mem_efficient', 'math', 'cudnn'):
        switches[f'{name} attention'] = _Switch(
            getattr(torch.backends.cuda, f'{name}_sdp_enabled'), getattr(torch.backends.cuda, f'enable_{name}_sdp')
        )
    for device in ('cpu', 'cuda'):
        switches[f'{device} autocast'] = _Switch(
            functools.partial(torch.is_autocast_enabled, device),
            functools.partial(torch.set_autocast_enabled, device),
        )
        switches[f'{device} autocast dtype'] = _Switch(
            functools.partial(torch.get_autocast_dtype, device), functools.partial(torch.set_autocast_dtype, device)
        )
    return switches


def _read(name: str) -> object:
    try:
        return _switches()[name].read()
    except RuntimeError:  # torch refuses to read the TF32 flags once their newer spelling has been used
        return None


def read_switches() -> dict[str, object]:
    """Torch's global switches, as data that can go to another process."""
    return {name: _read(name) for name in _switches()}


def set_switches(values: dict[str, object]) -> None:
    """Set the switches that differ from `values`."""
    for name, value in values.items():
        if value is not None and name in _switches() and _read(name) != value:
            _switches()[name].write(value)


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Put back torch's switches, the environment, the working directory, `sys.path` and the standard streams."""
    switches = read_switches()
    directory = os.getcwd()
    path = list(sys.path)
    streams = sys.stdout, sys.stderr
    environment = os.environ.copy()
    try:
        yield
    finally:
        set_switches(switches)
        sys.path[:] = path
        sys.stdout, sys.stderr = streams
        with suppress(OSError):  # the trial has removed it
            os.chdir(directory)
        _restore_environment(environment)


def _restore_environment(earlier: dict[str, str]) -> None:
    """Touch only what differs, since other threads may be reading the rest."""
    now = os.environ.copy()
    for name in now.keys() - earlier.keys():
        del os.environ[name]
    os.environ.update(earlier.items() - now.items())


@functools.cache
def _has_accelerator() -> bool:
    import torch

    return bool(torch.cuda.device_count() or torch.backends.mps.is_available() or torch.xpu.device_count())


def seed_everything(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch."""
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed)
    if _has_accelerator():
        torch.manual_seed(seed)
    else:  # the line above records a stack trace for each kind of device, which takes longer than an empty trial
        torch.default_generator.manual_seed(seed)
