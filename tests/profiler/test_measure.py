import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retiarii_py.profiler import measure, on_meta, profile
from retiarii_py.profiler.measurement import run_steps
from retiarii_py.profiler.settings import Settings
from tests.profiler.models import cnn, meta

HAS_GPU = torch.cuda.is_available()


@pytest.mark.parametrize('precision', ['fp32', 'fp16', 'bf16'])
def test_the_measured_loop_trains_a_copy_of_a_meta_model(precision):
    with on_meta():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LazyLinear(3))
    labels, optimizers = meta(4, dtype=torch.long), []

    def optimizer(parameters):
        optimizers.append(torch.optim.Adam(parameters))
        return optimizers[0]

    settings = Settings(lambda y: F.cross_entropy(y, labels), optimizer, precision)
    run_steps(model, meta(4, 8), settings, torch.device('cpu'), steps=3)
    assert [int(state['step']) for state in optimizers[0].state.values()] == [3] * 6
    assert model[0].weight.is_meta


@pytest.mark.skipif(HAS_GPU, reason='this machine has a CUDA device')
def test_without_a_gpu():
    with pytest.raises(RuntimeError, match='needs a CUDA device'):
        measure(cnn(), meta(2, 3, 8, 8))


@pytest.mark.skipif(not HAS_GPU, reason='needs a CUDA device')
@pytest.mark.parametrize('precision', ['fp32', 'fp16'])
def test_the_prediction_holds_on_this_gpu(precision):
    model, x = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), meta(32, 512, 1024)
    predicted, measured = profile(model, x, precision=precision), measure(model, x, precision=precision)
    assert predicted.peak_allocated == pytest.approx(measured.peak_allocated, rel=0.05)
    assert predicted.peak_reserved == pytest.approx(measured.peak_reserved, rel=0.15)
