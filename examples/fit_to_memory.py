"""Train a network in half the GPU memory that it needs, with the same gradients. Runs without a GPU."""

from __future__ import annotations

import copy

import torch
from torch import nn

from retiarii_py.checkpoint import LimitTooLow, apply_plan, find_plan
from retiarii_py.profiler import profile
from retiarii_py.units import format_bytes


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Dropout2d(0.1),
            nn.Conv2d(width, width, 3, padding=1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


def gradients(model: nn.Module, images: torch.Tensor) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return list(torch.autograd.grad(model(images).square().mean(), list(model.parameters())))


def main() -> None:
    blocks = [Block(32) for _ in range(8)]
    model = nn.Sequential(nn.Conv2d(3, 32, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    batch = torch.empty(128, 3, 128, 128, device='meta')

    peak = profile(model, batch).peak_allocated
    plan = find_plan(model, batch, peak // 2)
    print(f'With no plan: {format_bytes(peak)} allocated\nWith a plan: {plan}')

    planned = apply_plan(copy.deepcopy(model), plan)
    images = torch.randn(4, 3, 32, 32)
    print('Same gradients:', all(map(torch.equal, gradients(model, images), gradients(planned, images))))

    try:
        find_plan(model, batch, '500MiB')
    except LimitTooLow as error:
        print(error)


if __name__ == '__main__':
    main()
