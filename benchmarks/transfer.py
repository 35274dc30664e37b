"""What `learn_from(related=True)` saves on FCNet, and what a useless or a misleading source costs.

    python benchmarks/transfer.py --seeds 5

Each of the four tasks is searched cold, and after learning from the cold runs on the other three. For a shuffled source
the losses of those tasks are dealt out to the networks at random, and for a reversed one the worst network is the best.
Regret is the logarithm of the best loss found over the table's best, averaged over tasks and seeds.
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from nas_bench_201 import DEFAULT_TABLE, Choices, search

from retiarii_py import strategy

Losses = dict[str, float]

TASKS = ('naval', 'parkinsons', 'protein', 'slice')
SOURCES = ('none', 'related', 'shuffled', 'reversed')
COLD_TRIALS = 50
SHOWN = (10, 20, 50)


def regrets(choices: dict[str, list[Any]], losses: Losses, seed: int, trials: int, **options: Any) -> np.ndarray:
    """After each trial of one search."""

    def look_up(sample: dict[str, Any]) -> float:
        return losses[''.join(str(values.index(sample[label])) for label, values in choices.items())]

    found = search(Choices(choices), look_up, strategy.Bayesian('minimize', seed=seed), trials, **options)
    return np.log(np.minimum.accumulate([trial.metric for trial in found]) / min(losses.values()))


def distorted(losses: Losses, kind: str, seed: int) -> Losses:
    if kind == 'reversed':
        return {network: 1 / loss for network, loss in losses.items()}
    return dict(zip(losses, random.Random(seed).sample(list(losses.values()), len(losses)), strict=True))


def one_seed(
    choices: dict[str, list[Any]], tables: dict[str, Losses], seed: int, kinds: list[str], trials: int, folder: Path
) -> dict[str, list[np.ndarray]]:
    """For each kind of source, the regrets on each task."""
    seeds = {task: seed * len(TASKS) + index for index, task in enumerate(TASKS)}
    curves = {
        'none': [
            regrets(choices, tables[task], seeds[task], COLD_TRIALS, run_directory=folder / 'related' / task)
            for task in TASKS
        ]
    }
    for kind in kinds:
        for task in TASKS if kind != 'related' else ():
            losses = distorted(tables[task], kind, seeds[task])
            regrets(choices, losses, seeds[task], COLD_TRIALS, run_directory=folder / kind / task)
        curves[kind] = []
        for task in TASKS:
            others = [folder / kind / other for other in TASKS if other != task]
            curves[kind].append(regrets(choices, tables[task], seeds[task], trials, related=others))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--data', type=Path, default=DEFAULT_TABLE.parents[1] / 'fcnet')
    parser.add_argument('--sources', nargs='+', choices=SOURCES[1:], default=SOURCES[1:])
    parser.add_argument('--seeds', type=int, default=1)
    parser.add_argument('--trials', type=int, default=70, help='of a search that has sources; at least 50')
    arguments = parser.parse_args()

    choices = json.loads((arguments.data / 'space.json').read_text())
    with (arguments.data / 'loss.csv').open(newline='') as lines:
        rows = list(csv.DictReader(lines))
    tables = {task: {row['config']: float(row[task]) for row in rows} for task in TASKS}
    runs = []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(one_seed(choices, tables, seed, arguments.sources, arguments.trials, Path(folder)))

    curves = {kind: np.vstack([run[kind] for run in runs]) for kind in runs[0]}
    goal = curves['none'].mean(axis=0)[-1]
    print(f'| Source | {" | ".join(f"Regret after {count}" for count in SHOWN)} | Trials to {goal:.2f} |')
    print('|---|---|---|---|---|')
    for kind, regret in curves.items():
        means = regret.mean(axis=0)
        errors = regret.std(axis=0) / (len(regret) - 1) ** 0.5
        cells = [f'{means[count - 1]:.2f} ± {errors[count - 1]:.2f}' for count in SHOWN]
        needed = (means <= goal).argmax() + 1 if means[-1] <= goal else f'over {len(means)}'
        print(f'| {kind.capitalize()} | {" | ".join(cells)} | {needed} |')


if __name__ == '__main__':
    main()
