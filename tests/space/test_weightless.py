"""Walking a space allocates no weights, unless its constructors need their values."""

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import ModuleMutator, model_wrapper
from retiarii_py.mutators import SearchSpace
from retiarii_py.strategy.base import grid
from tests.space.spaces import samples_of, space_of


class Activations(ModuleMutator):
    def mutate_module(self, name, module):
        return self.choice({'keep': module, 'tanh': nn.Tanh()}, label='act')


@pytest.mark.parametrize('mutators', [[], [Activations(types=nn.ReLU)]], ids=['branches', 'mutators'])
def test_a_constructor_that_reads_a_small_tensor_gets_no_weights(mutators):
    devices = []

    @model_wrapper
    class StochasticDepth(nn.Module):
        def __init__(self):
            super().__init__()
            depth = nn.ModelParameterChoice([1, 2, 3], label='depth')
            self.layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(depth)), nn.ReLU())
            devices.append(self.layers[0].weight.device.type)
            self.rates = [rate.item() for rate in torch.linspace(0, 0.2, depth)]

    model = StochasticDepth()
    devices.clear()
    samples = list(grid(SearchSpace(model, applied_mutators=mutators)))
    assert {sample['depth'] for sample in samples} == {1, 2, 3}
    assert set(devices) == {'meta'}


def test_a_constructor_that_reads_a_weight_reveals_its_choices():
    def make():
        layer = nn.Linear(2, nn.ModelParameterChoice([2, 3], label='out'))
        layer.scale = layer.weight.abs().max().item()
        return nn.Sequential(layer, nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='act'))

    assert samples_of(space_of(make)) == [{'out': out, 'act': act} for out in (2, 3) for act in (0, 1)]


def test_a_choice_that_torch_gets_in_a_branch_is_named():
    def make():
        if nn.ModelParameterChoice([False, True], label='scaled'):
            torch.ones(nn.ValueChoice([2, 4], label='width'))
        return nn.ReLU()

    with pytest.raises(RuntimeError, match="'width' has no value yet"):
        samples_of(space_of(make))
