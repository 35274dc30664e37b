import csv
import io
import json

import pytest

import retiarii_py.nn as nn
from retiarii_py import RetiariiExperiment
from retiarii_py.cli import main
from retiarii_py.store.store import Store
from retiarii_py.trial import Cost, Trial
from tests.experiment.parts import search
from tests.space.spaces import build, space_of

Space = space_of(lambda: nn.LayerChoice({'=1+1': nn.ReLU(), '[bold]\x1b[2J': nn.Tanh()}, label='@act'))


@pytest.fixture
def directory(make_config):
    def train(model_cls):
        assert isinstance(model_cls().body, nn.ReLU), 'a,"b"'
        return -1.5

    (experiment := search(train, Space())).run(make_config(log_level='error'))
    return str(experiment.directory)


def test_the_table_shows_text_as_text(directory, capsys):
    assert main(['trials', directory]) == 0
    header, first, second = capsys.readouterr().out.splitlines()
    assert header.split() == ['trial', 'status', 'metric', 'sample']
    assert first.split() == ['1', 'succeeded', '-1.5', '@act==1+1']
    assert r'[bold]\x1b[2J' in second and 'AssertionError' in second


def test_csv_holds_no_formula_and_keeps_numbers(directory, capsys):
    main(['trials', directory, '--format', 'csv'])
    first, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (first['metric'], first['sample.@act']) == ('-1.5', "'=1+1")
    assert 'a,"b"' in second['error']


def test_tables_have_the_step_time_and_every_stretch_of_a_paused_trial(tmp_path, capsys):
    details = {'pauses': [{'step': 1, 'seconds': 30.0}]}
    cost = Cost(1, 1, 1, 1, step_time=0.25)
    with Store.create(tmp_path / 'run', {'name': 'run', 'created': 0, 'optimize_mode': 'maximize'}) as store:
        store.put(Trial(1, 'succeeded', {'a': 1}, metric=1, cost=cost, started=1000, finished=1020, details=details))
    main(['trials', str(tmp_path / 'run'), '--csv'])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row['seconds'], row['step_time']) == ('50.0', '0.25')
    pytest.importorskip('pandas')
    assert list(RetiariiExperiment.load(tmp_path / 'run').to_dataframe()['seconds']) == [50]


def test_json(directory, capsys):
    main(['trials', directory, '--json', '--status', 'succeeded'])
    (trial,) = json.loads(capsys.readouterr().out)
    assert (trial['sample'], trial['history'][0]['samples']) == ({'@act': '=1+1'}, ['=1+1'])


def test_best_prints_a_file_for_fixed_arch(directory, capsys, tmp_path):
    assert main(['best', directory]) == 0
    (file := tmp_path / 'best.json').write_text(capsys.readouterr().out)
    assert isinstance(build(Space, file).body, nn.ReLU)


def test_a_missing_run_is_one_line(tmp_path, capsys):
    assert main(['trials', str(tmp_path / 'nothing')]) == 1
    assert capsys.readouterr().err == f'retiarii: There is no run at {tmp_path / "nothing"}: it does not exist.\n'


def test_a_file_in_place_of_the_folder_is_called_a_file(directory, capsys):
    assert main(['trials', f'{directory}/run.db']) == 1
    assert "is a file. Name the run's folder" in capsys.readouterr().err


def test_no_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert 'list the trials of a run' in capsys.readouterr().out


def test_reading_a_run_needs_neither_torch_nor_a_pickle(directory, scripts):
    output = scripts.run(f"""
        import pickle, sys
        pickle.loads = pickle.load = pickle.Unpickler = None
        from retiarii_py.cli import main
        main(['trials', {directory!r}])
        assert 'torch' not in sys.modules
    """)
    assert 'succeeded' in output
