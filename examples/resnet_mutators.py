"""Search a stock torchvision ResNet-18 with no change to its source. Needs torchvision."""

from collections.abc import Callable

import torch
import torchvision
from sklearn.datasets import load_digits
from torch import nn

from retiarii_py import FunctionalEvaluator, ModuleMutator, RetiariiExeConfig, RetiariiExperiment, fixed_arch, strategy
from retiarii_py.profiler import MemoryProfiler


class Activation(ModuleMutator):
    """Replace: one decision for all the ReLUs of a stage."""

    def mutate_module(self, name: str, module: nn.Module) -> nn.Module:
        stage = name.partition('.')[0]
        return self.choice({'relu': module, 'silu': nn.SiLU(), 'gelu': nn.GELU()}, label=f'{stage}/activation')


class DropBlock(ModuleMutator):
    """Remove: the second block of a stage keeps its input's shape, so the network works without it."""

    def mutate_module(self, name: str, module: nn.Module) -> nn.Module:
        return self.choice({'keep': module, 'remove': nn.Identity()})


class Dropout(ModuleMutator):
    """Insert: a dropout before the module."""

    def mutate_module(self, name: str, module: nn.Module) -> nn.Module:
        return nn.Sequential(nn.Dropout(self.choice([0.0, 0.2])), module)


def train(model_cls: Callable[[], nn.Module], images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    model = model_cls()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in torch.randperm(1408).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return (model.eval()(images[1408:]).argmax(1) == labels[1408:]).float().mean()


digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1) / 16
evaluator = FunctionalEvaluator(train, images=images, labels=torch.tensor(digits.target))
mutators = [DropBlock('layer?.1'), Activation('layer*', nn.ReLU), Dropout('fc')]

searcher = strategy.RegularizedEvolution(population_size=2, sample_size=2, seed=0)
experiment = RetiariiExperiment(torchvision.models.resnet18(num_classes=10), evaluator, mutators, searcher)
profiler = MemoryProfiler(torch.empty(64, 3, 8, 8))
# Three trials in this process keep it short. A real search takes more, on the 'local' platform.
experiment.run(RetiariiExeConfig('inline', max_trial_number=3, profiler=profiler))

best = torchvision.models.resnet18(num_classes=10)
with fixed_arch(experiment.export_top_models()[0]):
    for mutator in mutators:
        mutator.rewrite(best)
print(best.layer4)
print(experiment.report())
