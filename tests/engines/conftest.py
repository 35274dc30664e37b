import importlib.util
import inspect
import sys

import pytest

from retiarii_py.engines.gpu import probe
from tests.engines import fake_nvml
from tests.engines.ray_cluster import LocalCluster

# What follows the fake's source on a Ray node. A node's labels `card` and `gib` describe its GPU.
NODE_GPUS = """
import ray
from retiarii_py.engines.gpu import probe

labels = ray.get_runtime_context().get_node_labels() if ray.is_initialized() else {}
capability = {'T4': (7, 5), 'A100': (8, 0), 'P4': (6, 1), 'L40S': (8, 9)}[name := labels.get('card', 'L40S')]
cards = [Card(int(labels.get('gib', 24)), name=name, capability=capability)]
probe.start_cuda = lambda environment: probe.CudaSupport(None, ['sm_75', 'sm_80'])
"""


@pytest.fixture
def nvml(monkeypatch):
    """A machine whose GPUs are `nvml.cards`, and whose torch says that it can use those from sm_75 to sm_90."""
    monkeypatch.setattr(probe, 'start_cuda', lambda environment: probe.CudaSupport(None, ['sm_75', 'sm_80', 'sm_90']))
    monkeypatch.setattr(fake_nvml, 'process_names', {})
    monkeypatch.setitem(sys.modules, 'pynvml', fake_nvml)
    monkeypatch.setattr(fake_nvml, 'cards', [])
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    return fake_nvml


@pytest.fixture(scope='module')
def cluster(tmp_path_factory):
    """A Ray cluster with only its head node, which this process finds through RAY_ADDRESS. GPUs there are fakes."""
    if importlib.util.find_spec('ray') is None:
        pytest.skip('Ray is not installed')
    fakes = tmp_path_factory.mktemp('fakes')
    (fakes / 'pynvml.py').write_text(inspect.getsource(fake_nvml) + NODE_GPUS)
    started = LocalCluster(PYTHONPATH=str(fakes))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in started.environment.items():
                patch.setenv(name, value)
            if 'ray' in sys.modules:  # it has read its settings already
                patch.setattr('ray._private.ray_constants.ENABLE_RAY_CLUSTER', False)
                getattr(importlib.import_module('ray.cluster_utils'), 'reset_auth_token_state', lambda: None)()
            yield started
    finally:
        started.close()
