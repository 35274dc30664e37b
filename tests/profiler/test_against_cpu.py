"""The recorder against the same step run for real, watched by torch's own profiler and FLOP counter."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from retiarii_py.profiler import profile
from retiarii_py.profiler.measurement import run_steps
from retiarii_py.profiler.settings import Settings
from tests.profiler.models import Lambda, kept


def real_levels(action):
    """The bytes that the CPU allocator holds after each of its calls during `action`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as watcher:
        result = action()
    del result
    events = [event for event in watcher.profiler.kineto_results.events() if event.name() == '[memory]']
    return list(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def tensor_peak(result):
    """The most tensor bytes live at once, without the allocator's rounding and cuBLAS."""
    points = result.timeline(points=10**6)
    return max(sum(point['kinds'].values()) - point['kinds']['cuBLAS workspaces'] for point in points)


def mlp(*middle):
    return nn.Sequential(nn.Linear(64, 256), *middle, nn.Linear(256, 64))


def tied():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4)))
    model[3][0].weight = model[0][0].weight
    return model


def frozen():
    model = nn.Sequential(mlp(nn.GELU()), mlp(nn.GELU()))
    model[0].requires_grad_(False)
    return model


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.sign())
        return x * x

    @staticmethod
    def backward(ctx, grad):
        x, sign = ctx.saved_tensors
        return grad * x.abs() * sign * 2


def residual(self, x):
    for _ in range(3):
        x = x + self.block(x)
    return x


def checkpointed(reentrant):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return Lambda(forward, first=nn.Linear(64, 64), blocks=nn.ModuleList(mlp(nn.GELU()) for _ in range(3)))


def gated(self, x):
    a, b = self.wide(x).chunk(2, dim=1)
    return {'gate': torch.cat([a * b.sigmoid(), a], 1), 'side': a.t().reshape(-1)}


MODELS = {
    'relu': lambda: mlp(nn.ReLU()),
    'in place': lambda: mlp(nn.ReLU(inplace=True), nn.Linear(256, 256), nn.Hardswish(inplace=True)),
    'norms': lambda: mlp(nn.LayerNorm(256), nn.SiLU(), nn.LayerNorm(256)),
    'tied': tied,
    'frozen': frozen,
    'called three times': lambda: Lambda(residual, block=mlp(nn.GELU())),
    'views and a dict': lambda: Lambda(gated, wide=nn.Linear(64, 512)),
    'custom function': lambda: Lambda(lambda self, x: Square.apply(self.block(x)), block=mlp(nn.ReLU())),
    'checkpoint': lambda: checkpointed(False),
    'reentrant checkpoint': lambda: checkpointed(True),
}
OPTIMIZERS = {
    'sgd': lambda parameters: torch.optim.SGD(parameters, momentum=0.9, foreach=True),
    'adam': lambda parameters: torch.optim.Adam(parameters, foreach=True),
}


def real_peak(model, x, **keywords):
    return max(real_levels(lambda: run_steps(model, x, Settings(**keywords), torch.device('cpu'), steps=2)))


@pytest.mark.filterwarnings('ignore:None of the inputs')
@pytest.mark.parametrize('training', [True, False])
@pytest.mark.parametrize('name', MODELS)
def test_peak_of_activations(name, training):
    model, x = MODELS[name](), torch.randn(900, 64)
    predicted = tensor_peak(profile(model, x, training=training))
    assert predicted == pytest.approx(real_peak(model, x, optimizer=OPTIMIZERS['adam'], training=training), rel=0.005)


@pytest.mark.parametrize('optimizer', OPTIMIZERS)
@pytest.mark.parametrize('name', ['relu', 'tied', 'frozen'])
def test_peak_of_the_update(name, optimizer):
    model, x = MODELS[name](), torch.randn(2, 64)
    predicted = tensor_peak(profile(model, x, optimizer=optimizer))
    assert predicted == pytest.approx(real_peak(model, x, optimizer=OPTIMIZERS[optimizer]), rel=0.005)


@pytest.mark.parametrize('name', ['relu', 'tied', 'called three times', 'checkpoint', 'reentrant checkpoint'])
def test_autocast_keeps_what_the_real_one_keeps(name):
    model, x = MODELS[name](), torch.randn(100, 64)
    generators = 3 * torch.get_rng_state().numel() if 'checkpoint' in name else 0  # these stay on the host

    def forward():
        with torch.autocast('cpu', torch.bfloat16):
            return model(x).mean()

    assert kept(profile(model, x, precision='bf16')) == pytest.approx(real_levels(forward)[-1] - generators, abs=8)


def test_a_convolutional_network_keeps_what_the_real_one_keeps():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 2, 2), nn.Upsample(32)),
    )
    x, labels = torch.randn(4, 3, 32, 32), torch.zeros(4, 32, 32, dtype=torch.long)
    result = profile(model, x, loss=lambda y: F.cross_entropy(y, labels))
    assert kept(result) == real_levels(lambda: F.cross_entropy(model(x), labels))[-1]


@pytest.mark.parametrize(
    ('model', 'shape'),
    [
        *((make(), (8, 64)) for name, make in MODELS.items()),
        (nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3), nn.ConvTranspose2d(8, 4, 3, 2)), (2, 3, 17, 17)),
    ],
)
def test_flops(model, shape):
    x = torch.randn(shape)
    result = profile(model, x)
    with FlopCounterMode(display=False) as counter:
        loss = Settings().compute_loss(model(x))
        forward = counter.get_total_flops()
        loss.backward()
    assert (result.flops, result.step_flops) == (forward, counter.get_total_flops())
    assert result.params == sum(parameter.numel() for parameter in model.parameters())
