"""Train one supernet on digits, then let evolution rank candidates with the weights that they inherit from it."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset, random_split

import retiarii_py.nn as nn
from retiarii_py import RetiariiExeConfig, RetiariiExperiment, model_wrapper, strategy
from retiarii_py.evaluator import Classification, DataLoader
from retiarii_py.oneshot import InheritedWeights


@model_wrapper
class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = nn.ValueChoice([8, 16], label='width')

        def block(index: int) -> torch.nn.Module:
            kernel = nn.ValueChoice([1, 3], label=f'kernel{index}')
            conv = nn.Sequential(nn.Conv2d(width, width, kernel, padding=kernel // 2), nn.BatchNorm2d(width), nn.ReLU())
            return nn.LayerChoice({'conv': conv, 'pool': nn.AvgPool2d(3, 1, 1)}, label=f'op{index}')

        self.stem = nn.Sequential(nn.Conv2d(1, width, 3, stride=2, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.body = nn.Repeat(block, (1, 3), label='depth')
        self.head = nn.Linear(width * 16, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x)).flatten(1))


images, classes = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(classes))
train, validation = random_split(digits, [1200, 597], torch.Generator().manual_seed(0))
evaluator = Classification(
    learning_rate=0.01,
    train_dataloaders=DataLoader(train, batch_size=64, shuffle=True),
    val_dataloaders=DataLoader(validation, batch_size=64),
    max_epochs=6,
)

method = strategy.RandomOneShot(seed=0, num_candidates=20)  # or DARTS, GumbelDARTS, Proxyless, ENAS
RetiariiExperiment(Net(), evaluator, strategy=method).run()

ranking = RetiariiExperiment(Net(), InheritedWeights(method, evaluator), strategy=strategy.RegularizedEvolution(seed=0))
ranking.run(RetiariiExeConfig('inline', max_trial_number=10, params_limit=3000))
print('The best within 3,000 parameters:', ranking.export_top_models()[0])
