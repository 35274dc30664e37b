"""What a forward pass keeps outside its module must not be a stand-in once the profile is done."""

import functools

import pytest
import torch

from retiarii_py.profiler import profile, profile_run

MASKS = {}
last_input = None


@functools.cache
def ones_for(rows, device):
    return torch.ones(rows, 1, device=device)


class Caching(torch.nn.Linear):
    scales = {}

    def forward(self, x):
        global last_input
        last_input = x
        mask = MASKS.setdefault(len(x), x.new_ones(len(x), 1))
        scale = self.scales.setdefault(len(x), x.new_ones(len(x), 1))
        return super().forward(x) * mask * scale * ones_for(len(x), x.device)


def train():
    model = torch.nn.Sequential(Caching(4, 2)).cuda()
    model(torch.ones(8, 4).cuda()).sum().backward()


@pytest.mark.parametrize('work', [lambda: profile(Caching(4, 2), torch.empty(8, 4)), lambda: profile_run(train)])
def test_a_profile_leaves_no_meta_tensor_in_the_users_caches(work):
    work()
    assert not MASKS and not Caching.scales and last_input is None
    assert ones_for.cache_info().currsize == 0
