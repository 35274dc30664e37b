"""What a picture of every trial adds to the time that scoring takes.

    python benchmarks/picture_overhead.py [--candidates 20] [--only NAME ...]

Each candidate is scored once as in a search, and then again with and without its picture, in turns. By then the
profiler's memo has all of its operators, as it does late in a long search. The times are CPU times, and a picture's
includes sending and storing it.
"""

from __future__ import annotations

import argparse
import gc
import pickle
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, model_wrapper
from retiarii_py.cost import scorer as scoring
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import MemoryProfiler, RunProfiler
from retiarii_py.space.decision import Sample
from retiarii_py.store.gallery import GalleryWriter
from retiarii_py.store.store import Store

REPEATS = 2


class Block(nn.Module):
    def __init__(self, width: int, index: int) -> None:
        super().__init__()
        kernel = nn.ValueChoice([3, 5], label=f'kernel{index}')
        self.conv = nn.Conv2d(width, width, kernel, padding=kernel // 2)
        self.norm = nn.BatchNorm2d(width)
        self.act = nn.LayerChoice([nn.ReLU(), nn.GELU()], label=f'act{index}')

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.act(self.norm(self.conv(x)))


@model_wrapper
class ConvNet(nn.Module):
    def __init__(self, depths: tuple[int, int]) -> None:
        super().__init__()
        width = nn.ValueChoice([16, 32, 64, 128], label='width')
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.body = nn.Repeat(lambda index: Block(width, index), depths, label='depth')
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x)).mean((2, 3)))


@model_wrapper
class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        heads = nn.ValueChoice([2, 4, 8], label='heads')
        hidden = nn.ValueChoice([256, 512, 1024], label='hidden')
        self.body = nn.Repeat(
            lambda _: nn.TransformerEncoderLayer(256, heads, hidden, batch_first=True), (6, 12), label='depth'
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x)


def train(model_cls: Callable[[], torch.nn.Module]) -> float:
    """A plain loop, for `RunProfiler` to follow."""
    model = model_cls().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(100):
        optimizer.zero_grad()
        model(torch.randn(64, 3, 32, 32, device='cuda')).mean().backward()
        optimizer.step()
    return 0.0


IMAGES = MemoryProfiler(torch.empty(64, 3, 32, 32), gpu='A100')
CASES = {
    'small': (lambda: ConvNet((1, 3)), IMAGES),
    'deep': (lambda: ConvNet((40, 50)), IMAGES),
    'transformer': (Encoder, MemoryProfiler(torch.empty(16, 128, 256), gpu='A100')),
    'followed': (lambda: ConvNet((1, 3)), RunProfiler('A100')),
}


def seconds_to_score(scorer: scoring.Scorer, sample: Sample, gallery: GalleryWriter) -> float:
    """With the verdict's way to the store."""
    gc.collect()  # or one turn would pay for the garbage of the other
    began = time.process_time()
    verdict = pickle.loads(pickle.dumps(scorer.score(sample)))
    if verdict.picture:
        gallery.put_picture(1, gallery.frame_of(verdict.picture))
    assert verdict.cost, verdict
    return time.process_time() - began


class Seconds(NamedTuple):
    """Medians over the candidates."""

    first: float
    again: float
    picture: float


def measure(scorer: scoring.Scorer, candidates: int, store: Store) -> Seconds:
    """Score that many candidates."""
    rng = random.Random(0)
    gallery = GalleryWriter(store)
    without_pictures = mock.patch.object(scoring, 'profile_with_picture', lambda target: (target.profile(), None))
    scorer.score(scorer.space.nearest({}))  # for the imports
    gc.freeze()
    first = []
    again = []
    drawn = []
    for _ in range(candidates):
        sample = scorer.space.walk(lambda decision: decision.draw(rng))
        with without_pictures:
            first.append(seconds_to_score(scorer, sample, gallery))
        for _ in range(REPEATS):
            drawn.append(seconds_to_score(scorer, sample, gallery))
            with without_pictures:
                again.append(seconds_to_score(scorer, sample, gallery))
    extra = [with_picture - without for with_picture, without in zip(drawn, again, strict=True)]
    return Seconds(median(first), median(again), median(extra))


def main() -> None:
    """Print a row for each space."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--candidates', type=int, default=20)
    parser.add_argument('--only', nargs='+', choices=list(CASES), default=list(CASES))
    args = parser.parse_args()
    print(f'{"space":12} {"picture":>10} {"scoring":>17} {"scoring again":>17}')
    with tempfile.TemporaryDirectory() as folder, Store.create(Path(folder, 'run'), {}) as store:
        for name in args.only:
            build, profiler = CASES[name]
            scorer = scoring.Scorer(SearchSpace(build(), FunctionalEvaluator(train)), profiler)
            first, again, picture = measure(scorer, args.candidates, store)
            shares = [f'{1000 * seconds:7.1f} ms {picture / seconds:6.1%}' for seconds in (first, again)]
            print(f'{name:12} {1000 * picture:7.2f} ms', *shares)


if __name__ == '__main__':
    main()
