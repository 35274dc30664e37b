"""The fitted table: by what factor each kind of kernel falls short of a GPU's nominal rates.

`benchmarks/time_fit.py` writes `constants.csv`. It has a column for each GPU that was measured, and a row for each
term. A term is a kind of kernel and the resource that it waits for, such as 'softmax.memory'. The row of a bare
resource serves the kinds that have none of their own.
"""

from __future__ import annotations

import csv
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources

from ..cuda.gpus import Gpu, find_gpu

RESOURCES = ('tensor', 'fp32', 'scalar', 'memory', 'launch', 'host')


@dataclass(frozen=True)
class Constants:
    """One GPU's factors by term, and for 'tensor' and 'fp32' what was timed on it: 'networks', 'kernels' or ''."""

    factors: Mapping[str, float]
    evidence: Mapping[str, str]

    def factor(self, kind: str, resource: str) -> float:
        """How many times its nominal seconds a kernel of `kind` takes for `resource`."""
        return self.factors.get(f'{kind}.{resource}') or self.factors[resource]


@functools.cache
def shipped_table() -> dict[str, Constants]:
    """The constants of each measured GPU."""
    text = resources.files(__package__).joinpath('constants.csv').read_text()
    header, *rows = csv.reader(text.splitlines())
    table = {}
    for column, gpu in enumerate(header[1:], start=1):
        cells = {row[0]: row[column] for row in rows}
        evidence = {unit: cells.pop(f'timed on {unit}') for unit in ('tensor', 'fp32')}
        table[gpu] = Constants({term: float(cell) for term, cell in cells.items()}, evidence)
    return table


def nearest_relative(gpu: Gpu, measured: Iterable[str]) -> str:
    """The one of `measured` that is most like `gpu`: in generation, then in its balance of arithmetic and power."""

    def balance(each: Gpu) -> tuple[float, ...]:
        sheet = each.sheet
        figures = (max(sheet.tensor_tflops, sheet.fp32_tflops), sheet.watts, sheet.bandwidth_gb_s)
        return tuple(math.log(figure / sheet.fp32_tflops) for figure in figures)

    def distance(name: str) -> tuple[bool, float, float]:
        other = find_gpu(name)
        generations = abs(10 * (other.capability[0] - gpu.capability[0]) + other.capability[1] - gpu.capability[1])
        return name != gpu.model, generations, math.dist(balance(other), balance(gpu))

    return min(measured, key=distance)
