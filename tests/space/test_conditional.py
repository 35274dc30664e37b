"""A candidate is the labels that it uses, and no others."""

import random

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import SampleError, SpaceError, model_wrapper
from retiarii_py.mutators import SearchSpace
from tests.space.spaces import Net, build, samples_of, shapes, space_of


def test_each_network_is_in_the_grid_once():
    samples = samples_of(Net)
    assert len(samples) == len({repr(build(Net, sample)) for sample in samples}) == 3 * (2 + 4 + 8)
    assert all(set(each) == {'width', 'depth', *(f'op{i}' for i in range(each['depth']))} for each in samples)


def test_a_choice_inside_an_unchosen_layer_is_not_used_but_keeps_its_number():
    def make():
        first = nn.LayerChoice([nn.Identity(), nn.Dropout(nn.ValueChoice([0.1, 0.2]))])
        return nn.Sequential(first, nn.Linear(2, nn.ValueChoice([3, 4])))

    Space = space_of(make)
    assert samples_of(Space) == [
        *({'model_2': 0, 'model_3': size} for size in (3, 4)),
        *({'model_2': 1, 'model_1': p, 'model_3': size} for p in (0.1, 0.2) for size in (3, 4)),
    ]
    assert build(Space, {'model_2': 0, 'model_3': 4}).body[1].out_features == 4


def test_a_short_repeat_does_not_shift_later_labels():
    def make():
        blocks = nn.Repeat(lambda i: nn.Dropout(nn.ValueChoice([0.1, 0.2])), (0, 2))
        return nn.Sequential(blocks, nn.Linear(2, nn.ValueChoice([3, 4])))

    Space = space_of(make)
    samples = samples_of(Space)
    assert len(samples) == (1 + 2 + 4) * 2
    for sample in samples:
        blocks, head = build(Space, sample).body
        assert [block.p for block in blocks] == [sample[f'model_{2 + i}'] for i in range(sample['model_1'])]
        assert head.out_features == sample['model_4']


def test_a_label_is_used_if_any_of_its_places_is():
    def make():
        p = nn.ValueChoice([0.1, 0.2], label='p')
        return nn.Sequential(*(nn.LayerChoice([nn.Identity(), nn.Dropout(p)], label=name) for name in 'ab'))

    samples = samples_of(space_of(make))
    assert len(samples) == 1 + 3 * 2
    assert all(('p' in sample) == bool(sample['a'] or sample['b']) for sample in samples)


@model_wrapper
class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        if nn.ModelParameterChoice(['linear', 'dropout'], label='kind') == 'linear':
            self.body = nn.Linear(2, nn.ValueChoice([3, 4, 5]))
        else:
            count = nn.ModelParameterChoice([1, 2], label='count')
            self.body = nn.Sequential(*(nn.Dropout(nn.ValueChoice([0.1, 0.2])) for _ in range(count)))


def test_branches_in_the_constructor_reveal_their_own_choices():
    samples = samples_of(Branches)
    assert len(samples) == len({repr(build(Branches, sample)) for sample in samples}) == 3 + 2 + 4
    assert {'kind': 'linear', 'model_1': 5} in samples
    assert {'kind': 'dropout', 'count': 2, 'model_1': 0.2, 'model_2': 0.1} in samples


def test_a_conflict_is_found_when_its_branch_is_reached():
    def make():
        layers = [nn.Linear(2, nn.ValueChoice([1, 2], label='size'))]
        if nn.ModelParameterChoice([False, True], label='more'):
            layers.append(nn.Linear(2, nn.ValueChoice([1, 3], label='size')))
        return nn.Sequential(*layers)

    with pytest.raises(SpaceError, match="'size' has two sets of candidates"):
        samples_of(space_of(make))


def test_a_choice_that_no_attribute_holds_is_searched():
    @model_wrapper
    class Space(nn.Module):
        def __init__(self):
            super().__init__()
            scale = nn.ValueChoice([2, 3], label='scale')
            self.function = lambda x: x * scale

    assert [build(Space, sample).function(1) for sample in samples_of(Space)] == [2, 3]


def test_only_an_active_label_may_not_be_missing():
    assert len(build(Net, {'width': 4, 'depth': 1, 'op0': 'skip', 'surplus': 1}).body) == 1
    with pytest.raises(SampleError, match=r"'op1'.*'conv', 'skip'"):
        build(Net, {'width': 4, 'depth': 2, 'op0': 'skip'})


def test_values_that_clash_in_an_unchosen_layer_do_no_harm():
    def make():
        groups = nn.ValueChoice([1, 3], label='groups')
        return nn.Sequential(nn.Dropout(groups / 10), nn.LayerChoice([nn.ReLU(), nn.Conv2d(4, 4, 1, groups=groups)]))

    Space = space_of(make)
    assert isinstance(build(Space, {'groups': 3, 'model_1': 0}).body[1], torch.nn.ReLU)
    with pytest.raises(ValueError, match='divisible by groups'):
        build(Space, {'groups': 3, 'model_1': 1})


def _random_part(rng, depth, size):
    """A function that makes a nest of choices, and how many different networks it has."""
    kind = rng.choice(['value', 'layer', 'repeat', 'sequence']) if depth else 'value'
    if kind == 'value':
        sizes = [next(size), next(size)]
        return lambda: nn.Linear(1, nn.ValueChoice(sizes)), 2
    (first, m), (second, n) = _random_part(rng, depth - 1, size), _random_part(rng, depth - 1, size)
    if kind == 'layer':
        return lambda: nn.LayerChoice([first(), second()]), m + n
    if kind == 'repeat':
        return lambda: nn.Repeat(lambda i: (first, second)[i](), (0, 2)), 1 + m + m * n
    return lambda: nn.Sequential(first(), second()), m * n


@pytest.mark.parametrize('seed', range(12))
def test_random_nests_have_as_many_candidates_as_networks(seed):
    make, count = _random_part(random.Random(seed), 3 if seed < 4 else 2, iter(range(1, 1000)))
    Space = space_of(make)
    samples, space = samples_of(Space), SearchSpace(Space())
    assert len(samples) == count
    for sample in random.Random(seed).sample(samples, min(count, 10)):
        sizes = [shape[0] for name, shape in shapes(space.build(sample)).items() if name.endswith('bias')]
        chosen = [value for label, value in sample.items() if space.decisions[label].candidates[0] != 0]
        assert sorted(sizes) == sorted(chosen)
