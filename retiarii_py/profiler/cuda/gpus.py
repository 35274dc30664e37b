"""The facts about a GPU that change which kernels run and what they borrow."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

import torch

from ..._util.checks import nearest_name

DEFAULT = 'L40S'

# By compute capability, each model with its number of multiprocessors. The first stands for the capability.
_MODELS = {
    (6, 0): {'P100': 56},
    (6, 1): {'P40': 30, 'P4': 20, 'GTX 1060': 10, 'GTX 1070': 15, 'GTX 1080': 20},
    (7, 0): {'V100': 80, 'V100S': 80, 'Titan V': 80},
    (7, 5): {'T4': 40, 'Titan RTX': 72, 'GTX 1660': 22, 'RTX 2060': 30, 'RTX 2070': 36, 'RTX 2080': 46},
    (8, 0): {'A100': 108, 'A800': 108, 'A30': 56},
    (8, 6): {
        **{'A40': 84, 'A10': 72, 'A10G': 80, 'A4000': 48, 'A5000': 64, 'A6000': 84},
        **{'RTX 3060': 28, 'RTX 3070': 46, 'RTX 3080': 68, 'RTX 3090': 82},
    },
    (8, 9): {
        **{'L40S': 142, 'L40': 142, 'L20': 92, 'L4': 58, 'RTX 6000 Ada': 142},
        **{'RTX 4060': 24, 'RTX 4070': 46, 'RTX 4080': 76, 'RTX 4090': 128},
    },
    (9, 0): {'H100': 132, 'H200': 132, 'H800': 132, 'GH200': 132, 'H20': 78},
    (10, 0): {'B200': 148, 'GB200': 148},
    (12, 0): {'RTX 5090': 170, 'RTX 5080': 84, 'RTX 5070': 48, 'RTX 5060': 30, 'RTX PRO 6000': 188},
}


@dataclass(frozen=True)
class Gpu:
    """A GPU's name, compute capability and number of multiprocessors."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def threads_per_multiprocessor(self) -> int:
        """How many threads a multiprocessor holds at once."""
        if self.capability == (7, 5):
            return 1024
        return 1536 if (8, 6) <= self.capability <= (8, 9) or self.capability >= (11, 0) else 2048

    @property
    def cublas_workspace(self) -> int:
        """Bytes that each cuBLAS handle takes from the allocator and keeps."""
        configured = re.findall(r':(\d+):(\d+)', os.environ.get('CUBLAS_WORKSPACE_CONFIG', ''))
        if configured:
            return sum(int(kib) * 1024 * int(count) for kib, count in configured)
        return (4096 * 8 if self.capability >= (9, 0) else 4096 * 2 + 16 * 8) * 1024


def _name_pattern(name: str) -> str:
    """Matches a model's name as a whole word, however it is spaced, with or without 'RTX' before and 'Ti' after."""
    return r'(?<![a-z0-9])(?:rtx)?' + name.replace(' ', r'[\s_-]*') + r'(?:ti)?(?![a-z0-9])'


_GPUS = {
    _name_pattern(name): Gpu(name, capability, count)
    for capability, models in _MODELS.items()
    for name, count in models.items()
}


def find_gpu(name: str | None) -> Gpu:
    """The GPU called `name` ('L40S', 'NVIDIA A100-SXM4-80GB', 'sm_89'); for `None` the local one, else `DEFAULT`."""
    if name is None:
        if torch.cuda.is_available():
            local = torch.cuda.get_device_properties(torch.cuda.current_device())
            return Gpu(local.name, (local.major, local.minor), local.multi_processor_count)
        name = DEFAULT
    if not isinstance(name, str):
        raise TypeError(f"gpu must be a name such as 'L40S' or a compute capability such as 'sm_89', not {name!r}")
    if match := re.fullmatch(r'sm_?([6-9]|1\d)(\d)', name.lower()):
        capability = (int(match[1]), int(match[2]))
        nearest = _MODELS[max(known for known in _MODELS if known <= capability)]
        return Gpu(name, capability, next(iter(nearest.values())))
    for pattern, gpu in _GPUS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return gpu
    names = [gpu.name for gpu in _GPUS.values()]
    meant = nearest_name(name, names)
    hint = f' (did you mean {meant!r}?)' if meant else ''
    raise ValueError(
        f"unknown gpu {name!r}{hint}. Give a compute capability such as 'sm_89', or one of: {', '.join(names)}"
    )
