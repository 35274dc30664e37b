"""The search that `nni_overhead.py` times: trials that do almost nothing, one at a time.

Usage: nni_search.py {nni2,nni3,nni3-ours} TRIALS STAMPS. Only NNI 3's renamed imports differ between the forms.
"""

import functools
import sys
import time
from typing import Any

import nni
import torch


def evaluate(model: Any, stamps: str) -> None:
    network = model if isinstance(model, torch.nn.Module) else model()  # NNI 3 passes the instance
    nni.report_final_result(network(torch.ones(2, 8)).mean().item())
    with open(stamps, 'a') as file:
        print(time.time(), file=file)


def layers(linear: Any, layer_choice: Any, value_choice: Any) -> torch.nn.Module:
    hidden, outputs = (value_choice(list(range(1, 33)), label=label) for label in ('hidden', 'outputs'))
    activation = layer_choice([torch.nn.ReLU(), torch.nn.Tanh()], label='activation')
    return torch.nn.Sequential(linear(8, hidden), activation, linear(hidden, outputs))


def search_as_in_nni2(trials: int, stamps: str) -> None:
    from nni.retiarii import model_wrapper, strategy
    from nni.retiarii.evaluator import FunctionalEvaluator
    from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
    from nni.retiarii.nn.pytorch import LayerChoice, Linear, ValueChoice

    @model_wrapper
    class Net(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = layers(Linear, LayerChoice, ValueChoice)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x)

    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(evaluate, stamps=stamps), [], strategy.Random())
    config = RetiariiExeConfig('local')
    config.trial_concurrency, config.max_trial_number = 1, trials
    experiment.run(config, 8081)
    experiment.stop()


def search_as_in_nni3(trials: int, stamps: str, ours: bool) -> None:
    from nni.mutable import Categorical
    from nni.nas import strategy
    from nni.nas.evaluator import FunctionalEvaluator
    from nni.nas.experiment import NasExperiment
    from nni.nas.nn.pytorch import LayerChoice, ModelSpace, MutableLinear

    if ours:
        from retiarii_py.compat.nni3 import NasExperiment

    class Net(ModelSpace):
        def __init__(self) -> None:
            super().__init__()
            self.layers = layers(MutableLinear, LayerChoice, Categorical)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x)

    experiment = NasExperiment(Net(), FunctionalEvaluator(evaluate, stamps=stamps), strategy.Random())
    experiment.config.trial_concurrency, experiment.config.max_trial_number = 1, trials
    experiment.run(8081)
    experiment.stop()


if __name__ == '__main__':
    form, count, file_name = sys.argv[1:]
    if launcher := sys.modules.get('nni.experiment.launcher'):
        # NNI gives its server three seconds to start, which a busy machine can exceed.
        launcher._check_rest_server = functools.partial(launcher._check_rest_server, retry=60)
    if form == 'nni2':
        search_as_in_nni2(int(count), file_name)
    else:
        search_as_in_nni3(int(count), file_name, ours=form == 'nni3-ours')
