import itertools
import pickle
import random
import sys
from types import ModuleType

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    InvalidMutation,
    ModuleMutator,
    RetiariiExperiment,
    Sampler,
    basic_unit,
    current_trial,
    debug_mutated_model,
    fixed_arch,
    model_wrapper,
    original_state_dict_hooks,
    serialize,
    strategy,
)
from retiarii_py.compat import experiment as old
from retiarii_py.errors import SpaceError
from retiarii_py.mutators import SearchSpace, extract_mutation_from_pt_module
from retiarii_py.strategy.base import grid


@model_wrapper
class One(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.part = make()

    def forward(self, x):
        return self.part(x)


def fixed(make, sample):
    with fixed_arch(sample):
        return One(make)


def cell(nodes=5, edges=7):
    operations = {'linear': lambda width: nn.Linear(width, width), 'tanh': lambda width: nn.Tanh()}
    return nn.NasBench101Cell(operations, 4, 7, nn.Linear, nodes, edges, label='c')


def graph(*inputs, **operations):
    wiring = {f'c/input{node}': sources for node, sources in enumerate(inputs, start=1)}
    return {'c/num_nodes': len(inputs) + 1, **wiring, **{f'c/{name}': op for name, op in operations.items()}}


def test_101_cell_computes_the_graph_written_out():
    model = fixed(cell, graph(0, [0, 1], [], [0, 1, 2], op1='linear', op2='tanh')).part
    x = torch.randn(2, 4)
    first = model.ops[1](model.projections[1](x))
    second = torch.tanh(first[:, :3] + model.projections[2](x))
    assert model.hidden_features == [4, 4, 3, 7]
    torch.testing.assert_close(model(x), torch.cat([first, second], 1) + model.projections[3](x))


@pytest.mark.parametrize(
    ('sample', 'message'),
    [(graph(0, []), 'No path'), (graph([], 1), 'No path'), (graph(0, [0, 1], [0, 1, 2], [0, 1, 2]), '9 edges')],
)
def test_101_cell_refuses_an_invalid_graph(sample, message):
    with pytest.raises(InvalidMutation, match=message):
        fixed(cell, sample)


def test_101_mutators_refuse_exactly_the_graphs_that_cannot_be_built():
    class Drawn(Sampler):
        def choice(self, candidates, *context):
            return rng.choice(candidates)

    rng, outcomes = random.Random(0), set()
    for _ in range(60):
        model, mutators = extract_mutation_from_pt_module(One(cell))
        try:
            for mutator in mutators:
                model = mutator.bind_sampler(Drawn()).apply(model)
        except InvalidMutation:
            outcomes.add('invalid')
            with pytest.raises(InvalidMutation):
                model.build()
        else:
            outcomes.add('valid')
            assert model.build()(torch.ones(2, 4)).shape == (2, 7)
    assert outcomes == {'valid', 'invalid'}


def test_101_sample_holds_only_the_operations_that_run():
    samples = list(grid(SearchSpace(One(lambda: cell(nodes=3)))))
    assert len(samples) == 2 + 2 * 4 + 2  # two graphs of three nodes use the inner one
    assert {len(sample) for sample in samples if sample['c/num_nodes'] == 2} == {2}


def test_search_rejects_invalid_101_graphs(make_config):
    evaluator = FunctionalEvaluator(lambda model_cls: model_cls()(torch.ones(1, 4)).sum().item())
    exp = RetiariiExperiment(One(cell), evaluator, strategy=strategy.Random(seed=0))
    exp.run(make_config(max_trial_number=8))
    assert [trial.status for trial in exp.trials].count('succeeded') == 8
    assert {trial.status for trial in exp.trials} == {'succeeded', 'rejected'}


def test_auto_activation_has_swish_and_exports():
    sample = {'model_1__unary_0': '6', 'model_1__unary_1': '0', 'model_1__binary_0': '6'}
    model = pickle.loads(pickle.dumps(fixed(nn.AutoActivation, sample)))
    x = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(model(x), torch.nn.functional.silu(x))
    assert list(model.state_dict()) == ['part.first_unary.beta']
    torch.testing.assert_close(torch.jit.script(model.part)(x), model(x))


def test_every_activation_keeps_the_shape_and_has_a_gradient():
    for unary, binary in zip(range(22), itertools.cycle(range(10))):
        sample = {'model_1__unary_0': unary, 'model_1__unary_1': 14, 'model_1__binary_0': binary}
        x = torch.linspace(0.1, 1, 6).view(2, 3).requires_grad_()
        fixed(nn.AutoActivation, sample)(x).backward(torch.ones(2, 3))
        assert x.grad.isfinite().all()


def test_a_mutator_fills_a_placeholder():
    class Fill(ModuleMutator):
        def mutate_module(self, name, module):
            return nn.Linear(module.related_info['width'], self.choice([2, 5]))

    model = nn.Sequential(nn.Placeholder('slot', width=3))
    space = SearchSpace(model, applied_mutators=[Fill(types=nn.Placeholder)])
    assert model(torch.ones(3)).tolist() == [1, 1, 1]
    assert [space.build(sample)(torch.ones(3)).numel() for sample in grid(space)] == [2, 5]


@basic_unit
class Padded(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers = nn.ModuleList(nn.Identity() for _ in range(size))


def test_basic_unit_sees_plain_values():
    space = SearchSpace(One(lambda: Padded(nn.ValueChoice([1, 3]) + 1)))
    assert [len(space.build(sample).part.layers) for sample in grid(space)] == [2, 4]
    with pytest.raises(TypeError, match='torch.nn.Module'):
        basic_unit(dict)


def test_serialize_remembers_arguments():
    assert serialize(torch.nn.Linear, 2, out_features=3).trace_kwargs == {'in_features': 2, 'out_features': 3}


def nested():
    def block(index):
        inner = nn.LayerChoice({'a': nn.Linear(3, 3), 'b': nn.BatchNorm1d(3)}, label=f'inner{index}')
        return nn.LayerChoice([nn.Linear(3, 3), nn.Sequential(inner)], label=f'outer{index}')

    return nn.LayerChoice([nn.Linear(3, 3), nn.Repeat(block, (1, 3), label='depth')], label='top')


def test_a_fixed_model_inherits_the_weights_of_the_space():
    space, x = One(nested).eval(), torch.randn(2, 3)
    blocks = space.part[1].blocks
    blocks[0][1][0]['b'].running_mean += 1
    model = fixed(nested, {'top': 1, 'depth': 2, 'outer0': 1, 'inner0': 'b', 'outer1': 0}).eval()
    plain_keys = list(model.state_dict())
    with original_state_dict_hooks(model):
        model.load_state_dict(space.state_dict())
        saved = model.state_dict()
        with pytest.raises(RuntimeError, match='stray'):
            model.load_state_dict({**saved, 'stray': x})
        with pytest.raises(RuntimeError, match='Missing'):
            model.load_state_dict({})
    torch.testing.assert_close(model(x), blocks[1][0](blocks[0][1][0]['b'](x)))
    assert len(saved) == len(plain_keys) and saved.keys() < space.state_dict().keys()
    assert list(model.state_dict()) == plain_keys


def test_debug_mutated_model_runs_the_first_candidate_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = []

    def train(model_cls, rate):
        seen.append((current_trial().sample['top'], type(model_cls().part)))
        return 1 / rate

    assert debug_mutated_model(One(nested), FunctionalEvaluator(train, rate=nn.ValueChoice([4, 8])), []) == 0.25
    assert seen == [(0, torch.nn.Linear)] and not list(tmp_path.iterdir())
    with pytest.raises(ZeroDivisionError):
        debug_mutated_model(One(nested), FunctionalEvaluator(train, rate=0))


def test_other_programs_may_use_nnis_old_names_as_they_like(monkeypatch):
    monkeypatch.delitem(sys.modules, 'nni.retiarii', raising=False)
    choice = nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='act')
    choice.register_buffer('key', torch.ones(1))
    choice.choices = torch.nn.Parameter(torch.ones(2))
    assert (len(choice.key), len(choice.choices)) == (1, 2)


def test_choices_answer_to_the_names_that_copies_of_nnis_trainers_use(monkeypatch):
    monkeypatch.setitem(sys.modules, 'nni.retiarii', ModuleType('nni.retiarii'))
    layers = [nn.ReLU(), nn.Tanh()]
    choice = nn.LayerChoice(layers, label='act')
    assert (choice.key, choice.choices, nn.InputChoice(2, label='skip').key) == ('act', layers, 'skip')
    assert nn.LayerChoice({'key': layers[0], 'value': layers[1]}).get_submodule('key') is layers[0]


def test_a_space_for_the_code_generator_gets_its_arguments_again(make_config):
    class Inner(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.factor = nn.ValueChoice([rows, 10 * rows])

        def forward(self):
            return self.factor()

    class Unwrapped(nn.Module):
        def __init__(self, rows, *extra, scale=1, **options):
            super().__init__()
            self.inner = Inner(2 * rows)
            self.offset = sum(extra) + scale + options['shift']

        def forward(self):
            return self.inner() + self.offset

    evaluator = FunctionalEvaluator(lambda model_cls: model_cls()())
    space = Unwrapped(1, 100, scale=200, shift=400)
    assert old.debug_mutated_model(space, trainer=evaluator) == 702
    experiment = old.RetiariiExperiment(space, evaluator, [], strategy.GridSearch())
    experiment.run(make_config('inline'))
    assert [trial.metric for trial in experiment.trials] == [702, 720]


def test_such_a_space_is_refused_if_its_arguments_are_lost():
    class Reassigning(nn.Module):
        def __init__(self, rate):
            super().__init__()
            rate /= 2
            self.rate = nn.ValueChoice([0, rate])

    class Consuming(nn.Module):
        def __init__(self, widths):
            super().__init__()
            self.layer = nn.Linear(widths.pop(), nn.ValueChoice([1, 2]))

    class Popping(nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.pooling = options.pop('pooling', 'mean')
            self.rate = nn.ValueChoice([0, 1])

    class Editing(nn.Module):
        def __init__(self, settings):
            super().__init__()
            settings['scale'] *= 2
            self.scale = settings['scale']
            self.rate = nn.ValueChoice([0, 1])

    for space in Reassigning(0.5), Consuming([3, 4]), Popping(pooling='max'), Editing({'scale': 1}):
        with pytest.raises(SpaceError, match='Write @model_wrapper above'):
            old.RetiariiExperiment(space, FunctionalEvaluator(id))


def test_a_module_may_make_a_choice_before_it_has_a_hash():
    class Named(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.rate = nn.ValueChoice([0, 1], label='rate')
            self.name = name

        def __hash__(self):
            return hash(self.name)

    experiment = old.RetiariiExperiment(Named('small').eval(), FunctionalEvaluator(id))
    assert experiment.space.build({'rate': 1}).name == 'small'
