"""A first search: a small convolutional space on 8x8 digits, under a memory limit."""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExeConfig, RetiariiExperiment, fixed_arch, model_wrapper
from retiarii_py.profiler import MemoryProfiler


@model_wrapper
class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = nn.ValueChoice([8, 16, 32], label='width')

        def block(index: int) -> nn.Module:
            conv = nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))
            return nn.LayerChoice({'conv': conv, 'skip': nn.Identity()}, label=f'op{index}')

        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.body = nn.Repeat(block, (1, 4), label='depth')
        self.head = nn.Linear(width * 64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x)).flatten(1))


def train(model_cls: Callable[[], nn.Module], images: torch.Tensor, labels: torch.Tensor, lr: float) -> torch.Tensor:
    model = model_cls()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for _ in range(3):
        for batch in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return (model(images[1400:]).argmax(1) == labels[1400:]).float().mean()


digits = load_digits()
evaluator = FunctionalEvaluator(
    train,
    images=torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16,
    labels=torch.tensor(digits.target),
    lr=nn.ValueChoice([1e-3, 3e-3], label='lr'),
)

experiment = RetiariiExperiment(Net(), evaluator)
config = RetiariiExeConfig('local', max_trial_number=6)
config.profiler = MemoryProfiler(torch.empty(64, 1, 8, 8), optimizer='adamw')
config.memory_limit = '8GiB'
experiment.run(config)

with fixed_arch(experiment.export_top_models()[0]):
    print(Net())
print(experiment.report())
