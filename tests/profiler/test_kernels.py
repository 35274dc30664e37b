"""Where CUDA keeps or borrows other tensors than the meta device does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from retiarii_py._util.torch_compat import TORCH_VERSION
from retiarii_py.profiler import profile
from retiarii_py.profiler.cuda.gpus import find_gpu
from tests.profiler.models import Lambda, kept, meta, operators

LOSS = 4


def step(model, *shape, **keywords):
    return profile(model, meta(*shape).requires_grad_(), **{'gpu': 'L40S', **keywords})


@pytest.mark.parametrize(('inplace', 'itemsize'), [(False, 1), (True, 4)])
def test_dropout_keeps_a_boolean_mask(inplace, itemsize):
    assert kept(step(Lambda(lambda self, x: F.dropout(x + 1, 0.5, inplace=inplace)), 1000)) == 1000 * itemsize + LOSS


def attend(**options):
    return Lambda(lambda self, x: F.scaled_dot_product_attention(x, x, x, **options))


def attention_kernel(result):
    return next((name.split('_')[4] for name in operators(result) if name.startswith('_scaled_dot')), 'math')


@pytest.mark.parametrize(
    ('gpu', 'precision', 'shape', 'options', 'kernel'),
    [
        ('L40S', 'fp16', (2, 4, 128, 64), {}, 'flash'),
        ('L40S', 'bf16', (2, 4, 128, 60), {'is_causal': True}, 'flash'),
        ('L40S', 'fp32', (2, 4, 128, 64), {}, 'efficient'),
        ('L40S', 'fp16', (2, 4, 128, 64), {'attn_mask': torch.ones(128, 128, dtype=torch.bool)}, 'efficient'),
        ('L40S', 'fp16', (2, 4, 128, 200), {}, 'efficient'),
        ('A100', 'fp16', (2, 4, 128, 200), {}, 'flash'),
        ('H100', 'bf16', (2, 4, 128, 64), {}, 'cudnn' if TORCH_VERSION >= (2, 11) else 'flash'),
        ('T4', 'fp16', (2, 4, 128, 64), {}, 'efficient'),
        ('T4', 'bf16', (2, 4, 128, 64), {}, 'math'),
        ('L40S', 'fp32', (2, 4, 128, 30), {}, 'math'),
        ('L40S', 'fp16', (8, 128, 64), {}, 'flash' if TORCH_VERSION >= (2, 14) else 'math'),
    ],
)
def test_the_choice_of_attention(gpu, precision, shape, options, kernel):
    result = step(attend(**options), *shape, gpu=gpu, precision=precision)
    assert attention_kernel(result) == kernel
    assert result.flops == 4 * 8 * 128 * 128 * shape[-1]


@pytest.mark.parametrize(('precision', 'mask'), [('fp32', None), ('bf16', torch.ones(1024, 1024, dtype=torch.bool))])
def test_grouped_queries_where_flash_attention_cannot_run(precision, mask):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], attn_mask=mask, enable_gqa=True)

    result = step(Lambda(forward), 2, 8, 1024, 64, precision=precision)
    fused = TORCH_VERSION >= (2, 14)
    assert attention_kernel(result) == ('efficient' if fused else 'math')
    assert (result.peak_allocated < 2 * 8 * 1024 * 1024 * 4) == fused  # less than the attention weights alone
    assert result.flops == 4 * 2 * 8 * 1024 * 1024 * 64


def test_only_math_attention_keeps_the_weights():
    shape, weights = (2, 4, 1024, 64), 2 * 4 * 1024 * 1024 * 4
    assert kept(step(attend(), *shape)) == pytest.approx(2 * 4 * 1024 * (64 + 1) * 4, abs=64)  # output and logsumexp
    with sdpa_kernel(SDPBackend.MATH):
        plain, dropped = kept(step(attend(), *shape)), kept(step(attend(dropout_p=0.1), *shape))
    assert plain > weights
    assert dropped - plain == weights * 5 // 4


@pytest.mark.parametrize(('need_weights', 'kernel'), [(True, 'math'), (False, 'flash')])
def test_multihead_attention(need_weights, kernel):
    model = Lambda(lambda self, x: self.mha(x, x, x, need_weights=need_weights)[0], mha=nn.MultiheadAttention(64, 4))
    assert attention_kernel(step(model, 128, 2, 64, precision='fp16')) == kernel


@pytest.mark.parametrize(('precision', 'name'), [('fp16', 'cudnn_batch_norm'), ('bf16', 'native_batch_norm')])
def test_batch_norm(precision, name):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8))
    assert name in operators(step(model, 2, 3, 8, 8, precision=precision))


@pytest.mark.skipif(TORCH_VERSION < (2, 9), reason='the fused kernel came with torch 2.9')
def test_rms_norm_is_fused():
    assert kept(step(nn.RMSNorm(64), 100, 64)) == 100 * 4 + LOSS


def test_a_recurrent_layer_is_one_call_whatever_the_length():
    short, long = (step(nn.LSTM(16, 32, 2), length, 4, 16) for length in (10, 1000))
    assert operators(short) == operators(long)
    assert long.flops == 2 * 4000 * 4 * 32 * (16 + 32 + 32 + 32)
    assert kept(long) > 4000 * 2 * 4 * 32 * 4  # at least the gates of both layers


def test_autocast_casts_a_weight_once_and_honours_the_models_own_blocks():
    dtypes = []

    def forward(self, x):
        with torch.no_grad():
            self.linear(x)
        y = self.linear(self.linear(x))
        with torch.autocast(x.device.type, enabled=False):
            dtypes.extend(t.dtype for t in (y, x @ x.T))
        dtypes.extend(t.dtype for t in (y.softmax(1), F.layer_norm(y, (16,)), y.relu()))
        return y

    result = profile(Lambda(forward), meta(8, 16), precision='fp16')
    assert dtypes == [torch.float16, torch.float32, torch.float32, torch.float32, torch.float16]
    assert kept(result) == (16 * 16 + 2 * 8 * 16 + 1) * 2  # one weight, two inputs and the loss
    assert result.step_flops - result.flops == 3 * 2 * 8 * 16 * 16  # the copy made under no_grad still learns


@pytest.mark.parametrize(('gpu', 'size'), [('L40S', 8519680), ('H100', 32 << 20)])
def test_training_holds_two_cublas_workspaces(gpu, size, monkeypatch):
    def workspaces(**keywords):
        return step(nn.Linear(16, 16), 8, 16, gpu=gpu, **keywords).breakdown['cuBLAS workspaces']

    monkeypatch.delenv('CUBLAS_WORKSPACE_CONFIG', raising=False)
    assert (workspaces(), workspaces(training=False)) == (2 * size, size)
    monkeypatch.setenv('CUBLAS_WORKSPACE_CONFIG', ':16:8')
    assert workspaces() == 2 * 16 * 8 * 1024


def test_cudnn_transposes_unless_the_layout_is_channels_last():
    x, layer = meta(32, 64, 56, 56), nn.Conv2d(64, 64, 3, padding=1)
    plain = profile(layer, x, training=False, gpu='L40S')
    layer, x = layer.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    assert plain.breakdown['temporaries'] == 2 * x.nbytes + layer.weight.nbytes
    assert profile(layer, x, training=False, gpu='L40S').breakdown['temporaries'] == 0


@pytest.mark.parametrize(
    ('name', 'capability'),
    [('l40s', (8, 9)), ('NVIDIA A100-SXM4-80GB', (8, 0)), ('A10', (8, 6)), ('RTX3090', (8, 6)), ('sm_120', (12, 0))],
)
def test_gpu_names(name, capability):
    assert find_gpu(name).capability == capability
