import numpy as np
import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import NoContextError, SpaceError
from tests.space.spaces import build, samples_of, space_of


def test_an_unfixed_layer_choice_is_a_container_that_runs_its_first():
    choice = nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='act')
    assert (len(choice), choice.names, choice.label) == (2, ['0', '1'], 'act')
    assert [type(each) for each in choice] == [type(choice[0]), type(choice['1'])] == [nn.ReLU, nn.Tanh]
    assert choice(torch.tensor(-1.0)) == 0


@pytest.mark.parametrize(
    ('reduction', 'chosen', 'expected'),
    [('sum', [0, 2], [5.0]), ('mean', [0, 2], [2.5]), ('concat', [2, 0], [4.0, 1.0]), ('sum', [1, 1], [4.0])],
)
def test_input_reductions(reduction, chosen, expected):
    model = build(space_of(lambda: nn.InputChoice(3, 2, reduction, label='in')), {'in': chosen})
    assert model([torch.tensor([[value]]) for value in (1.0, 2.0, 4.0)]).tolist() == [expected]


def test_any_subset_of_inputs_includes_none_and_a_bare_index():
    Space = space_of(lambda: nn.InputChoice(2, None, label='in'))
    assert sorted(sample['in'] for sample in samples_of(Space)) == [[], [0], [0, 1], [1]]
    assert build(Space, {'in': []})([1, 2]) is None
    assert build(Space, {'in': 1})([1, 2]) == 2


def test_a_repeated_module_shares_its_labels_but_not_its_weights():
    Space = space_of(lambda: nn.Repeat(nn.LayerChoice([nn.Linear(2, 2), nn.ReLU()], label='op'), (0, 2), label='n'))
    assert len(samples_of(Space)) == 1 + 2 + 2
    first, second = build(Space, {'n': 2, 'op': 0}).body
    assert first.weight is not second.weight
    assert build(Space, {'n': 0})(3) == 3


def test_depth_and_width_chosen_together():
    def make():
        scale = nn.ValueChoice(np.array([1, 2]), label='scale')
        return nn.Repeat(lambda i: nn.Linear(4 * scale, 4 * scale), scale * 2 - 1)

    Space = space_of(make)
    assert [[layer.in_features for layer in build(Space, each).body] for each in samples_of(Space)] == [[4], [8, 8, 8]]


def test_a_cell_equals_the_network_written_out():
    operations = {'linear': nn.Linear(3, 3), 'tanh': nn.Tanh()}
    Space = space_of(lambda: nn.Cell(operations, 2, 1, 2, merge_op='loose_end', label='c'))
    assert len(samples_of(Space)) == (2 * 2) * (3 * 2)
    x, y = torch.randn(2, 4, 3)
    cell = build(Space, {'c/input_2_0': 1, 'c/op_2_0': 'tanh', 'c/input_3_0': 2, 'c/op_3_0': 'linear'}).body
    assert cell.output_node_indices == [3]
    assert torch.equal(cell(x, y), cell.ops[1][0](y.tanh()))
    assert torch.equal(torch.jit.script(cell)([x, y]), cell([x, y]))


def test_a_cell_factory_hears_the_chosen_input():
    Space = space_of(lambda: nn.Cell([lambda node, op, source: nn.Linear(1, 1 + (source or 0))], 1, 1, 2, label='c'))
    assert build(Space, {'c/input_2_0': 1, 'c/op_2_0': 0}).body.ops[0][0].out_features == 2


def test_a_nas_bench_201_cell_sums_its_edges():
    operations = {'skip': lambda i, o: nn.Identity(), 'tanh': lambda i, o: nn.Tanh()}
    Space = space_of(lambda: nn.NasBench201Cell(operations, 3, 3, num_tensors=3, label='c'))
    model, x = build(Space, {'c/0_1': 'tanh', 'c/0_2': 'skip', 'c/1_2': 'tanh'}), torch.randn(2, 3)
    assert len(samples_of(Space)) == 8
    assert torch.equal(model(x), x + x.tanh().tanh())
    assert torch.equal(torch.jit.script(model.body)(x), model(x))


def test_a_model_parameter_choice_is_a_plain_value_inside_a_space_only():
    Space = space_of(lambda: nn.Linear(1, nn.ModelParameterChoice([1, 2, 3], default=nn.ModelParameterChoice.LAST)))
    assert Space().body.out_features == 3
    with pytest.raises(NoContextError, match='model_wrapper'):
        nn.ModelParameterChoice([1, 2])


def test_candidates_that_json_cannot_hold():
    Space = space_of(lambda: nn.Linear(1, 1, dtype=nn.ValueChoice([torch.float32, torch.float64], label='dtype')))
    assert samples_of(Space)[1] == {'dtype': {'index': 1, 'repr': 'torch.float64'}}
    for value in (samples_of(Space)[1]['dtype'], torch.float64):
        assert build(Space, {'dtype': value}).body.weight.dtype == torch.float64


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (lambda: nn.LayerChoice([], label='a'), "'a' has no candidates"),
        (lambda: nn.ValueChoice(range(0), label='a'), "'a' has no candidates"),
        (lambda: nn.InputChoice(2, 3, label='a'), "n_chosen of 'a' is 3"),
        (lambda: nn.InputChoice(2, reduction='max'), "not 'max'"),
        (lambda: nn.ValueChoice([1, 2], prior=[0.5, 0.6], label='a'), "prior of 'a'"),
        (lambda: nn.Repeat(nn.ReLU(), (3, 1)), r'0 <= min <= max'),
        (lambda: nn.Repeat([nn.ReLU()], 2), 'only 1 blocks'),
        (lambda: [nn.ValueChoice(each, label='a') for each in ([1, 2], [1, 3])], "'a' has two sets of candidates"),
    ],
)
def test_a_bad_choice_names_the_cause_and_the_line(make, message):
    with pytest.raises(SpaceError, match=message) as caught:
        space_of(make)()
    assert __file__ in str(caught.value)
