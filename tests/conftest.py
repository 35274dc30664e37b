import gc
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / 'tests' / 'site'

# Tests run side by side on small tensors, where more threads only contend. This precedes the first import of torch.
os.environ.setdefault('OMP_NUM_THREADS', '1')
os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, [str(SITE), os.environ.get('PYTHONPATH')]))
gc.set_threshold(50_000)  # as in `SITE`
# A script's background job inherits an ignored SIGINT, and the tests of Ctrl-C would then wait in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # all that the tests import, which each full collection would otherwise walk


@pytest.fixture(autouse=True, scope='session')
def templates_without_the_compiler():
    """A template imports torch's compiler for the trials' optimizers, which few searches of this process have.

    That takes seconds each time. The searches that `scripts` runs have it.
    """
    from retiarii_py.engines.workers import template

    without = 'from retiarii_py.engines.workers import worker; worker.import_libraries = lambda: None; '
    before, last = template._PROGRAM.rsplit('; ', 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(template, '_PROGRAM', f'{before}; {without}{last}')
        yield


@pytest.fixture(autouse=True)
def seeded():
    """No test's random draws depend on which tests ran before it."""
    import numpy
    import torch

    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def make_config(tmp_path):
    """`make_config('inline', max_trial_number=3)`: a config whose run goes under `tmp_path / 'runs'`."""
    from retiarii_py import RetiariiExeConfig

    def make(platform='inline', **fields):
        return RetiariiExeConfig(platform, experiment_working_directory=tmp_path / 'runs', **fields)

    return make


class Scripts:
    """Runs Python programs in a folder of their own, as a user would."""

    def __init__(self, directory):
        self.directory = directory
        self.environment = {**os.environ, 'PYTHONPATH': f'{ROOT}{os.pathsep}{SITE}'}
        self.started = []

    def write(self, source, name='script.py'):
        (path := self.directory / name).write_text(textwrap.dedent(source))
        return path

    def start(self, *arguments, **options):
        """Start `python *arguments`, with its standard error going to its standard output unless `options` say so."""
        options = {'stdout': subprocess.PIPE, 'stderr': subprocess.STDOUT, 'env': self.environment, **options}
        command = [sys.executable, *map(str, arguments)]
        self.started.append(subprocess.Popen(command, cwd=self.directory, text=True, **options))
        return self.started[-1]

    def run(self, source, *arguments, returncode=0):
        """Run `source` to its end, and return what it printed."""
        process = self.start(self.write(source), *arguments)
        output, _ = process.communicate(timeout=240)
        assert process.returncode == returncode, output
        return output


@pytest.fixture
def scripts(tmp_path):
    runner = Scripts(tmp_path)
    yield runner
    for process in runner.started:
        process.kill()
        process.communicate()
