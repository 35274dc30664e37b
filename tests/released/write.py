"""Writes the pins with the release itself: `PYTHONPATH=CHECKOUT_OF_b70d4b1 python tests/released/write.py [PART...]`.

The parts are `runs`, `objects` and `api`. Never write them with later code: they show what users already have.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from retiarii_py import RetiariiExperiment

HERE = Path(__file__).resolve().parent
STORED = HERE / 'stored'


def write_runs():
    # As `__main__`, so that its functions are pickled by value, and under a file name that is the same everywhere.
    script = compile((HERE / 'search.py').read_text(), 'search.py', 'exec')
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(script, {'__name__': '__main__'})
        for run in Path('runs').iterdir():
            target = STORED / run.name.rsplit('-', 3)[0]
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(run, target, ignore=shutil.ignore_patterns('*.log', '*.html', '*lock', '*-journal'))


def write_objects():
    from tests.released import objects

    folder = STORED / 'objects'
    folder.mkdir(exist_ok=True)
    for name in objects.MAKERS:
        torch.save(objects.make(name), folder / f'{name}.pt')
    with tempfile.TemporaryDirectory() as copy:
        trials = RetiariiExperiment.load(shutil.copytree(STORED / 'multi-trial', Path(copy, 'run'))).trials
    for trial in trials:
        trial.directory = Path('trials', str(trial.id))
    torch.save(trials, folder / 'trials.pt')


def write_api():
    from tests.released import api

    (HERE / 'commands.txt').write_text('\n'.join(api.describe_commands()) + '\n')
    (HERE / 'names.txt').write_text('\n'.join(api.describe_names()) + '\n')


if __name__ == '__main__':
    sys.path.append(str(HERE.parent.parent))  # last, so that it gives only `tests`
    writers = {'runs': write_runs, 'objects': write_objects, 'api': write_api}
    for part in sys.argv[1:] or writers:
        writers[part]()
