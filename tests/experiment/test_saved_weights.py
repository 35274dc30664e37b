"""What `save_weights` keeps, and what becomes of the entries of a result."""

import csv
import errno
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExperiment,
    StoreError,
    fixed_arch,
    model_wrapper,
    report_intermediate_result,
    save_weights,
    strategy,
)
from retiarii_py.cli import main
from retiarii_py.evaluator.reporting import RunningTrial, running
from retiarii_py.evaluator.weights import fitted_state, why_unloadable


@model_wrapper
class Net(nn.Sequential):
    def __init__(self):
        width = nn.ValueChoice([2, 3, 4], label='width')
        super().__init__(nn.Linear(4, width), nn.BatchNorm1d(width))


def candidate(width=2):
    with fixed_arch({'width': width}):
        return Net()


@pytest.fixture
def file(tmp_path):
    """Where the running trial's weights go."""
    with running(RunningTrial(1, {}, tmp_path, 0, 'run', lambda value: False)):
        yield tmp_path / 'weights.pt'


def in_lightning(model):
    module = pytest.importorskip('pytorch_lightning').LightningModule()
    module.loss = torch.nn.CrossEntropyLoss(torch.ones(2))
    module.net = model
    return module


def partly_compiled(model):
    return torch.nn.Sequential(torch.compile(model[0]), model[1])


@pytest.mark.parametrize('wrap', [AveragedModel, in_lightning, lambda model: torch.compile(AveragedModel(model))])
def test_known_wrappers_are_taken_off(file, wrap):
    model = candidate()
    save_weights(wrap(model))
    torch.testing.assert_close(torch.load(file), model.state_dict())


@pytest.mark.parametrize(
    'wrap',
    [
        lambda model: AveragedModel(model).state_dict(),
        lambda model: torch.nn.ModuleDict({'net': torch.nn.DataParallel(model), 'head': torch.nn.Linear(2, 2)}),
        partly_compiled,
    ],
)
def test_the_export_finds_the_candidate_under_any_prefix(file, wrap):
    model = candidate()
    save_weights(wrap(model))
    assert why_unloadable(file, candidate) is None
    torch.testing.assert_close(fitted_state(torch.load(file), candidate()), model.state_dict())


@pytest.mark.parametrize(
    ('saved', 'reason'),
    [
        (lambda: candidate()[0], 'Missing key'),
        (lambda: {'0.bias': candidate()[0].bias}, 'Missing key'),
        (lambda: candidate(3), 'size mismatch'),
        (lambda: torch.nn.ModuleDict({'student': candidate(), 'teacher': candidate()}), 'teacher'),
        (lambda: {'model': candidate()}, 'objects other than tensors'),
    ],
)
def test_what_the_export_could_not_load_is_named(file, saved, reason):
    save_weights(saved())
    assert reason in why_unloadable(file, candidate)


@pytest.mark.parametrize(
    ('saved', 'warnings'), [(lambda model: AveragedModel(model).state_dict(), 0), (lambda model: model[0], 1)]
)
def test_a_search_warns_once_unless_the_export_works(make_config, recwarn, saved, warnings):
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(lambda model_cls: save_weights(saved(model_cls())) or 1))
    experiment.run(make_config('inline', max_trial_number=2))
    assert sum('saved weights that' in str(each.message) for each in recwarn) == warnings
    if not warnings:
        assert isinstance(experiment.export_top_models(formatter='instance')[0], Net)


def test_a_full_disk_is_named_and_the_earlier_weights_stay(file, monkeypatch):
    class SmallDisk(io.FileIO):
        def write(self, data):
            if self.tell() + len(data) > 10_000:
                raise OSError(errno.ENOSPC, 'No space left on device')
            return super().write(data)

    save_weights({'w': torch.ones(1)})
    with monkeypatch.context() as patch, pytest.raises(StoreError, match='weights.pt: No space left'):
        patch.setattr(Path, 'open', lambda path, mode: SmallDisk(path, mode))
        save_weights({'w': torch.ones(100_000)})
    assert torch.load(file)['w'].tolist() == [1]
    assert list(file.parent.iterdir()) == [file]


def test_an_intermediate_dict_without_a_default_is_kept_beside_the_curve(file):
    with pytest.warns(UserWarning, match="no 'default' key"):
        for step in range(2):
            report_intermediate_result({'step': step, 'loss': torch.tensor(0.5)})
    lines = file.with_name('intermediate_results.jsonl').read_text().splitlines()
    assert list(map(json.loads, lines)) == [{'step': 0, 'loss': 0.5}, {'step': 1, 'loss': 0.5}]


def test_entries_keep_their_structure_and_get_columns(make_config, capsys):
    result = {'default': 1, 'folds': (0.5, math.nan), 'by_class': {0: np.array([1, 2])}, 'note': '=1', 'ms': 3}
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(lambda model_cls: result))
    experiment.run(make_config('inline', max_trial_number=1))
    assert experiment.trials[0].metrics == {**result, 'folds': [0.5, 'nan'], 'by_class': {'0': [1, 2]}}
    capsys.readouterr()
    main(['trials', str(experiment.directory), '--csv'])
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row[f'metrics.{name}'] for name in ('folds', 'note', 'ms')] == ['[0.5, "nan"]', "'=1", '3.0']


def test_own_histories_add_up_to_the_whole_ones(make_config, capsys):
    evolution = strategy.RegularizedEvolution(population_size=1, sample_size=1, seed=0)
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(lambda model_cls: 1), strategy=evolution)
    experiment.run(make_config('inline', max_trial_number=3))

    def histories(*flags):
        capsys.readouterr()
        main(['trials', str(experiment.directory), '--json', *flags])
        return [trial['history'] for trial in json.loads(capsys.readouterr().out)]

    first, second, _ = histories('--own-history')
    assert histories()[1] == first + second != second
