"""Whether torch can use the GPUs that NVML lists.

NVML needs only the kernel's driver, so it also lists GPUs under a driver that is too old for this torch. Once Lightning
is imported, `torch.cuda.is_available()` asks NVML too. Only starting CUDA gives the answer, and a process that has
started it cannot fork ranks any more, so another process does that. It creates no context.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from .cards import Card, pinned_to

_PROGRAM = """
import json, sys
sys.path[:] = sys.argv[1:]
import torch
try:
    torch.cuda.init()
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    answer = None, torch.cuda.get_arch_list(), names
except Exception as error:
    answer = [str(error)]
print('\\n' + json.dumps(answer))
"""
_PATIENCE_SECONDS = 120

_logger = logging.getLogger(__name__)


class CudaSupport(NamedTuple):
    """What torch says when it starts CUDA."""

    error: str | None = None
    architectures: Sequence[str] = ()
    """Those that it has kernels for, such as `'sm_80'` and `'compute_90'`. Empty if that is unknown."""
    devices: Sequence[str] = ()
    """The names of the GPUs that it sees."""


def unusable_cards(cards: Sequence[Card]) -> dict[int, str]:
    """Why trials cannot use a card, by its index, for those of `cards` that they cannot."""
    reasons = {card.index: card.fault for card in cards if card.fault}
    others = [card for card in cards if not card.fault]
    if not others:
        return reasons
    support = start_cuda(tuple(pinned_to(others).items()))
    for card in others:
        if support.error:
            reasons[card.index] = support.error
        elif card.capability and not has_kernels(support.architectures, card.capability):
            major, minor = card.capability
            reasons[card.index] = f'This torch has no kernels for its compute capability, {major}.{minor}.'
    return reasons


def describe_unusable(reasons: dict[int, str]) -> str:
    """`torch cannot use GPU 0, 1: ...`, a line for each reason."""
    lines = []
    for reason in dict.fromkeys(reasons.values()):
        indices = ', '.join(str(index) for index in sorted(reasons) if reasons[index] == reason)
        lines.append(f'torch cannot use GPU {indices}: {reason.rstrip(".")}.')
    return '\n'.join(lines)


def has_kernels(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Whether a torch built for `architectures` runs on a GPU. It is presumed to if they are not NVIDIA's.

    Machine code (`sm_`) runs on later GPUs of its major version, and PTX (`compute_`) on all later ones.
    """
    matches = [re.fullmatch(r'(sm|compute)_(\d+)(\d)[a-z]?', name) for name in architectures]
    built = [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]
    return not built or any(
        version <= capability and (form == 'compute' or version[0] == capability[0]) for form, version in built
    )


@functools.cache
def start_cuda(environment: tuple[tuple[str, str], ...]) -> CudaSupport:
    """Start CUDA in a new process that has these variables. If that gives no answer, trials find out for themselves."""
    import torch

    if not torch.backends.cuda.is_built():
        return CudaSupport(f'torch {torch.__version__} is built without CUDA.')
    try:
        process = subprocess.run(
            [sys.executable, '-c', _PROGRAM, *map(str, sys.path)],
            env={**os.environ, **dict(environment)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
        return CudaSupport(*json.loads(process.stdout.splitlines()[-1]))
    except (subprocess.SubprocessError, ValueError):
        _logger.warning('Whether torch can use the GPUs could not be checked.', exc_info=True)
        return CudaSupport()
