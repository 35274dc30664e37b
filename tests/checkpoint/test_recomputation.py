"""A recomputation sees what its forward pass saw and leaves no trace, or else says so."""

import copy
import functools
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.proxy import TraceError
from torch.testing import assert_close

from retiarii_py.checkpoint import Plan, RecomputationError, apply_plan
from retiarii_py.checkpoint.plan import Segment
from retiarii_py.checkpoint.runtime.program import Program, trace
from retiarii_py.profiler import profile

WIDTH, DEPTH = 8, 4
SHARED = SimpleNamespace()
GENERATOR = np.random.default_rng()
HIDDEN = {'calls': 0}


class Noise:
    def draw(self):
        return GENERATOR.random()


class Layer(nn.Module):
    """Holds state of every kind, of which `body` uses one."""

    of_the_class = random.Random()

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.frozen = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        self.large = nn.Parameter(torch.ones(4096, WIDTH), requires_grad=False)
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.plain, self.listed, self.array = torch.ones(1, WIDTH), [torch.ones(WIDTH)], np.ones(1)
        self.config = SimpleNamespace(scale=1.0, calls=0, generator=torch.Generator().manual_seed(1))
        self.nested = {'legacy': (np.random.RandomState(2),)}
        self.python, self.noise = random.Random(3), Noise()
        self.bound = np.random.default_rng(4).random

    def forward(self, x):
        return self.body(self, self.dropout(self.linear(x)).tanh() * self.gain * self.config.scale)


def counts_in_an_object(layer, x):
    layer.config.calls += 1
    return (x * layer.config.calls).sin()


def updates_an_array(layer, x):
    layer.array += 1
    return (x * float(layer.array[0])).sin()


@torch.no_grad()
def drift(tensor, x):
    tensor.mul_(0.5).add_(x.mean(0))


def updates(select, through_data=False):
    def body(layer, x):
        drift(select(layer).data if through_data else select(layer), x)
        return (x + select(layer).view(-1, WIDTH)[0]).sin()

    return body


def updates_a_child_after_calling_it(layer, x):
    y = x + layer.teacher(x.detach())
    drift(layer.teacher.weight, x)
    return y.sin()


def draws(draw):
    return lambda layer, x: (x + draw(layer)).sin()


BODIES = {
    'nothing': lambda layer, x: x,
    'rrelu': lambda layer, x: F.rrelu(x, training=layer.training),
    'rrelu on a view': lambda layer, x: F.rrelu_(x.view(-1), training=layer.training).view_as(x),
    'torch generator': draws(lambda layer: torch.rand(WIDTH, generator=layer.config.generator)),
    'python generator': draws(lambda layer: layer.python.random()),
    'nested generator': draws(lambda layer: layer.nested['legacy'][0].normal()),
    'bound generator': draws(lambda layer: layer.bound()),
    'class generator': lambda layer, x: (x + layer.of_the_class.random()).sin(),
    'global generator': lambda layer, x: (x + SHARED.generator.random()).sin(),
    'generator of a helper': lambda layer, x: (x + layer.noise.draw()).sin(),
    'object': counts_in_an_object,
    'array': updates_an_array,
    'frozen': updates(lambda layer: layer.frozen),
    'frozen data': updates(lambda layer: layer.frozen, through_data=True),
    'large': updates(lambda layer: layer.large),
    'large data': updates(lambda layer: layer.large, through_data=True),
    'plain': updates(lambda layer: layer.plain),
    'listed': updates(lambda layer: layer.listed[0]),
    'child': updates_a_child_after_calling_it,
}


def once(model, x):
    return model(x)


def twice(model, x):
    return model(x) * model(x + 1)


def other_weights(model, x):
    weights = {name: 1.5 * each for name, each in model.named_parameters() if each.requires_grad}
    return torch.func.functional_call(model, weights, (x,))


def other_settings(model, x):
    outputs = []
    for rate in (0.1, 0.5):
        for module in model.modules():
            if isinstance(module, Layer):
                module.dropout.p = module.config.scale = rate
        outputs.append(model(x))
    return outputs[0] - outputs[1]


def both_modes(model, x):
    return model.train()(x) - model.eval()(x)


def frozen_for_one_pass(model, x):
    trained = [each for each in model.parameters() if each.requires_grad]
    first = model(x)
    for each in trained:
        each.requires_grad_(False)
    second = model(first)
    for each in trained:
        each.requires_grad_(True)
    return second


STEPS = [once, twice, other_weights, other_settings, both_modes, frozen_for_one_pass]


def stack(*bodies):
    torch.manual_seed(0)
    return nn.Sequential(*map(Layer, bodies))


def planned(model, over, rng=None):
    """`model` under random nested segments, or with each call in a segment of its own."""
    if over == 'graph':
        names = Program(trace(model, (torch.ones(6, WIDTH),), {})).call_names
    else:
        names = [name for name, _ in model.named_children()]
    ranges = [sorted(rng.choices(range(len(names)), k=2)) for _ in range(4)] if rng else enumerate(range(len(names)))
    return apply_plan(model, Plan(0, 0, 0, tuple(Segment(names[a], names[b]) for a, b in ranges), over))


def train(model, step, steps=2):
    """All that some steps give and leave behind."""
    torch.manual_seed(1)
    SHARED.generator = random.Random(5)
    Layer.of_the_class.seed(6)
    GENERATOR.bit_generator.state = np.random.default_rng(7).bit_generator.state
    results = []
    for _ in range(steps):
        output = step(model, torch.randn(6, WIDTH))
        output.square().sum().backward()
        results.append((output, [each.grad.clone() for each in model.parameters() if each.requires_grad]))
    with torch.no_grad():
        return results, copy.deepcopy(model.state_dict()), model(torch.randn(6, WIDTH))


@pytest.fixture(autouse=True)
def fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize('over', ['graph', 'modules'])
@pytest.mark.parametrize('name', BODIES)
def test_state_that_forward_changes(name, over):
    build = functools.partial(stack, BODIES[name], BODIES[name])
    assert_close(train(planned(build(), over), twice), train(build(), twice), rtol=0, atol=0)


@pytest.mark.parametrize('seed', range(24))
def test_random_models_plans_and_steps(seed):
    rng = random.Random(seed)
    build = functools.partial(stack, *rng.choices(list(BODIES.values()), k=DEPTH))
    step, over = STEPS[seed % len(STEPS)], ['graph', 'modules'][seed // len(STEPS) % 2]
    assert_close(train(planned(build(), over, rng), step), train(build(), step))


@pytest.mark.parametrize('over', ['graph', 'modules'])
@pytest.mark.parametrize('step', STEPS)
def test_layers_of_torch(step, over):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.RReLU())

    steps = 1 if step is both_modes else 6  # past the checked ones
    assert_close(train(planned(build(), over), step, steps), train(build(), step, steps), rtol=0, atol=0)


def test_profiling_leaves_generators_where_they_were():
    model = stack(BODIES['torch generator'], BODIES['python generator'])
    profile(model, torch.ones(6, WIDTH))
    assert_close(train(model, once), train(stack(BODIES['torch generator'], BODIES['python generator']), once))


def hidden_count():
    HIDDEN['calls'] += 1
    return HIDDEN['calls']


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ('body', 'last'),
    [
        (lambda layer, x: x + hidden_count(), '2'),  # only the next layer saves what differs
        (lambda layer, x: x * torch.full_like(x, hidden_count()), '1'),  # only a constant, in the last operator
        (lambda layer, x: (x + hidden_count()).sin(), '1'),
    ],
)
def test_what_cannot_be_put_back_is_an_error_that_names_the_module(body, last, dtype):
    HIDDEN['calls'] = 0
    model = stack(BODIES['nothing'], body, BODIES['nothing']).to(dtype)
    output = apply_plan(model, Plan(0, 0, 0, (Segment('0', last),), 'modules'))(torch.randn(6, WIDTH, dtype=dtype))
    with pytest.raises(RecomputationError, match=r"^'1' \(Layer\) gave other values"):
        output.sum().backward()


def test_a_global_that_each_pass_changes_is_not_frozen_in_a_graph():
    class Counts(nn.Module):
        def forward(self, x):
            return x * hidden_count()

    class SetsOnce(nn.Module):
        def forward(self, x):
            HIDDEN['calls'] = -1
            return x.sin()

    inputs = (torch.ones(6, WIDTH),)
    with pytest.raises(TraceError, match='changes a variable outside the model'):
        trace(nn.Sequential(Counts()), inputs, {})
    assert [step.target for step in Program(trace(nn.Sequential(SetsOnce()), inputs, {})).steps] == ['sin']


@pytest.mark.parametrize('over', ['graph', 'modules'])
def test_a_weight_that_is_overwritten_before_backward_is_an_error(over):
    model = planned(stack(BODIES['nothing']), over)
    output = model(torch.randn(6, WIDTH, requires_grad=True))
    nn.init.zeros_(model[0].linear.weight)
    with pytest.raises(RecomputationError, match="'weight' was changed in place"):
        output.sum().backward()


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
def test_kernels_that_add_in_any_order_are_no_error(dtype):
    orders = (np.random.default_rng(seed).permutation(16) for seed in itertools.count())

    def unordered_sum(layer, x):
        terms = torch.stack([(x * (index + 1)).sin() / 64 for index in range(16)])
        total = sum(terms[index] for index in next(orders))
        return (x + total).relu()

    model = stack(*[unordered_sum] * DEPTH).to(dtype)
    model = apply_plan(model, Plan(0, 0, 0, (Segment('0', str(DEPTH - 1)),), 'modules'))
    model(torch.randn(256, WIDTH, dtype=dtype)).float().square().mean().backward()
    assert model[0].linear.weight.grad.isfinite().all()
