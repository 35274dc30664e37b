"""Small spaces and evaluators for searches."""

import time

import psutil

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, RetiariiExperiment, model_wrapper, strategy


@model_wrapper
class Sized(nn.Module):
    """One candidate per size, each with `3 * size` parameters."""

    def __init__(self, sizes=(1, 2, 3, 4, 5, 6)):
        super().__init__()
        self.layer = nn.Linear(2, nn.ValueChoice(sizes, label='size'))

    def forward(self, x):
        return self.layer(x)


def size_of(model_cls):
    return model_cls().layer.out_features


def search(function=size_of, space=None, searcher=None, **arguments):
    evaluator = FunctionalEvaluator(function, **arguments)
    return RetiariiExperiment(space or Sized(), evaluator, strategy=searcher or strategy.GridSearch())


def statuses(experiment):
    return [trial.status for trial in experiment.trials]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, 'waited in vain'
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
