"""A user's script, whose searches are in `stored/`. The release ran it as `__main__`."""

import functools

import torch
from torch.utils.data import TensorDataset

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    save_weights,
    strategy,
)
from retiarii_py.evaluator import Classification, DataLoader
from retiarii_py.profiler import MemoryProfiler


@model_wrapper
class Space(nn.Module):
    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([2, 3, 4, 64], label='width')
        self.first = nn.Linear(4, width)
        self.activation = nn.LayerChoice({'relu': nn.ReLU(), 'tanh': nn.Tanh()}, label='activation')
        self.last = nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


@functools.cache
def batch_size(width):
    return 4 * width


def inputs_of(sample):
    return torch.empty(batch_size(sample['width']), 4)


def loss(output):
    return output.square().mean()


def train(model_cls, after_trial):
    sample = current_trial().sample
    metric = sample['width'] + (0.5 if sample['activation'] == 'tanh' else 0)
    report_intermediate_result(metric)
    save_weights(model_cls())
    after_trial()
    return metric


def multi_trial(trials_before_stop=None):
    trained = []

    def after_trial():
        trained.append(True)
        if len(trained) == trials_before_stop:
            experiment.stop()

    evaluator = FunctionalEvaluator(train, after_trial=after_trial)
    experiment = RetiariiExperiment(Space(), evaluator, strategy=strategy.GridSearch(seed=0))
    return experiment


def multi_trial_config():
    config = RetiariiExeConfig('inline', experiment_name='multi-trial', experiment_working_directory='runs')
    config.profiler = MemoryProfiler(inputs_of, loss=loss, optimizer='sgd')
    config.cost_filter = lambda cost: cost.params < 100
    config.early_stopping = strategy.MedianStop(startup_trials=7, warmup_steps=1)
    return config


def one_shot(method, epochs):
    inputs = torch.linspace(-1, 1, 64).reshape(16, 4)
    data = TensorDataset(inputs, (inputs.sum(1) > 0).long())
    evaluator = Classification(
        train_dataloaders=DataLoader(data, batch_size=8),
        val_dataloaders=DataLoader(data, batch_size=8),
        max_epochs=epochs,
        accelerator='cpu',
        logger=False,
    )
    methods = {'DARTS': strategy.DARTS(seed=0), 'ENAS': strategy.ENAS(ctrl_kwargs={'lstm_size': 4}, seed=0)}
    return RetiariiExperiment(Space(), evaluator, strategy=methods[method])


if __name__ == '__main__':
    multi_trial(trials_before_stop=3).run(multi_trial_config())
    for method in ('DARTS', 'ENAS'):
        config = RetiariiExeConfig('inline', experiment_name=method, experiment_working_directory='runs')
        one_shot(method, epochs=2).run(config)
