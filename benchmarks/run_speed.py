"""The CPU time of `profile_run` on a loop that trains and validates, beside `profile` on its one step.

    python benchmarks/run_speed.py [--repeats N] [MODEL ...]

Both build the model. Needs torchvision.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader, TensorDataset

from retiarii_py.profiler import on_meta, profile, profile_run

ROWS = 50_000
DATA = TensorDataset(torch.zeros(1, 3, 32, 32).expand(ROWS, -1, -1, -1), torch.zeros(ROWS, dtype=torch.long))


def train(name: str) -> None:
    """A hundred epochs."""
    model = torchvision.models.get_model(name).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(100):
        model.train()
        for x, y in DataLoader(DATA, 32):
            optimizer.zero_grad()
            F.cross_entropy(model(x.cuda()), y.cuda()).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(sum((model(x.cuda()).argmax(1) == y.cuda()).sum().item() for x, y in DataLoader(DATA, 64)))


def one_step(name: str) -> None:
    """What a search does with a `MemoryProfiler`."""
    with on_meta():
        model = torchvision.models.get_model(name)
    profile(model, torch.empty(32, 3, 32, 32))


def seconds(repeats: int, function: Callable[..., object], *args: object) -> float:
    """The least of some calls, after one that warms up."""
    times = []
    for _ in range(1 + repeats):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('models', nargs='*', default=['resnet18', 'mobilenet_v2'], metavar='MODEL')
    parser.add_argument('--repeats', type=int, default=3)
    args = parser.parse_args()
    for name in args.models:
        step = seconds(args.repeats, one_step, name)
        run = seconds(args.repeats, profile_run, train, name)
        print(f'{name}: profile {step * 1000:.0f} ms, profile_run {run * 1000:.0f} ms, {run / step:.1f} times as long')


if __name__ == '__main__':
    main()
