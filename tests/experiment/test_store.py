import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from retiarii_py import Cost, RetiariiExperiment, StoreError
from retiarii_py.mutators import replay
from retiarii_py.store.store import Store
from tests.experiment import stored_runs
from tests.experiment.parts import search, statuses


@pytest.fixture
def directory(make_config):
    (experiment := search()).run(make_config())
    return experiment.directory


def execute(file, statement):
    with closing(sqlite3.connect(file)) as db, db:
        db.execute(statement)


@pytest.mark.parametrize(
    ('damage', 'message'),
    [
        (lambda file: file.write_bytes(b''), 'damaged'),
        (lambda file: file.write_bytes(b'not a database' * 100), 'damaged'),
        (lambda file: os.truncate(file, 9000), 'damaged'),
        (lambda file: execute(file, "UPDATE trials SET sample = '{' WHERE id = 2"), 'damaged'),
        (lambda file: execute(file, 'DROP TABLE intermediates'), 'damaged'),
        (lambda file: execute(file, 'PRAGMA user_version = 99'), 'newer version'),
    ],
)
def test_a_store_that_cannot_be_read_is_left_untouched(directory, damage, message):
    damage(file := directory / 'run.db')
    before = file.read_bytes()
    for attempt in (RetiariiExperiment.load, search().resume):
        with pytest.raises(StoreError, match=message):
            attempt(directory)
    assert file.read_bytes() == before


def test_the_folder_above_a_run_points_to_it(directory):
    with pytest.raises(StoreError, match=f'the latest is {directory}'):
        RetiariiExperiment.load(directory.parent)


def test_a_reader_rolls_back_what_a_killed_writer_left(directory, scripts):
    scripts.run(
        f"""
        import os, sqlite3
        db = sqlite3.connect({str(directory / 'run.db')!r})
        db.execute('PRAGMA cache_size = 1')
        db.execute('UPDATE trials SET error = hex(randomblob(100000))')
        os.kill(os.getpid(), 9)
        """,
        returncode=-9,
    )
    assert (directory / 'run.db-journal').stat().st_size > 0
    assert [trial.error for trial in RetiariiExperiment.load(directory).trials] == [None] * 6


def test_a_reader_cannot_write(directory):
    with Store(directory) as store, pytest.raises(StoreError, match='reading only'):
        store.set('seed', 1)


def test_writes_wait_for_commit_even_if_the_writer_reads(directory):
    with Store.take(directory) as writer, Store(directory) as reader:
        writer.set('name', 'changed')
        writer.get('seed'), writer.trials(), writer.sample_of(1), writer.attachment('oneshot')
        assert reader.get('name') != 'changed'
        writer.commit()
        assert reader.get('name') == 'changed'


def test_text_that_is_not_unicode_is_stored(make_config):
    def train(model_cls):
        raise OSError('no file named \udcff\0')

    (experiment := search(train)).run(make_config(max_trial_number=1))
    assert r'no file named \udcff' in experiment.trials[0].error


def test_a_run_of_format_1_opens_whole_and_resumes(tmp_path, make_config):
    shutil.copytree(Path(__file__).parent / 'stored' / 'format-1', directory := tmp_path / 'run')
    loaded = RetiariiExperiment.load(directory)
    assert statuses(loaded) == ['succeeded', 'succeeded', 'pruned', 'failed', 'rejected', 'running']
    first, child, pruned, failed, _, _ = loaded.trials
    assert first.sample == {'size': 2, 'shape': (1, 2), 'dtype': {'index': 0, 'repr': 'torch.float32'}}
    assert (first.metric, first.metrics, first.intermediate_metrics) == (2, {'default': 2, 'loss': 0.5}, [1, 2])
    assert first.cost == Cost(first.cost.peak_allocated, first.cost.peak_reserved, params=6, flops=32)
    assert (child.parent_id, child.history[-1].label, child.history[-1].samples) == (1, 'size', [3])
    assert pruned.metric == 0.5 and 'four is unlucky' in failed.error
    assert [model.sample['size'] for model in replay(stored_runs.Space(), child.history)] == [2, 2, 2, 3]

    (resumed := stored_runs.experiment(interrupt=False)).resume(directory, make_config())
    assert resumed.trials[:5] == loaded.trials[:5] and resumed.trials[5].status == 'succeeded'
    assert resumed.export_top_models(2, formatter='instance')[1].layer.out_features == 3
