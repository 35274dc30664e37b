"""From a log's operators to seconds.

The host launches kernels one after another, and the GPU runs each as soon as it is launched and the last has ended.
A step ends with its last kernel, as it does when the loop reads the loss.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..cuda.gpus import Gpu
from ..recording.log import Call, Operator, Phase
from .calibration import calibration_path, load_calibration
from .constants import Constants, nearest_relative, shipped_table
from .kernels import host_work, kernels_of
from .operands import operands_in
from .rates import HALF, Rates

VIEW_SECONDS = 2e-6  # of the host
_LAUNCH_SECONDS = 2e-6  # that the GPU spends on a kernel with nothing to do
_OVERLAP = 3  # a kernel takes this norm of its times for arithmetic and for memory: nearly the larger of the two
_CACHED_CALLS = 16384

# The factor, either way, within which most real times lie, by what was timed on the GPU.
_SPREADS = {'networks': 1.2, 'kernels': 1.35, '': 1.6}
_HOST_SPREAD = 2.0  # processors differ by this much


class Term(NamedTuple):
    """Nominal seconds that a kernel of `kind` waits for `resource`. Its time is these, each times a fitted factor."""

    kind: str
    resource: str
    seconds: float


def terms_of(call: Call, rates: Rates) -> Iterator[Term]:
    """The terms of the host's and the GPU's time for `call`."""
    host_kind, host_seconds = host_work(call)
    yield Term(host_kind, 'host', host_seconds)
    for kernel in kernels_of(call, rates):
        yield Term('kernel', 'launch', _LAUNCH_SECONDS)
        compute = kernel.seconds**_OVERLAP
        memory = rates.memory_seconds(kernel.nbytes) ** _OVERLAP
        if compute + memory:
            scale = (compute + memory) ** (1 / _OVERLAP - 1)
            yield Term(kernel.kind, kernel.unit, compute * scale)
            yield Term(kernel.kind, 'memory', memory * scale)


class _CallTime(NamedTuple):
    """Seconds of the host and of the GPU. Those of the GPU include `memory`, and the rest is counted as compute."""

    host: float
    device: float
    memory: float


@dataclass(frozen=True)
class Timing:
    """The predicted time of some operators.

    Attributes:
        operators: Those that were timed.
        seconds: By how much each delays the end: its kernels, and the GPU's wait for their launch.
        total: The sum of those.
        by_bound: The same total as 'compute', 'memory' and 'host'.
    """

    operators: Sequence[Operator]
    seconds: list[float]
    total: float
    by_bound: dict[str, float]

    def by_phase(self) -> dict[Phase, float]:
        """The total for each phase that takes any time."""
        phases: dict[Phase, float] = defaultdict(float)
        for op, seconds in zip(self.operators, self.seconds, strict=True):
            if seconds:
                phases[op.phase] += seconds
        return dict(phases)


class TimeModel:
    """Predicts times on `gpu`, from its own constants in `table` or else from its nearest relative's.

    `scales` is a calibration: a further factor for each resource.
    """

    def __init__(self, gpu: Gpu, table: Mapping[str, Constants], scales: Mapping[str, float] | None = None) -> None:
        self.scales = dict(scales or {})
        self.gpu = gpu
        self.rates = Rates(gpu)
        self.relative = nearest_relative(gpu, table)
        self.constants = table[self.relative]
        self._call_time = functools.lru_cache(_CACHED_CALLS)(self._work_out)

    @property
    def is_measured(self) -> bool:
        """Whether the constants are this very GPU's."""
        return self.gpu.is_exact and self.relative == self.gpu.model

    def _factor(self, kind: str, resource: str) -> float:
        return self.constants.factor(kind, resource) * self.scales.get(resource, 1.0)

    def _work_out(self, call: Call) -> _CallTime:
        seconds: dict[str, float] = defaultdict(float)
        for kind, resource, nominal in terms_of(call, self.rates):
            seconds[resource] += nominal * self._factor(kind, resource)
        host = seconds.pop('host')
        return _CallTime(host, sum(seconds.values()), seconds['memory'] + seconds['launch'])

    def device_seconds(self, op: Operator) -> float:
        """How long the GPU works on `op`, whether or not it had to wait for it."""
        return self._call_time(op.call).device if op.call else 0.0

    def time(self, operators: Sequence[Operator]) -> Timing:
        """The time of running `operators` in order. Those that only load the model and its inputs take none."""
        view = VIEW_SECONDS * self._factor('view', 'host')
        launched = finished = busy = memory = 0.0
        seconds = []
        for op in operators:
            before = finished
            if op.call is not None and op.phase is not Phase.PLACEHOLDER:
                cost = self._call_time(op.call)
                launched += cost.host
                finished = max(finished, launched) + cost.device
                launched += view * op.views
                busy += cost.device
                memory += cost.memory
            seconds.append(finished - before)
        return Timing(
            operators, seconds, finished, {'compute': busy - memory, 'memory': memory, 'host': finished - busy}
        )

    def spread(self, timing: Timing) -> float:
        """The factor, either way, within which the real time is likely to be."""
        host_share = timing.by_bound['host'] / timing.total if timing.total else 0.0
        host_spread = _SPREADS['kernels'] if self.scales else _HOST_SPREAD
        return host_share * host_spread + (1 - host_share) * _SPREADS[self._evidence(timing)]

    def _evidence(self, timing: Timing) -> str:
        """What was timed on this GPU with the unit that does most of these FLOPs."""
        least = 'kernels' if self.scales else ''
        if not self.is_measured:
            return least
        flops = {'fp32': 0, 'tensor': 0}
        for call, dtype in _products(timing):
            flops[self.rates.arithmetic(dtype, call.tf32).unit] += call.flops
        return self.constants.evidence[max(flops, key=flops.__getitem__)] or least

    def caveats(self, timing: Timing) -> list[str]:
        """What a reader of `timing` should know."""
        gpu = self.gpu
        caveats = []
        if self.scales:
            caveats.append(f'times are calibrated by {calibration_path()}')
        elif not gpu.is_exact:
            caveats.append(f'the data sheet of the {gpu.name} is not known, so times are scaled from the {gpu.model}')
        elif not self.is_measured:
            caveats.append(f'no {gpu.name} was timed, so times are scaled from its data sheet and the {self.relative}')
        elif not self._evidence(timing):
            caveats.append(f'the {gpu.name} was timed only at another precision, so times are scaled from that')
        for dtype in sorted({dtype for _, dtype in _products(timing)}):
            if dtype in HALF and not self.rates.has_tensor_cores(dtype):
                caveats.append(f'the {gpu.name} has no tensor cores for {dtype}, which is timed at the rate of float32')
        return caveats


def _products(timing: Timing) -> Iterator[tuple[Call, str]]:
    """Each call that has FLOPs, with the type of its operands."""
    for op in timing.operators:
        if op.call and op.flops and (operands := operands_in(op.call.args)):
            yield op.call, operands[0].dtype


@functools.lru_cache
def time_model(gpu: Gpu) -> TimeModel:
    """The model of `gpu` with the shipped constants, and with its calibration if one is saved."""
    table = shipped_table()
    return TimeModel(gpu, table, load_calibration(gpu, table[nearest_relative(gpu, table)]))
