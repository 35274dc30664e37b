"""Regret on NAS-Bench-201: this project's strategies through the experiment loop, beside Optuna's samplers.

    python benchmarks/nas_bench_201.py accuracy.csv --seeds 50 --gp-seeds 50 --plot docs/images/regret.png

A look-up in the table replaces training. Regret is the table's best accuracy minus the best found so far. The CSV has
a column for each edge and each data set, and a row for each of the 15,625 cells.
"""

import argparse
import csv
import functools
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    Trial,
    current_trial,
    model_wrapper,
    nn,
    strategy,
)

EDGES = ('e01', 'e02', 'e12', 'e03', 'e13', 'e23')
OPERATIONS = ('none', 'skip', 'conv1', 'conv3', 'pool')
DATA_SETS = {'cifar10': 'CIFAR-10', 'cifar100': 'CIFAR-100', 'imagenet16': 'ImageNet16'}
STRATEGIES = ('Random', 'RegularizedEvolution', 'PolicyBasedRL', 'NSGA2', 'TPE', 'Bayesian')
PEERS = ('TPESampler', 'GPSampler')
TRIALS = 100
DEFAULT_TABLE = Path(__file__).resolve().parents[2] / 'shared' / 'data' / 'nas-bench-201' / 'accuracy.csv'


@functools.cache
def accuracies(table: Path, data_set: str) -> dict[tuple[str, ...], float]:
    with table.open(newline='') as file:
        return {tuple(row[edge] for edge in EDGES): float(row[data_set]) for row in csv.DictReader(file)}


@model_wrapper
class Choices(nn.Module):
    def __init__(self, choices: Mapping[str, Iterable[Any]]) -> None:
        super().__init__()
        self.values = [nn.ValueChoice(candidates, label=label) for label, candidates in choices.items()]


def search(
    space: nn.Module,
    measure: Callable[[dict[str, Any]], float],
    searcher: strategy.Strategy,
    trials: int = TRIALS,
    related: Iterable[Path] = (),
    **settings: Any,
) -> list[Trial]:
    """The trials of one experiment, in which `measure(sample)` stands for training. `settings` go to its config."""
    evaluator = FunctionalEvaluator(lambda model_cls: measure(current_trial().sample))
    experiment = RetiariiExperiment(space, evaluator, strategy=searcher)
    for run in related:
        experiment.learn_from(run, related=True)
    with tempfile.TemporaryDirectory() as directory:
        config = RetiariiExeConfig('inline', max_trial_number=trials, log_level='warning', **settings)
        config.experiment_working_directory = directory
        experiment.run(config)
        if len(experiment.trials) < trials:
            raise SystemExit('The search was interrupted.')
        return experiment.trials


def run_strategy(name: str, table: Path, data_set: str, seed: int) -> list[float]:
    def look_up(sample: dict[str, Any]) -> float:
        return accuracies(table, data_set)[tuple(sample[edge] for edge in EDGES)]

    trials = search(Choices(dict.fromkeys(EDGES, OPERATIONS)), look_up, getattr(strategy, name)(seed=seed))
    return [trial.metric for trial in trials]


def run_peer(name: str, table: Path, data_set: str, seed: int) -> list[float]:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        return accuracies(table, data_set)[tuple(trial.suggest_categorical(edge, OPERATIONS) for edge in EDGES)]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction='maximize', sampler=getattr(optuna.samplers, name)(seed=seed))
    study.optimize(objective, n_trials=TRIALS)
    return [trial.value for trial in study.trials]


def regrets(name: str, table: Path, data_set: str, seeds: int, cache: Path | None) -> np.ndarray:
    """One row for each seed, one column for each trial."""
    runs = []
    for seed in range(seeds):
        file = cache / f'{name}-{data_set}-{seed}.json' if cache else None
        if file and file.exists():
            runs.append(json.loads(file.read_text()))
            continue
        runs.append((run_peer if name in PEERS else run_strategy)(name, table, data_set, seed))
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(runs[-1]))
    return max(accuracies(table, data_set).values()) - np.maximum.accumulate(np.array(runs), axis=1)


def title(name: str) -> str:
    return f'Optuna {name}' if name in PEERS else name


def cell(regret: np.ndarray) -> str:
    errors = regret.std(axis=0) / max(len(regret) - 1, 1) ** 0.5
    return ' / '.join(f'{regret[:, count - 1].mean():.2f} ± {errors[count - 1]:.2f}' for count in (50, 100))


def plot(results: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    colors = ('#888888', '#009e73', '#cc79a7', '#e69f00', '#56b4e9', '#d55e00', '#0072b2', '#000000')
    color_of = dict(zip(STRATEGIES + PEERS, colors, strict=True))
    figure = Figure(figsize=(12, 4.4), layout='constrained')
    trials = np.arange(1, TRIALS + 1)
    for axes, (data_set, heading) in zip(figure.subplots(1, 3, sharey=True), DATA_SETS.items(), strict=True):
        for name, by_data_set in results.items():
            regret = by_data_set[data_set]
            axes.plot(
                trials,
                regret.mean(axis=0),
                '--' if name in PEERS else '-',
                color=color_of[name],
                linewidth=2.6 if name == 'Bayesian' else 1.3,
                label=f'{title(name)} ({len(regret)} seeds)',
            )
        axes.set(title=heading, xlabel='Trials', yscale='log', xlim=(1, TRIALS), ylim=(0.015, 12))
        ticks = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
        axes.set_yticks(ticks, map(str, ticks))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.spines[['top', 'right']].set_visible(False)
    figure.axes[0].set_ylabel('Mean regret (points of accuracy)')
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc='outside lower center', ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('table', nargs='?', type=Path, default=DEFAULT_TABLE, help='the CSV of accuracies')
    parser.add_argument('--methods', nargs='+', choices=STRATEGIES + PEERS, default=STRATEGIES + PEERS)
    parser.add_argument('--seeds', type=int, default=3, help='the table in the manual has 30 to 50')
    parser.add_argument('--gp-seeds', type=int, default=1, help="for Optuna's GPSampler, which is slow")
    parser.add_argument('--cache', type=Path, help='a folder that keeps finished runs, which are not repeated')
    parser.add_argument('--plot', type=Path, help='where to draw the regret curves')
    arguments = parser.parse_args()
    if not arguments.table.is_file():
        parser.error(f'there is no table at {arguments.table}')

    print(f'| Mean regret after 50 / 100 trials | Seeds | {" | ".join(DATA_SETS.values())} |\n|---|---|---|---|---|')
    results = {}
    for name in arguments.methods:
        seeds = arguments.gp_seeds if name == 'GPSampler' else arguments.seeds
        results[name] = {each: regrets(name, arguments.table, each, seeds, arguments.cache) for each in DATA_SETS}
        print(f'| {title(name)} | {seeds} | {" | ".join(map(cell, results[name].values()))} |', flush=True)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == '__main__':
    main()
