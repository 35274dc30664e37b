import math
import operator
import pickle
import random

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py.nn import ValueChoice
from tests.space.spaces import build, samples_of, space_of

BINARY = 'add sub mul truediv floordiv mod and_ or_ xor lshift lt le gt ge eq ne'.split()  # noqa: SIM905


@pytest.mark.parametrize('name', BINARY)
def test_operators_are_lazy_on_either_side(name):
    function, rng = getattr(operator, name), random.Random(name)
    left, right = rng.sample(range(1, 9), 3), rng.sample(range(1, 9), 2)
    assert list(function(ValueChoice(left), ValueChoice(right)).all_options()) == [
        function(a, b) for a in left for b in right
    ]
    assert list(function(5, ValueChoice(right)).all_options()) == [function(5, b) for b in right]


def test_functions_and_indexing():
    a = ValueChoice([-1.5, 2.25], label='a')
    expected = {
        abs(a): [1.5, 2.25],
        round(a, 1): [-1.5, 2.2],
        math.ceil(a): [-1, 3],
        ValueChoice.to_int(a): [-1, 2],
        ValueChoice.max(a, 0): [0, 2.25],
        ValueChoice.min([a, 0]): [-1.5, 0],
        ValueChoice.condition(a > 0, 'up', 'down'): ['down', 'up'],
        ValueChoice([(1, 2), (3, 4)])[1]: [2, 4],
    }
    assert [list(expression.all_options()) for expression in expected] == list(expected.values())


def test_one_label_takes_one_value_in_a_formula():
    a = ValueChoice([1, 2], label='a')
    assert list((a * a).all_options()) == [1, 4]
    assert list(pickle.loads(pickle.dumps(a + a)).all_options()) == [2, 4]


def test_repr_reads_like_the_formula_and_evaluate_checks_its_values():
    formula = (ValueChoice([1, 2], label='a') + 1) * ValueChoice([3], label='b')
    assert repr(formula) == "(ValueChoice([1, 2], label='a') + 1) * ValueChoice([3], label='b')"
    assert [choice.label for choice in formula.inner_choices()] == ['a', 'b']
    assert formula.evaluate([2, 3]) == 9
    with pytest.raises(ValueError, match="5 is not a candidate of 'a'"):
        formula.evaluate([5, 3])


def test_a_wrong_operand_fails_where_it_is_written():
    with pytest.raises(TypeError):
        ValueChoice([1, 2]) + 'text'


@pytest.mark.parametrize(
    'use',
    [
        lambda a: bool(a),
        lambda a: int(a),
        lambda a: min(a, 3),
        lambda a: range(a),
        lambda a: {2: 'two', 4: 'four'}[a],
        lambda a: a.bit_length(),
        lambda a: torch.nn.Linear(a, 2),
        lambda a: torch.nn.Conv2d(3, a, 1),
        lambda a: torch.nn.BatchNorm2d(a),
        lambda a: torch.nn.LayerNorm(a),
        lambda a: torch.nn.Embedding(5, a),
        lambda a: torch.nn.LSTM(5, a),
        lambda a: torch.nn.Dropout(a / 10),
        lambda a: torch.zeros(a),
        lambda a: torch.randn(1, a),
    ],
)
def test_where_a_plain_value_is_needed_the_error_says_what_to_write(use):
    with pytest.raises(RuntimeError, match=r"(?s)'size'.*test_expressions\.py.*ModelParameterChoice"):
        space_of(lambda: use(ValueChoice([2, 4], label='size')))()


def test_a_plain_torch_layer_that_only_keeps_the_value_is_searched():
    Space = space_of(lambda: torch.nn.LeakyReLU(ValueChoice([0.1, 0.5], label='slope')))
    assert [build(Space, sample)(torch.tensor(-10.0)).item() for sample in samples_of(Space)] == [-1, -5]


def test_nested_arguments_become_plain_numbers():
    def make():
        size = ValueChoice([1, 3], label='size')
        return nn.Conv2d(1, 1, (size, 1), padding=[size // 2, 0])

    layer = build(space_of(make), {'size': 3}).body
    assert (layer.kernel_size, layer.padding) == ((3, 1), (1, 0))
