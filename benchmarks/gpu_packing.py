"""A SIMULATION of eight 24 GiB GPUs: trials packed by predicted memory, beside one trial per GPU.

    python benchmarks/gpu_packing.py [--candidates 300] [--trials 3000] [--concurrency 64]

The costs are the profiler's, for candidates of a MobileNetV2-like space with a choice of batch size and resolution, and
the decisions are those of the engine's own placement function. No GPU is used. A trial lasts in proportion to its FLOPs
per image whatever its company, so this shows how full the GPUs get, and not how much sooner a search ends.
"""

from __future__ import annotations

import argparse
import heapq
import random
from collections import deque
from dataclasses import dataclass

import torch
from profiler_speed import candidate

from retiarii_py.engines.gpu.placement import CONTEXT_BYTES, Demand, Device, PlacementRules, place
from retiarii_py.profiler import on_meta, profile

GIB = 1024**3
GPUS, MEMORY = 8, 24 * GIB


@dataclass(frozen=True)
class Work:
    reserved: int
    duration: float


@dataclass
class Totals:
    """Sums over the simulated time, up to when the last trial is proposed."""

    time: float = 0
    memory: float = 0
    trials: float = 0
    fullest: int = 0
    longest_wait: float = 0


def price(seed: int) -> Work:
    choose = random.Random(f'data {seed}').choice
    batch, side = choose([32, 64, 128]), choose([128, 160, 192, 224])
    with on_meta():
        model = candidate(seed)
    cost = profile(model, torch.empty(batch, 3, side, side, device='meta'), optimizer='sgd', gpu='RTX 4090')
    return Work(cost.peak_reserved, cost.flops / batch)


def simulate(works: list[Work], concurrency: int, rules: PlacementRules) -> Totals:
    unproposed, totals = deque(works), Totals()
    waiting: list[tuple[float, Work]] = []  # since when, and what
    running: list[tuple[float, int, int]] = []  # a heap of the end, the GPU and the reserved bytes
    while unproposed:
        while unproposed and len(waiting) + len(running) < concurrency:
            waiting.append((totals.time, unproposed.popleft()))
        devices = [
            Device(index, MEMORY, running=tuple(Demand(reserved) for _, gpu, reserved in running if gpu == index))
            for index in range(GPUS)
        ]
        decisions = list(zip(waiting, place([Demand(w.reserved) for _, w in waiting], devices, rules), strict=True))
        waiting = [entry for entry, gpus in decisions if not gpus]
        for (since, work), gpus in decisions:
            if gpus:
                heapq.heappush(running, (totals.time + work.duration, gpus[0], work.reserved))
                totals.longest_wait = max(totals.longest_wait, totals.time - since)
        held = [sum(size + CONTEXT_BYTES for _, gpu, size in running if gpu == index) for index in range(GPUS)]
        step = running[0][0] - totals.time
        totals.memory += step * sum(held)
        totals.trials += step * len(running)
        totals.fullest = max(totals.fullest, *held)
        totals.time = heapq.heappop(running)[0]
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--candidates', type=int, default=300, help='how many to profile')
    parser.add_argument('--trials', type=int, default=3000, help='how many to draw from those')
    parser.add_argument('--concurrency', type=int, default=64)
    args = parser.parse_args()
    priced = [price(seed) for seed in range(args.candidates)]
    fitting = [work for work in priced if work.reserved + CONTEXT_BYTES <= MEMORY]
    works = random.Random(0).choices(fitting, k=args.trials)
    sizes = sorted(work.reserved / GIB for work in fitting)
    mean_duration = sum(work.duration for work in works) / len(works)

    print(f'SIMULATION of {GPUS} GPUs of {MEMORY // GIB} GiB, with trial_concurrency = {args.concurrency}')
    print(f'{len(fitting)} of {len(priced)} candidates fit.', end=' ')
    print(f'They reserve {sizes[0]:.1f} to {sizes[-1]:.1f} GiB, with a median of {sizes[len(sizes) // 2]:.1f} GiB.\n')
    print(f'{"":18}{"memory in use":>15}{"trials at once":>16}{"fullest GPU":>13}{"longest wait":>22}')
    for name, rules in (('one trial per GPU', PlacementRules(most_per_gpu=1)), ('packed', PlacementRules())):
        totals = simulate(works, args.concurrency, rules)
        print(
            f'{name:18}{totals.memory / totals.time / (GPUS * MEMORY):15.0%}{totals.trials / totals.time:16.1f}'
            f'{totals.fullest / GIB:9.1f} GiB{totals.longest_wait / mean_duration:10.1f} mean trials'
        )


if __name__ == '__main__':
    main()
