"""NVML lists a GPU on which CUDA does not start, and Lightning has told torch to believe NVML."""

import pytest
import torch

from retiarii_py.profiler import profile


def refuse(*args):
    raise RuntimeError('The NVIDIA driver on your system is too old (found version 12040).')


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
@pytest.mark.parametrize('optimizer', ['adam', torch.optim.AdamW])
def test_profile_predicts_for_the_default_gpu(monkeypatch, optimizer, precision):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    keywords = {'optimizer': optimizer, 'precision': precision}
    expected = profile(model, torch.empty(2, 8, 16), gpu='L40S', **keywords)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, '_lazy_init', refuse)
    assert str(profile(model, torch.empty(2, 8, 16), **keywords)) == str(expected)
