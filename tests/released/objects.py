"""What a user may have pickled. The release made each object for `stored/objects/`; the tests make it again."""

import contextlib
import tempfile

import torch

import retiarii_py
import retiarii_py.nn as nn
from retiarii_py import checkpoint, fixed_arch, model_wrapper, profiler, strategy
from retiarii_py.evaluator import Classification
from retiarii_py.mutators import SearchSpace
from retiarii_py.oneshot import Supernet
from tests.released import search

SAMPLE = {
    'width': 4,
    'op': 'linear',
    'depth': 2,
    'skip': [0, 1],
    'cell/op_1_0': 'tanh',
    'cell/input_1_0': 0,
}


class Traceable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.Tanh()) for _ in range(4)]
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x)


class Untraceable(Traceable):
    def forward(self, x):
        for block in self.blocks:
            x = block(x) * float(len(x) > 0)
        return x


@model_wrapper
class Choices(nn.Module):
    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([2, 4], label='width')
        self.widen = nn.Linear(4, width * 2)
        self.norm = nn.BatchNorm1d(width * 2)
        self.narrow = nn.Linear(width * 2, 4)
        self.op = nn.LayerChoice({'linear': nn.Linear(4, 4), 'identity': nn.Identity()}, label='op')
        self.repeat = nn.Repeat(nn.Linear(4, 4), (1, 2), label='depth')
        self.skip = nn.InputChoice(2, n_chosen=2, label='skip')
        self.cell = nn.Cell({'tanh': nn.Tanh(), 'relu': nn.ReLU()}, 1, label='cell')

    def forward(self, x):
        y = self.repeat(self.op(self.narrow(self.norm(self.widen(x)))))
        return self.cell([self.skip([x, y])])


@model_wrapper
class LooseEnds(nn.Module):
    """Its supernet has a cell whose output width varies, and has a layer that follows that width."""

    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([2, 4], label='width')
        self.first = nn.Linear(4, width)
        self.second = nn.Linear(width, 4)
        operations = {'tanh': nn.Tanh(), 'linear': nn.Linear(4, 4)}
        self.cell = nn.Cell(operations, 2, merge_op='loose_end', label='cell')
        self.last = nn.LazyLinear(2)

    def forward(self, x):
        return self.last(self.cell([self.second(self.first(x))]))


def searched():
    """A one-shot strategy with its trained supernet."""
    evaluator = search.one_shot('DARTS', epochs=1).evaluator
    experiment = retiarii_py.RetiariiExperiment(
        LooseEnds(), evaluator, strategy=strategy.RandomOneShot(num_candidates=2)
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        experiment.run(retiarii_py.RetiariiExeConfig('inline'))
    return experiment.strategy


def ready_made_cells():
    return nn.Sequential(
        nn.AutoActivation(label='activation'),
        nn.NasBench201Cell([torch.nn.Linear], 4, 4, num_tensors=3, label='201'),
        nn.NasBench101Cell([torch.nn.PReLU], 4, 4, torch.nn.Linear, 3, 3, label='101'),
    )


def planned(cls):
    inputs = torch.empty(2**18, 4)
    model = cls()
    try:
        checkpoint.find_plan(model, inputs, 1)
    except checkpoint.LimitTooLow as error:
        return checkpoint.fit_to_memory(model, inputs, error.smallest)


def fixed():
    with fixed_arch(SAMPLE, verbose=False):
        return Choices()


def train(model_cls, lr):
    return lr


def evaluator():
    return retiarii_py.FunctionalEvaluator(train, lr=nn.ValueChoice([0.1, 0.2], label='lr'))


def config():
    return retiarii_py.RetiariiExeConfig(
        'inline',
        memory_limit='1GiB',
        profiler=profiler.MemoryProfiler(torch.empty(8, 4), precision='bf16'),
        early_stopping=strategy.SuccessiveHalving(2),
    )


def errors():
    names = ('SpaceError', 'SampleError', 'InvalidMutation', 'NoContextError', 'StoreError', 'WorkerError')
    return [
        *(getattr(retiarii_py, name)('why') for name in names),
        checkpoint.LimitTooLow(1, 2),
        profiler.UnsupportedOperation('why'),
    ]


def strategies():
    """Unused ones: the release could not pickle a strategy that had searched."""
    names = ('Random', 'GridSearch', 'RegularizedEvolution', 'Bayesian', 'TPE', 'NSGA2', 'PolicyBasedRL')
    return [getattr(strategy, name)(seed=1) for name in names]


def one_shot_strategies():
    return [getattr(strategy, name)(seed=1) for name in ('DARTS', 'GumbelDARTS', 'Proxyless', 'ENAS', 'RandomOneShot')]


def lightning():
    return Classification(learning_rate=0.25, max_epochs=1, accelerator='cpu', logger=False).module


MAKERS = {
    'planned-graph': lambda: planned(Traceable),
    'planned-modules': lambda: planned(Untraceable),
    'fixed': fixed,
    'space': Choices,
    'supernet': lambda: Supernet(Choices()),
    'profile': lambda: profiler.profile(Traceable(), torch.empty(8, 4)),
    'evaluator': evaluator,
    'config': config,
    'errors': errors,
    'strategies': strategies,
    'one-shot-strategies': one_shot_strategies,
    'lightning-module': lightning,
    'lightning-evaluator': lambda: search.one_shot('DARTS', epochs=1).evaluator,
    'searched': searched,
    'cells': ready_made_cells,
    'model': lambda: SearchSpace(Choices()).mutate(SAMPLE)[1],
}


def make(name):
    torch.manual_seed(0)
    return MAKERS[name]()
