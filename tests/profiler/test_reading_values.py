"""Models whose shapes depend on values get a figure, and say what it rests on."""

import pytest
import torch
from torch import nn

from retiarii_py.profiler import MemoryProfiler, on_meta, profile, profile_run
from tests.profiler.models import Lambda, meta


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == index)
            if len(rows):
                output.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
        return output


def test_every_token_reaches_its_two_experts():
    step = profile(Experts(), meta(100, 32))
    run = profile_run(lambda: Experts().cuda()(torch.randn(100, 32).cuda()).sum().backward())
    for result in (step, run):
        assert result.flops == 2 * 100 * (32 * 4 + 2 * 32 * 32)
        assert 'spread evenly' in result.notes[0]


def test_a_mask_of_positive_values_keeps_everything():
    result = profile(Lambda(lambda self, x: self.linear(x[x[:, 0] > 0])), meta(8, 16))
    assert result.flops == 2 * 8 * 16 * 16 and result.notes


def test_a_small_input_can_be_read_also_in_a_search():
    class Repeated(nn.Linear):
        def forward(self, x, times):
            return super().forward(x.repeat(int(times), 1))

    result = MemoryProfiler((torch.empty(8, 16), torch.tensor(3.0)))(Repeated(16, 16))
    assert result.flops == 3 * 2 * 8 * 16 * 16 and 'those that were given' in result.notes[0]


def test_a_callable_object_that_holds_tensors_is_an_input():
    class Graph:
        def __init__(self, x):
            self.x = x

        def __call__(self):
            yield 'x', self.x

        def to(self, device):
            return Graph(self.x.to(device))

    result = profile(Lambda(lambda self, graph: self.linear(graph.x)), (Graph(torch.randn(8, 16)),))
    assert result.flops == 2 * 8 * 16 * 16


def test_a_two_stage_detector():
    torchvision = pytest.importorskip('torchvision')
    with on_meta():
        model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
    targets = [{'boxes': torch.tensor([[10.0, 10, 99, 99]]), 'labels': torch.tensor([1])}]
    result = profile(model, ([meta(3, 320, 320)], targets), precision='fp16')
    assert result.by_module()['roi_heads.box_head.fc7']['flops'] == 2 * 512 * 1024 * 1024  # all the boxes it samples
