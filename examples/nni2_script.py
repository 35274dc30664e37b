"""A search as it was written for NNI 2.x. Run it, unchanged, with `retiarii run`:

retiarii run examples/nni2_script.py --trials 6
retiarii run --memory-limit 48MiB --input 256x1x8x8 examples/nni2_script.py
"""

import argparse
from collections.abc import Callable

import nni
import nni.retiarii.nn.pytorch as nn
import nni.retiarii.strategy as strategy
import torch
from nni.retiarii import fixed_arch, model_wrapper
from nni.retiarii.evaluator import FunctionalEvaluator
from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
from sklearn.datasets import load_digits


@model_wrapper
class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = nn.ValueChoice([8, 16, 48])
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.body = nn.Repeat(
            lambda index: nn.Sequential(
                nn.LayerChoice([nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 1)]),
                nn.BatchNorm2d(width),
                nn.ReLU(),
            ),
            (1, 3),
        )
        self.head = nn.Linear(width * 64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x)).flatten(1))


def evaluate(model_cls: Callable[[], nn.Module], lr: float) -> None:
    device = 'cuda' if torch.cuda.is_available() else 'cpu'
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32, device=device).view(-1, 1, 8, 8) / 16
    labels = torch.tensor(digits, device=device)
    model = model_cls().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(4):
        model.train()
        for batch in torch.randperm(1280).split(256):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (model.eval()(images[1280:]).argmax(1) == labels[1280:]).float().mean().item()
        nni.report_intermediate_result(accuracy)
    nni.report_final_result(accuracy)


if __name__ == '__main__':
    parser = argparse.ArgumentParser()
    parser.add_argument('--trials', type=int, default=6)
    evaluator = FunctionalEvaluator(evaluate, lr=nn.ValueChoice([3e-3, 1e-2], label='lr'))
    exp = RetiariiExperiment(Net(), evaluator, [], strategy.Random(dedup=True))
    config = RetiariiExeConfig('local')
    config.experiment_name = 'digits'
    config.trial_concurrency = 2
    config.max_trial_number = parser.parse_args().trials
    config.training_service.use_active_gpu = False
    exp.run(config, 8081)
    for sample in exp.export_top_models(formatter='dict'):
        with fixed_arch(sample):
            print(Net())
