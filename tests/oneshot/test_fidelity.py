"""With all weight on one option, a supernet is that candidate."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import retiarii_py.nn as nn
from retiarii_py import SpaceError, fixed_arch
from retiarii_py.compat.oneshot import DartsTrainer, ProxylessTrainer
from retiarii_py.oneshot import Supernet
from retiarii_py.oneshot.policies.differentiable import BinaryGates, Darts, Gumbel
from retiarii_py.oneshot.rehearsal import rehearse
from tests.oneshot.spaces import MIXABLE, space_of

SHAPE = (3, 4)  # of one input: three tokens


class FusedAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 3 * width), nn.Linear(width, 4)

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.out = nn.Linear(4, width), nn.Linear(width, 4)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x):
        x = self.embed(x)
        return self.out(self.attention(x, x, value=x)[0])


class Joined(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.out = nn.Linear(4, width), nn.Linear(width + 4, 4)

    def forward(self, x):
        return self.out(torch.cat([self.first(x), x], -1))


def between(width, *layers, inputs=1, outputs=1):
    return nn.Sequential(nn.Linear(4, width * inputs), *layers, nn.Linear(width * outputs, 4))


def zeroed(width):
    layers = between(width, nn.Sigmoid())
    torch.nn.init.zeros_(layers[-1].weight)
    return layers


MASKED = {
    'relu': lambda width: between(width, nn.ReLU(), nn.Dropout()),
    'layer norm': lambda width: between(width, nn.LayerNorm(width)),
    'attention': Attention,
}
DRAWN = {
    'fused qkv': FusedAttention,
    'glu': lambda width: between(width, nn.GLU(), inputs=2),
    'cat': Joined,
    'groups': lambda width: nn.Sequential(
        nn.Conv1d(3, width, 1), nn.Conv1d(width, width, 1, groups=2), nn.Conv1d(width, 3, 1)
    ),
    'flatten': lambda width: nn.Sequential(
        nn.Linear(4, width), nn.Flatten(), nn.Linear(3 * width, 12), nn.Unflatten(1, SHAPE)
    ),
    'sigmoid': lambda width: between(width, nn.Sigmoid()),
    'alpha dropout': lambda width: between(width, nn.SELU(), nn.AlphaDropout(0.2)),
    'softmax': lambda width: between(width, nn.Softmax(-1)),
    'in one candidate': lambda width: between(width, nn.LayerChoice([nn.ReLU(), nn.Tanh(), nn.Softplus()])),
    'behind zeros': zeroed,
}
BLOCKS = {**MASKED, **DRAWN}


def space(*names):
    def build():
        blocks = [BLOCKS[name](nn.ValueChoice([4, 8, 2], label=f'w{i}')) for i, name in enumerate(names)]
        return nn.Sequential(*blocks)

    return space_of(build)


def rehearsed(model, method=Darts, shape=SHAPE):
    supernet = Supernet(model)
    policy = Gumbel(supernet._mixer, None, (1, 1)) if method is Gumbel else method(supernet._mixer, None)
    before = copy.deepcopy(supernet.state_dict())
    rehearse(policy, supernet, torch.randn(2, *shape))
    assert_close(supernet.state_dict(), before, rtol=0, atol=0)
    return supernet, policy


def scramble(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)


def put_all_weight_on(path, policy):
    for label, alpha in policy.alphas.items():
        alpha.data.fill_(-1e4)[path[label]] = 0


def assert_is_each_candidate(supernet, policy):
    scramble(supernet.eval())
    x = torch.randn(5, *SHAPE)
    for _ in range(8):
        path = policy.random_path()
        expected = supernet.inherit(policy.mixer.sample(path))(x)
        put_all_weight_on(path, policy)
        policy.mixer.apply(policy.settings())
        assert_close(supernet(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize('name', BLOCKS)
def test_only_what_masks_get_wrong_is_drawn(name):
    torch.manual_seed(0)
    supernet, policy = rehearsed(space('relu', name))
    assert policy.mixer.drawn.labels == ['w1'] * (name in DRAWN)
    assert_is_each_candidate(supernet, policy)


@pytest.mark.parametrize('name', MIXABLE)
def test_ordinary_spaces_are_masked(name):
    make, shape = MIXABLE[name]
    torch.manual_seed(0)
    assert rehearsed(make(), shape=shape)[1].mixer.drawn.labels == []


@pytest.mark.parametrize('seed', range(6))
def test_random_spaces(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    method = [Darts, Gumbel, BinaryGates][seed % 3]
    assert_is_each_candidate(*rehearsed(space(*random.sample(list(BLOCKS), 3)), method))


def test_a_layer_with_a_drawn_and_a_masked_label():
    def build():
        gated, plain = nn.ValueChoice([2, 4], label='gated'), nn.ValueChoice([3, 5], label='plain')
        return nn.Sequential(nn.Linear(4, plain), nn.Linear(plain, 2 * gated), nn.GLU(), nn.Linear(gated, plain))

    supernet, policy = rehearsed(
        space_of(lambda: nn.Sequential(build(), nn.Linear(nn.ValueChoice([3, 5], label='plain'), 2)))
    )
    assert policy.mixer.drawn.labels == ['gated']
    assert_is_each_candidate(supernet, policy)


def test_a_head_that_runs_only_in_training_is_checked_too():
    class Auxiliary(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = DRAWN['glu'](nn.ValueChoice([2, 4], label='head'))

        def forward(self, x):
            return x + self.head(x) if self.training else x

    model = space_of(lambda: nn.Sequential(MASKED['relu'](nn.ValueChoice([2, 4], label='body')), Auxiliary()))
    assert rehearsed(model)[1].mixer.drawn.labels == ['head']


def test_a_drawn_label_has_the_gradient_of_a_mixture_of_whole_candidates():
    supernet, policy = rehearsed(space('glu'))
    x, weights = torch.randn(5, *SHAPE), torch.tensor([0.0, 0.0, 1.0], requires_grad=True)
    candidates = [supernet.inherit({'w0': width}) for width in (4, 8, 2)]
    mixture = sum(weight * candidate(x) for weight, candidate in zip(weights, candidates, strict=True))
    expected = torch.autograd.grad(mixture.square().sum(), [weights, candidates[2].layers[0][0].bias])
    policy.mixer.apply({'w0': weights})
    found = torch.autograd.grad(supernet(x).square().sum(), [weights, supernet.model.layers[0][0].bias])
    assert_close((found[0], found[1][:4]), expected)


def test_a_label_that_cannot_be_drawn_either_is_refused():
    model = space_of(lambda: nn.Sequential(nn.Linear(4, nn.ValueChoice([2, 4], label='it')), nn.Sigmoid()))
    with pytest.raises(SpaceError, match="'it'.*another network.*one shape.*RandomOneShot"):
        rehearsed(model)

    supernet = Supernet(space('glu'))
    with pytest.raises(SpaceError, match="'w0'.*whole model"):
        rehearse(Darts(supernet._mixer, None), supernet.model.layers, torch.randn(2, *SHAPE))


def trainer_of(kind, model, x, y, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    keywords = {'batch_size': 32, 'workers': 0, 'arc_learning_rate': 0.05}
    return kind(model, F.mse_loss, lambda *_: {}, optimizer, epochs, TensorDataset(x, y), **keywords)


@pytest.mark.parametrize('kind', [DartsTrainer, ProxylessTrainer])
def test_the_trainers_of_nni_keep_the_rule(kind):
    torch.manual_seed(0)
    names = ['fused qkv', 'glu', 'cat', 'groups', 'flatten', 'sigmoid', 'attention']
    model, x = space(*names), torch.randn(64, *SHAPE)
    trainer = trainer_of(kind, model, x, x, 2)
    trainer.fit()
    assert trainer._mixer.drawn.labels == [f'w{i}' for i in range(6)]
    scramble(model)
    for options in itertools.islice(itertools.permutations([0, 1, 2, 2, 0, 1, 2]), 0, 5000, 1000):
        put_all_weight_on(dict(zip(trainer._policy.alphas, options, strict=True)), trainer._policy)
        trainer.ctrl_optim.zero_grad()
        trainer.ctrl_optim.step()
        supernet = Supernet(space(*names))
        supernet.model.load_state_dict(model.state_dict())
        with fixed_arch(trainer.export()):
            candidate = space(*names)
        candidate.load_state_dict(supernet.sub_state_dict(trainer.export()))
        assert_close(model(x), candidate(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize('kind', [DartsTrainer, ProxylessTrainer])
def test_a_drawn_label_learns(kind):
    torch.manual_seed(0)
    model = space_of(
        lambda: between(nn.ValueChoice([1, 8, 2], label='w'), nn.LayerChoice([nn.Identity(), nn.Sigmoid()]))
    )
    x = torch.randn(512, 4)
    trainer = trainer_of(kind, model, x, x, 8)
    trainer.fit()
    assert trainer._mixer.drawn.labels == ['w']
    assert trainer.export()['w'] == 8
    assert trainer._policy.probabilities()['w'][1] > 0.6
