"""Work on the host, and anomaly detection, leave the figures as they are."""

import torch
from torch import nn

from retiarii_py.profiler import profile, profile_run
from retiarii_py.profiler.support import is_compatible_with_meta


def test_a_model_may_be_tried_on_the_host_before_it_moves():
    def train(tries):
        model = nn.Sequential(nn.BatchNorm1d(8), nn.TransformerEncoderLayer(64, 2), nn.GRU(64, 8))
        x = torch.randn(4, 8, 64)
        if tries:
            assert model(x)[0].shape == (4, 8, 8)
        model.cuda()(x.cuda())[0].sum().backward()

    assert profile_run(train, True).peak_allocated == profile_run(train, False).peak_allocated


def test_anomaly_detection_changes_nothing():
    plain = profile(nn.Linear(4, 4), torch.ones(2, 4))
    is_compatible_with_meta.cache_clear()
    with torch.autograd.set_detect_anomaly(True):
        assert profile(nn.Linear(4, 4), torch.ones(2, 4)).peak_allocated == plain.peak_allocated
        assert torch.is_anomaly_enabled()
