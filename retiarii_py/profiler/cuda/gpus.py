"""The facts about a GPU that change which kernels run, what they borrow and how fast they are."""

from __future__ import annotations

import functools
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..._util.checks import nearest_name

DEFAULT = 'L40S'


class DataSheet(NamedTuple):
    """A GPU's nominal figures. `tensor_tflops` is for dense float16 with float32 sums, and 0 without tensor cores."""

    multiprocessors: int
    fp32_tflops: float
    tensor_tflops: float
    bandwidth_gb_s: float
    cache_mib: float
    memory_gib: float
    watts: float


# By compute capability; the first model stands for it. After a slash come the words that name a variant.
_MODELS = {
    (6, 0): {
        'P100': DataSheet(56, 9.5, 0, 732, 4, 16, 250),
    },
    (6, 1): {
        'P40': DataSheet(30, 11.8, 0, 347, 3, 24, 250),
        'P4': DataSheet(20, 5.5, 0, 192, 2, 8, 75),
        'GTX 1060': DataSheet(10, 4.4, 0, 192, 1.5, 6, 120),
        'GTX 1070': DataSheet(15, 6.5, 0, 256, 2, 8, 150),
        'GTX 1080': DataSheet(20, 8.9, 0, 320, 2, 8, 180),
        'GTX 1080/Ti': DataSheet(28, 11.3, 0, 484, 2.75, 11, 250),
        'Titan X': DataSheet(28, 11.0, 0, 480, 3, 12, 250),
        'Titan Xp': DataSheet(30, 12.1, 0, 548, 3, 12, 250),
    },
    (7, 0): {
        'V100': DataSheet(80, 15.7, 125, 900, 6, 32, 300),
        'V100/16GB': DataSheet(80, 15.7, 125, 900, 6, 16, 300),
        'V100/PCIe': DataSheet(80, 14.0, 112, 900, 6, 32, 250),
        'V100/PCIe 16GB': DataSheet(80, 14.0, 112, 900, 6, 16, 250),
        'V100S': DataSheet(80, 16.4, 130, 1134, 6, 32, 250),
        'Titan V': DataSheet(80, 14.9, 110, 653, 4.5, 12, 250),
    },
    (7, 5): {
        'T4': DataSheet(40, 8.1, 65, 320, 4, 15, 70),
        'Titan RTX': DataSheet(72, 16.3, 130, 672, 6, 24, 280),
        'GTX 1660': DataSheet(22, 5.0, 0, 192, 1.5, 6, 120),
        'RTX 2060': DataSheet(30, 6.5, 26, 336, 3, 6, 160),
        'RTX 2070': DataSheet(36, 7.5, 30, 448, 4, 8, 175),
        'RTX 2080': DataSheet(46, 10.1, 40, 448, 4, 8, 215),
        'RTX 2080/Ti': DataSheet(68, 13.4, 54, 616, 5.5, 11, 250),
    },
    (8, 0): {
        'A100': DataSheet(108, 19.5, 312, 2039, 40, 80, 400),
        'A100/40GB': DataSheet(108, 19.5, 312, 1555, 40, 40, 400),
        'A100/PCIe': DataSheet(108, 19.5, 312, 1935, 40, 80, 300),
        'A100/PCIe 40GB': DataSheet(108, 19.5, 312, 1555, 40, 40, 250),
        'A800': DataSheet(108, 19.5, 312, 2039, 40, 80, 400),
        'A30': DataSheet(56, 10.3, 165, 933, 24, 24, 165),
    },
    (8, 6): {
        'A40': DataSheet(84, 37.4, 150, 696, 6, 45, 300),
        'A10': DataSheet(72, 31.2, 125, 600, 6, 22.5, 150),
        'A10G': DataSheet(80, 31.5, 70, 600, 6, 22.5, 300),
        'A4000': DataSheet(48, 19.2, 77, 448, 4, 16, 140),
        'A5000': DataSheet(64, 27.8, 111, 768, 6, 24, 230),
        'A6000': DataSheet(84, 38.7, 155, 768, 6, 48, 300),
        'RTX 3060': DataSheet(28, 12.7, 25.5, 360, 3, 12, 170),
        'RTX 3060/Ti': DataSheet(38, 16.2, 32.4, 448, 4, 8, 200),
        'RTX 3070': DataSheet(46, 20.3, 40.6, 448, 4, 8, 220),
        'RTX 3080': DataSheet(68, 29.8, 59.5, 760, 5, 10, 320),
        'RTX 3080/Ti': DataSheet(80, 34.1, 68, 912, 6, 12, 350),
        'RTX 3090': DataSheet(82, 35.6, 71, 936, 6, 24, 350),
    },
    (8, 9): {
        'L40S': DataSheet(142, 91.6, 362, 864, 96, 45, 350),
        'L40': DataSheet(142, 90.5, 181, 864, 96, 45, 300),
        'L20': DataSheet(92, 59.8, 119.5, 864, 96, 45, 275),
        'L4': DataSheet(58, 30.3, 121, 300, 48, 22.5, 72),
        'RTX 6000 Ada': DataSheet(142, 91.1, 364, 960, 96, 48, 300),
        'RTX 4060': DataSheet(24, 15.1, 30, 272, 24, 8, 115),
        'RTX 4060/Ti': DataSheet(34, 22.1, 44, 288, 32, 8, 160),
        'RTX 4070': DataSheet(46, 29.1, 58, 504, 36, 12, 200),
        'RTX 4070/Ti': DataSheet(60, 40.1, 80, 504, 48, 12, 285),
        'RTX 4080': DataSheet(76, 48.7, 97.5, 717, 64, 16, 320),
        'RTX 4090': DataSheet(128, 82.6, 165, 1008, 72, 24, 450),
    },
    (9, 0): {
        'H100': DataSheet(132, 66.9, 989, 3350, 50, 80, 700),
        'H100/PCIe': DataSheet(114, 51.2, 756, 2000, 50, 80, 350),
        'H100/NVL': DataSheet(132, 60.0, 835, 3900, 50, 94, 400),
        'H200': DataSheet(132, 66.9, 989, 4800, 50, 141, 700),
        'H800': DataSheet(132, 66.9, 989, 3350, 50, 80, 700),
        'GH200': DataSheet(132, 66.9, 989, 4000, 50, 96, 700),
        'H20': DataSheet(78, 39.5, 148, 4000, 60, 96, 400),
    },
    (10, 0): {
        'B200': DataSheet(148, 75.0, 2250, 7700, 126, 180, 1000),
        'GB200': DataSheet(152, 80.0, 2500, 8000, 126, 186, 1200),
    },
    (12, 0): {
        'RTX 5090': DataSheet(170, 104.8, 209.5, 1792, 96, 32, 575),
        'RTX 5080': DataSheet(84, 56.3, 112.6, 960, 64, 16, 360),
        'RTX 5070': DataSheet(48, 30.9, 61.7, 672, 48, 12, 250),
        'RTX 5060': DataSheet(30, 19.2, 38, 448, 32, 8, 145),
        'RTX PRO 6000': DataSheet(188, 125.0, 500, 1792, 128, 95.6, 600),
        'RTX PRO 6000/Max-Q': DataSheet(188, 110.0, 439, 1792, 128, 95.6, 300),
        'RTX PRO 6000/Server': DataSheet(188, 117.0, 468, 1597, 128, 95.6, 600),
    },
}
# Words that make a different card of a model. One that the table lacks is taken for its model, and said to be so.
_VARIANT_WORDS = ('Ti', 'Super', 'Laptop', 'Mobile', 'Max-Q', 'MIG', 'NVL')


@dataclass(frozen=True)
class Gpu:
    """A GPU's name, compute capability and data sheet.

    `model` is the known GPU whose sheet that is. Unless `is_exact`, it only stands in for this one.
    """

    name: str
    capability: tuple[int, int]
    sheet: DataSheet
    model: str
    is_exact: bool = True

    @property
    def multiprocessors(self) -> int:
        """How many it has."""
        return self.sheet.multiprocessors

    @property
    def memory(self) -> int:
        """Bytes of device memory."""
        return int(self.sheet.memory_gib * 2**30)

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


def _has_word(name: str, word: str) -> bool:
    return re.search(rf'(?<![a-z]){word}(?![a-z])', name, re.IGNORECASE) is not None


_GPUS = {
    entry: Gpu(entry.replace('/', ' '), capability, sheet, entry.replace('/', ' '))
    for capability, models in _MODELS.items()
    for entry, sheet in models.items()
}
KNOWN_GPUS = tuple(_GPUS.values())


@functools.lru_cache
def _by_name(name: str) -> Gpu | None:
    """The known GPU that has the most of the words in `name`."""
    matches = []
    for entry, gpu in _GPUS.items():
        model, _, variant = entry.partition('/')
        words = variant.split()
        if re.search(_name_pattern(model), name, re.IGNORECASE) and all(_has_word(name, word) for word in words):
            matches.append((len(words), gpu))
    if not matches:
        return None
    _, gpu = max(matches, key=lambda match: match[0])
    if any(_has_word(name, word) and not _has_word(gpu.name, word) for word in _VARIANT_WORDS):
        return replace(gpu, name=name, is_exact=False)
    return gpu


def _by_capability(name: str, capability: tuple[int, int]) -> Gpu:
    nearest = max((known for known in _MODELS if known <= capability), default=min(_MODELS))
    typical = next(gpu for gpu in KNOWN_GPUS if gpu.capability == nearest)
    return replace(typical, name=name, capability=capability, is_exact=False)


def local_gpu(name: str, capability: tuple[int, int], multiprocessors: int, memory: int) -> Gpu:
    """The GPU of which the driver reports this. One that is not known gets a relative's sheet, scaled to its size."""
    gpu = _by_name(name) or _by_capability(name, capability)
    share = multiprocessors / gpu.multiprocessors
    sheet = DataSheet(multiprocessors, *(figure * share for figure in gpu.sheet[1:]))
    sheet = sheet._replace(memory_gib=memory / 2**30)
    return Gpu(name, capability, sheet, gpu.model, gpu.is_exact and share == 1)


def find_gpu(name: str | Gpu | None) -> Gpu:
    """The GPU called `name` ('L40S', 'NVIDIA A100-SXM4-80GB', 'sm_89'); for `None` the local one, else `DEFAULT`."""
    if isinstance(name, Gpu):
        return name
    if name is None:
        if torch.cuda.is_available():
            with suppress(RuntimeError):  # with Lightning imported, torch calls a GPU available that CUDA cannot start
                local = torch.cuda.get_device_properties(torch.cuda.current_device())
                capability = (local.major, local.minor)
                return local_gpu(local.name, capability, local.multi_processor_count, local.total_memory)
        name = DEFAULT
    if not isinstance(name, str):
        raise TypeError(f"gpu must be a name such as 'L40S' or a compute capability such as 'sm_89', not {name!r}")
    if ',' in name:
        raise ValueError(f'gpu must name one GPU, not {name!r}')
    if match := re.fullmatch(r'sm_?([6-9]|1\d)(\d)', name.lower()):
        return _by_capability(name, (int(match[1]), int(match[2])))
    if gpu := _by_name(name):
        return gpu
    names = [gpu.name for gpu in KNOWN_GPUS]
    meant = nearest_name(name, names)
    hint = f' (did you mean {meant!r}?)' if meant else ''
    raise ValueError(
        f"unknown gpu {name!r}{hint}. Give a compute capability such as 'sm_89', or one of: {', '.join(names)}"
    )
