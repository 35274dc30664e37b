"""Spaces that would take for ever, or all the stack or memory, if anything went through their combinations."""

import itertools
import operator
import pickle
import random

import pytest

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, SpaceError
from retiarii_py.mutators import SearchSpace
from retiarii_py.space.blueprint import essential_conditions
from tests.space.spaces import Net, space_of


def last(decision):
    return decision.size - 1


def make_divisible(value):
    rounded = nn.ValueChoice.max(8, nn.ValueChoice.to_int(value + 4) // 8 * 8)
    return nn.ValueChoice.condition(rounded < 0.9 * value, rounded + 8, rounded)


def test_a_long_chain_of_conditional_widths():
    def make():
        widths = [64]
        for index in range(200):
            widths.append(make_divisible(widths[-1] * nn.ValueChoice([1.0, 0.8], label=f'ratio{index}')))
        tail = nn.Repeat(lambda index: nn.Dropout(nn.ValueChoice([0.1, 0.2], label=f'p{index}')), widths[-1] // 32)
        return nn.Sequential(*map(nn.Linear, widths, widths[1:]), tail)

    space = SearchSpace(space_of(make)())
    assert len(str(space.describe())) < 200_000
    sample = space.walk(lambda decision: int(decision.label == 'ratio100'))
    assert len(sample) == 200 + 1
    assert [layer.out_features for layer in space.build(sample).body[99:101]] == [64, 48]


def test_a_sum_of_a_thousand_choices():
    total = sum(nn.ValueChoice([0, 1]) for _ in range(1000))
    assert total.evaluate([1] * 1000) == pickle.loads(pickle.dumps(total)).dry_run() + 1000 == 1000
    assert repr(total).endswith(')')
    space = SearchSpace(Net(), FunctionalEvaluator(print, total=total))
    assert space.evaluator_for(space.walk(last)).arguments == {'total': 1000}


def test_a_depth_that_is_a_sum_of_choices():
    repeat = nn.Repeat(nn.ReLU(), sum(nn.ValueChoice([1, 2, 3]) for _ in range(40)))
    assert (repeat.min_depth, repeat.max_depth) == (40, 120)


@pytest.mark.parametrize('seed', range(30))
def test_the_possible_values_are_those_of_all_combinations(seed):
    rng = random.Random(seed)
    parts = [nn.ValueChoice([-1, 2, 3], label=label) for label in 'abca']
    for _ in range(6):
        first, second, third = rng.choices(parts, k=3)
        function = rng.choice([operator.add, operator.mul, operator.sub, nn.ValueChoice.max, None])
        parts.append(function(first, second) if function else nn.ValueChoice.condition(first > 2, second, third))
    assert set(parts[-1]._possible_values()) == set(parts[-1].all_options())


def test_a_depth_with_too_many_combinations_is_refused():
    choices = [nn.ValueChoice(range(50)) for _ in range(10)]
    with pytest.raises(SpaceError, match='100,000 combinations'):
        nn.Repeat(nn.ReLU(), sum(choices) - sum(choices))


@pytest.mark.parametrize('choice', [nn.ValueChoice, nn.ModelParameterChoice])
def test_a_huge_range_is_not_listed(choice):
    space = SearchSpace(space_of(lambda: choice(range(0, 10**12, 2), label='seed'))())
    assert space.build(space.walk(last)).body == 10**12 - 2
    assert space.describe()['seed']['range']['step'] == 2


def test_endless_candidates_are_refused():
    with pytest.raises(SpaceError, match="'seed' has over 1,000,000"):
        nn.ValueChoice(itertools.count(), label='seed')


def test_conditions_that_only_narrow_another_are_not_essential():
    assert essential_conditions([['a', 'b'], ['a'], ['c', 'a'], ['a']]) == [['a'], ['c', 'a']]
