"""A resume says what has changed, and keeps the run's direction."""

import importlib
import random
import sys
from argparse import Namespace

import pytest
import torch
from torch.utils.data import DataLoader

from retiarii_py import current_trial, strategy
from retiarii_py.experiment.changes import differences, recipe_of
from retiarii_py.store.store import Store
from tests.experiment.parts import search


class Config:
    def __init__(self, epochs):
        self.epochs = epochs


def train(model_cls, **arguments):
    return 1


@pytest.mark.parametrize(
    ('before', 'now', 'difference'),
    [
        ({'epochs': 1}, {'epochs': 50}, 'epochs was 1 and is now 50'),
        ({}, {'lr': 0.1}, 'lr was not set and is now 0.1'),
        ({'args': Namespace(lr=1, n=2)}, {'args': Namespace(lr=2, n=2)}, 'args.lr was 1 and is now 2'),
        ({'data': [0] * 500}, {'data': [0] * 600}, 'data was a list of 500 and is now a list of 600'),
        ({'dtype': torch.half}, {'dtype': torch.float}, 'dtype was torch.float16 and is now torch.float32'),
        ({'data': DataLoader([1], 8)}, {'data': DataLoader([1], 64)}, 'data.batch_size was 8 and is now 64'),
        ({'cfg': Config(1)}, {'cfg': Config(50)}, 'cfg.epochs was 1 and is now 50'),
    ],
)
def test_changed_arguments_are_shown_and_kept(make_config, capsys, before, now, difference):
    (first := search(train, **before)).run(make_config(max_trial_number=1))
    search(train, **before).resume(first.directory)
    assert capsys.readouterr().err == ''
    search(train, **now).resume(first.directory, make_config(max_trial_number=2))
    assert difference in capsys.readouterr().err
    with Store(first.directory) as store:
        assert store.get('changes') == [{'after_trial': 1, 'differences': [difference]}]
    assert difference in first.report().read_text()


def test_a_secret_among_the_arguments_is_not_stored(make_config):
    (experiment := search(train, hub_token='hunter2')).run(make_config(max_trial_number=1))
    assert b'hunter2' not in (experiment.directory / 'run.db').read_bytes()


def test_changed_source_is_shown_but_not_changed_comments(make_config, capsys, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, 'dont_write_bytecode', True)

    def edited(epochs, body):
        source = f'EPOCHS = {epochs}\ndef helper():\n    {body}\ndef train(model_cls):\n    return EPOCHS * helper()\n'
        (tmp_path / 'edited_script.py').write_text(source)
        monkeypatch.delitem(sys.modules, 'edited_script', raising=False)
        importlib.invalidate_caches()
        return search(importlib.import_module('edited_script').train)

    (first := edited(1, 'return 1')).run(make_config(max_trial_number=1))
    edited(1, 'return (1)  # one').resume(first.directory)
    assert capsys.readouterr().err == ''
    edited(50, 'return 2').resume(first.directory)
    warning = capsys.readouterr().err
    assert 'EPOCHS was 1 and is now 50' in warning
    assert 'the source of helper has changed:\n    -    return 1\n    +    return 2' in warning


def differences_between(script):
    """Those between a script run with `N = 1` and with `N = 50`."""
    recipes = []
    for number in (1, 50):
        names = {'__name__': '__main__'}
        exec(script.replace('N', str(number)), names)
        recipes.append(recipe_of(search(names['train']).space))
    return differences(*recipes)


@pytest.mark.parametrize(
    ('script', 'name'),
    [
        ('epochs = N\ntrain = lambda cls: epochs', 'epochs'),
        ('cfg = {"fit": {"epochs": N}, "out": N}\ntrain = lambda cls: cfg["fit"]["epochs"]', "cfg['fit']['epochs']"),
        ('class Cfg: epochs = out = N\ntrain = lambda cls: Cfg.epochs', 'Cfg.epochs'),
        ('class Cfg: epochs = N\ncfg = Cfg()\ntrain = lambda cls: cfg.epochs', 'cfg.epochs'),
        ('def train(cls, epochs=N): return epochs', "train's default epochs"),
        ('train = (lambda epochs: lambda cls: epochs)(N)', 'epochs'),
    ],
)
def test_a_changed_constant_is_found_wherever_the_script_keeps_it(script, name):
    assert differences_between(script) == [f'{name} was 1 and is now 50']


@pytest.mark.parametrize(
    'script',
    [
        'best = N\ndef train(cls):\n    global best\n    best = max(best, 0)',
        'out = "/tmp/job-N"\ntrain = lambda cls: out',
        'epoch = N\ntrain = lambda cls: cls.epoch',
    ],
)
def test_variables_and_paths_are_no_constants(script):
    assert differences_between(script) == []


def test_a_strategy_without_a_direction_takes_that_of_the_stored_run(make_config, capsys):
    (first := search(searcher=strategy.GridSearch(optimize_mode='minimize'))).run(make_config(max_trial_number=2))
    (second := search()).resume(first.directory, make_config(max_trial_number=3))
    assert capsys.readouterr().out.count("Minimizing the evaluator's result") == 2
    assert second.export_top_models() == [{'size': 1}]


@pytest.mark.parametrize('reseeds', [True, False])
def test_retrain_says_when_seeds_had_no_effect(make_config, capsys, reseeds):
    def noisy(model_cls):
        return random.Random(42 if reseeds else current_trial().seed).random()

    (experiment := search(noisy)).run(make_config(max_trial_number=1))
    experiment.retrain(seeds=2)
    printed = capsys.readouterr()
    assert ('current_trial().seed' in printed.err) == reseeds and ('±' in printed.out) != reseeds
