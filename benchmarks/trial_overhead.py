"""What a trial costs on a reused worker when it does next to nothing, beside Optuna with its two durable storages.

python benchmarks/trial_overhead.py [--trials 10000] [--directory DIR]
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
import psutil

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExeConfig, RetiariiExperiment, model_wrapper, strategy

LABELS = [f'choice{index}' for index in range(5)]
OPTIONS = list(range(10))


@model_wrapper
class Space(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values = [nn.ValueChoice(OPTIONS, label=label) for label in LABELS]


def evaluate(model_cls: Callable[[], Any]) -> float:
    return sum(model_cls().values) + random.random()


class Watched(strategy.Random):
    """Notes when it is asked, which is when the result before has come, and now and then the driver's memory."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self.times: list[float] = []
        self.memory: dict[int, int] = {}

    def ask(self) -> dict[str, Any] | None:
        if len(self.times) % 100 == 0:
            self.memory[len(self.times)] = psutil.Process().memory_info().rss
        self.times.append(time.perf_counter())
        return super().ask()

    def milliseconds_up_to(self, trial: int) -> float:
        """The mean cost of the 500 trials before number `trial`."""
        return (self.times[trial] - self.times[trial - 500]) * 2


class Listening(Watched):
    """Hears each result, as a strategy that learns does. That takes a second commit per trial."""

    def tell(self, trial: object) -> None:
        pass


def ours(watched: Watched, trials: int, directory: Path) -> float:
    """Run the search, and return the seconds to its first result."""
    experiment = RetiariiExperiment(Space(), FunctionalEvaluator(evaluate), strategy=watched)
    config = RetiariiExeConfig('local', max_trial_number=trials + 1, experiment_working_directory=directory)
    config.reuse_workers = True
    with (directory / 'progress.log').open('w') as log, contextlib.redirect_stdout(log):
        start = time.perf_counter()
        experiment.run(config)
    assert sum(trial.status == 'succeeded' for trial in experiment.trials) == trials + 1
    return watched.times[1] - start


def optuna_milliseconds(storage: Any, trials: int) -> float:
    """The mean cost of a trial in Optuna's own process, after a few to warm up."""

    def objective(trial: optuna.Trial) -> float:
        return sum(trial.suggest_categorical(label, OPTIONS) for label in LABELS) + random.random()

    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(seed=0))
    study.optimize(objective, n_trials=20)
    start = time.perf_counter()
    study.optimize(objective, n_trials=trials)
    return (time.perf_counter() - start) / trials * 1000


def torch_import_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, '-c', 'import os, torch; os._exit(0)'], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--trials', type=int, default=10_000, help='a multiple of 100, from 2,000')
    parser.add_argument('--directory', default=os.curdir, help='on the disk to measure')
    args = parser.parse_args()
    if args.trials <= 1000:
        parser.error('--trials must be over 1000, from where the growth of memory is measured')
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        directory = Path(name).absolute()
        importing = torch_import_seconds()
        first = ours(watched := Watched(), args.trials, directory)
        ours(listening := Listening(), 1000, directory)
        sqlite = optuna_milliseconds(f'sqlite:///{directory}/optuna.db', 300)
        file = optuna.storages.journal.JournalFileBackend(str(directory / 'journal.log'))
        journal = optuna_milliseconds(optuna.storages.JournalStorage(file), 1000)

    steady = (watched.times[-1] - watched.times[100]) / (args.trials - 100) * 1000
    growth = (watched.memory[args.trials] - watched.memory[1000]) / (args.trials - 1000)
    print(f'retiarii-py, reusing its worker {steady:6.2f} ms a trial')
    for trial in (1000, args.trials):
        print(f'  at trial {trial:<6}               {watched.milliseconds_up_to(trial):6.2f} ms')
    print(f'  with a strategy that listens  {listening.milliseconds_up_to(1000):6.2f} ms')
    print(f'Optuna {optuna.__version__}, SQLite          {sqlite:6.2f} ms ({sqlite / steady:.1f} times ours)')
    print(f'Optuna {optuna.__version__}, journal file    {journal:6.2f} ms ({journal / steady:.1f} times ours)')
    print(f"the driver's memory grows by    {growth:6.0f} bytes a trial")
    print(f'first result after              {first:6.2f} s, of which importing torch takes {importing:.2f} s')


if __name__ == '__main__':
    main()
