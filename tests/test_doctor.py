"""`retiarii doctor`. Without a GPU, its GPU half runs on the CPU, with stand-ins for NVML and CUDA's counters."""

import json
import os

import pytest
import torch

from retiarii_py import Cost
from retiarii_py.cli import main
from retiarii_py.cli.doctor import predictions
from retiarii_py.cli.doctor.findings import Checkup
from retiarii_py.cli.doctor.gpus import check_gpus
from retiarii_py.cli.doctor.search import check_search
from retiarii_py.cli.doctor.system import check_folder
from retiarii_py.engines.gpu import probe
from retiarii_py.engines.gpu.cards import visible_cards
from retiarii_py.profiler import Measurement, profile
from retiarii_py.profiler.measurement import run_steps
from retiarii_py.profiler.settings import Settings
from retiarii_py.store.store import Store
from tests.engines.conftest import nvml  # noqa: F401

MiB = 1024**2


def texts(findings, severity):
    return '\n'.join(finding.text for finding in findings if finding.severity == severity)


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine without a GPU')
def test_a_machine_without_a_gpu_is_healthy(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(['doctor', '--json', 'found.json']) == 0
    output = capfd.readouterr().out
    assert f'torch {torch.__version__}' in output and '2 of 2 trials succeeded' in output
    assert 'it changes the gradients by 0.00%' in output
    found = json.loads((tmp_path / 'found.json').read_text())
    assert (found['problems'], found['sections']['Predictions'][0]['severity']) == (0, 'skipped')
    assert os.listdir(tmp_path) == ['found.json']


def test_a_driver_that_is_too_old_is_a_problem(nvml, tmp_path, monkeypatch, capsys):  # noqa: F811
    nvml.cards.append(nvml.Card(24))
    monkeypatch.setattr(probe, 'start_cuda', lambda environment: probe.CudaSupport('The driver is too old'))
    for slow in ('check_search', 'check_plan'):
        monkeypatch.setattr(f'retiarii_py.cli.doctor.checkup.{slow}', lambda *arguments: [])
    assert main(['doctor', '--directory', str(tmp_path)]) == 1
    assert 'problem  torch cannot use GPU 0: The driver is too old.' in capsys.readouterr().out


def test_the_folder_and_its_locks(tmp_path):
    (tmp_path / 'file').touch()
    assert 'is not a folder' in texts(check_folder(tmp_path / 'file' / 'runs'), 'problem')
    with Store.create(tmp_path / 'run', {}):
        assert f'A search is running in {tmp_path / "run"}' in texts(check_folder(tmp_path), 'ok')
    assert 'running' not in texts(check_folder(tmp_path), 'ok')


def test_a_check_that_raises_is_a_problem_with_its_traceback():
    checkup = Checkup()
    assert not checkup.run('Sums', (1 / 0 for _ in range(1)))
    [finding] = json.loads(checkup.to_json())['sections']['Sums']
    assert 'ZeroDivisionError' in finding['text'] and 'test_doctor.py' in finding['facts']['traceback']


def test_the_search_packs_the_gpus_that_have_room(nvml, tmp_path):  # noqa: F811
    nvml.cards += [nvml.Card(24, used_gib=23, pids=[1]), nvml.Card(24), nvml.Card(4, capability=(6, 1))]
    free = []
    warnings = texts(check_gpus(free), 'warning')
    assert 'GPU 0 has no room' in warnings and 'torch cannot use GPU 2' in warnings
    found = list(check_search(tmp_path, free, device='cpu'))
    assert '2 trials shared GPU 1.' in texts(found, 'ok'), found


def test_every_model_is_predicted_and_runs(nvml, monkeypatch):  # noqa: F811
    def measure_on_the_cpu(model, inputs, **keywords):
        run_steps(model, inputs, Settings(**keywords), torch.device('cpu'), steps=1)
        result = profile(model, inputs, gpu=visible_cards()[0].kind, **keywords)
        return Measurement(result.peak_allocated, result.peak_reserved, 'CPU', result.step_time)

    small = [
        each._replace(shape=(2, 3, 8, 8) if len(each.shape) == 4 else (2, 3, 256)) for each in predictions.SPECIMENS
    ]
    monkeypatch.setattr(predictions, 'SPECIMENS', small)
    monkeypatch.setattr(predictions, 'measure', measure_on_the_cpu)
    monkeypatch.setattr(torch.backends.mkldnn, 'enabled', False)  # whose LSTM has no bf16 on some CPUs
    nvml.cards.append(nvml.Card(24))
    found = list(predictions.check_predictions(visible_cards()[0]))
    assert [finding.severity for finding in found] == ['ok'] * 24, found
    assert found[-1].facts['subject'] == 'recurrent bf16 inference'


@pytest.mark.parametrize(
    'predicted, measured, severity',
    [(900, 1000, 'ok'), (20, 60, 'ok'), (800, 1000, 'warning'), (2000, 1000, 'warning'), (600, 1000, 'problem')],
)
def test_only_a_prediction_far_too_low_is_a_problem(predicted, measured, severity):
    assert predictions.compare_memory('', Cost(0, predicted * MiB, 0, 0), 0, measured * MiB).severity == severity


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')
def test_a_machine_with_a_gpu_is_healthy(scripts, tmp_path):
    process = scripts.start('-m', 'retiarii_py', 'doctor')
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    assert output.count(' measured ') >= 14


def test_the_copy_that_is_measured_follows_its_plan():
    model = predictions.CONVOLUTIONAL.build()
    inputs = torch.empty(predictions.CONVOLUTIONAL.shape, device='meta')
    plan = predictions.find_plan(model, inputs, profile(model, inputs).peak_reserved * 3 // 4)

    def saved_tensors(module):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(1) or tensor, lambda tensor: tensor):
            run_steps(module, torch.empty(2, 3, 8, 8), Settings(), torch.device('cpu'), steps=1)
        return len(saved)

    assert saved_tensors(predictions.apply_plan(model, plan)) < saved_tensors(model)
