"""Accidents to a run's folder cost no result, and are reported by their cause."""

import errno
import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from retiarii_py import RetiariiExperiment, StoreError, current_trial, save_weights, strategy
from retiarii_py.store import store
from tests.experiment.parts import search, size_of, statuses


def run_folder():
    return current_trial().directory.parent.parent


@pytest.fixture
def browser(monkeypatch):
    """`browser(statement)` opens the running search's database, and leaves the statement's locks held."""
    monkeypatch.setattr(store, '_WAIT_MILLISECONDS', 10)
    held = []

    def hold(statement):
        held.append(db := sqlite3.connect(run_folder() / 'run.db', isolation_level=None))
        held.append(db.execute(statement))
        held[-1].fetchone()

    hold.release = lambda: [held.pop().close() for _ in range(len(held))]
    yield hold
    hold.release()


@pytest.mark.parametrize('statement', ['SELECT * FROM meta', 'BEGIN IMMEDIATE', 'BEGIN EXCLUSIVE'])
def test_a_search_goes_on_while_another_program_holds_its_database(make_config, browser, capsys, statement):
    def train(model_cls):
        if current_trial().id == 2:
            browser(statement)
        elif current_trial().id == 5:
            browser.release()
        return size_of(model_cls)

    experiment = search(train, searcher=strategy.RegularizedEvolution(population_size=2, sample_size=1, seed=0))
    experiment.run(make_config())
    assert capsys.readouterr().err.count('run.db locked') == 1
    assert not (experiment.directory / 'run.db-pending').exists()
    with closing(sqlite3.connect(experiment.directory / 'run.db')) as db:
        assert sorted(db.execute('SELECT metric FROM trials')) == [(size,) for size in range(1, 7)]


def test_results_outlast_a_lock_that_is_never_released(make_config, browser):
    def train(model_cls):
        if current_trial().id == 2:
            browser('SELECT * FROM meta')
        return size_of(model_cls)

    (experiment := search(train)).run(make_config(max_trial_number=3))
    assert [trial.metric for trial in RetiariiExperiment.load(experiment.directory).trials] == [1, 2, 3]
    with (experiment.directory / 'run.db-pending').open('ab') as spool:
        spool.write(b'[["put",[4,"succ')  # as a crash would leave it
    search().resume(experiment.directory, make_config(max_trial_number=4))
    browser.release()
    experiment.resume(experiment.directory, make_config(max_trial_number=5))
    assert [trial.metric for trial in experiment.trials] == [1, 2, 3, 4, 5]
    assert not (experiment.directory / 'run.db-pending').exists()


def test_a_read_says_what_it_waits_for(make_config, monkeypatch):
    monkeypatch.setattr(store, '_WAIT_MILLISECONDS', 10)
    (experiment := search()).run(make_config(max_trial_number=1))
    browser = sqlite3.connect(experiment.directory / 'run.db', isolation_level=None)
    with closing(browser), store.Store(experiment.directory) as reader:
        browser.execute('BEGIN EXCLUSIVE')
        with pytest.raises(StoreError, match='another program keeps it locked'):
            store.Store(experiment.directory)
        said = []
        reader.notify = lambda text: (said.append(text), browser.rollback())
        assert len(reader.trials()) == 1
    assert len(said) == 1 and 'Waiting to read' in said[0]


def test_a_deleted_folder_is_not_called_a_full_disk(make_config):
    def train(model_cls):
        shutil.rmtree(run_folder())
        return 1

    with pytest.raises(StoreError, match='deleted or renamed') as caught:
        search(train).run(make_config())
    assert 'disk' not in str(caught.value)


def test_a_renamed_folder_keeps_the_result_that_found_it_gone(make_config, tmp_path):
    def train(model_cls):
        if current_trial().id == 2:
            run_folder().rename(tmp_path / 'renamed')
        return size_of(model_cls)

    with pytest.raises(StoreError, match='under its new name'):
        search(train).run(make_config())
    (experiment := search(lambda model_cls: -1)).resume(tmp_path / 'renamed', make_config(max_trial_number=3))
    assert [trial.metric for trial in experiment.trials] == [1, 2, -1]


def failing_with(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_file_system_without_locks_is_named(make_config, monkeypatch):
    (experiment := search()).run(make_config(max_trial_number=1))
    monkeypatch.setattr(os, 'lockf', failing_with(errno.ENOLCK))
    for attempt in (lambda: search().run(make_config()), lambda: search().resume(experiment.directory)):
        with pytest.raises(StoreError, match='no file locks'):
            attempt()


def test_a_read_only_folder_is_named(make_config, monkeypatch, tmp_path):
    (tmp_path / 'runs').mkdir()
    monkeypatch.setattr(os, 'open', failing_with(errno.EROFS))  # root may write anywhere, so it takes a stand-in
    monkeypatch.setattr(os, 'mkdir', failing_with(errno.EROFS))
    monkeypatch.setattr('retiarii_py.experiment.provenance._git_state', lambda: None)
    with pytest.raises(StoreError, match='is read-only'):
        search().run(make_config())


def test_damaged_weights_are_refused_by_name_or_load_unchanged(make_config):
    def train(model_cls):
        save_weights(model_cls())
        return 1

    (experiment := search(train)).run(make_config(max_trial_number=1))
    file = experiment.trials[0].directory / 'weights.pt'
    whole = file.read_bytes()
    expected = experiment.export_top_models(formatter='instance')[0].layer.weight
    rng = random.Random(0)
    places = [whole.index(expected.detach().numpy().tobytes()), *rng.sample(range(len(whole)), 200)]
    flipped = [whole[:place] + bytes([whole[place] ^ 0x51]) + whole[place + 1 :] for place in places]
    refused = 0
    for content in [b'', whole[: len(whole) // 2], *flipped]:
        file.write_bytes(content)
        try:
            assert experiment.export_top_models(formatter='instance')[0].layer.weight.equal(expected)
        except StoreError as error:
            assert str(file) in str(error)
            refused += 1
    assert refused > 3


@pytest.mark.parametrize('exists', [False, True])
def test_a_run_directory_is_made_and_then_continued(make_config, tmp_path, exists):
    directory = tmp_path / 'deep' / 'mobile'
    if exists:
        directory.mkdir(parents=True)
        (directory / 'slurm.out').write_text('kept')
    search().run(make_config(run_directory=directory, max_trial_number=2))
    (experiment := search()).run(make_config(run_directory=directory, max_trial_number=3))
    assert experiment.directory == directory and statuses(experiment) == ['succeeded'] * 3
    assert [result.metrics for result in experiment.retrain(top_k=1, seeds=1)] == [[3]]
    assert len(experiment.trials) == 3 and (directory / 'slurm.out').exists() == exists


def test_a_run_directory_with_other_trials_in_it_is_refused(make_config, tmp_path):
    (tmp_path / 'trials').mkdir()
    with pytest.raises(StoreError, match="already has 'trials'"):
        search().run(make_config(run_directory=tmp_path))
