import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from retiarii_py import profiler
from retiarii_py.profiler.fx import GraphInfo, MetaInfoProp, Phase, is_phase, symbolic_trace


def infos(model, *inputs, trace=symbolic_trace, **options):
    traced = trace(model, *inputs)
    MetaInfoProp(traced, **options).run(*inputs)
    return {node.name: node.meta['info'] for node in traced.graph.nodes}


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right, self.unused = (nn.Linear(16, 16) for _ in range(4))
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        x = self.stem(x)
        self.unused(x)
        return self.dropout(self.left(x) + self.right(x))


@pytest.mark.parametrize('trace', [symbolic_trace, lambda model, x: torch.fx.symbolic_trace(model)])
def test_figures_of_each_node(trace):
    found = infos(Fork(), torch.empty(8, 16), trace=trace)
    flops, size = 2 * 8 * 16 * 16, 8 * 16 * 4

    assert found['x'] == GraphInfo(fwd_mem_out=size)
    assert found['stem'] == GraphInfo(flops, flops, fwd_mem_in=size, fwd_mem_out=size)
    assert found['left'] == found['right'] == GraphInfo(flops, 2 * flops, fwd_mem_in=size, bwd_mem_out=size)
    assert found['unused'] == GraphInfo(flops, 0, fwd_mem_in=size)
    assert found['add'] == GraphInfo(bwd_mem_out=size)
    assert found['dropout'] == GraphInfo(fwd_mem_tmp=8 * 16, bwd_mem_out=size)


def test_views_and_in_place_results_count_once():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 2))
    found = infos(model, torch.empty(5, 3, 2, 2))

    assert [found[f'_{index}'].fwd_mem_out for index in range(4)] == [0, 5 * 16 * 4, 0, 0]
    assert found['_3'].fwd_mem_in == 5 * 16 * 4


def test_gradients_flow_through_an_assignment():
    class Fill(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(8, 4)

        def forward(self, x):
            out = torch.zeros(len(x), 8)
            out[:, :4] = self.first(x)
            return self.second(out)

    found = infos(Fill(), torch.empty(2, 4))

    assert (found['first'].bwd_flop, found['second'].bwd_flop) == (2 * 2 * 4 * 4, 2 * 2 * 2 * 8 * 4)


def convolutional():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.SiLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 10)), torch.empty(4, 3, 16, 16)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2)), torch.ones(4, 16, dtype=torch.long)


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
@pytest.mark.parametrize('build', [convolutional, transformer])
def test_nodes_add_up_to_the_profile(build, precision):
    with profiler.on_meta():
        model, x = build()
    found = list(infos(model, x, precision=precision).values())
    whole = profiler.profile(model, x, precision=precision)
    activations = sum(row['activations'] for row in whole.by_module().values())

    assert sum(info.fwd_flop for info in found) == whole.flops
    assert sum(info.fwd_flop + info.bwd_flop for info in found) == whole.step_flops
    assert sum(info.fwd_mem_tmp + info.fwd_mem_out for info in found[1:]) == pytest.approx(activations, abs=16)


def test_running_twice_changes_nothing():
    model, x = convolutional()
    state = copy.deepcopy(model.state_dict())
    prop = MetaInfoProp(symbolic_trace(model, x))
    prop.run(x)
    first = [copy.copy(node.meta['info']) for node in prop.graph.nodes]

    assert prop.run(x).shape == (4, 10)
    assert [node.meta['info'] for node in prop.graph.nodes] == first
    assert_close(model.state_dict(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_summary_shapes_and_phases():
    prop = MetaInfoProp(symbolic_trace(Fork(), torch.empty(8, 16)))
    with pytest.raises(RuntimeError, match='call run'):
        prop.summary()
    prop.run(torch.empty(8, 16))
    x, stem, *_ = prop.graph.nodes

    assert str(prop).splitlines()[2].split()[:4] == ['stem', '8x16', '4.10K', '4.10K']
    assert stem.meta['shapes'] == [(8, 16)]
    assert Phase is profiler.Phase
    assert is_phase(x, Phase.PLACEHOLDER) and is_phase(stem, Phase.FORWARD) and not is_phase(stem, Phase.BACKWARD)


def test_bad_arguments():
    with pytest.raises(TypeError, match='symbolic_trace'):
        MetaInfoProp(Fork())
    with pytest.raises(TypeError, match=r'takes the inputs \(x\)'):
        MetaInfoProp(symbolic_trace(Fork(), torch.empty(8, 16))).run()
