import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, model_wrapper
from retiarii_py.cost.scorer import Scorer
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import MemoryProfiler


@model_wrapper
class Cached(nn.Module):
    backbone = None

    def __init__(self):
        super().__init__()
        if Cached.backbone is None:
            Cached.backbone = torch.nn.Linear(4, 4)
        self.head = nn.Linear(4, nn.ValueChoice([2], label='width'))

    def forward(self, x):
        return self.head(Cached.backbone(x))


def test_what_a_constructor_caches_lasts_for_the_profile_and_no_longer():
    space = SearchSpace(Cached(), FunctionalEvaluator(lambda model_cls: 1), None)
    Cached.backbone = None
    verdict = Scorer(space, MemoryProfiler(torch.empty(8, 4))).score({'width': 2})
    assert (verdict.refusal, verdict.cost.params, Cached.backbone) == (None, 10, None)
