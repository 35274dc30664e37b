"""The package as a user gets it."""

import configparser
import importlib
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT

SOURCES = {'retiarii_py': 'retiarii_py', 'engines': 'retiarii_py/engines', 'mutators': 'retiarii_py/mutators'}


def source_files():
    """Each source file, by the path that it has once installed."""
    return {
        f'{installed}/{file.relative_to(ROOT / folder)}'
        for folder, installed in SOURCES.items()
        for file in (ROOT / folder).rglob('*')
        if file.is_file() and '__pycache__' not in file.parts
    }


def packages():
    return sorted(path.rpartition('/')[0].replace('/', '.') for path in source_files() if path.endswith('/__init__.py'))


def test_setup_lists_every_package():
    (setup := configparser.ConfigParser()).read(ROOT / 'setup.cfg')
    assert setup['options']['packages'].split() == packages()


def test_importing_prints_nothing_and_the_top_level_needs_no_torch(scripts):
    output = scripts.run("""
        import sys
        from retiarii_py import FunctionalEvaluator, RetiariiExperiment, model_wrapper, strategy
        assert 'torch' not in sys.modules
        from retiarii_py import *
        import retiarii_py.profiler.fx
    """)
    assert output == ''


@pytest.mark.parametrize('name', [name for name in packages() if name.count('.') < 2])
def test_every_public_name_exists(name):
    module = importlib.import_module(name)
    assert [each for each in module.__all__ if not hasattr(module, each)] == []


def test_the_wheel_holds_every_file_and_runs_the_demo_elsewhere(scripts, tmp_path):
    pytest.importorskip('build')
    (source := tmp_path / 'source').mkdir()
    for name in (*SOURCES, 'setup.cfg', 'pyproject.toml', 'README.md'):
        (shutil.copytree if name in SOURCES else shutil.copy)(ROOT / name, source / name)
    subprocess.run([sys.executable, '-m', 'build', '--wheel', '--no-isolation', source], check=True)
    with zipfile.ZipFile(next(source.glob('dist/*.whl'))) as wheel:
        assert {name for name in wheel.namelist() if '.dist-info/' not in name} == source_files()
        wheel.extractall(tmp_path / 'site')

    scripts.environment['PYTHONPATH'] = str(tmp_path / 'site')
    output = scripts.run("""
        import retiarii_py.cli, retiarii_py.engines
        print(retiarii_py.engines.__file__)
        raise SystemExit(retiarii_py.cli.main(['demo', '--trials', '2']))
    """)
    assert str(tmp_path / 'site') in output and 'held-out images' in output
    assert next(tmp_path.glob('retiarii-runs/*/report.html')).stat().st_size > 0
