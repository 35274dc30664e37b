import copy
import inspect
import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.proxy import TraceError
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from retiarii_py.profiler import on_meta
from retiarii_py.profiler.fx import MetaProxy, symbolic_trace


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.linear = nn.Linear(6, 6)
        self.lstm = nn.LSTM(6, 6)
        self.register_buffer('steps', torch.zeros(()))
        self.scale = torch.full((6,), 2.0)

    def forward(self, x, mask=None):
        return self.body(self, x if mask is None else x * mask)


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, grad: grad * 3)


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda x, factor: (x * factor, x + 1))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]))
    backward = staticmethod(lambda ctx, grad, _: (grad * ctx.saved_tensors[0], None))


sign = Sign.apply
OFFSET = torch.arange(6.0)


def assigns(net, x):
    out = torch.zeros(x.shape[0], 6, device=x.device, dtype=x.dtype)
    out[:, :3] = net.linear(x)[:, 3:]
    out[0] += 1
    return out


def writes_through_an_alias(net, x):
    y = net.linear(x)
    alias, width = y[:, :2], x.size(1)
    y += 1
    half = width
    half //= 2
    return alias * width + half


def freezes(net, x):
    with torch.no_grad():
        frozen = net.linear(x)
    return net.linear(x) * frozen


def counts(net, x):
    net.steps += 1
    return net.linear(x) * net.steps


def recurrent(net, x):
    out, (h, c) = net.lstm(net.linear(x))
    a, b = out.chunk(2, dim=-1)
    return torch.cat([b, a], -1) + h + c + out.max(0).values


BODIES = [
    assigns,
    writes_through_an_alias,
    freezes,
    counts,
    recurrent,
    lambda net, x: net.linear(x).view(len(x), 2, -1) / len(x),
    lambda net, x: net.linear(x) if x.dim() == 2 and x.dtype is torch.float32 and x.shape[0] > 1 else x,
    lambda net, x: sum(net.linear(x)[:, i] * i for i in range(x.shape[1])),
    lambda net, x: net.linear(x).reshape(*x.shape[:-1], 3, 2) / math.sqrt(x.size(-1)),
    lambda net, x: net.linear(x) if isinstance(x, torch.Tensor) and torch.is_tensor(x) else x,
    lambda net, x: net.linear(x) + torch.rand(6) + torch.randn(x.size(0), 1) + OFFSET * net.scale,
    lambda net, x: F.linear(x, net.linear.weight.T).to(next(net.parameters()).device) + nn.ReLU()(net.linear(x)),
    lambda net, x: sign(net.linear(x)),
    lambda net, x: F.linear(x, Sign.apply(net.linear.weight)) + torch.no_grad()(sign)(net.linear(x)),
    lambda net, x: Scale.apply(net.linear(x), 2)[0],
    lambda net, x: net.linear(x)[x > 0] * x.max().item(),
    lambda net, x: checkpoint(net.linear, x, use_reentrant=False),
]


@pytest.mark.parametrize('body', BODIES)
def test_the_trace_computes_what_the_model_does_at_any_batch_size(body):
    model = Net(body)
    twin = copy.deepcopy(model)
    traced = symbolic_trace(twin, torch.empty(4, 6, device='meta'))

    for batch in (4, 5):
        x, results = torch.randn(batch, 6), []
        for module in (model, traced):
            torch.manual_seed(batch)
            results.append(module(x))
            results[-1].sum().backward()
        assert_close(*results)
        assert_close(model.linear.weight.grad, twin.linear.weight.grad)
        assert model.steps == twin.steps


def test_a_proxy_answers_questions_about_its_tensor():
    seen = []

    def look(net, x):
        seen.extend([type(x), x.meta.is_meta, len(x) == 4, x.shape == (4, 6), x.dtype, x.dim(), int(x.numel())])
        seen.extend([f'{x.size(1)}', x.device.type])
        return x

    symbolic_trace(Net(look), torch.ones(4, 6))

    assert seen == [MetaProxy, True, True, True, torch.float32, 2, 24, '6', 'cpu']


def test_inputs_that_would_take_another_path_are_refused():
    traced = symbolic_trace(Net(lambda net, x: torch.stack([row * 2 for row in x])), torch.ones(4, 6))

    assert traced(torch.ones(4, 6)).sum() == 48
    with pytest.raises(RuntimeError, match=r'test_trace.py:\d+ .* traced with 4, but these inputs give 5'):
        traced(torch.ones(5, 6))


@pytest.mark.parametrize(
    'body',
    [
        lambda net, x: x if x.sum() > 0 else -x,
        lambda net, x: x if x.sum().item() > 0 else -x,
        lambda net, x: x if net.steps else -x,
        lambda net, x: [x for _ in range(x.nonzero().shape[0])],
    ],
)
def test_a_branch_on_a_value_names_the_line(body):
    call = nn.Module.__call__
    with pytest.raises(TraceError, match=f'test_trace.py:{inspect.getsourcelines(body)[1]} '):
        symbolic_trace(Net(body), torch.ones(4, 6))

    assert nn.Module.__call__ is call and 'len' not in globals()


Pair = namedtuple('Pair', 'first second')


@dataclass
class Result:
    pair: Pair
    named: OrderedDict


def test_structured_inputs_and_outputs():
    class Structured(nn.Module):
        def forward(self, batch, negate, *, scale):
            x = -batch['x'] if negate else batch['x']
            return Result(Pair(x, batch['rest'][0] * scale), OrderedDict(total=x.sum()))

    batch = {'x': torch.ones(2), 'rest': [torch.ones(1)]}
    result = symbolic_trace(Structured(), batch, True, scale=2.0)(batch, True, scale=3.0)

    assert (result.pair.first.tolist(), result.pair.second.item(), result.named['total'].item()) == ([-1, -1], 3, -2)


def test_tracing_leaves_no_mark():
    def remember(net, x):
        net.last = x
        return counts(net, x) + torch.rand(1) + OFFSET

    model = nn.Sequential(Net(remember), nn.BatchNorm1d(6, momentum=None))
    state, attributes, seed = copy.deepcopy(model.state_dict()), set(vars(model[0])), torch.get_rng_state()
    symbolic_trace(model, torch.ones(4, 6))

    assert_close(model.state_dict(), state)
    assert set(vars(model[0])) == attributes
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_module_with_an_autocast_block_stays_whole():
    def low(net, x):
        with torch.autocast('cpu', torch.bfloat16):
            return net.linear(x)

    traced = symbolic_trace(nn.Sequential(Net(low), nn.ReLU()), torch.ones(4, 6))

    assert traced(torch.ones(4, 6)).dtype == torch.bfloat16


def test_nodes_name_their_module_in_a_model_built_on_meta():
    with on_meta():
        model = nn.Sequential(OrderedDict(block=Net(lambda net, x: x + net.linear(x))))
    graph = symbolic_trace(model, torch.empty(4, 6)).graph

    assert [node.meta['module'] for node in graph.nodes] == ['', 'block.linear', 'block', '']


def test_bad_arguments():
    with pytest.raises(TypeError, match='do not match Linear.forward'):
        symbolic_trace(nn.Linear(2, 2))
    with pytest.raises(TypeError, match='not function'):
        symbolic_trace(lambda x: x, torch.ones(1))
    with pytest.raises(RuntimeError, match='reduction dim|cannot be multiplied'):
        symbolic_trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 3))
