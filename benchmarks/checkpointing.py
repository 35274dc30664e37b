"""Checkpointing plans beside `checkpoint_sequential` with its best segment count.

    python benchmarks/checkpointing.py [--only plans speed real] [--models NAME ...] [--batch N]

Needs torchvision. Both sides are judged by the same test: the profiled step must run with the allocator capped at the
limit. The real run reads the CPU allocator's own events from torch's profiler.
"""

from __future__ import annotations

import argparse
import copy
import time
from bisect import bisect_left
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

from retiarii_py.checkpoint import LimitTooLow, find_plan, fit_to_memory
from retiarii_py.profiler import Profile, on_meta, profile

MIB = 1 << 20
FRACTIONS = (0.8, 0.65, 0.5, 0.4, 0.33, 0.25)
Layers = list[Callable[[Tensor], Tensor]]


def resnet_layers(model: nn.Module) -> Layers:
    stem = nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool)
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return [stem, *blocks, nn.Sequential(model.avgpool, nn.Flatten(), model.fc)]


def pooled_head(model: nn.Module, *before: nn.Module) -> nn.Module:
    return nn.Sequential(*before, nn.AdaptiveAvgPool2d(1), nn.Flatten(), model.classifier)


def densenet_layers(model: nn.Module) -> Layers:
    return [model.features[:4], *model.features[4:-1], pooled_head(model, model.features[-1], nn.ReLU(inplace=True))]


def mobilenet_layers(model: nn.Module) -> Layers:
    return [*model.features, pooled_head(model)]


def vit_layers(model: nn.Module) -> Layers:
    def embed(x: Tensor) -> Tensor:
        tokens = torch.cat([model.class_token.expand(len(x), -1, -1), model._process_input(x)], dim=1)
        return model.encoder.dropout(tokens + model.encoder.pos_embedding)

    return [embed, *model.encoder.layers, lambda x: model.heads(model.encoder.ln(x)[:, 0])]


MODELS = {
    'resnet50': resnet_layers,
    'densenet121': densenet_layers,
    'vit_b_16': vit_layers,
    'mobilenet_v2': mobilenet_layers,
}


class Segmented(nn.Module):
    """A model's blocks under `checkpoint_sequential`."""

    def __init__(self, model: nn.Module, layers: Layers, segments: int) -> None:
        super().__init__()
        self.model, self.layers, self.segments = model, layers, segments

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint_sequential(self.layers, self.segments, x, use_reentrant=False)


def least_limit(result: Profile) -> int:
    limits = range(2 * MIB, result.peak_reserved + 2 * MIB, 2 * MIB)
    return limits[bisect_left(limits, True, key=result.fits)]


def compare(name: str, batch: int) -> None:
    with on_meta():
        model = torchvision.models.get_model(name)
    x, layers = torch.empty(batch, 3, 224, 224, device='meta'), MODELS[name](model)
    whole = profile(model, x)
    peers = {count: profile(Segmented(model, layers, count), x) for count in range(2, len(layers) + 1)}
    reached = {least_limit(result) for result in peers.values()}
    limits = {int(whole.peak_allocated * fraction) for fraction in FRACTIONS}
    try:
        find_plan(model, x, 1)
    except LimitTooLow as error:
        smallest = error.smallest

    print(f'\n{name}, batch {batch}: {whole.peak_allocated // MIB} MiB allocated with no plan')
    print(f'smallest limit: {smallest // MIB} MiB, against {min(reached) // MIB} MiB for checkpoint_sequential')
    print('limit (MiB)  of peak  extra FLOPs  checkpoint_sequential')
    for limit in sorted({*limits, *sorted(reached)[::3], smallest}, reverse=True):
        fitting = [(result.step_flops, count) for count, result in peers.items() if result.fits(limit)]
        peer = f'{min(fitting)[0] / whole.step_flops - 1:.1%} ({min(fitting)[1]} segments)' if fitting else 'no fit'
        ours = f'{find_plan(model, x, limit).extra_flops:.1%}' if limit >= smallest else 'no fit'
        mark = '  <- the least limit of one segment count' if limit in reached else ''
        print(f'{limit // MIB:11}  {limit / whole.peak_allocated:7.0%}  {ours:>11}  {peer}{mark}', flush=True)


def speed() -> None:
    widths = [256 * (1 + index * 7 % 5) for index in range(101)]
    with on_meta():
        stages = [nn.Sequential(nn.Linear(*widths[i : i + 2]), nn.ReLU()) for i in range(100)]
    model, x = nn.Sequential(*stages), torch.empty(32768, widths[0], device='meta')
    peak = profile(model, x).peak_allocated
    print('\nplanning a chain of 100 stages: tracing, solving and confirming')
    for fraction in (0.75, 0.5, 0.25):
        began = time.process_time()
        plan = find_plan(model, x, peak * fraction)
        print(f'{fraction:.0%} of its peak: {time.process_time() - began:.2f} s, {plan.extra_flops:.1%} more FLOPs')


def real_step(model: nn.Module, x: Tensor) -> int:
    """The most bytes that a forward and backward pass add on the CPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        model(x).mean().backward()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == '[memory]']).cumsum(0).max())


def real(batch: int = 8) -> None:
    model, large = torchvision.models.resnet50(), torch.empty(64, 3, 224, 224, device='meta')
    planned = fit_to_memory(copy.deepcopy(model), large, profile(model, large).peak_allocated // 2)
    x = torch.randn(batch, 3, 224, 224)
    before, after = real_step(model, x), real_step(planned, x)
    pairs = zip(model.parameters(), planned.parameters(), strict=True)
    difference = max(float((first.grad - second.grad).abs().max()) for first, second in pairs)
    print(f'\nresnet50 planned for half its peak, in a real CPU step at batch {batch}')
    print(f'{before // MIB} MiB -> {after // MIB} MiB; the gradients differ by at most {difference}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--only', nargs='+', choices=['plans', 'speed', 'real'], default=['plans', 'speed', 'real'])
    parser.add_argument('--models', nargs='+', choices=MODELS, default=list(MODELS))
    parser.add_argument('--batch', type=int, default=64)
    options = parser.parse_args()
    if 'plans' in options.only:
        for name in options.models:
            compare(name, options.batch)
    if 'speed' in options.only:
        speed()
    if 'real' in options.only:
        real()


if __name__ == '__main__':
    main()
