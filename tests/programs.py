"""Runs the code of a page or an example, and checks the searches that it leaves behind."""

import runpy

from retiarii_py import RetiariiExperiment


def run_here(path, directory, monkeypatch):
    """Run a script as `__main__` in this process, which spares it the seconds that importing torch takes."""
    monkeypatch.chdir(directory)
    runpy.run_path(str(path), run_name='__main__')


def assert_searches_worked(directory):
    """A search outlives the failure of its trials, so a script that ends well has not shown that they ran."""
    for store in directory.rglob('run.db'):
        trials = RetiariiExperiment.load(store.parent).trials
        assert [trial.error for trial in trials if trial.status == 'failed'] == []
        assert any(trial.status == 'succeeded' for trial in trials), store
