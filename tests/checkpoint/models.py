"""Small models that are hard to recompute, and a comparison of training with and without a plan."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from retiarii_py.checkpoint import LimitTooLow, find_plan

WIDTH, DEPTH = 16, 5
LARGE = torch.empty(1 << 20, WIDTH, device='meta')  # plans are made for this batch, and run on small ones


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)
        self.register_buffer('mean', torch.zeros(WIDTH))
        self.register_buffer('variance', torch.ones(WIDTH))
        self.calls, self.config = 0, SimpleNamespace(scale=1.0)

    def branch(self, x):
        return self.second(self.dropout(F.gelu(self.norm(self.first(x)))))

    def forward(self, x):
        return self.body(self, x)


def residual(block, x):
    return x + block.branch(x)


def starts_in_place(block, x):
    x = x.mul_(1.5)
    x += 1
    return block.branch(x)


def functional_norm(block, x):
    return block.branch(F.batch_norm(x, block.mean, block.variance, training=block.training))


def reads_what_it_updates(block, x):
    with torch.no_grad():
        block.mean.mul_(0.5).add_(x.mean(0))
    return block.branch(x - block.mean)


def rebinds_a_buffer(block, x):
    block.mean = 0.5 * block.mean + x.detach().mean(0)
    return block.branch(x - block.mean)


def counts_calls(block, x):
    block.calls += 1
    return block.branch(x * block.calls)


def python_random(block, x):
    return x + block.branch(x * random.random())


def freezes_its_norm_for_a_while(block, x):
    training = block.norm.training
    block.norm.eval()
    x = block.branch(x).tanh()
    block.norm.train(training)
    return x


def called_twice(block, x):
    return block.branch(block.branch(x))


def own_checkpoint(block, x):
    return block.branch(checkpoint(block.second, x, use_reentrant=False))


def depends_on_batch(block, x):
    return block.branch(x) if len(x) % 2 else x + block.branch(x.view(len(x), 2, -1).flip(1).flatten(1))


class RoundThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


def custom_function(block, x, round_through=RoundThrough.apply):
    return block.branch(round_through(x))


BODIES = [
    residual,
    starts_in_place,
    functional_norm,
    reads_what_it_updates,
    rebinds_a_buffer,
    counts_calls,
    python_random,
    freezes_its_norm_for_a_while,
    called_twice,
    own_checkpoint,
    depends_on_batch,
    custom_function,
]


class Stack(nn.Module):
    def __init__(self, body=residual):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(body) for _ in range(DEPTH)))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))

    def predict(self, x):
        return self(x).argmax(1)


class Untraceable(Stack):
    def forward(self, x):
        if torch.ones(()).item() > 0:
            return super().forward(x)
        return x


class Looping(Stack):
    """Untraceable, and with blocks in a list."""

    def __init__(self, body=residual):
        super().__init__(body)
        self.blocks = nn.ModuleList(self.blocks)

    def forward(self, x):
        x = self.stem(x) * torch.ones(()).item()
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def smallest(model, inputs=LARGE, **keywords):
    with pytest.raises(LimitTooLow) as error:
        find_plan(model, inputs, 1, **keywords)
    return error.value.smallest


def tightest(model, inputs=LARGE, **keywords):
    plan = find_plan(model, inputs, smallest(model, inputs, **keywords), **keywords)
    assert plan.segments
    return plan


def step(model, x, seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    model.zero_grad()
    output = model(**x) if isinstance(x, dict) else model(x.clone())
    output = getattr(output, 'logits', output)
    output.float().square().mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return output, gradients, copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.random()


def assert_same_training(planned, reference, batches=None):
    assert list(planned.state_dict()) == list(reference.state_dict())
    for seed, x in enumerate(batches or [torch.randn(size, WIDTH) for size in (8, 8, 5)]):
        assert_close(step(planned, x, seed), step(reference, x, seed), rtol=0, atol=0)


class UNet(nn.Module):
    def __init__(self, levels=4):
        super().__init__()

        def stage(inputs):
            layers = [nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()]
            return nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())

        self.down = nn.ModuleList(stage(WIDTH) for _ in range(levels + 1))
        self.up = nn.ModuleList(stage(2 * WIDTH) for _ in range(levels))

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for stage, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = stage(torch.cat([x, skip], 1))
        return x
