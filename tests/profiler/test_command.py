import json
import sys

import pytest

from retiarii_py.cli import main
from retiarii_py.profiler import largest_batch, profile
from tests.profiler.models import cnn, meta

CNN = 'tests.profiler.models:cnn'
SOURCE = """
import retiarii_py.nn as nn
from retiarii_py import model_wrapper

print('imported')

class Text(nn.Module):
    def __init__(self, words, act='relu'):
        super().__init__()
        self.table = nn.Embedding(words, 8)

    def forward(self, ids, mask):
        return self.table(ids) if mask.all() else None

@model_wrapper
class Space(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, nn.ValueChoice([2, 3], label='width'))

    def forward(self, x):
        return self.layer(x)

ready = nn.Linear(4, 1)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (tmp_path / 'my_models.py').write_text(SOURCE)
    (tmp_path / 'best.json').write_text('{"width": 3}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'path', list(sys.path))

    def command(line):
        try:
            code = main(['profile', *line.split()])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    yield command
    sys.modules.pop('my_models', None)


def test_the_report_and_the_largest_batch(run):
    code, out, _ = run(f'{CNN} --input 32x3x64x64 --precision bf16 --optimizer sgd --gpu A100 --limit 1GiB')
    keywords, images = {'precision': 'bf16', 'optimizer': 'sgd', 'gpu': 'A100'}, meta(32, 3, 64, 64)
    assert code == 0
    assert out.startswith(str(profile(cnn(), images, **keywords)))
    assert f'The largest batch that fits is {largest_batch(cnn(), images, "1GiB", **keywords)}.' in out


@pytest.mark.parametrize(
    ('line', 'params'),
    [
        ('my_models:Text --arg words=100 --arg act=gelu --input mask=2x5:bool --input ids=2x5:int64 --limit 1G', 800),
        ('my_models.py:Space --sample best.json --input 2x4', 15),
        ('my_models:ready --input 2x4 --inference', 5),
    ],
)
def test_ways_to_name_a_model(run, line, params):
    code, out, _ = run(f'{line} --json')
    assert (code, json.loads(out)['params']) == (0, params)


@pytest.mark.parametrize(
    ('line', 'words'),
    [
        ('my_models --input 2x4', 'MODULE:NAME'),
        ('absent:Net --input 2x4', 'cannot import absent'),
        ('absent.py:Net --input 2x4', 'no file absent.py'),
        ('my_models:Net --input 2x4', "has no 'Net'"),
        ('my_models:nn --input 2x4', 'not a torch.nn.Module'),
        ('my_models:Text --input 2x4', "'words'"),
        ('my_models:Space --input 2x4', '--sample'),
        ('my_models:Space --input 2x4 --sample absent.json', 'no file absent.json'),
        ('my_models:Space --input 2x5 --sample best.json', 'return self.layer(x)'),
        ('my_models:ready --input 2x0', 'not a shape'),
        ('my_models:ready --input 2x4:int3', 'int64'),
        ('my_models:ready --input 2x4 --input b=2x4', 'name of its own'),
        ('my_models:ready --input 2x4 --arg a=1', 'need a class'),
        ('my_models:ready --input 2x4 --limit lots', '8GiB'),
        ('my_models:ready --input 2x4 --gpu H10O', 'unknown gpu'),
    ],
)
def test_mistakes_are_named(run, line, words):
    code, out, err = run(line)
    assert code in (1, 2)
    assert not out
    assert words in err
