"""Fit the time model's constants, and write the table that the package ships.

    python benchmarks/time_fit.py [--data DIR] [--cache DIR] [--output FILE]

A time is a sum of terms, each a nominal time multiplied by a constant. The logarithm of a constant is a sum of effects:
of its resource and of its term, each for all GPUs, for a generation and for one GPU. Every effect is drawn to zero,
so what was not measured on a GPU comes from its generation, and then from all. NeuSight's steps are never fitted.
"""

from __future__ import annotations

import argparse
import csv
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import time_data
from scipy import optimize, sparse
from time_data import Row

from retiarii_py.profiler.cuda.gpus import find_gpu
from retiarii_py.profiler.recording.log import Call, Phase
from retiarii_py.profiler.timing import constants
from retiarii_py.profiler.timing.constants import RESOURCES, Constants
from retiarii_py.profiler.timing.model import VIEW_SECONDS, terms_of
from retiarii_py.profiler.timing.rates import Rates

OUTPUT = Path(constants.__file__).with_suffix('.csv')
# What one row counts for. Tables of kernels have thousands of rows, and few are like those of real networks.
WEIGHTS = {
    'timm': 1.0,
    'timm-training': 0.5,
    'nb201': 0.25,
    'neusight-products': 0.15,
    'neusight-vectors': 0.1,
    'neusight-convolutions': 0.03,
    'bf16-products': 0.05,
}
TIMED = {
    'timm': ('tensor', 'networks'),
    'bf16-products': ('tensor', 'kernels'),
    'nb201': ('fp32', 'kernels'),  # too small to say more about a GPU than single kernels do
    'neusight-products': ('fp32', 'kernels'),
}
# How far each effect is expected to be from zero, for a resource and for a term.
PRIORS = {'all': (0.5, 0.5), 'generation': (0.08, 0.12), 'gpu': (0.08, 0.08)}
# No kernel beats the hardware, though a gaming card runs above its nominal clock. Without these floors, kinds of
# kernel that come together in networks would trade time with each other.
FLOORS = {'memory': 1.0, 'tensor': 0.85, 'fp32': 0.9}
FLOOR_STIFFNESS = 300
WINOGRAD = 'convolution_3x3'  # it can do with fewer multiplications than are counted
NOISE = 0.06  # errors beyond this count less than their square
EVENT_SECONDS = 25e-6  # what timing one kernel with CUDA events adds to it
OVERLAP = 8  # a network takes this norm of the host's and the GPU's time: the larger, but smooth

Terms = dict[tuple[str, str], float]


@functools.cache
def rates_of(gpu: str) -> Rates:
    return Rates(find_gpu(gpu))


def terms_of_row(row: Row) -> Terms:
    """The nominal seconds of each kind and resource."""
    totals: Terms = defaultdict(float)
    operators = [op for op in row.operators if op.call and op.phase is not Phase.PLACEHOLDER]
    calls: Counter[Call] = Counter(op.call for op in operators)
    for call, count in calls.items():
        for kind, resource, seconds in terms_of(call, rates_of(row.gpu)):
            totals[kind, resource] += count * seconds
    totals['view', 'host'] = VIEW_SECONDS * sum(op.views for op in operators)
    is_kernel = len(row.operators) == 1
    return {term: seconds for term, seconds in totals.items() if seconds and not (is_kernel and term[1] == 'host')}


def effects_of(gpu: str, kind: str | None, resource: str) -> list[tuple[str, object, str | None, str]]:
    """The effects that add up to a constant. The host's and a launch's are the same for all GPUs."""
    scopes = {'all': None, 'generation': find_gpu(gpu).capability, 'gpu': gpu}
    if resource == 'host':
        scopes = {'all': None}
    return [(level, scope, each, resource) for level, scope in scopes.items() for each in {None, kind}]


def floor_of(kind: str | None, resource: str) -> float:
    return 0.1 if (kind, resource) == (WINOGRAD, 'fp32') else FLOORS.get(resource, 0.1)


def fit(rows: Sequence[Row], terms: Sequence[Terms]) -> dict[str, Constants]:
    """The constants of each GPU in `rows`, whose `terms` are given."""
    gpus = [find_gpu(row.gpu).model for row in rows]
    columns: dict[tuple[str, str, str], int] = {}
    entries = [
        (index, columns.setdefault((gpu, *term), len(columns)), seconds)
        for index, (gpu, row_terms) in enumerate(zip(gpus, terms, strict=True))
        for term, seconds in row_terms.items()
    ]
    indices, positions, seconds = zip(*entries, strict=True)
    nominal = sparse.csr_array((seconds, (indices, positions)), shape=(len(rows), len(columns)))
    floors = np.log([floor_of(kind, resource) for _, kind, resource in columns])
    is_host = np.array([resource == 'host' for _, _, resource in columns])

    effects: dict[tuple[str, object, str | None, str], int] = {}
    pairs = [(i, effects.setdefault(each, len(effects))) for key, i in columns.items() for each in effects_of(*key)]
    priors = np.array([PRIORS[level][kind is not None] for level, _, kind, _ in effects])
    sums = sparse.csr_array((np.ones(len(pairs)), tuple(zip(*pairs, strict=True)))) * priors

    measured = np.log([row.seconds for row in rows])
    weights = np.array([WEIGHTS[row.table] for row in rows])
    events = np.array([EVENT_SECONDS * row.table.startswith('neusight') for row in rows])

    def loss(standardized: np.ndarray) -> tuple[float, np.ndarray]:
        logarithms = sums @ standardized
        factors = np.exp(logarithms)
        shortfall = np.minimum(logarithms - floors, 0)
        host = nominal @ (factors * is_host)
        device = nominal @ (factors * ~is_host) + events
        power = host**OVERLAP + device**OVERLAP
        errors = (np.log(power) / OVERLAP - measured) / NOISE
        softened = np.sqrt(1 + errors**2)
        slopes = weights * errors / softened / NOISE / power
        by_host = nominal.T @ (slopes * host ** (OVERLAP - 1))
        by_device = nominal.T @ (slopes * device ** (OVERLAP - 1))
        gradient = sums.T @ (factors * np.where(is_host, by_host, by_device) + FLOOR_STIFFNESS * shortfall)
        penalty = standardized @ standardized + FLOOR_STIFFNESS * shortfall @ shortfall
        return weights @ softened + penalty / 2, gradient + standardized

    solution = optimize.minimize(loss, np.zeros(len(effects)), jac=True, method='L-BFGS-B', options={'maxiter': 1500})
    fitted = dict(zip(effects, solution.x * priors, strict=True))

    def factor(gpu: str, kind: str | None, resource: str) -> float:
        logarithm = sum(fitted.get(effect, 0.0) for effect in effects_of(gpu, kind, resource))
        return max(float(np.exp(logarithm)), floor_of(kind, resource))

    names = sorted({(kind, resource) for _, kind, resource in columns})
    table = {}
    for gpu in sorted(set(gpus), key=lambda name: (find_gpu(name).capability, name)):
        factors = {resource: factor(gpu, None, resource) for resource in RESOURCES}
        factors.update({f'{kind}.{resource}': factor(gpu, kind, resource) for kind, resource in names})
        table[gpu] = Constants(
            factors, evidence({row.table for row, its in zip(rows, gpus, strict=True) if its == gpu})
        )
    return table


def evidence(tables: Iterable[str]) -> dict[str, str]:
    timed = dict(sorted(TIMED[table] for table in tables if table in TIMED))  # 'networks' comes last, and wins
    return {'tensor': '', 'fp32': '', **timed}


def is_for_fitting(row: Row) -> bool:
    return row.table in WEIGHTS and not (row.table == 'nb201' and row.group == 'test')


def write(table: dict[str, Constants], path: Path) -> None:
    columns = list(table.values())
    with path.open('w') as file:
        writer = csv.writer(file, lineterminator='\n')
        writer.writerow(['term', *table])
        for unit in ('tensor', 'fp32'):
            writer.writerow([f'timed on {unit}', *(column.evidence[unit] for column in columns)])
        for term in columns[0].factors:
            writer.writerow([term, *(f'{column.factors[term]:.3g}' for column in columns)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    time_data.add_arguments(parser)
    parser.add_argument('--output', type=Path, default=OUTPUT)
    args = parser.parse_args()
    recordings = time_data.Recordings(args.cache)
    rows = [row for table in WEIGHTS for row in time_data.TABLES[table](args.data, recordings) if is_for_fitting(row)]
    write(fit(rows, [terms_of_row(row) for row in rows]), args.output)
    print(f'Fitted {len(rows)} rows, and wrote {args.output}')


if __name__ == '__main__':
    main()
