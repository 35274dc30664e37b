import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retiarii_py.profiler import Latency, MeasuredLatency, Phase, profile
from retiarii_py.profiler.cuda.gpus import KNOWN_GPUS, find_gpu


def meta(*shape, **keywords):
    return torch.empty(*shape, device='meta', **keywords)


def mlp(width=1024):
    with torch.device('meta'):
        return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def forward(function, *inputs, gpu='A100', **keywords):
    model = function if isinstance(function, nn.Module) else Calls(function)
    return profile(model, inputs, gpu=gpu, training=False, **keywords)


def bound(result):
    return max(result.time_by_bound, key=result.time_by_bound.get)


def test_phases_modules_and_bounds_each_add_up_to_the_step():
    result = profile(mlp(), meta(8192, 1024), gpu='A100')
    phases = result.time_by_phase
    assert list(phases) == [Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, Phase.OPTIMIZER]
    assert 1.2 < phases[Phase.BACKWARD] / phases[Phase.FORWARD] < 2.5
    for parts in (phases, result.time_by_bound, result.time_by_module()):
        assert sum(parts.values()) == pytest.approx(result.step_time)
    low, high = result.step_time_range
    assert low < result.step_time < high
    assert 'Bound by compute' in str(result)


def test_what_bounds_a_step():
    assert bound(forward(torch.mm, meta(4096, 4096), meta(4096, 4096))) == 'compute'
    assert bound(forward(torch.relu, meta(1 << 28))) == 'memory'
    assert bound(forward(mlp(32), meta(1, 32))) == 'host'


def test_a_small_batch_is_no_quicker_than_a_somewhat_larger_one():
    one, many = (forward(mlp(64), meta(batch, 64)).step_time for batch in (1, 32))
    assert many == pytest.approx(one, rel=0.1)


@pytest.mark.parametrize('gpu', KNOWN_GPUS, ids=lambda gpu: gpu.name)
def test_no_gpu_beats_its_data_sheet_or_falls_far_short(gpu):
    assert find_gpu(gpu.name) == gpu
    sheet = gpu.sheet
    peaks = {torch.float32: sheet.fp32_tflops, torch.float16: max(sheet.tensor_tflops, sheet.fp32_tflops)}
    for dtype, peak in peaks.items():
        square = meta(8192, 8192, dtype=dtype)
        assert 0.2 < 2 * 8192**3 / forward(torch.mm, square, square, gpu=gpu.name).step_time / (peak * 1e12) <= 1.1
    x = meta(1 << 29)
    assert 0.5 < 2 * x.nbytes / forward(torch.relu, x, gpu=gpu.name).step_time / (sheet.bandwidth_gb_s * 1e9) <= 1


def test_data_sheets_agree_with_their_multiprocessors_and_clocks():
    gigahertz = {6: (1.0, 1.8), 7: (1.3, 1.8), 8: (1.4, 2.65), 9: (1.7, 2.0), 10: (1.9, 2.1), 12: (2.2, 2.65)}
    for gpu in KNOWN_GPUS:
        sheet = gpu.sheet
        lanes = 64 if gpu.capability in ((6, 0), (7, 0), (7, 5), (8, 0)) else 128
        low, high = gigahertz[gpu.capability[0]]
        assert low <= sheet.fp32_tflops * 1000 / (2 * lanes * sheet.multiprocessors) <= high, gpu.name
        ratio = sheet.tensor_tflops / sheet.fp32_tflops  # a power of two, but for the clock at which each is quoted
        assert any(ratio == pytest.approx(exact, rel=0.14) for exact in (0, 2, 4, 8, 16, 32)), gpu.name


@pytest.mark.parametrize(('gpu', 'precision'), [('T4', 'bf16'), ('V100', 'bf16'), ('GTX 1080', 'fp16'), ('P4', 'fp16')])
def test_a_precision_that_the_gpu_lacks_is_not_fast(gpu, precision):
    full, half = (forward(mlp(4096), meta(8192, 4096), gpu=gpu, precision=each) for each in ('fp32', precision))
    assert half.step_time > 0.9 * full.step_time
    assert any('no tensor cores' in note for note in half.time_notes)


def test_tf32_follows_the_setting_of_torch():
    def seconds():
        return [forward(mlp(4096), meta(8192, 4096), gpu=gpu).step_time for gpu in ('A100', 'V100')]

    before = seconds()
    torch.set_float32_matmul_precision('high')
    try:
        after = seconds()
    finally:
        torch.set_float32_matmul_precision('highest')
    assert after[0] < before[0] / 3
    assert after[1] == before[1]


def test_a_gpu_that_was_never_timed_says_so_and_has_a_wider_range():
    def width(result):
        low, high = result.step_time_range
        return high / low

    timed, scaled, laptop = (
        forward(mlp(4096), meta(8192, 4096), gpu=gpu, precision='fp16')
        for gpu in ('RTX 4090', 'RTX 4070', 'NVIDIA GeForce RTX 4090 Laptop GPU')
    )
    assert timed.time_notes == ()
    assert 'no RTX 4070 was timed' in str(scaled)
    assert 'scaled from the RTX 4090' in str(laptop)
    assert width(timed) < width(scaled)
    assert timed.step_time < scaled.step_time


@pytest.mark.parametrize(
    ('name', 'model'),
    [
        ('NVIDIA A100-PCIE-40GB', 'A100 PCIe 40GB'),
        ('NVIDIA A100 80GB PCIe', 'A100 PCIe'),
        ('NVIDIA A100-SXM4-80GB', 'A100'),
        ('NVIDIA H100 80GB HBM3', 'H100'),
        ('rtx2080ti', 'RTX 2080 Ti'),
        ('NVIDIA TITAN Xp', 'Titan Xp'),
        ('NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition', 'RTX PRO 6000 Max-Q'),
    ],
)
def test_variants_have_their_own_data_sheets(name, model):
    assert find_gpu(name).name == model


def test_causal_attention_skips_half_the_blocks():
    q = meta(8, 16, 4096, 64, dtype=torch.float16)
    full = forward(F.scaled_dot_product_attention, q, q, q)
    causal = forward(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), q, q, q)
    assert 0.45 < causal.step_time / full.step_time < 0.65


def test_channels_last_spares_the_transposes():
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), meta(256, 64, 56, 56)
    plain = forward(layer, x, precision='fp16').step_time
    assert forward(layer, x.contiguous(memory_format=torch.channels_last), precision='fp16').step_time < plain


def test_an_optimizer_of_ones_own_takes_as_long_as_the_built_in_one():
    model, x = mlp(8192), meta(2, 8192)
    named, own = (profile(model, x, optimizer=each).time_by_phase['optimizer'] for each in ('adam', torch.optim.Adam))
    assert own == pytest.approx(named, rel=0.15)


def test_empty_tensors_and_steps_without_kernels():
    assert forward(lambda x: x, meta(3)).step_time == 0
    assert 'no kernel runs' in str(forward(lambda x: x, meta(3)))
    assert profile(mlp(8), meta(0, 8)).step_time > 0


def test_latency_is_the_time_of_a_forward_pass():
    with pytest.warns(UserWarning, match='timed only at another precision') as caught:
        latency = pickle.loads(pickle.dumps(Latency(torch.zeros(64, 1024), gpu='T4', precision='fp16')))
        seconds = latency(mlp())
    # It warns where it is made, as scoring processes are not heard.
    assert [warning.filename for warning in caught] == [__file__]
    assert latency.weightless
    with pytest.warns(UserWarning, match='no tensor cores for float16'), pytest.warns(UserWarning, match='no P40 was'):
        Latency(meta(1), gpu='P40', precision='fp16')
    assert seconds == forward(mlp(), meta(64, 1024), gpu='T4', precision='fp16').step_time
    with pytest.raises(ValueError, match='unknown gpu'):
        Latency(meta(1), gpu='T5')


def test_latency_keeps_the_size_of_a_local_gpu_that_is_not_known(monkeypatch):
    card = SimpleNamespace(name='NVIDIA RTX A2000', major=8, minor=6, multi_processor_count=26, total_memory=6 << 30)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, 'is_available', lambda: True)
        patch.setattr(torch.cuda, 'current_device', lambda: 0)
        patch.setattr(torch.cuda, 'get_device_properties', lambda index: card)
        with pytest.warns(UserWarning, match='the data sheet of the NVIDIA RTX A2000 is not known'):
            local = pickle.loads(pickle.dumps(Latency(meta(8192, 4096), gpu=None)))
    assert local(mlp(4096)) > 2 * forward(mlp(4096), meta(8192, 4096), gpu='sm_86').step_time
    with pytest.raises(ValueError, match='one GPU'):
        Latency(meta(1), gpu='T4,A100')
    with pytest.raises(TypeError, match='inputs must be a tensor'):
        Latency((1, 3, 224, 224), gpu='T4')


def test_measured_latency_runs_a_copy_in_eval_mode():
    seen = []
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    model.register_forward_hook(lambda module, args, output: seen.append((module.training, output.requires_grad)))
    latency = MeasuredLatency(meta(2, 4))
    state = torch.get_rng_state()
    assert latency.device == 'cpu'
    assert latency(model) > 0
    assert len(seen) >= 10
    assert set(seen) == {(False, False)}
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match='real device'):
        MeasuredLatency(meta(1), device='gpu')


def test_a_recurrent_layer_takes_its_steps_one_after_another():
    layer = nn.LSTM(256, 256, num_layers=2, bidirectional=True, proj_size=128, device='meta')
    wide, long = (profile(layer, meta(*shape, 256), gpu='A100') for shape in ((8, 512), (512, 8)))
    assert wide.step_flops == long.step_flops
    assert long.step_time > 3 * wide.step_time
