"""What is built on predicted time: the command, the fx view, plans and the calibration."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from retiarii_py.checkpoint import apply_plan, find_plan
from retiarii_py.cli import main
from retiarii_py.cli.doctor import calibration
from retiarii_py.profiler import profile
from retiarii_py.profiler.cuda.gpus import find_gpu, local_gpu
from retiarii_py.profiler.fx import MetaInfoProp, symbolic_trace
from retiarii_py.profiler.timing.constants import shipped_table
from retiarii_py.profiler.timing.model import TimeModel, time_model
from tests.profiler.models import meta

LINEAR = ['profile', 'torch.nn:Linear', '--arg', 'in_features=65536', '--arg', 'out_features=32768']


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    path = tmp_path / 'settings' / 'calibration.json'
    monkeypatch.setenv('RETIARII_CALIBRATION', str(path))
    time_model.cache_clear()
    yield path
    time_model.cache_clear()


def test_the_command_compares_gpus(capsys):
    command = [*LINEAR, '--input', '512x65536', '--gpu', 'T4, H100']
    assert main([*command, '--json']) == 0
    small, large = json.loads(capsys.readouterr().out).values()
    assert (small['fits'], small['largest_batch'], large['fits']) == (False, 0, True)
    assert large['largest_batch'] > 512
    assert small['step_time'] > 5 * large['step_time']
    assert main(command) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ['T4', 'H100'] in rows
    assert ['fits', 'no', 'yes'] in rows
    assert main([*command[:-1], 'T4,']) != 0


def test_the_nodes_of_a_graph_share_the_time_of_the_passes():
    with torch.device('meta'):
        model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.RMSNorm(4096), nn.Linear(4096, 1024))
    x = meta(16384, 1024)
    traced = symbolic_trace(model, x)
    MetaInfoProp(traced, gpu='A100').run(x)
    infos = [node.meta['info'] for node in traced.graph.nodes if node.op.startswith('call')]
    phases = profile(model, x, gpu='A100').time_by_phase
    assert min(min(info.fwd_time, info.bwd_time) for info in infos) > 2 * 16384 * 4096 * 4 / 2039e9
    assert sum(info.fwd_time for info in infos) == pytest.approx(phases['forward'], rel=0.02)
    assert sum(info.bwd_time for info in infos) == pytest.approx(phases['backward'], rel=0.02)


def test_a_plan_by_time_knows_that_norms_are_not_free():
    def block():
        return nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Softmax(0)

    with torch.device('meta'):
        model = nn.Sequential(*(layer for _ in range(6) for layer in block()))
    x = meta(1 << 19, 64)
    keywords = {'gpu': 'A100'}
    limit = profile(model, x, **keywords).peak_reserved * 3 // 4
    by_flops, by_time = (
        profile(apply_plan(model, find_plan(model, x, limit, cost=cost, **keywords)), x, **keywords)
        for cost in ('flops', 'predicted_time')
    )
    assert by_time.fits(limit)
    assert by_time.step_time < by_flops.step_time
    assert by_time.step_flops > by_flops.step_flops


def calibrate_on(monkeypatch, gpu, kind, scales):
    """Run the calibration on a stand-in for `gpu`, which is slower than the shipped constants say by `scales`."""
    truth = TimeModel(gpu, shipped_table(), scales)

    def stopwatch(inputs, device):
        return lambda model: truth.time(profile(model, inputs, gpu=kind, training=False).timing.operators).total

    monkeypatch.setattr(calibration, 'MeasuredLatency', stopwatch)
    monkeypatch.setattr(calibration, 'find_gpu', lambda name: find_gpu(name) if name else gpu)
    return truth, list(calibration.calibrate(SimpleNamespace(kind=kind)))


@pytest.mark.parametrize(
    ('name', 'kind', 'multiprocessors'), [('NVIDIA A10', 'NVIDIA A10', 72), ('NVIDIA Unheard-Of', 'sm_86', 40)]
)
def test_a_calibration_is_saved_and_then_used(name, kind, multiprocessors, monkeypatch):
    def predict(gpu):
        layer = nn.TransformerEncoderLayer(1024, 16, batch_first=True, device='meta')
        return profile(layer, meta(32, 512, 1024), gpu=gpu, precision='fp16')

    other = predict('T4').step_time
    scales = {'host': 0.5, 'memory': 1.3, 'fp32': 1.5, 'tensor': 2.0, 'scalar': 1.2}
    truth, found = calibrate_on(monkeypatch, local_gpu(name, (8, 6), multiprocessors, 24 << 30), kind, scales)
    assert found[0].facts == pytest.approx(scales, rel=0.02)
    result = predict(kind)
    assert result.step_time == pytest.approx(truth.time(result.timing.operators).total, rel=0.05)
    assert 'times are calibrated' in str(result)
    assert predict('T4').step_time == other


def test_times_from_a_busy_gpu_are_not_saved(monkeypatch, saved):
    _, found = calibrate_on(monkeypatch, find_gpu('A10'), 'A10', {'tensor': 30})
    assert [finding.severity for finding in found] == ['problem']
    assert not saved.exists()


@pytest.mark.parametrize('text', ['{', '[]', '{"A10": {"host": 2, "constants": 1}}'])
def test_an_unusable_calibration_is_reported_and_left_out(text, saved):
    saved.parent.mkdir()
    saved.write_text(text)
    with pytest.warns(UserWarning, match='is not used'):
        assert time_model(find_gpu('A10')).scales == {}
