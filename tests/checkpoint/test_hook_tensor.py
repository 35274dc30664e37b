import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from retiarii_py.checkpoint import HookTensor


@pytest.fixture
def calls():
    seen = []
    with HookTensor.register_hooks(
        before=lambda func, args, kwargs: seen.append(f'>{func.__name__}'),
        after=lambda func, args, kwargs, result: seen.append(f'<{func.__name__}'),
    ):
        yield seen


def test_hooks_surround_each_function(calls):
    y = F.linear(HookTensor(torch.ones(2, 3)), torch.ones(4, 3)).relu()

    assert calls == ['>linear', '<linear', '>relu', '<relu']
    assert type(y) is HookTensor


def test_removed_hooks_stay_silent():
    seen = []
    HookTensor.register_hooks(before=lambda *call: seen.append(call)).remove()
    HookTensor(torch.ones(2)).exp()

    assert seen == []


def test_results_are_wrapped_and_attributes_are_plain():
    source = torch.randn(2, 4, requires_grad=True)
    x = HookTensor(source)
    (x * 3).sum().backward()

    assert {type(t) for t in (*x.chunk(2), x.max(1).values, x.T, torch.cat([x, source]), x[0], 1 - x)} == {HookTensor}
    assert {type(t) for t in (x.data, x.grad, x.view(-1)._base, HookTensor(torch.ones(2))[0]._base)} == {torch.Tensor}
    assert x._base is None
    assert x.contiguous() is x
    assert x.size() == torch.Size([2, 4])
    assert_close(x.grad, torch.full((2, 4), 3.0))
    assert x.grad is source.grad


def test_can_be_made_to_require_gradients():
    x = HookTensor(torch.ones(3)).requires_grad_()
    (x * x).sum().backward()

    assert_close(x.grad, torch.full((3,), 2.0))
    assert_close(torch.autograd.grad((x * 5).sum(), x)[0], torch.full((3,), 5.0))


@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    x = HookTensor(torch.ones(3, requires_grad=True))
    twin = duplicate(x)
    twin.data.zero_()

    assert type(twin) is HookTensor and twin.requires_grad
    assert x.tolist() == [1, 1, 1]


def set_row(x, y):
    x[0] = y[1]


def add_assign(x, y):
    x += y


WRITES = [
    lambda x, y: x.add_(y, alpha=2),
    lambda x, y: x.sub_(y),
    lambda x, y: x.mul_(y),
    lambda x, y: x.div_(y),
    lambda x, y: x.mul_(y).sigmoid_(),
    lambda x, y: F.relu(x, True),
    lambda x, y: nn.Hardswish(inplace=True)(x),
    lambda x, y: x.transpose_(0, 1).add_(y),
    set_row,
    add_assign,
]


@pytest.mark.parametrize('write', WRITES)
def test_a_write_keeps_its_effect_and_gradient_but_not_the_storage(write):
    def run(wrap):
        torch.manual_seed(0)
        a, y = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        source = a * 1
        x = wrap(source)
        write(x, y)
        (x.square().sum() + y.sum()).backward()
        return (x.data, a.grad, y.grad), torch.equal(source, a)

    (expected, _), (actual, untouched) = run(lambda t: t), run(HookTensor)

    assert_close(actual, expected)
    assert untouched


def test_out_arguments_and_updates_without_gradients():
    source = torch.ones(2, requires_grad=True)
    x, out = HookTensor(source), HookTensor(torch.zeros(2))
    with torch.no_grad():
        assert x.sub_(3) is x
        assert torch.add(x, 1, out=out) is out
    (x * x).sum().backward()

    assert (source.tolist(), x.tolist(), out.tolist(), x.grad.tolist()) == ([1, 1], [-2, -2], [-1, -1], [-4, -4])


def test_a_write_that_a_live_view_would_miss_is_refused():
    x = HookTensor(torch.zeros(2, 2))
    row = x[0]
    for target in (x, row):
        with pytest.raises(RuntimeError, match='add_ .* would not see'):
            target.add_(1)
    del row, target

    assert x.add_(1).sum() == 4


def test_views_that_nobody_else_can_read_may_be_written():
    weight = torch.ones(2, 2, requires_grad=True)
    first, second = (HookTensor(torch.ones(2, 2)) * weight).chunk(2, dim=1)
    first.mul_(2)
    flat = (first + second).flatten().relu_()

    assert flat.tolist() == [3, 3]


def test_custom_functions_see_the_written_value():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    source = torch.ones(2, requires_grad=True)
    x = HookTensor(source) + 0
    x.mul_(5)
    Double.apply(x).mul_(3).sum().backward()

    assert source.grad.tolist() == [30, 30]


@pytest.mark.parametrize('reentrant', [False, True])
def test_hooks_fire_when_a_checkpoint_recomputes(calls, reentrant):
    source = torch.randn(3, requires_grad=True)
    loss = checkpoint(lambda x: x.sin().cos(), HookTensor(source), use_reentrant=reentrant).sum()
    calls.clear()
    loss.backward()

    assert '>sin' in calls and '<sin' in calls
    assert_close(source.grad, -source.sin().sin() * source.cos())


def test_a_checkpoint_may_begin_with_a_write():
    source = torch.randn(3, requires_grad=True)
    checkpoint(lambda x: x.mul_(2).sin(), HookTensor(source) + 0, use_reentrant=False).sum().backward()

    assert_close(source.grad, 2 * (2 * source).cos())


def test_bad_arguments():
    with pytest.raises(TypeError, match='not list'):
        HookTensor([1.0])
    with pytest.raises(TypeError, match='callable'):
        HookTensor.register_hooks(before='log')
