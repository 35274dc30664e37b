"""A program that was written against b70d4b1 keeps working. Additions are allowed; `write.py` made the two lists."""

import http.client
import importlib
import inspect
import json
import pkgutil
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

import retiarii_py.nn
from retiarii_py import RetiariiExeConfig
from retiarii_py._util import moved
from retiarii_py.report import serving
from tests.released import api

HERE = Path(__file__).parent
NAMES = (HERE / 'names.txt').read_text().splitlines()
NNI3 = 'retiarii_py.compat.nni3'

SHOWN_IN_BENCHMARKS = {
    'engines.placement': 'CONTEXT_BYTES Demand Device Policy place',
    'engines.ray': 'TOKEN_FILE',
    'experiment.store': 'Store',
    'mutators.mutation': 'Mutation MutatorRecord',
    'profiler.allocator': 'Block CachingAllocator Segment',
    'profiler.memo': 'MAX_ENTRIES',
    'trial': 'Cost Trial',
    'units': 'format_bytes',
}


def test_names():
    assert api.breaks(line for line in NAMES if not line.startswith(('nni.', NNI3))) == []


def test_names_for_nni_3():
    pytest.importorskip('nni')
    assert api.breaks(line for line in NAMES if line.startswith(NNI3)) == []


def test_names_of_nni_2(scripts):
    lines = [line for line in NAMES if line.startswith('nni.')]
    scripts.run(f"""
        import retiarii_py.compat
        from tests.released import api

        retiarii_py.compat.install()
        breaks = api.breaks({lines!r})
        assert not breaks, breaks
    """)


def test_nn_has_the_modules_of_torch():
    assert set(torch.nn.modules.__all__) <= set(retiarii_py.nn.__all__)


def test_the_config_takes_the_fields_that_its_class_does_not_list():
    config = RetiariiExeConfig('local')
    service = {
        'platform': 'ray',
        'use_active_gpu': True,
        'max_trial_number_per_gpu': 2,
        'gpu_indices': '0,2',
        'address': 'auto',
        'trial_cpu_number': 2,
        'reuse_mode': True,
    }
    for name, value in service.items():
        setattr(config.training_service, name, value)
        assert getattr(config.training_service, name) == value
    without_effect = (
        'debug nni_manager_ip trial_code_directory trial_command search_space use_annotation tuner_gpu_indices '
        'dummy_input experiment_type shared_storage'
    )
    for name in without_effect.split():
        setattr(config, name, 'anything')
        assert getattr(config, name) == 'anything'


def test_commands():
    released = (HERE / 'commands.txt').read_text().splitlines()
    current = api.describe_commands()
    assert [line for line in released if line not in current] == []

    commands = {line.split()[1] for line in released}
    required = [line for line in current if line.endswith('is required') and line.split()[1] in commands]
    assert [line for line in required if line not in released] == []


def test_routes(tmp_path):
    run = shutil.copytree(HERE / 'stored' / 'multi-trial', tmp_path / 'run')

    def request(method, path):
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
        connection.request(method, path)
        with connection.getresponse() as response:
            return response.status, response.headers.get_content_type(), response.read()

    with serving(run, 0) as url:
        for method in ('GET', 'HEAD'):
            assert request(method, '/')[:2] == (200, 'text/html')
            assert request(method, '/run.json')[:2] == (200, 'application/json')
        assert len(json.loads(request('GET', '/run.json')[2])['trials']) >= 3


@pytest.mark.parametrize('path', SHOWN_IN_BENCHMARKS)
def test_deep_paths_that_users_were_shown(path):
    module = importlib.import_module(f'retiarii_py.{path}')
    assert [name for name in SHOWN_IN_BENCHMARKS[path].split() if not hasattr(module, name)] == []


def test_the_tables_of_old_paths_lead_somewhere():
    for new in moved.MODULES.values():
        assert importlib.import_module(f'retiarii_py.{new}').__file__
    for old, new in moved.NAMES.items():
        module, _, name = old.rpartition('.')
        assert pkgutil.resolve_name(f'retiarii_py.{module}:{name}') is pkgutil.resolve_name(f'retiarii_py.{new}')
    with pytest.raises(ImportError):
        from retiarii_py.engines.ray import no_such_name  # noqa: F401


@pytest.mark.parametrize(
    ('now', 'allowed'),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, c=2, e=0: None, True),
        (lambda a=0, b=1, c=2, **more: None, True),
        (lambda a, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
    ],
)
def test_the_check_allows_only_additions(now, allowed):
    released = inspect.signature(lambda a, b=1, *, c=2: None)
    assert (list(api.signature_breaks(released, inspect.signature(now))) == []) == allowed


@pytest.mark.parametrize(
    'line',
    [
        'retiarii_py.gone',
        'retiarii_py.Trial.gone',
        'retiarii_py.fixed_arch(renamed)',
        'retiarii_py.RetiariiExeConfig.keep_weights = 99',
        'retiarii_py.StoreError < KeyError',
        'retiarii_py.Trial is retiarii_py.Cost',
        'retiarii_py.space: Decision gone',
    ],
)
def test_the_check_finds_each_kind_of_break(line):
    assert api.breaks([line])
