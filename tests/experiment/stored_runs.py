"""The search behind `stored/`. When the format changes, add a run with `python -m tests.experiment.stored_runs DIR`."""

import sys

import torch

import retiarii_py.nn as nn
from retiarii_py import (
    RetiariiExeConfig,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    save_weights,
    strategy,
)
from retiarii_py.profiler import MemoryProfiler
from tests.experiment.parts import search

SIZES = [2, 3, 1, 4, 100, 5]


@model_wrapper
class Space(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, nn.ValueChoice(SIZES, label='size'))
        self.shape = nn.ValueChoice([(1, 2)], label='shape')
        self.dtype = nn.ValueChoice([torch.float32], label='dtype')

    def forward(self, x):
        return self.layer(x)


class Lineage(strategy.Strategy):
    """Each size in turn, as children of the first."""

    def ask(self):
        samples = (self.space.nearest({'size': size}) for size in SIZES)
        sample = next(filter(self.is_new, samples), None)
        return sample and strategy.Proposal(sample, None if sample['size'] == SIZES[0] else 1)


def train(model_cls, interrupt):
    size = current_trial().sample['size']
    report_intermediate_result(size / 2)
    report_intermediate_result(size)
    if size == 4:
        raise ValueError('four is unlucky')
    if size == 5 and interrupt:
        raise SystemExit(interrupt())
    save_weights(model_cls())
    return {'default': size, 'loss': 1 / size}


def experiment(interrupt):
    made = search(train, Space(), Lineage(), interrupt=interrupt and (lambda: made.stop()))
    return made


if __name__ == '__main__':
    config = RetiariiExeConfig('inline', experiment_working_directory=sys.argv[1], params_limit=50)
    config.profiler, config.early_stopping = MemoryProfiler(torch.empty(4, 2)), strategy.MedianStop(2)
    experiment(interrupt=True).run(config)
