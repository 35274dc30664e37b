"""What a process for each trial costs: beside a new interpreter, with eight at once, and with large arguments.

python benchmarks/fresh_workers.py [adam] [eight] [arguments] [--trials 50] [--megabytes 1000] [--records 1000000]
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import psutil
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    Trial,
    current_trial,
    model_wrapper,
    strategy,
)
from retiarii_py.profiler import MemoryProfiler

AT_ONCE = 8
ADAM_STEP = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(4, 8)).sum().backward()
optimizer.step()
"""


@model_wrapper
class Space(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(8, nn.ValueChoice(range(8, 1008), label='width'))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)


def adam_step(model_cls: Callable[[], nn.Module], lr: float, data: object = None) -> float:
    model = model_cls()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    return time.time()


def read_all(model_cls: Callable[[], nn.Module], lr: float, data: torch.Tensor, driver: int) -> float:
    """The memory of all the driver's descendants, once the last trials have read `data`. Shared pages count once."""
    data.sum()
    trial = current_trial()
    assert trial is not None
    (trial.directory / 'read').touch()
    while len(list(trial.directory.parent.glob('*/read'))) < AT_ONCE:
        time.sleep(0.05)
    total = 0
    for process in psutil.Process(driver).children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def search(function: Callable[..., float], arguments: dict[str, Any], trials: int, **fields: Any) -> list[Trial]:
    evaluator = FunctionalEvaluator(function, lr=nn.ValueChoice([0.1, 0.01], label='lr'), **arguments)
    experiment = RetiariiExperiment(Space(), evaluator, strategy=strategy.Random(seed=0))
    with tempfile.TemporaryDirectory() as directory:
        fields.update(max_trial_number=trials, experiment_working_directory=directory, log_level='error')
        experiment.run(RetiariiExeConfig('local', **fields))
        assert [trial.error for trial in experiment.trials] == [None] * trials
        return experiment.trials


def metrics(trials: list[Trial]) -> list[float]:
    return sorted(trial.metric for trial in trials if trial.metric is not None)


def seconds_a_trial(trials: int, data: object = None) -> float:
    """The median time from one trial's Adam step to the next one's, with one trial at a time."""
    ends = metrics(search(adam_step, {'data': data}, trials))
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def interpreter_seconds(program: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, '-c', program], check=True)
    return time.perf_counter() - start


def adam(args: argparse.Namespace) -> None:
    ours = seconds_a_trial(args.trials)
    theirs = statistics.median(interpreter_seconds(ADAM_STEP) for _ in range(3))
    print(f'a fresh trial with an Adam step      {ours * 1000:7.0f} ms')
    print(f'a new interpreter doing the same     {theirs * 1000:7.0f} ms ({theirs / ours:.0f} times ours)')


def eight(args: argparse.Namespace) -> None:
    start = time.time()
    profiler = MemoryProfiler(torch.empty(4, 8))
    ends = metrics(search(adam_step, {}, AT_ONCE, trial_concurrency=AT_ONCE, profiler=profiler))
    print(f'eight at once, with a profiler       {ends[0] - start:7.1f} s to the first result')
    print(f'                                     {ends[-1] - start:7.1f} s to the eighth')
    print(f'one import of torch                  {interpreter_seconds("import os, torch; os._exit(0)"):7.1f} s')
    print(f'  with an optimizer and its step     {interpreter_seconds(ADAM_STEP + "import os; os._exit(0)"):7.1f} s')


def arguments(args: argparse.Namespace) -> None:
    tensor = torch.ones(args.megabytes * 250_000)
    records = [(f'images/{index}.jpg', index % 1000) for index in range(args.records)]
    for name, data in [
        ('no data', None),
        (f'{args.megabytes} MB tensor', tensor),
        (f'{args.records:,} records', records),
    ]:
        print(f'a trial with {name:<24}{seconds_a_trial(args.trials, data) * 1000:7.0f} ms')
    driver = psutil.Process().pid
    without, with_it = (
        metrics(search(read_all, {'data': data, 'driver': driver}, AT_ONCE, trial_concurrency=AT_ONCE))[-1]
        for data in (torch.ones(1), tensor)
    )
    print(f'eight trials that read the tensor    {(with_it - without) / tensor.nbytes:7.2f} times its size in all')


def main() -> None:
    parts = {part.__name__: part for part in (adam, eight, arguments)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('parts', nargs='*', help=f'any of {", ".join(parts)}; by default all')
    parser.add_argument('--trials', type=int, default=50)
    parser.add_argument('--megabytes', type=int, default=1000)
    parser.add_argument('--records', type=int, default=1_000_000)
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args)


if __name__ == '__main__':
    main()
