"""What a GPU can do in a second, going by its data sheet and its power limit."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..cuda.gpus import Gpu

Unit = Literal['tensor', 'fp32', 'scalar']
"""What does a kernel's arithmetic: tensor cores, multiply-adds on the ordinary cores, or any other instructions."""

HALF = ('float16', 'bfloat16')

# The TFLOP/s that a watt sustains, on tensor cores and in float32, from each compute capability on. A card with few
# watts lowers its clock.
_TFLOPS_PER_WATT = {
    (6, 0): (0.35, 0.05),
    (7, 0): (0.5, 0.086),
    (8, 0): (0.72, 0.136),
    (8, 6): (0.45, 0.086),
    (8, 9): (0.65, 0.136),
    (9, 0): (1.1, 0.207),
    (10, 0): (1.5, 0.286),
    (12, 0): (0.8, 0.157),
}
_CACHE_BYTES_PER_CYCLE = 24  # that one multiprocessor gets from the L2 cache


class Kernel(NamedTuple):
    """One launch: the seconds that its arithmetic takes on `unit` at the nominal rate, and the bytes that it moves.

    Kernels of one `kind` fall short of the nominal rates by the same fitted factors.
    """

    kind: str
    unit: Unit
    seconds: float
    nbytes: float


class Arithmetic(NamedTuple):
    """How matrices of one type are multiplied: on which unit, and the FLOP/s that it and the power limit allow."""

    unit: Unit
    peak: float
    sustained: float

    def seconds(self, flops: float, padded_flops: float) -> float:
        """Padding and idle multiprocessors take time, but little power."""
        return max(padded_flops / self.peak, flops / self.sustained)

    def times(self, factor: float) -> Arithmetic:
        """The same unit, `factor` times as fast."""
        return Arithmetic(self.unit, self.peak * factor, self.sustained * factor)


class Rates:
    """The nominal rates of `gpu`, each for one second."""

    def __init__(self, gpu: Gpu) -> None:
        sheet = gpu.sheet
        generation = max((known for known in _TFLOPS_PER_WATT if known <= gpu.capability), default=(6, 0))
        tensor_per_watt, fp32_per_watt = _TFLOPS_PER_WATT[generation]
        lanes = 64 if gpu.capability in ((6, 0), (7, 0), (7, 5), (8, 0)) else 128
        cycles = sheet.fp32_tflops * 1e12 / (2 * lanes)  # of all multiprocessors together
        self.capability = gpu.capability
        self.multiprocessors = sheet.multiprocessors
        self.tensor = Arithmetic('tensor', sheet.tensor_tflops * 1e12, sheet.watts * tensor_per_watt * 1e12)
        self.fp32 = Arithmetic('fp32', sheet.fp32_tflops * 1e12, sheet.watts * fp32_per_watt * 1e12)
        self.instructions = 64 * cycles
        self.bandwidth = sheet.bandwidth_gb_s * 1e9
        self.cache_bandwidth = max(_CACHE_BYTES_PER_CYCLE * cycles, self.bandwidth)
        self.cache_bytes = sheet.cache_mib * 2**20

    def has_tensor_cores(self, dtype: str) -> bool:
        """Whether tensor cores take operands of `dtype`. For 'float32' that means TF32."""
        if not self.tensor.peak:
            return False
        return dtype == 'float16' or (dtype in ('bfloat16', 'float32') and self.capability >= (8, 0))

    def arithmetic(self, dtype: str, tf32: bool = False) -> Arithmetic:
        """What multiplies matrices of `dtype`."""
        if dtype in HALF and self.has_tensor_cores(dtype):
            return self.tensor
        if dtype == 'float32' and tf32 and self.has_tensor_cores(dtype):
            return self.tensor.times(1 / 2)
        if dtype == 'int8' and self.tensor.peak and self.capability >= (7, 5):
            return self.tensor.times(2)
        if dtype in ('float64', 'complex128'):
            is_for_science = self.capability[1] == 0 and self.capability[0] <= 10
            return self.fp32.times(1 / 2 if is_for_science else 1 / 32)
        return self.fp32

    def scalar(self, kind: str, instructions: float, nbytes: float) -> Kernel:
        """A kernel that multiplies no matrices."""
        return Kernel(kind, 'scalar', instructions / self.instructions, nbytes)

    def memory_seconds(self, nbytes: float) -> float:
        """The time to move `nbytes`. What the last kernel wrote is still in the cache, if it is small enough."""
        cached = 1 / (1 + (nbytes / self.cache_bytes) ** 3)
        return nbytes * (cached / self.cache_bandwidth + (1 - cached) / self.bandwidth)
