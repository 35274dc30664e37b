import pytest
import torch
from torch import nn

from retiarii_py.profiler import UnsupportedOperation, on_meta, profile
from tests.profiler.models import cnn, figures, meta


def test_a_meta_model_costs_what_the_real_one_does():
    state = torch.get_rng_state()
    with on_meta():
        model = cnn().cuda()
    assert torch.equal(torch.get_rng_state(), state)
    assert model[0].weight.is_meta
    assert figures(profile(model, meta(8, 3, 32, 32))) == figures(profile(cnn(), meta(8, 3, 32, 32)))


def test_small_tensors_keep_their_values():
    with on_meta():
        rates = torch.linspace(0, 1, 3).tolist()
        mask = torch.ones(512, 512, dtype=bool).tril()
        large, grown = torch.randn(4096, 4096), torch.ones(4096, 1).repeat(1, 4096)
    assert (rates, int(mask.sum())) == ([0, 0.5, 1], 512 * 513 // 2)
    assert large.is_meta
    assert grown.is_meta


def test_a_constructor_may_run_its_layers_and_set_their_weights():
    with on_meta():
        body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        head = nn.Linear(body(torch.zeros(1, 3, 16, 16)).shape[1], 3)
        for initialize in (nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.eye_, nn.init.xavier_normal_):
            initialize(head.weight)
        head.bias.data.copy_(torch.ones(3))
        head.bias.data = torch.ones(3)
    assert profile(nn.Sequential(body, head), meta(2, 3, 16, 16)).params == 112 + 8 + 785 * 3


@pytest.mark.parametrize('read', [lambda layer: layer.weight.sum().item(), nn.utils.parametrizations.orthogonal])
def test_a_constructor_that_reads_weights_is_not_called_broken(read):
    with pytest.raises(UnsupportedOperation, match='test_construction.py'), on_meta():
        read(nn.Linear(16, 4))


def test_ten_billion_parameters_take_no_memory_and_print_nothing(scripts):
    output = scripts.run("""
        import resource, sys
        import retiarii_py.profiler
        assert 'torch' not in sys.modules
        import torch
        from retiarii_py.profiler import on_meta, profile

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 1024)

        before = peak()
        with on_meta():
            model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True), 50)
            model.table = torch.nn.Parameter(torch.Tensor(16384, 16384))
            torch.nn.init.xavier_uniform_(model.table)
        result = profile(model, torch.empty(64, 2048, 4096, device='meta'), precision='bf16')
        assert result.params > 10**10 and result.peak_allocated > 16 * 10**10
        assert peak() - before < 500 << 20
    """)
    assert output == ''


@pytest.mark.filterwarnings('ignore:.*torch.jit.script')
def test_a_forward_pass_in_a_constructor_may_ask_about_autocast():
    with on_meta():
        x = torch.nn.Linear(4, 8)(torch.zeros(2, 4))
        assert not torch.is_autocast_enabled(x.device.type)
        with torch.autocast(device_type=x.device.type, enabled=False):
            assert x.float().shape == (2, 8)
        assert not torch.jit.script(asks_about_autocast)()


def asks_about_autocast() -> bool:
    return torch.is_autocast_enabled()
