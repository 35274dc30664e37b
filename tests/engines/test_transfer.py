"""What travels to and from a Ray node: trial folders and the user's modules."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from retiarii_py.engines.ray import folders
from retiarii_py.engines.ray.folders import Sender, receive
from retiarii_py.engines.ray.shipping import install
from retiarii_py.engines.workers.sources import local_modules


def contents(root):
    return {
        path.relative_to(root).as_posix(): os.readlink(path)
        if path.is_symlink()
        else path.is_dir() or path.read_bytes()
        for path in root.rglob('*')
    }


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def mirror(sender, target, **options):
    batches = list(sender.batches(**options))
    for batch in batches:
        receive(target, batch)
    return [piece for batch in batches for piece in batch]


@pytest.fixture
def ends(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, '_BATCH_BYTES', 10)
    (tmp_path / 'node').mkdir()
    return tmp_path / 'node', tmp_path / 'driver'


@pytest.mark.parametrize('seed', range(10))
def test_a_mirror_follows_any_changes(ends, seed):
    (source, target), rng = ends, random.Random(seed)
    sender = Sender(source)
    for step in range(60):
        parent = rng.choice([source, *(path for path in sorted(source.rglob('*')) if path.is_dir())])
        path = parent / rng.choice('abc')
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        match rng.choice(['file', 'file', 'folder', 'link', 'log']):
            case 'file':
                path.write_bytes(rng.randbytes(rng.choice([0, 10, 25])))
                os.utime(path, (step, step))
            case 'folder':
                path.mkdir()
            case 'link':
                path.symlink_to(f'nowhere {step}')
            case 'log':
                with (source / 'trial.log').open('ab') as log:
                    log.write(rng.randbytes(rng.randrange(25)))
        if rng.random() < 0.4:
            mirror(sender, target)
            assert contents(target) == contents(source)


def test_only_news_travels(ends):
    source, target = ends
    for root in ends:
        write(root, {'trial.log': b'first', 'weights.pt': b'old'})
    sender = Sender(source, known=True)
    write(source, {'trial.log': b'first second'})
    assert [piece.data for piece in mirror(sender, target)] == [b' second']
    assert contents(target) == contents(source)


def test_a_whole_checkpoint_is_kept_until_the_next_is_whole(ends):
    source, target = ends
    write(source, {'1.ckpt': b'whole'})
    mirror(sender := Sender(source), target)
    (source / '1.ckpt').unlink()
    write(source, {'2.ckpt': b'being written, in several pieces'})
    os.utime(source / '2.ckpt')
    mirror(sender, target, settled_only=True)
    for batch in sender.batches():
        receive(target, batch)
        write(source, {'2.ckpt': b'written again while it was on its way'})
        assert not (target / '2.ckpt').exists()
    mirror(sender, target)
    assert contents(target) == contents(source)


def test_code_is_shipped_and_data_sets_are_not(tmp_path, monkeypatch):
    wanted = ['top.py', 'pkg/__init__.py', 'pkg/deep/layers.py', 'pkg/settings.yaml', 'pkg/forms/a.txt', 'plain/m.py']
    unwanted = ['notes.txt', 'data/cats/1.jpg', '.venv/x.py', 'plain/table.csv', 'fast/__init__.py', 'fast/ops.so']
    write(tmp_path / 'code', {**dict.fromkeys(wanted + unwanted, b'#'), 'pkg/big.bin': bytes(2 * 1024**2)})
    (tmp_path / 'code' / 'pkg' / 'loop').symlink_to(tmp_path / 'code' / 'pkg')
    monkeypatch.setattr(sys, 'path', [str(tmp_path / 'code'), *sys.path])
    modules = local_modules()
    assert install(modules, tmp_path / 'node')[0] == str(tmp_path / 'code')
    (tmp_path / 'code' / 'top.py').write_text('# another version')
    first = Path(install(modules, tmp_path / 'node')[0])
    assert {name for name, data in contents(first).items() if data is not True} == set(wanted)
    assert not any(name.startswith(('retiarii_py/', 'engines/', 'torch/')) for _, files in modules for name in files)
