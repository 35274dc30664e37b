"""Small spaces, and searches over them that train nothing."""

import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    strategy,
)
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.store.gallery import Gallery
from retiarii_py.store.pictures import GraphNode, Picture
from retiarii_py.store.store import Store

MARKUP = '</script><img src=x onerror="window.injected=1"><b>&amp;<!--'


class Block(nn.Module):
    def __init__(self, width, index):
        super().__init__()
        hidden = nn.ValueChoice([64, 4096], label=f'hidden{index}')
        wide = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.op = nn.LayerChoice({'plain': nn.Linear(width, width), 'wide': wide}, label=f'op{index}')

    def forward(self, x):
        return x + self.op(x)


@model_wrapper
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width = nn.ValueChoice([16, 64, 256], label='width')
        self.stem = nn.Linear(8, width)
        self.body = nn.Repeat(lambda index: Block(width, index), (1, 3), label='depth')
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


@model_wrapper
class MarkedUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.op = nn.LayerChoice({MARKUP: nn.Linear(8, 8), 'other': nn.Identity()}, label=MARKUP)
        self.pick = nn.InputChoice(2, n_chosen=None, label="it's")
        self.size = nn.ValueChoice([(1, 2), None, torch.float16], label='size')

    def forward(self, x):
        return self.op(x)


def score(model_cls):
    sample = current_trial().sample
    result = sample['width'] / 256 + sample['depth'] / 10 + 0.01 * list(sample.values()).count('wide')
    for share in (0.5, 0.9, 1):
        report_intermediate_result(result * share)
    return result


class Family(strategy.Strategy):
    """Proposes a fixed family, in which trial 7 is the best, a child of 5, of 3 and of 2, and trial 6 is too large."""

    CHANGES = (
        (None, {}),
        (None, {'width': 64, 'depth': 2, 'op1': 'wide'}),
        (2, {'op0': 'wide'}),
        (1, {'depth': 3, 'op1': 'wide', 'hidden1': 4096, 'op2': 'wide'}),
        (3, {'depth': 3, 'op2': 'wide', 'hidden2': 4096}),
        (5, {'width': 256, 'hidden0': 4096, 'hidden1': 4096}),
        (5, {'width': 256}),
        (4, {'depth': 1, 'op0': 'wide', 'hidden0': 4096}),
        (7, {'op1': 'plain'}),
        (7, {'depth': 2}),
    )

    def reset(self):
        self.samples = []

    def ask(self):
        if len(self.samples) == len(self.CHANGES):
            return None
        parent, changes = self.CHANGES[len(self.samples)]
        self.samples.append(self.space.nearest({**(self.samples[parent - 1] if parent else {}), **changes}))
        return strategy.Proposal(self.samples[-1], parent)


def profiler():
    return MemoryProfiler(torch.empty(512, 8), gpu='L40S')


def search(folder, model=None, evaluate=score, chooser=None, mutators=None, platform='inline', **fields):
    chooser = chooser or Family()
    experiment = RetiariiExperiment(model or Net(), FunctionalEvaluator(evaluate), mutators, chooser)
    fields = {'max_trial_number': 12, 'log_level': 'error', **fields}
    experiment.run(RetiariiExeConfig(platform, experiment_working_directory=folder, **fields))
    return experiment


def gallery_of(experiment):
    with Store(experiment.directory) as store:
        return Gallery(store, store.trials())


def picture_of(experiment, trial, count=None):
    """The stored network of a trial, or of a step on the way to it, as it was before it was stored."""
    gallery = gallery_of(experiment)
    frame = gallery.frame(trial, len(trial.history) if count is None else count)

    def nodes(parts, names, classes):
        for name, number in zip(parts[::2], parts[1::2], strict=True):
            block = gallery.blocks[number]
            if len(block) == 2:
                yield from nodes(block[1], [*names, name], [*classes, block[0]])
            else:
                yield GraphNode(*block[:3], '.'.join(names), classes, *block[3:])

    graph = list(nodes(gallery.blocks[frame['graph']][1], [], [])) if 'graph' in frame else None
    return Picture(graph, gallery.blocks[frame['timeline']] if 'timeline' in frame else None, frame.get('problem'))
