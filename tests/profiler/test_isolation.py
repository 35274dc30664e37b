"""Profiling leaves no trace, and does not depend on what surrounds it."""

import copy
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from retiarii_py.profiler import compatibility, is_compatible_with_meta, on_meta, profile, support
from retiarii_py.profiler.recording import memo
from tests.profiler.models import Lambda, cnn, figures, meta

IMAGES = meta(8, 3, 32, 32)


def generators():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize('fails', [False, True])
def test_a_real_model_is_untouched(fails):
    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.last = self.body(x) * random.random() * np.random.rand() * torch.rand(())
        return self.last.view(7) if fails else self.last

    model = Lambda(forward, body=cnn(), calls=0, seen=[])
    model.body(torch.randn(2, 3, 8, 8)).sum().backward()
    model.eval().body[1].train()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    gradients, modes = copy.deepcopy([p.grad for p in model.body.parameters()]), [m.training for m in model.modules()]
    names, before = set(vars(model)), generators()

    if fails:
        with pytest.raises(RuntimeError, match='invalid for input'):
            profile(model, IMAGES)
    else:
        assert str(profile(model, IMAGES, precision='fp16')) == str(profile(model, IMAGES, precision='fp16'))

    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.body.parameters()], gradients, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert (model.calls, model.seen, set(vars(model))) == (0, [], names)
    assert generators() == before
    assert gc.isenabled()
    assert torch.backends.mha.get_fastpath_enabled()
    assert not torch.is_autocast_enabled('cuda')


@pytest.mark.parametrize('device', ['cpu', 'meta'])
def test_a_loss_with_weights_of_its_own(device):
    head = nn.Linear(10, 4, device=device)
    results = [figures(profile(cnn(), IMAGES, loss=lambda y: head(y).sum())) for _ in range(2)]
    assert results[0] == results[1]
    assert head.weight.grad is None


@pytest.mark.parametrize(
    'context',
    [torch.no_grad, torch.inference_mode, on_meta, lambda: torch.device('meta'), lambda: torch.autocast('cpu')],
)
def test_the_callers_modes_do_not_matter(context):
    expected = figures(profile(cnn(), IMAGES))
    with context():
        assert figures(profile(cnn(), IMAGES)) == expected


def test_threads_profile_one_model():
    model = cnn()

    def score(batch):
        return figures(profile(model, meta(batch, 3, 32, 32), precision='bf16'))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score, range(2, 26))) == list(map(score, range(2, 26)))


def test_another_thread_trains_for_real_meanwhile():
    results = []

    def train():
        layer = nn.Linear(4, 4)
        with torch.autocast('cpu', torch.bfloat16):
            y = layer(torch.ones(2, 4))
        y.sum().backward()
        results.append((y.dtype, layer.bias.grad.tolist()))

    def forward(self, x):
        (thread := threading.Thread(target=train)).start()
        thread.join()
        return self.linear(x)

    assert profile(Lambda(forward), meta(8, 16), precision='fp16').flops == 2 * 8 * 16 * 16
    assert results == [(torch.bfloat16, [2.0] * 4)]


def test_the_memo_is_bounded_and_changes_no_figure(monkeypatch):
    warm = [profile(cnn(), IMAGES).timeline() for _ in range(2)]
    monkeypatch.setattr(memo, '_memo', type(memo._memo)())
    monkeypatch.setattr(memo, 'MAX_ENTRIES', 5)
    assert profile(cnn(), IMAGES).timeline() == warm[0] == warm[1]
    assert len(memo._memo) == 5


def test_compatibility(monkeypatch):
    assert is_compatible_with_meta()
    monkeypatch.setattr(support, 'is_compatible_with_meta', lambda: False)
    assert compatibility(is_backward_compatible=True)(abs)(-1) == 1
    with pytest.raises(RuntimeError) as caught:
        profile(cnn(), IMAGES)
    assert 'profile' in str(caught.value)
    assert torch.__version__ in str(caught.value)
