"""Ways to write a space that are rare and legitimate."""

import argparse
import dataclasses
from collections import OrderedDict

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, SampleError, basic_unit, model_wrapper
from retiarii_py.mutators import SearchSpace
from tests.space.spaces import Net, build, samples_of, space_of


def test_a_space_that_is_the_argument_of_a_unit_does_not_shift_labels():
    @model_wrapper
    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = nn.LayerChoice([nn.Linear(width, width), nn.Tanh()])

    @basic_unit
    class Residual(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

    cls = space_of(
        lambda: nn.Sequential(Residual(Block(nn.ValueChoice([2, 4]))), nn.LayerChoice([nn.ELU(), nn.GELU()]))
    )
    samples = samples_of(cls)
    assert samples[0] == {'model_1': 2, 'model_2_1': 0, 'model_3': 0}
    assert len({repr(build(cls, sample)) for sample in samples}) == len(samples) == 6


def test_a_tensor_of_candidates_gives_plain_numbers():
    cls = space_of(lambda: nn.Linear(nn.ModelParameterChoice([1, 2]), nn.ValueChoice(torch.arange(2, 4), label='out')))
    assert [sample['out'] for sample in samples_of(cls)] == [2, 3, 2, 3]
    assert type(build(cls, {'model_1': 2, 'out': 3}).body.out_features) is int


def test_a_size_that_is_negative_matters_only_where_it_is_chosen():
    def make():
        width = nn.ValueChoice([2, 8], label='width')
        return nn.LayerChoice([nn.Identity(), nn.Linear(width, width - 4)], label='op')

    cls = space_of(make)
    assert samples_of(cls) == [{'op': 0}, {'op': 1, 'width': 2}, {'op': 1, 'width': 8}]
    assert type(build(cls, {'op': 0}).body) is torch.nn.Identity
    with pytest.raises(RuntimeError, match='negative dimension'):
        build(cls, {'op': 1, 'width': 2})


def test_a_choice_made_outside_is_filled_in_inside_a_container():
    size = nn.ValueChoice([1, 2], label='size')
    model = build(space_of(lambda: torch.nn.AdaptiveAvgPool2d((size, size * 2))), {'size': 2})
    assert model(torch.ones(1, 8, 8)).shape == (1, 2, 4)


@dataclasses.dataclass
class Settings:
    width: int


@pytest.mark.parametrize('kind', [Settings, argparse.Namespace, OrderedDict])
def test_a_constructor_may_edit_its_settings(kind):
    @model_wrapper
    class Doubling(nn.Module):
        def __init__(self, settings):
            super().__init__()
            fields = settings if isinstance(settings, dict) else vars(settings)
            fields['width'] *= 2
            self.layer = nn.Linear(fields['width'], nn.ValueChoice([1, 2], label='out'))

    space = SearchSpace(Doubling(kind(width=2)))
    assert [space.build({'out': 1}).layer.in_features for _ in range(2)] == [4, 4]


def test_a_torch_layer_that_checks_a_choice_gets_the_advice():
    cls = space_of(lambda: torch.nn.Conv2d(1, 1, 3, padding_mode=nn.ValueChoice(['zeros', 'reflect'], label='mode')))
    with pytest.raises(RuntimeError, match=r"(?s)'mode'.*test_unusual_spaces\.py.*retiarii_py\.nn"):
        cls()


def test_an_evaluator_may_hold_a_whole_space_and_an_argument_called_cls():
    rate = nn.ValueChoice([0.1, 0.2], label='rate')
    evaluator = FunctionalEvaluator(print, supernet=Net(), earlier=SearchSpace(Net()), cls=int, rate=rate)
    assert samples_of(space_of(nn.ReLU), evaluator) == [{'rate': 0.1}, {'rate': 0.2}]


def test_an_evaluator_may_reach_a_part_of_the_space():
    model = Net()
    evaluator = FunctionalEvaluator(lambda model_cls, body=model.body: len(body))
    assert SearchSpace(model, evaluator).decisions.keys() == SearchSpace(model).decisions.keys()


def test_the_description_of_a_space_has_a_default_that_is_not_the_first():
    cls = space_of(lambda: nn.Linear(nn.ModelParameterChoice([1, 2]), nn.ModelParameterChoice([1, 2], default=2)))
    assert [each.get('default') for each in SearchSpace(cls()).describe().values()] == [None, 1]


def test_a_branch_that_takes_real_weights_reveals_its_choices():
    pretrained = torch.ones(2, 2)

    def make():
        layer = nn.Linear(2, 2, bias=nn.ModelParameterChoice([True, False], label='bias'))
        layer.weight.data = pretrained
        return nn.Sequential(layer, nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='act'))

    assert samples_of(space_of(make)) == [{'bias': bias, 'act': act} for bias in (True, False) for act in (0, 1)]


def test_a_branch_that_can_only_be_built_fixed_takes_no_silent_first_candidate():
    def make():
        if nn.ModelParameterChoice([False, True], label='wide'):
            width = nn.ValueChoice([8, 16], label='width')
            if not isinstance(width, int):
                raise ValueError('an integer, please')
        return nn.ReLU()

    with pytest.raises(SampleError, match=r"'width'.*an integer, please"):
        build(space_of(make), {'wide': True})
    build(space_of(make), {'wide': True, 'width': 16})
