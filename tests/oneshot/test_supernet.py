import copy
import itertools
import random

import cloudpickle
import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import SampleError, SpaceError, fixed_arch
from retiarii_py.mutators import SearchSpace
from retiarii_py.oneshot import Supernet
from retiarii_py.oneshot.policies.differentiable import BinaryGates, Darts
from retiarii_py.oneshot.supernet.selection import Gate
from tests.oneshot.spaces import MIXABLE, SPACES, Convolutions, Reduction, Wiring, space_of


def samples(space, count):
    rng, space = random.Random(0), SearchSpace(space)
    return [space.walk(lambda decision: decision.draw(rng)) for _ in range(count)]


@pytest.mark.parametrize('name', SPACES)
def test_a_candidate_with_inherited_weights_computes_what_the_supernet_does_on_its_path(name):
    make, shape = SPACES[name]
    torch.manual_seed(0)
    supernet, x = Supernet(make()), torch.randn(5, *shape)
    optimizer = torch.optim.SGD(supernet.parameters(), 0.05)
    for sample in samples(make(), 12):
        with fixed_arch(sample):
            candidate = make()
        candidate.load_state_dict(supernet.sub_state_dict(sample))
        torch.testing.assert_close(supernet.eval()(x), candidate.eval()(x))
        torch.testing.assert_close(output := supernet.train()(x), candidate.train()(x))
        # The same step on both leaves them equal, running statistics included.
        optimizer.zero_grad()
        output.tanh().mean().backward()
        optimizer.step()
        twin = copy.deepcopy(candidate)
        twin(x).tanh().mean().backward()
        for weight, source in zip(candidate.parameters(), twin.parameters(), strict=True):
            weight.data -= 0 if source.grad is None else 0.05 * source.grad
        expected = {key: value for key, value in candidate.state_dict().items() if 'batches' not in key}
        found = supernet.sub_state_dict(sample)
        torch.testing.assert_close({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize('name', MIXABLE)
def test_every_label_gets_a_gradient(name):
    make, shape = MIXABLE[name]
    torch.manual_seed(0)
    supernet = Supernet(make())
    policy = Darts(supernet._mixer, None)
    supernet._mixer.apply(policy.settings())
    gradients = torch.autograd.grad(supernet(torch.randn(5, *shape)).square().sum(), list(policy.alphas.values()))
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


@pytest.mark.parametrize('make', [Convolutions, Reduction])
def test_a_mixture_with_all_weight_on_one_path_is_that_path(make):
    torch.manual_seed(0)
    supernet, x = Supernet(make()), torch.randn(5, 1, 6, 6)
    mixer, policy = supernet._mixer, Darts(supernet._mixer, None)
    for _ in range(8):
        mixer.apply(path := policy.random_path())
        expected = supernet(x)
        mixer.apply({label: torch.eye(mixer.decisions[label].size)[index] for label, index in path.items()})
        torch.testing.assert_close(supernet(x), expected, atol=1e-4, rtol=1e-4)


def test_a_mixed_convolution_is_the_weighted_sum_of_its_sizes():
    def build():
        kernel = nn.ValueChoice([1, 3], label='kernel')
        return nn.Conv2d(2, nn.ValueChoice([2, 5, 3], label='width'), kernel, padding=kernel // 2)

    supernet, x = Supernet(space_of(build)), torch.randn(3, 2, 4, 4)
    kernels, widths, expected = torch.tensor([0.3, 0.7]), torch.tensor([0.2, 0.5, 0.3]), torch.zeros(3, 5, 4, 4)
    for (kernel, a), (width, b) in itertools.product(*map(zip, ([1, 3], [2, 5, 3]), (kernels, widths))):
        expected[:, :width] += a * b * supernet.inherit({'kernel': kernel, 'width': width})(x)
    supernet._mixer.apply({'kernel': kernels, 'width': widths})
    torch.testing.assert_close(supernet(x), expected)


def test_a_candidate_that_works_in_place_does_not_reach_the_others():
    supernet = Supernet(space_of(lambda: nn.LayerChoice([nn.ReLU(inplace=True), nn.Identity()], label='op')))
    supernet._mixer.apply({'op': torch.tensor([0.5, 0.5])})
    for _ in range(2):
        assert supernet(torch.tensor([-2.0, 2.0])).tolist() == [-1, 2]


def test_a_gate_runs_one_candidate_and_has_the_gradient_of_a_one_hot_mixture():
    supernet = Supernet(space_of(lambda: nn.LayerChoice([nn.Linear(4, 4) for _ in range(3)], label='op')))
    x, weights = torch.randn(5, 4), torch.tensor([0.0, 1.0, 0.0], requires_grad=True)
    found = []
    for setting in (weights, Gate(1, weights)):
        supernet._mixer.apply({'op': setting})
        found.append(torch.autograd.grad(supernet(x).square().sum(), [weights, supernet.model.layers[1].weight]))
    torch.testing.assert_close(*found)
    supernet(x).sum().backward()
    assert [layer.weight.grad is not None for layer in supernet.model.layers] == [False, True, False]


def test_shared_labels_share_their_architecture_weights():
    for method in (Darts, BinaryGates):
        policy = method(Supernet(Wiring())._mixer, None)
        assert [label for label in policy.alphas if 'edges' not in label] == ['one', 'two', 'some', 'shared']


def test_recalibration_gives_the_statistics_of_the_path():
    supernet, [sample] = Supernet(Convolutions()), samples(Convolutions(), 1)
    batches = [(torch.randn(8, 1, 6, 6) + 3, None) for _ in range(4)]
    before = copy.deepcopy(supernet.state_dict())
    candidate = supernet.inherit(sample, batches)
    convolution, norm = candidate.stem
    torch.testing.assert_close(norm.running_mean, convolution(torch.cat([x for x, _ in batches])).mean((0, 2, 3)))
    assert (type(norm), norm.momentum, candidate.training) == (torch.nn.BatchNorm2d, 0.1, False)
    torch.testing.assert_close(supernet.state_dict(), before)


def test_it_starts_from_weights_that_were_loaded_and_leaves_the_space_alone():
    space, trained = Wiring(), Wiring()
    space.head.load_state_dict(trained.head.state_dict())
    space.head.bias.requires_grad_(False)
    supernet = Supernet(space)
    torch.testing.assert_close(supernet.model.head.weight, trained.head.weight)
    assert not supernet.model.head.bias.requires_grad
    assert 'forward' not in vars(space.one)


def test_tied_and_zeroed_weights_stay_so():
    def build():
        width = nn.ValueChoice([2, 6], label='width')
        layers = nn.Sequential(nn.Embedding(9, width), nn.Linear(width, width), nn.Linear(width, 9))
        layers[2].weight = layers[0].weight
        torch.nn.init.zeros_(layers[1].weight)
        return layers

    first, middle, last = Supernet(space_of(build)).model.layers
    assert first.weight is last.weight and first.weight.shape == (9, 6)
    assert torch.equal(middle.weight, torch.zeros(6, 6))


@pytest.mark.parametrize('clone', [copy.deepcopy, lambda supernet: cloudpickle.loads(cloudpickle.dumps(supernet))])
def test_a_copy_is_a_supernet_of_its_own(clone):
    supernet, x = Supernet(Convolutions()).eval(), torch.randn(2, 1, 6, 6)
    first, second = samples(Convolutions(), 2)
    supernet.select(first)
    expected, twin = supernet(x), clone(supernet)
    torch.testing.assert_close(twin(x), expected)
    twin.select(second)
    torch.nn.init.zeros_(twin.model.head.weight)
    torch.testing.assert_close(supernet(x), expected)


def test_resample_selects_a_random_candidate():
    random.seed(0)
    supernet, x = Supernet(Convolutions()).eval(), torch.randn(2, 1, 6, 6)
    drawn = []
    for _ in range(6):
        drawn.append(supernet.resample({'kernel': 3}))
        output = supernet(x)
        torch.testing.assert_close(output, supernet.inherit(drawn[-1])(x))
    assert {sample['kernel'] for sample in drawn} == {3}
    assert len({sample['width'] for sample in drawn}) > 1


def test_a_sample_that_is_no_candidate():
    with pytest.raises(SampleError, match="5 is not a candidate of 'width'"):
        Supernet(Convolutions()).select({'width': 5})


@pytest.mark.parametrize(
    ('build', 'reason'),
    [
        (lambda: nn.Linear(4, nn.ModelParameterChoice([2, 3], label='it')), 'ModelParameterChoice'),
        (lambda: nn.LSTM(4, nn.ValueChoice([2, 3], label='it')), 'LSTM'),
        (lambda: nn.LazyLinear(nn.ValueChoice([2, 3], label='it')), 'LazyLinear'),
        (lambda: nn.MultiheadAttention(8, nn.ValueChoice([2, 3], label='it')), 'divisible'),
        (lambda: (lambda value: lambda x: x * value)(nn.ValueChoice([2, 3], label='it')), 'neither an argument'),
    ],
)
def test_what_no_supernet_can_hold_is_refused(build, reason):
    with pytest.raises(SpaceError, match=f"'it'.*{reason}.*Bayesian"):
        Supernet(space_of(build))


def test_weights_are_inherited_where_the_constructor_leaves_out_an_identity():
    def layers():
        optional = nn.LayerChoice({'none': nn.Identity(), 'linear': nn.Linear(4, 4)}, label='optional')
        parts = [optional, nn.Linear(4, 4), nn.Linear(4, 4)]
        return nn.Sequential(*(part for part in parts if not isinstance(part, nn.Identity)))

    supernet = Supernet(space_of(layers))
    x = torch.randn(2, 4)
    for option in 'none', 'linear':
        torch.testing.assert_close(supernet.inherit({'optional': option})(x), supernet(x))


def test_a_cell_of_nas_bench_101_is_refused_before_training():
    space = space_of(lambda: nn.NasBench101Cell([lambda width: nn.ReLU()], 4, 4, torch.nn.Linear, 3, label='graph'))
    with pytest.raises(SpaceError, match="cannot hold 'graph'"):
        Supernet(space)
