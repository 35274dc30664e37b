"""Whatever `forward` does gets a figure, a marked fallback, or an error that names the line."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn

from retiarii_py.profiler import UnsupportedOperation, on_meta, profile
from tests.profiler.models import Lambda, cnn, figures, meta

X, SEQUENCE = meta(8, 16), meta(4, 200, 16)
IDS = torch.arange(40).view(8, 5) % 10
LINEAR_FLOPS = 2 * 8 * 16 * 16


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    name: str = 'logits'


def masked_write(self, x):
    y = self.linear(x)
    y[y > 0] = 0
    return y


PLAIN = {
    'dict': lambda self, x: {'a': [self.linear(x)], 'b': None},
    'dataclass': lambda self, x: Output(self.linear(x)),
    'made on the device': lambda self, x: self.linear(x + torch.arange(16, device=x.device)),
    'made on cuda': lambda self, x: self.linear(x + torch.zeros(16, device='cuda:0')),
    'moved': lambda self, x: self.linear(x + torch.ones(16).to(x.device)),
    'cuda': lambda self, x: self.linear(x.cuda() + torch.tensor([1.0]).cuda()),
    'numpy': lambda self, x: self.linear(x + torch.from_numpy(np.ones(16, 'f')).to(x)),
    'tensor types': lambda self, x: self.linear(x.type(torch.cuda.FloatTensor) + torch.FloatTensor(16).zero_().cuda()),
    'printed': lambda self, x: (f'{x} {x.mean():.2f}', self.linear(x)),
    'masked write': masked_write,
    'constant read': lambda self, x: self.linear(x) * torch.arange(5, device=x.device).sum().item(),
    'distribution': lambda self, x: torch.distributions.Normal(self.linear(x), x.exp()).rsample(),
    'vmap': lambda self, x: torch.vmap(self.linear)(x),
    'complex': lambda self, x: torch.complex(self.linear(x), x),
}


@pytest.mark.parametrize('name', PLAIN)
def test_plain_python(name):
    result = profile(Lambda(PLAIN[name]), X)
    assert (result.flops, result.step_flops, result.notes) == (LINEAR_FLOPS, 2 * LINEAR_FLOPS, ())


def test_integer_inputs_keep_their_values():
    model = Lambda(lambda self, x, keep: self.linear(x if keep.all() else x[keep]))
    assert profile(model, {'x': X, 'keep': torch.ones(8, dtype=torch.bool)}).flops == LINEAR_FLOPS
    assert profile(model, (X, torch.arange(8) < 2)).flops == LINEAR_FLOPS // 4


def test_packed_sequences():
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.lstm(packed)[0])[0]

    result = profile(Lambda(forward, lstm=nn.LSTM(16, 8)), (SEQUENCE, torch.tensor([5, 200, 7, 9])))
    assert result.flops == 2 * 221 * 4 * 8 * (16 + 8)


def test_lazy_layers_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    assert figures(profile(model, X)) == figures(profile(nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)), X))
    assert type(model[0]) is nn.LazyLinear
    assert model(torch.ones(2, 3)).shape == (2, 4)


@pytest.mark.filterwarnings('ignore:.*torch.jit')
@pytest.mark.parametrize('wrap', [torch.jit.script, nn.DataParallel, parametrizations.weight_norm])
def test_wrapped_layers(wrap):
    model = wrap(nn.Linear(16, 16))
    assert [profile(model, X, precision='bf16').step_flops for _ in range(4)] == [2 * LINEAR_FLOPS] * 4


def test_a_gradient_penalty():
    def forward(self, x):
        (slope,) = torch.autograd.grad(self.critic(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.norm()

    images = meta(4, 3, 16, 16)
    assert profile(Lambda(forward, critic=cnn()), images).flops == 2 * profile(cnn(), images).flops


@pytest.mark.skipif(not hasattr(torch, '_grouped_mm'), reason='grouped products came with torch 2.8')
def test_grouped_products():
    def experts(self, x):
        return torch._grouped_mm(x, self.experts, offs=torch.tensor([3, 8], dtype=torch.int32, device=x.device))

    result = profile(Lambda(experts, experts=nn.Parameter(torch.ones(2, 16, 16))), X)
    assert (result.flops, result.step_flops) == (LINEAR_FLOPS, 2 * LINEAR_FLOPS)


def test_bilinear_products():
    assert profile(nn.Bilinear(16, 16, 3), (X, X)).flops == 3 * LINEAR_FLOPS


def offloading(self, x):
    with torch.autograd.graph.save_on_cpu():
        return self.linear(x)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


def test_inference_with_a_padding_mask():
    inputs = {'src': SEQUENCE, 'src_key_padding_mask': torch.zeros(4, 200, dtype=torch.bool)}
    assert profile(encoder(), inputs, training=False).flops == profile(encoder(), SEQUENCE).flops


@pytest.mark.parametrize(
    ('model', 'inputs', 'keywords', 'words'),
    [
        (Lambda(lambda self, x: self.linear(x) * (torch.rand(()) < 0.5).item()), X, {}, 'one draw'),
        (Lambda(lambda self, x: self.linear(x) * random.random()), X, {}, 'one draw'),
        (Lambda(lambda self, x: self.linear(x) * np.random.rand()), X, {}, 'one draw'),
        (Lambda(lambda self, x: self.linear(x).cpu()), X, {}, 'moved to the CPU'),
        (Lambda(offloading), X, {}, 'moved to the CPU'),
        (Lambda(lambda self, x: self.linear(x).detach()), X, {}, 'no backward pass'),
        (Lambda(lambda self, x, m: self.linear(x) * bool(m.all())), (X, IDS.to('meta')), {}, 'all ones'),
        (encoder(), (SEQUENCE, meta(200, 200)), {}, 'not to be causal'),
        (nn.Embedding(10, 4, sparse=True), IDS, {'optimizer': 'sgd'}, 'counted as dense'),
        (nn.EmbeddingBag(10, 4, sparse=True), IDS, {'optimizer': torch.optim.SparseAdam}, 'counted as dense'),
        (nn.Linear(16, 4), X, {'optimizer': torch.optim.Adafactor}, 'taken to be 1'),
        (nn.GRU(16, 4), SEQUENCE, {}, 'cuDNN'),
    ],
)
def test_a_fallback_is_marked(model, inputs, keywords, words):
    result = profile(model, inputs, **keywords)
    assert len(result.notes) == 1
    assert words in result.notes[0]
    assert f'Approximate: {result.notes[0]}' in str(result)


def test_a_compiled_model_is_profiled_uncompiled():
    model = nn.Linear(16, 16)
    result = profile(torch.compile(model, backend='eager'), X)
    assert figures(result) == figures(profile(model, X))
    assert 'torch.compile' in result.notes[0]


@torch.library.custom_op('retiarii_tests::opaque', mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ('forward', 'operator'),
    [
        (lambda self, x: x * x.sum().item(), '_local_scalar_dense'),
        (lambda self, x: x if self.linear(x).sum() > 0 else -x, '_local_scalar_dense'),
        (lambda self, x: x.nonzero(), 'nonzero'),
        (lambda self, x: x.tolist(), 'tolist'),
        (lambda self, x: opaque(x), 'opaque'),
        (lambda self, x: torch.cuda.FloatTensor(3), 'real device'),
    ],
)
@pytest.mark.filterwarnings('ignore:The torch.cuda')
def test_what_needs_data_names_the_operator_and_the_line(forward, operator):
    if operator == 'real device' and torch.cuda.is_available():
        pytest.skip('this machine has the device')
    with pytest.raises(UnsupportedOperation, match=operator) as caught:
        profile(Lambda(forward), torch.randn(8, 16))
    assert f'{__file__}:{forward.__code__.co_firstlineno}' in str(caught.value)


def test_an_optimizer_that_reruns_the_model():
    with pytest.raises(UnsupportedOperation, match='LBFGS'):
        profile(nn.Linear(16, 4), X, optimizer=torch.optim.LBFGS)


BROKEN = {
    'features': (lambda: nn.Linear(15, 4), (8, 16)),
    'channels': (lambda: nn.Conv2d(4, 4, 3), (2, 3, 8, 8)),
    'kernel': (lambda: nn.Conv2d(3, 4, 9), (2, 3, 8, 8)),
    'pooling': (lambda: nn.MaxPool2d(9), (2, 3, 8, 8)),
    'batch norm': (lambda: nn.BatchNorm2d(4), (2, 3, 8, 8)),
    'one value a channel': (lambda: nn.BatchNorm1d(16), (1, 16)),
    'layer norm': (lambda: nn.LayerNorm(15), (8, 16)),
    'group norm': (lambda: nn.GroupNorm(2, 4), (2, 6, 8, 8)),
    'rms norm': (lambda: nn.RMSNorm(15), (8, 16)),
    'prelu': (lambda: nn.PReLU(4), (2, 3, 8, 8)),
    'recurrent': (lambda: nn.LSTM(15, 4), (3, 8, 16)),
    'recurrent cell': (lambda: nn.GRUCell(15, 4), (8, 16)),
    'reflection': (lambda: nn.ReflectionPad2d(8), (2, 3, 8, 8)),
    'sum': (lambda: Lambda(lambda self, x: x + x[:, :3]), (8, 16)),
    'sum in place': (lambda: Lambda(lambda self, x: self.linear(x[:1]).add_(x)), (8, 16)),
    'concatenation': (lambda: Lambda(lambda self, x: torch.cat([x, x[:, :3]])), (8, 16)),
    'dtype': (lambda: Lambda(lambda self, x: self.linear(x.double())), (8, 16)),
    'labels': (lambda: Lambda(lambda self, x: F.cross_entropy(x, IDS[0])), (8, 16)),
    'attention': (lambda: Lambda(lambda self, x: F.scaled_dot_product_attention(x, x[..., :4], x)), (2, 3, 8, 8)),
    'overwritten': (lambda: Lambda(lambda self, x: self.linear(x).sigmoid().mul_(2)), (8, 16)),
}


@pytest.mark.parametrize('name', BROKEN)
def test_what_fails_for_real_fails_here_every_time(name):
    make, shape = BROKEN[name]
    with pytest.raises((RuntimeError, ValueError)):
        make().requires_grad_()(torch.ones(shape, requires_grad=True)).sum().backward()
    with on_meta():
        model = make()
    for _ in range(2):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            profile(model, meta(*shape))
        assert not isinstance(caught.value, UnsupportedOperation)


def test_a_tensor_in_a_config_object_can_be_read():
    class Config:
        def __init__(self):
            self.temperature = torch.tensor(0.5)

    class Tempered(nn.Linear):
        def forward(self, x, config):
            return super().forward(x) / float(config.temperature)

    assert profile(Tempered(4, 2), (torch.empty(8, 4), Config())).flops == 2 * 8 * 4 * 2
