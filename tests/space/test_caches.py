"""A construction without weights leaves nothing behind in what the user keeps."""

import copy
import dataclasses
import functools
import pickle
import sys

import cloudpickle
import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, model_wrapper, trace
from retiarii_py._util.caches import restored_caches
from retiarii_py.mutators import SearchSpace
from retiarii_py.profiler import UnsupportedOperation, on_meta
from retiarii_py.space import bulk
from tests.space.spaces import Net

pytestmark = pytest.mark.filterwarnings('error:.*copying from a non-meta parameter')

TABLE = {}
LATEST = None
LATEST_WIDTH = None


def pretrained(width):
    layer = torch.nn.Linear(width, 2)
    layer.load_state_dict({'weight': torch.ones(2, width), 'bias': torch.ones(2)})
    return layer


@functools.cache
def cached(width):
    return pretrained(width)


@functools.lru_cache(maxsize=4)
def bounded(width):
    return {'layers': [pretrained(width)]}


def from_table(width):
    if width not in TABLE:
        TABLE[width] = pretrained(width)
    return TABLE[width]


def keep(key, value):
    return TABLE.setdefault(key, value)


def from_global(width):
    global LATEST, LATEST_WIDTH
    if width != LATEST_WIDTH:
        LATEST = pretrained(width)
        LATEST_WIDTH = width
    return LATEST


def from_default(width, made={}):  # noqa: B006
    return made.setdefault(width, pretrained(width))


def memoized(function):
    results = {}

    def wrapper(width):
        if width not in results:
            results[width] = function(width)
        return results[width]

    return wrapper


class Hub:
    shared = None

    def __init__(self):
        self.widths = []
        self.layers = []

    def load(self, width):
        if width not in self.widths:
            self.layers.append(pretrained(width))
            self.widths.append(width)
        return self.layers[self.widths.index(width)]

    @classmethod
    def load_shared(cls, width):
        if cls.shared is None or cls.shared.in_features != width:
            cls.shared = pretrained(width)
        return cls.shared


@model_wrapper
class Backbones(nn.Module):
    def __init__(self, load):
        super().__init__()
        self.backbone = copy.deepcopy(load(nn.ModelParameterChoice([3, 4], label='width')))


LOADERS = {
    'cache': cached,
    'lru_cache': lambda width: bounded(width)['layers'][0],
    'dict': from_table,
    'helper': lambda width: keep(-width, pretrained(width)),
    'global': from_global,
    'default argument': from_default,
    'decorator': memoized(pretrained),
    'object': Hub().load,
    'class attribute': Hub.load_shared,
}


@pytest.mark.parametrize('load', LOADERS.values(), ids=LOADERS)
def test_a_cached_backbone_has_its_weights_after_a_walk_and_a_scoring(load):
    space = SearchSpace(Backbones(load))
    sample = space.walk(lambda decision: 1)
    with on_meta():
        assert space.build(sample).backbone.weight.is_meta
    assert space.build(sample).backbone.weight.sum().item() == 8


def test_a_class_attribute_stays_while_the_model_is_in_use():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            if not hasattr(Shared, 'stem'):
                Shared.stem = pretrained(3)

    with restored_caches():
        with on_meta():
            model = Shared()
        assert model.stem.weight.is_meta
    assert not Shared().stem.weight.is_meta


def test_a_tensor_that_was_kept_off_the_gpu_is_not_cached():
    @functools.cache
    def mask():
        return torch.ones(3, device='cuda')

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = mask()

    with on_meta():
        Masked()
    assert mask.cache_info().currsize == 0


def test_what_the_block_itself_keeps_stays():
    with on_meta():
        TABLE['model'] = Backbones(lambda width: from_table(7))
    assert TABLE.pop('model').backbone.weight.is_meta
    assert 7 not in TABLE


def test_a_global_with_the_name_of_an_attribute_stays():
    script = """
def build():
    holder = torch.nn.Module()
    holder.model = torch.nn.Linear(2, 2)
    return holder

with on_meta():
    model = build()
"""
    variables = {'torch': torch, 'on_meta': on_meta, '__name__': 'script'}
    exec(script, variables)
    assert variables['model'].model.weight.is_meta


def test_a_module_that_a_constructor_imports_has_real_weights(tmp_path, monkeypatch):
    (tmp_path / 'late_backbone.py').write_text('import torch\nLAYER = torch.nn.Linear(2, 2)\n')
    monkeypatch.syspath_prepend(tmp_path)
    with on_meta():
        import late_backbone
    del sys.modules['late_backbone']
    assert not late_backbone.LAYER.weight.is_meta


def test_a_weight_written_into_the_users_tensor_leaves_it_as_it_was():
    users = torch.ones(2)
    with on_meta():
        own = torch.ones(2) * 2
        for tensor in (users, own):
            tensor.copy_(torch.nn.Linear(2, 2).bias.detach())
            with pytest.raises(UnsupportedOperation, match='reads a weight'):
                tensor.tolist()
    assert own.is_meta
    assert users.tolist() == [1, 1]


@dataclasses.dataclass
class Record:
    path: str
    tags: list


@trace
class Batches:
    def __init__(self, records, size):
        self.records = records
        self.size = size


@pytest.mark.parametrize('record', [lambda i: (f'{i}.jpg', i), lambda i: {'x': [i]}, lambda i: Record(str(i), [i])])
def test_the_records_of_an_evaluator_are_searched_once(record, monkeypatch):
    records = [record(i) for i in range(1000)]
    batches = Batches(records, nn.ValueChoice([8, 16], label='size'))
    evaluator = FunctionalEvaluator(print, records=records, batches=batches)
    searched = []
    search = bulk._is_only_data
    monkeypatch.setattr(bulk, '_is_only_data', lambda container: searched.append(container) or search(container))
    space = pickle.loads(cloudpickle.dumps(SearchSpace(Net(), evaluator)))
    arguments = space.evaluator_for({'size': 16}).arguments
    assert arguments['batches'].size == 16
    assert arguments['batches'].records is arguments['records']
    assert len(searched) == 1


def test_a_choice_deep_in_a_long_list_is_found():
    records = [Record(str(i), [i]) for i in range(100)]
    records[70].tags.append({'weight': nn.ValueChoice([1, 2], label='weight')})
    space = SearchSpace(Net(), FunctionalEvaluator(print, records=records))
    assert space.evaluator_for({'weight': 2}).arguments['records'][70].tags == [70, {'weight': 2}]
