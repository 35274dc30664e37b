"""An exported model, for someone who does not have this package."""

import copy
import pickle

import pytest
import torch

from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExperiment,
    fixed_arch,
    model_wrapper,
    nn,
    save_weights,
    strategy,
    to_plain_torch,
    trace,
)

OPERATIONS = [lambda features, out=None: torch.nn.Linear(features, out or features)]
SAMPLE = {'skip': [0, 1], 'none': [], 'graph/num_nodes': 3, 'graph/input1': [0], 'graph/input2': [0, 1], 'graph/op1': 0}
SAMPLE |= {'act__unary_0': 6, 'act__unary_1': 10, 'act__binary_0': 9, 'dense/0_1': 0, 'dense/0_2': 0, 'dense/1_2': 0}
SAMPLE |= {'cell/op_2_0': 0, 'cell/input_2_0': 1, 'cell/op_3_0': 1, 'cell/input_3_0': 0}


@model_wrapper
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wired = nn.NasBench101Cell(OPERATIONS, 4, 4, torch.nn.Linear, 3, label='graph')
        self.dense = nn.NasBench201Cell(OPERATIONS, 4, 4, 3, label='dense')
        self.cell = nn.Cell([nn.Linear(4, 4), nn.Tanh()], 2, num_predecessors=2, label='cell')
        self.act = nn.AutoActivation(label='act')
        self.spare = nn.Placeholder('spare')
        self.skip = nn.InputChoice(2, None, 'mean', label='skip')
        self.none = nn.InputChoice(1, None, label='none')

    def forward(self, x):
        assert self.none([x]) is None
        x = self.skip([self.spare(self.act(self.wired(x))), self.dense(x)])
        return self.cell(x, 2 * x) + self.cell([3 * x, x])


@pytest.fixture
def models(make_config):
    """The trial's model, and its export."""
    trained = []

    def train(model_cls):
        trained.append(model_cls())
        save_weights(trained[0])
        return 1

    exp = RetiariiExperiment(Net(), FunctionalEvaluator(train), strategy=strategy.Random())
    exp.enqueue(SAMPLE)
    exp.run(make_config(max_trial_number=1))
    return trained[0], exp.export_top_models(formatter='instance')[0]


def test_an_exported_model_refers_to_no_class_of_ours(models):
    trained, exported = models
    assert b'retiarii' not in pickle.dumps(exported)
    assert list(exported.state_dict()) == list(trained.state_dict()) and exported.skip.chosen == [0, 1]
    x = torch.randn(2, 4)
    for model in exported, copy.deepcopy(exported), pickle.loads(pickle.dumps(exported)), torch.jit.script(exported):
        torch.testing.assert_close(model(x), trained(x))


def scaled(inputs):
    return (each * 2 if each.sum() > 0 else each for each in inputs)  # no graph could follow this


def with_input(output, inputs):
    return [inputs[0], output]


@pytest.mark.parametrize('options', [{}, {'preprocessor': scaled, 'postprocessor': with_input}])
def test_a_plain_cell_takes_its_inputs_either_way(options):
    with fixed_arch({'c/op_1_0': 0, 'c/input_1_0': 0}):
        cell = nn.Cell(lambda: [trace(torch.nn.Linear)(4, 4)], 1, label='c', **options)
    x = torch.rand(2, 4)
    expected = cell(x)
    plain = to_plain_torch(cell)
    assert b'retiarii' not in pickle.dumps(plain)
    for model in plain, pickle.loads(pickle.dumps(plain)):
        for argument in x, [x], (x,):
            torch.testing.assert_close(model(argument), expected)
        with pytest.raises(AssertionError, match='takes 1 inputs'):
            model(x, x)


def test_a_whole_space_cannot_be_made_plain():
    with pytest.raises(TypeError, match='fixed_arch'):
        to_plain_torch(Net())


def test_torch_export_runs_without_this_package(models, scripts):
    trained, exported = models
    program = torch.export.export(exported, (torch.randn(2, 4),), dynamic_shapes=[{0: torch.export.Dim('batch')}])
    torch.export.save(program, scripts.directory / 'best.pt2')
    x = torch.randn(5, 4)
    torch.save((x, trained(x)), scripts.directory / 'expected.pt')
    scripts.run("""
        import sys, torch
        sys.modules['retiarii_py'] = None
        x, expected = torch.load('expected.pt')
        torch.testing.assert_close(torch.export.load('best.pt2').module()(x), expected)
    """)


def test_onnx(models, tmp_path):
    pytest.importorskip('onnxscript')
    from onnx.reference import ReferenceEvaluator

    trained, exported = models
    x = torch.randn(2, 4)
    torch.onnx.export(exported, (x,), tmp_path / 'best.onnx', dynamo=True, external_data=False)
    [output] = ReferenceEvaluator(str(tmp_path / 'best.onnx')).run(None, {'x': x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), trained(x))
