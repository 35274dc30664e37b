"""Accuracy against latency on NAS-Bench-201: the hypervolume after 50 trials, beside Optuna's samplers.

    python benchmarks/hypervolume.py --seeds 20

Latencies were measured for 1,047 cells. Every other cell gets the least-squares fit to those of how often it has each
operation. The hypervolume is a share of the whole table's, from the median accuracy and the largest latency.
"""

import argparse
import csv
import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from nas_bench_201 import DATA_SETS, DEFAULT_TABLE, EDGES, OPERATIONS, Choices, accuracies, search

from retiarii_py import strategy

Cell = tuple[str, ...]
Table = dict[Cell, float]

STRATEGIES = ('Random', 'RegularizedEvolution', 'NSGA2', 'TPE', 'Bayesian')
PEERS = {'NSGAIISampler': {'population_size': 16}, 'TPESampler': {}}  # Optuna's 50 would make NSGA-II a random search
TRIALS = 50


def latencies(file: Path, column: str, cells: Iterable[Cell]) -> Table:
    def counts(cell: Cell) -> list[int]:
        return [cell.count(operation) for operation in OPERATIONS]

    with file.open(newline='') as lines:
        measured = {tuple(row[edge] for edge in EDGES): float(row[column]) for row in csv.DictReader(lines)}
    each = np.linalg.lstsq(np.array([counts(cell) for cell in measured]), list(measured.values()), rcond=None)[0]
    return {cell: float(each @ counts(cell)) for cell in cells} | measured


def run_strategy(name: str, accuracy: Table, latency: Table, seed: int) -> list[Cell]:
    def cell_of(sample: dict[str, str]) -> Cell:
        return tuple(sample[edge] for edge in EDGES)

    trials = search(
        Choices(dict.fromkeys(EDGES, OPERATIONS)),
        lambda sample: accuracy[cell_of(sample)],
        getattr(strategy, name)(seed=seed, objectives={'default': 'maximize', 'latency': 'minimize'}),
        TRIALS,
        measures={'latency': lambda model: latency[tuple(model.values)]},
    )
    return [cell_of(trial.sample) for trial in trials]


def run_peer(name: str, accuracy: Table, latency: Table, seed: int) -> list[Cell]:
    import optuna

    def objective(trial: optuna.Trial) -> tuple[float, float]:
        cell = tuple(trial.suggest_categorical(edge, OPERATIONS) for edge in EDGES)
        return accuracy[cell], latency[cell]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = getattr(optuna.samplers, name)(seed=seed, **PEERS[name])
    study = optuna.create_study(directions=['maximize', 'minimize'], sampler=sampler)
    study.optimize(objective, n_trials=TRIALS)
    return [tuple(trial.params[edge] for edge in EDGES) for trial in study.trials]


def hypervolume(cells: Iterable[Cell], accuracy: Table, latency: Table) -> float:
    quickest_first = sorted(cells, key=latency.__getitem__)
    widths = np.diff([*(latency[cell] for cell in quickest_first), max(latency.values())])
    heights = np.maximum.accumulate([accuracy[cell] for cell in quickest_first]) - np.median(list(accuracy.values()))
    return float(widths @ np.maximum(heights, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--table', type=Path, default=DEFAULT_TABLE, help='the CSV of accuracies')
    parser.add_argument('--latencies', type=Path, default=DEFAULT_TABLE.parents[1] / 'nb201-latency' / 'latency.csv')
    parser.add_argument('--column', default='titan_rtx_256', help='the GPU and the batch size')
    parser.add_argument('--methods', nargs='+', choices=[*STRATEGIES, *PEERS], default=[*STRATEGIES, *PEERS])
    parser.add_argument('--seeds', type=int, default=2)
    arguments = parser.parse_args()

    latency = latencies(arguments.latencies, arguments.column, accuracies(arguments.table, 'cifar10'))
    print(f'| Hypervolume after {TRIALS} trials, % | {" | ".join(DATA_SETS.values())} |\n|---|---|---|---|')
    for name in arguments.methods:
        run = run_peer if name in PEERS else run_strategy
        cells = []
        for data_set in DATA_SETS:
            accuracy = accuracies(arguments.table, data_set)
            volume = functools.partial(hypervolume, accuracy=accuracy, latency=latency)
            volumes = np.array([volume(run(name, accuracy, latency, seed)) for seed in range(arguments.seeds)])
            shares = 100 * volumes / volume(accuracy)
            cells.append(f'{shares.mean():.1f} ± {shares.std() / max(len(shares) - 1, 1) ** 0.5:.1f}')
        title = f"Optuna's `{name}`" if name in PEERS else f'`{name}`'
        print(f'| {title} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
