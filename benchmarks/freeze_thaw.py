"""Regret of FreezeThaw on recorded learning curves, through the real loop, beside Optuna and Syne Tune.

    python benchmarks/freeze_thaw.py [--steps 500] [--seeds 2] [--tables NAME] [--data DIR]

`digits`, `boosting` and `autoencoders` are trained first, in a minute or two. Syne Tune runs only if it is installed.
A proposal is a point of the unit cube, snapped to the nearest recorded setting. Regret is that of the best finished
trial's last value, scaled so that the best setting has 0 and the median one has 1.
"""

from __future__ import annotations

import argparse
import importlib.util
import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import optuna
from sklearn.datasets import load_digits, make_hastie_10_2
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    resumable,
    strategy,
)

DATA = Path(__file__).resolve().parents[2] / 'shared' / 'data'
PRUNERS = {
    'median': optuna.pruners.MedianPruner,
    'successive halving': lambda: optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
    'Hyperband': optuna.pruners.HyperbandPruner,
}


@dataclass
class Table:
    """Settings, and a curve of losses for each."""

    settings: np.ndarray
    losses: np.ndarray

    def __post_init__(self) -> None:
        varied = self.settings[:, np.ptp(self.settings, axis=0) > 0]
        self.settings = (varied - varied.min(axis=0)) / np.ptp(varied, axis=0)

    def __deepcopy__(self, memo: object) -> Table:
        return self  # 'inline' copies the evaluator for each trial, and nothing changes a table

    @property
    def labels(self) -> list[str]:
        return [f'x{number}' for number in range(self.settings.shape[1])]

    def curve(self, point: dict[str, float]) -> list[float]:
        distances = ((self.settings - [point[label] for label in self.labels]) ** 2).sum(axis=1)
        return self.losses[distances.argmin()].tolist()

    def regret(self, finished: list[float]) -> float:
        ends = np.nan_to_num(self.losses[:, -1], nan=np.inf)
        median = np.median(ends)
        return (min(finished, default=median) - ends.min()) / (median - ends.min())


def read(path: Path) -> np.ndarray:
    return np.genfromtxt(path, delimiter=',', skip_header=1)


def taskset(folder: Path) -> Iterator[Table]:
    settings = read(folder / 'configs.csv')[:, 1:]
    settings[:, 1:3] = 1 - settings[:, 1:3]  # the betas
    for path in sorted(folder.glob('patch*.csv')):
        yield Table(np.log(settings), read(path)[:, 2:])  # the first value precedes training


def arch_curves(folder: Path) -> Iterator[Table]:
    resnets, lstms = read(folder / 'deep_resnets_tinyimagenet.csv'), read(folder / 'lstm_ptb.csv')
    yield Table(resnets[:, :5], 1 - resnets[:, 5:])
    yield Table(lstms[:, :4], lstms[:, 4:])


def digits(_: Path) -> Iterator[Table]:
    """Small networks on scikit-learn's digits, by learning rate, momentum, weight decay, width and depth."""
    images, labels = load_digits(return_X_y=True)
    x, x_held_out, y, y_held_out = train_test_split(images / 16, labels, train_size=600, random_state=0)
    settings = np.random.default_rng(0).random((300, 5))
    losses = np.empty((len(settings), 32))
    for curve, (rate, momentum, decay, width, depth) in zip(losses, settings, strict=True):
        network = MLPClassifier(
            [round(8 * 16**width)] * (1 + int(3 * depth)),
            solver='sgd',
            learning_rate_init=10 ** (3 * rate - 3),
            momentum=1 - 10 ** (-1.5 * momentum),
            alpha=10 ** (5 * decay - 5),
            batch_size=100,
            random_state=0,
        )
        for epoch in range(len(curve)):
            network.partial_fit(x, y, classes=range(10))
            curve[epoch] = log_loss(y_held_out, network.predict_proba(x_held_out))
    yield Table(settings, losses)


def boosting(_: Path) -> Iterator[Table]:
    """Boosted trees on Hastie's problem, by learning rate, depth, share of rows and leaf size. A step is five trees."""
    x, x_held_out, y, y_held_out = train_test_split(
        *make_hastie_10_2(1500, random_state=0), train_size=400, shuffle=False
    )
    settings = np.random.default_rng(0).random((300, 4))
    losses = []
    for rate, depth, rows, leaf in settings:
        trees = GradientBoostingClassifier(
            n_estimators=150,
            learning_rate=10 ** (2 * rate - 2),
            max_depth=1 + int(6 * depth),
            subsample=0.3 + 0.7 * rows,
            min_samples_leaf=round(30**leaf),
            random_state=0,
        )
        stages = list(trees.fit(x, y).staged_predict_proba(x_held_out))
        losses.append([log_loss(y_held_out, chances) for chances in stages[4::5]])
    yield Table(settings, np.array(losses))


def autoencoders(_: Path) -> Iterator[Table]:
    """Of the digits, under Adam, by learning rate, weight decay, width, depth and batch size."""
    x, x_held_out = train_test_split(load_digits().data / 16, train_size=300, random_state=0)
    settings = np.random.default_rng(0).random((300, 5))
    losses = np.empty((len(settings), 40))
    for curve, (rate, decay, width, depth, batch) in zip(losses, settings, strict=True):
        layers = [round(16 * 8**width)] * (1 + int(2 * depth))
        network = MLPRegressor(
            hidden_layer_sizes=[*layers, 8, *layers],
            learning_rate_init=10 ** (3 * rate - 4),
            alpha=10 ** (5 * decay - 5),
            batch_size=round(25 * 6**batch),
            random_state=0,
        )
        for epoch in range(len(curve)):
            network.partial_fit(x, x)
            curve[epoch] = np.mean((network.predict(x_held_out) - x_held_out) ** 2)
    yield Table(settings, losses)


def slow_starters(_: Path) -> Iterator[Table]:
    """Made-up curves on which the slowest starters end best: exponential approaches, and late S-curves."""
    rng = np.random.default_rng(0)
    settings = rng.random((600, 3))
    size, rate = settings[:, :1], settings[:, 1:2]
    steps = np.arange(1, 31)
    ends = 0.6 + 0.3 * size - 0.3 * (rate - 0.4) ** 2
    for progress in (1 - np.exp(-steps / (1 + 9 * size)), 1 / (1 + np.exp((14 * size - steps) / 2))):
        yield Table(settings, 1 - ends * progress + rng.normal(0, 0.003, progress.shape))


@model_wrapper
class Cube(nn.Module):
    def __init__(self, labels: list[str]) -> None:
        super().__init__()
        self.point = [nn.ValueRange(0.0, 1.0, label=label) for label in labels]


def train(model_cls: type, table: Table) -> float:
    for loss in resumable(table.curve(current_trial().sample)):
        report_intermediate_result(loss)
    return loss


def ours(table: Table, steps: int, seed: int) -> float:
    searcher = strategy.FreezeThaw(table.losses.shape[1], optimize_mode='minimize', seed=seed)
    experiment = RetiariiExperiment(Cube(table.labels), FunctionalEvaluator(train, table=table), strategy=searcher)
    with tempfile.TemporaryDirectory() as folder:
        experiment.run(RetiariiExeConfig('inline', max_total_steps=steps, run_directory=folder, log_level='error'))
        return table.regret([trial.metric for trial in experiment.trials if trial.status == 'succeeded'])


def with_optuna(table: Table, steps: int, seed: int, pruner: str) -> float:
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(sampler=sampler, pruner=PRUNERS[pruner](), study_name=f'seed {seed}')
    finished = []
    while steps > 0:
        trial = study.ask()
        curve = table.curve({label: trial.suggest_float(label, 0, 1) for label in table.labels})
        for step, loss in enumerate(curve, start=1):
            steps -= 1
            trial.report(loss, step)
            if not math.isfinite(loss) or (step < len(curve) and (steps <= 0 or trial.should_prune())):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, curve[-1])
            finished.append(curve[-1])
    return table.regret(finished)


def with_syne_tune(table: Table, steps: int, seed: int, method: str) -> float:
    from syne_tune.backend.trial_status import Trial
    from syne_tune.config_space import uniform
    from syne_tune.optimizer import baselines

    np.random.seed(seed)  # its searchers draw from NumPy's global generator
    length = table.losses.shape[1]
    space = {label: uniform(0, 1) for label in table.labels}
    scheduler = vars(baselines)[method](space, metric='loss', time_attr='step', max_t=length, random_seed=seed)
    finished = []
    while steps > 0:
        trial = Trial(steps, scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        for step, loss in enumerate(np.nan_to_num(table.curve(trial.config), nan=1e9, posinf=1e9), start=1):
            steps -= 1
            decision = scheduler.on_trial_result(trial, {'loss': loss, 'step': step})
            if step == length:
                finished.append(loss)
            if decision != 'CONTINUE' or steps <= 0:
                break
    return table.regret(finished)


def at_random(table: Table, steps: int, seed: int) -> float:
    """Every trial trains to its end."""
    points = np.random.default_rng(seed).random((steps // table.losses.shape[1], len(table.labels)))
    ends = [table.curve(dict(zip(table.labels, point, strict=True)))[-1] for point in points]
    return table.regret(list(filter(math.isfinite, ends)))


def main() -> None:
    readers = {
        'taskset': taskset,
        'arch-curves': arch_curves,
        'slow-starters': slow_starters,
        'digits': digits,
        'boosting': boosting,
        'autoencoders': autoencoders,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--steps', type=int, default=500)
    parser.add_argument('--seeds', type=int, default=2, help='for each table')
    parser.add_argument('--tables', choices=list(readers), default='taskset')
    parser.add_argument('--data', type=Path, default=DATA)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger('syne_tune').setLevel(logging.ERROR)
    tables = [table for table in readers[args.tables](args.data / args.tables) for _ in range(args.seeds)]

    def show(name: str, regrets: list[float]) -> None:
        error = np.std(regrets, ddof=1) / len(regrets) ** 0.5
        print(
            f'{name:32}{np.mean(regrets):.3f} ± {error:.3f} over {len(regrets)} runs of {args.steps} steps', flush=True
        )

    show('FreezeThaw', [ours(table, args.steps, seed) for seed, table in enumerate(tables)])
    show('Random, whole trials', [at_random(table, args.steps, seed) for seed, table in enumerate(tables)])
    for pruner in PRUNERS:
        show(
            f'Optuna TPE, {pruner}', [with_optuna(table, args.steps, seed, pruner) for seed, table in enumerate(tables)]
        )
    for method in ('ASHA', 'BOHB') if importlib.util.find_spec('syne_tune') else ():
        show(
            f'Syne Tune, {method}',
            [with_syne_tune(table, args.steps, seed, method) for seed, table in enumerate(tables)],
        )


if __name__ == '__main__':
    main()
