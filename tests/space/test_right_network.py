"""A sample builds the network that it names, and a network has one sample."""

import functools
import json
import random
import warnings

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import ModuleMutator, SampleError, Trial, fixed_arch, strategy
from retiarii_py.mutators import SearchSpace
from retiarii_py.space import Decision
from tests.space.spaces import Net, build, samples_of, space_of

OBJECTS = [
    *(torch.nn.ReLU, torch.nn.GELU, torch.nn.Mish, torch.relu, torch.nn.functional.silu, torch.float16, torch.bfloat16),
    *(functools.partial(torch.nn.Dropout, p) for p in (0.1, 0.5)),
    *((torch.nn.ReLU, 1), (torch.nn.ReLU, 2), {'a', 'b'}, {'a', 'c'}, float('inf')),
]


@pytest.mark.parametrize('seed', range(10))
def test_a_saved_object_is_found_in_an_edited_list_or_refused(seed):
    rng = random.Random(seed)
    before = Decision('x', 'value', rng.sample(OBJECTS, 8))
    after = Decision('x', 'value', rng.sample(OBJECTS, 8))
    for index, candidate in enumerate(before.candidates):
        saved = json.loads(json.dumps(before.stored_option(index)))
        if candidate in after.candidates:
            assert after.candidates[after.index(saved)] is candidate
        else:
            with pytest.raises(SampleError, match="not a candidate of 'x'"):
                after.index(saved)


def test_a_saved_class_is_found_after_its_script_became_a_module():
    decision = Decision('x', 'value', [Net, torch.nn.ReLU])
    assert decision.index({'index': 1, 'repr': "<class '__main__.Net'>"}) == 0


def test_an_object_that_prints_otherwise_is_taken_by_position_with_a_warning():
    saved = Decision('x', 'value', [torch.rand(2), torch.rand(2)]).stored_option(1)
    with pytest.warns(UserWarning, match='no candidate prints like that'):
        assert Decision('x', 'value', [torch.rand(2), torch.rand(2)]).index(saved) == 1


def test_equal_values_of_different_types_stay_apart():
    candidates = [[0, 1], (0, 1), (False, True), (0.0, 1.0), [[0, 1]], [(0, 1)], {'a': [0]}, {'a': (0,)}, 1, 1.0, True]
    Space = space_of(lambda: nn.ValueChoice(candidates, label='x'))
    samples = samples_of(Space)
    assert len(set(map(SearchSpace.key, samples))) == len(candidates)
    assert [repr(build(Space, sample).body) for sample in samples] == list(map(repr, candidates))


class Activations(ModuleMutator):
    def mutate_module(self, name, module):
        return self.choice({'keep': module, 'tanh': nn.Tanh()})


def test_a_sample_that_nothing_reads_gets_a_warning():
    with (
        pytest.warns(UserWarning, match=r"\['Activations/1'\].*rewrite") as caught,
        fixed_arch({'Activations/1': 'tanh'}),
    ):
        nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    assert caught[0].filename == __file__


def test_a_forgotten_mutator_gets_a_warning_beside_inline_choices():
    Space = space_of(lambda: nn.Sequential(nn.Linear(2, nn.ValueChoice([2, 3], label='out')), nn.ReLU()))
    sample = {'out': 3, 'Activations/body.1': 'tanh', 'lr': 0.1, 'optimizer/decay': 0}
    with pytest.warns(UserWarning, match=r"labels \['Activations/body.1'\],"), fixed_arch(sample):
        Space()
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        with fixed_arch(sample):
            Activations(types=nn.ReLU).rewrite(Space())


def distinct_samples(cls):
    return list({SearchSpace.key(sample): sample for sample in samples_of(cls)}.values())


def optional_bias():
    linear = nn.Linear(4, 4, bias=nn.ModelParameterChoice([True, False], label='bias'))
    return nn.LayerChoice([linear, nn.Identity()], label='op')


def test_a_parameter_of_an_unchosen_layer_is_no_part_of_the_sample():
    Space = space_of(optional_bias)
    assert distinct_samples(Space) == [{'bias': True, 'op': 0}, {'op': 1}, {'bias': False, 'op': 0}]
    assert isinstance(build(Space, {'op': 1}).body, torch.nn.Identity)
    with pytest.raises(SampleError, match="lacks the label 'bias'"):
        build(Space, {'op': 0})


def test_a_released_sample_with_an_unused_parameter_is_not_trained_again():
    search = strategy.GridSearch()
    search._begin(SearchSpace(space_of(optional_bias)()), seed=0, limits={})
    for number, sample in enumerate([{'bias': True, 'op': 0}, {'bias': True, 'op': 1}]):
        search.space.mutate(sample)
        search._ended(Trial(number, 'succeeded', sample, metric=1))
    assert search.ask() == {'bias': False, 'op': 0}


@pytest.mark.parametrize(
    'use',
    [
        lambda layer, rate: torch.nn.init.normal_(layer.weight, std=rate),
        lambda layer, rate: layer.weight.data.mul_(rate),
        lambda layer, rate: layer.register_buffer('scale', torch.tensor(rate)),
        lambda layer, rate: setattr(layer, 'scale', lambda x: x * rate),
        lambda layer, rate: setattr(layer, 'options', {'rate': rate}),
        lambda layer, rate: layer.register_forward_hook(lambda module, args, out: out * rate),
    ],
)
def test_a_parameter_that_is_also_used_elsewhere_stays(use):
    def make():
        rate = nn.ModelParameterChoice([0.1, 0.2], label='rate')
        stem = nn.Linear(2, 2)
        use(stem, rate)
        return nn.Sequential(stem, nn.LayerChoice([nn.Dropout(rate), nn.Identity()], label='op'))

    assert len(distinct_samples(space_of(make))) == 4


class Either(nn.Sequential):
    def __init__(self, first, second, label):
        super().__init__(first() if nn.ModelParameterChoice([True, False], label=label) else second())


def random_part(rng, depth, numbers, labelled):
    """A function that makes a nest of choices, and how many different networks it has."""
    label = f'x{next(numbers)}' if labelled else None
    kind = rng.choice(['layer', 'layer', 'if', 'class', 'sequence'] if depth else ['value', 'parameter', 'plain'])
    if not depth:
        sizes = [next(numbers), next(numbers)]
        choice = {'value': nn.ValueChoice, 'parameter': nn.ModelParameterChoice}.get(kind)
        return lambda: nn.Linear(1, choice(sizes, label=label) if choice else sizes[0]), 2 if choice else 1
    first, m = random_part(rng, rng.randrange(depth), numbers, labelled)
    second, n = random_part(rng, depth - 1, numbers, labelled)
    return {
        'layer': (lambda: nn.LayerChoice([first(), second()], label=label), m + n),
        'if': (lambda: first() if nn.ModelParameterChoice([True, False], label=label) else second(), m + n),
        'class': (lambda: Either(first, second, label), m + n),
        'sequence': (lambda: nn.Sequential(first(), second()), m * n),
    }[kind]


@pytest.mark.parametrize('labelled', [True, False])
@pytest.mark.parametrize('seed', range(2, 14))
def test_random_nests_with_parameters_have_one_sample_for_each_network(seed, labelled):
    make, count = random_part(random.Random(seed), 3, iter(range(1, 1000)), labelled)
    Space = space_of(make)
    samples = distinct_samples(Space)
    space = SearchSpace(Space())
    assert len({repr(space.build(sample)) for sample in samples}) == len(samples) == count
    assert [space.mutate(sample)[0] for sample in samples] == samples


def test_a_walk_builds_once_however_many_parameters_it_sets():
    builds = []

    def make():
        builds.append(1)
        return nn.Sequential(*(nn.Dropout(nn.ModelParameterChoice([0.1, 0.2])) for _ in range(50)))

    space = SearchSpace(space_of(make)())
    random.seed(0)
    torch.manual_seed(0)
    samples = [space.walk(lambda decision: (random.randrange(2) + int(torch.randint(2, ()))) % 2) for _ in range(3)]
    assert [space.mutate(sample)[0] for sample in samples] == samples
    assert len(builds) == 1 + 3
    random.seed(0)
    torch.manual_seed(0)
    drawn = [(random.randrange(2) + int(torch.randint(2, ()))) % 2 for _ in range(150)]
    assert [value for sample in samples for value in sample.values()] == [(0.1, 0.2)[index] for index in drawn]
    with pytest.raises(SampleError, match="'model_50'"):
        space.check({'model_1': 0.2, 'model_2': 0.2, 'model_3': 0.2, 'model_4': 0.2, 'model_50': 0.3})
