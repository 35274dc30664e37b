"""Time to score a candidate, construction included, beside torch's MemTracker on fake tensors.

    python benchmarks/profiler_speed.py [--candidates N] [--peer-candidates N]

Candidates are drawn from a MobileNetV2-like space. Times are CPU seconds of this process. The profiler's memo starts
empty, so its mean includes the first, slowest candidates. Both tools first run a toy model, to finish their imports.
"""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from retiarii_py.profiler import on_meta, profile
from retiarii_py.profiler.recording import memo

STAGES = [(24, 2), (32, 2), (64, 2), (96, 1), (160, 2), (320, 1)]  # width and stride
Build = Callable[[], nn.Module]


def convolution(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.residual = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *convolution(inputs, hidden),
            nn.ReLU6(inplace=True),
            *convolution(hidden, hidden, kernel, stride, groups=hidden),
            nn.ReLU6(inplace=True),
            *convolution(hidden, outputs),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.residual else self.body(x)


def candidate(seed: int, depth: int | None = None) -> nn.Module:
    """A network with a random width for each stage, and a random kernel and expansion for each block."""
    choose = random.Random(seed).choice
    layers, width = [*convolution(3, 16, 3, 2), nn.ReLU6(inplace=True)], 16
    for base, stride in STAGES:
        outputs = int(base * choose([0.75, 1, 1.25]))
        for block in range(depth or choose([2, 3, 4])):
            layers.append(
                InvertedResidual(width, outputs, choose([3, 5, 7]), 1 if block else stride, choose([3, 4, 6]))
            )
            width = outputs
    head = [nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *convolution(width, 1280), *head)


def ours(build: Build, batch: int = 32) -> tuple[int, float]:
    with on_meta():
        model = build()
    result = profile(model, torch.empty(batch, 3, 224, 224, device='meta'), optimizer='adam')
    return result.peak_allocated, result.step_time


def mem_tracker(build: Build, batch: int = 32) -> int:
    """One step only, which spares the peer the second that its steady state would need."""
    with FakeTensorMode():
        model = build()
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            model(torch.empty(batch, 3, 224, 224)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return sum(device['Total'] for device in tracker.get_tracker_snapshot('peak').values())


def milliseconds(score: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    score(*args)
    return (time.process_time() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--candidates', type=int, default=100)
    parser.add_argument('--peer-candidates', type=int, default=12, help='how many of them MemTracker scores too')
    args = parser.parse_args()
    for score in (ours, mem_tracker):
        score(lambda: nn.Sequential(*convolution(3, 4), nn.Flatten(), nn.Linear(4 * 224 * 224, 2)))
    gc.collect()

    builds = [partial(candidate, seed) for seed in range(args.candidates)]
    own = [milliseconds(ours, build) for build in builds]
    peer = [milliseconds(mem_tracker, build) for build in builds[: args.peer_candidates]]
    print(f'{"ms a candidate":16}{"count":>6}{"first":>8}{"median":>8}{"mean":>8}')
    for name, times in (('profile', own), ('MemTracker', peer)):
        print(f'{name:16}{len(times):6}{times[0]:8.1f}{statistics.median(times):8.1f}{statistics.mean(times):8.1f}')
    ratio = statistics.mean(peer) / statistics.mean(own)
    print(f'{ratio:.1f} times faster by the means')
    print(f'memo: {len(memo._memo)} entries of at most {memo.MAX_ENTRIES}')

    def best(build: Build, batch: int) -> float:
        return min(milliseconds(ours, build, batch) for _ in range(5))

    for depth in (2, 8, 32):
        blocks, elapsed = depth * len(STAGES), best(partial(candidate, 0, depth), 32)
        print(f'{blocks:5} blocks {elapsed:8.1f} ms, {elapsed / blocks:.2f} a block')
    for batch in (2, 128, 8192):
        print(f'batch {batch:6} {best(builds[0], batch):8.1f} ms')


if __name__ == '__main__':
    main()
