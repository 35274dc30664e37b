"""Small spaces, data and modules for the Lightning tests."""

import torch
from torch.utils.data import TensorDataset

import retiarii_py.nn as nn
from retiarii_py.evaluator import DataLoader
from retiarii_py.evaluator.reporting import RunningTrial, running
from retiarii_py.space import model_wrapper


@model_wrapper
class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        width = nn.ValueChoice([16, 512], label='width')
        self.layers = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, outputs))

    def forward(self, x):
        return self.layers(x)


def network(outputs=3):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, outputs))


def points(rows=96, regression=False):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    return TensorDataset(x, x[:, :1] * 2 if regression else x[:, :3].argmax(1))


def loaders(regression=False, batch_size=32, rows=96):
    return {
        'train_dataloaders': DataLoader(points(rows, regression), batch_size=batch_size, shuffle=True),
        'val_dataloaders': DataLoader(points(50, regression), batch_size=32),
    }


def run_trial(evaluator, directory, model=network, stop=False, optimize_mode=None):
    """The final result and the intermediate ones."""
    curve = []
    trial = RunningTrial(
        1, {}, directory, 0, 'run', lambda value: curve.append(value) or stop, _optimize_mode=optimize_mode
    )
    with running(trial):
        evaluator.evaluate(model)
    return trial._final[0], curve


def module_of(base):
    """A user's own module, on either Lightning package."""

    class Own(base):
        def training_step(self, batch, batch_idx):
            loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log('train_loss', loss)
            return {'loss': loss}

        def validation_step(self, batch, batch_idx):
            self.log('val_score', (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

    return Own
