"""The facts about a GPU that change which kernels run and what they borrow."""

from __future__ import annotations

import difflib
import os
import re
from dataclasses import dataclass

import torch

DEFAULT = 'L40S'

_MODELS = {
    (6, 0): 'P100',
    (6, 1): 'P4, P40, GTX 1060, GTX 1070, GTX 1080',
    (7, 0): 'V100, V100S, Titan V',
    (7, 5): 'T4, Titan RTX, GTX 1650, GTX 1660, RTX 2060, RTX 2070, RTX 2080',
    (8, 0): 'A100, A800, A30',
    (8, 6): 'A2, A10, A10G, A16, A40, A2000, A4000, A4500, A5000, A6000, RTX 3050, RTX 3060, RTX 3070, RTX 3080, '
    'RTX 3090',
    (8, 9): 'L4, L20, L40, L40S, RTX 4000 Ada, RTX 5000 Ada, RTX 6000 Ada, RTX 4050, RTX 4060, RTX 4070, RTX 4080, '
    'RTX 4090',
    (9, 0): 'H20, H100, H200, H800, GH200',
    (10, 0): 'B100, B200, GB200',
    (10, 3): 'B300, GB300',
    (12, 0): 'RTX 5060, RTX 5070, RTX 5080, RTX 5090, RTX PRO 6000',
}
_CAPABILITIES = {name: capability for capability, names in _MODELS.items() for name in names.split(', ')}


@dataclass(frozen=True)
class Gpu:
    """A GPU's name and compute capability."""

    name: str
    capability: tuple[int, int]

    @property
    def cublas_workspace(self) -> int:
        """Bytes that each cuBLAS handle takes from the allocator and keeps."""
        configured = re.findall(r':(\d+):(\d+)', os.environ.get('CUBLAS_WORKSPACE_CONFIG', ''))
        if configured:
            return sum(int(kib) * 1024 * int(count) for kib, count in configured)
        return (4096 * 8 if self.capability >= (9, 0) else 4096 * 2 + 16 * 8) * 1024


def find_gpu(name: str | None) -> Gpu:
    """The GPU called `name` ('L40S', 'NVIDIA A100-SXM4-80GB', 'sm_89'); for `None` the local one, else `DEFAULT`."""
    if name is None:
        if torch.cuda.is_available():
            return Gpu(torch.cuda.get_device_name(), torch.cuda.get_device_capability())
        name = DEFAULT
    if not isinstance(name, str):
        raise TypeError(f"gpu must be a name such as 'L40S' or a compute capability such as 'sm_89', not {name!r}")
    if match := re.fullmatch(r'sm_?(\d{1,2})(\d)', name.lower()):
        return Gpu(name, (int(match[1]), int(match[2])))
    for known, capability in _CAPABILITIES.items():
        if re.search(r'(?<![a-z0-9])' + known.replace(' ', r'[\s_-]*') + r'(?:ti)?(?![a-z0-9])', name, re.IGNORECASE):
            return Gpu(known, capability)
    close = difflib.get_close_matches(name.upper(), _CAPABILITIES, n=1)
    raise ValueError(
        f'unknown gpu {name!r}{f" (did you mean {close[0]!r}?)" if close else ""}. '
        f"Give a compute capability such as 'sm_89', or one of: {', '.join(_CAPABILITIES)}"
    )
