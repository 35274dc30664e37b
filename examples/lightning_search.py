"""Search a network, its learning rate and its batch size with Lightning, under a memory limit and with no profiler."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset, random_split

import retiarii_py.nn as nn
from retiarii_py import RetiariiExeConfig, RetiariiExperiment, model_wrapper, strategy
from retiarii_py.evaluator import Classification, DataLoader


@model_wrapper
class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = nn.ValueChoice([8, 16, 128], label='width')
        self.stem = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.middle = nn.LayerChoice({'conv': nn.Conv2d(width, width, 3, padding=1), 'skip': nn.Identity()}, label='op')
        self.head = nn.Linear(width * 64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.middle(self.stem(x)).flatten(1))


images, classes = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(classes))
train, validation = random_split(digits, [1400, 397], torch.Generator().manual_seed(0))

evaluator = Classification(
    learning_rate=nn.ValueChoice([1e-3, 1e-2], label='lr'),
    train_dataloaders=DataLoader(train, batch_size=nn.ValueChoice([64, 512], label='batch'), shuffle=True),
    val_dataloaders=DataLoader(validation, batch_size=64),
    max_epochs=2,
)
experiment = RetiariiExperiment(Net(), evaluator, strategy=strategy.Random(seed=0))
experiment.run(RetiariiExeConfig('local', max_trial_number=4, memory_limit='48MiB'))

[model] = experiment.export_top_models(formatter='instance')  # with the weights that its trial saved
image, answer = validation[0]
print(f'The best model reads a {answer} as a {model(image[None]).argmax()}.')
