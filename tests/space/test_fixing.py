"""Labels, contexts, and what a fixed model is."""

import asyncio
import copy
import inspect
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import ContextStack, NoContextError, SampleError, SpaceError, fixed_arch, model_wrapper, no_fixed_arch
from retiarii_py.mutators import SearchSpace
from tests.space.spaces import Net, build, images, samples_of, shapes, space_of

SAMPLE = {'width': 8, 'depth': 2, 'op0': 'skip', 'op1': 'conv'}


def test_a_fixed_model_is_the_network_written_out():
    model = build(Net, SAMPLE)
    assert all(type(module).__module__.startswith('torch.nn') for module in list(model.modules())[1:])
    plain = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3, padding=1),
        torch.nn.Conv2d(8, 8, 3, padding=1),
        torch.nn.Flatten(),
        torch.nn.Linear(512, 10),
    )
    plain.load_state_dict(dict(zip(plain.state_dict(), model.state_dict().values(), strict=True)))
    assert torch.equal(model(images()), plain(images()))


@pytest.mark.parametrize(
    'convert',
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.compile(model, backend='eager', fullgraph=True),
        lambda model: torch.export.export(model, (images(),)).module(),
    ],
    ids=['deepcopy', 'pickle', 'script', 'fx', 'compile', 'export'],
)
def test_torch_tools_take_a_fixed_model(convert):
    model = build(Net, SAMPLE)
    assert torch.equal(convert(model)(images()), model(images()))


def test_layer_classes_stand_for_torch_s():
    class Doubled(nn.Conv2d):
        def __init__(self, channels):
            super().__init__(channels, channels * 2, 1)

    assert type(nn.Conv2d(1, 1, 1)) is torch.nn.Conv2d
    assert isinstance(torch.nn.Conv2d(1, 1, 1), nn.Conv2d)
    assert isinstance(Doubled(1), torch.nn.Conv2d) and isinstance(Doubled(1), nn.Conv2d)
    assert not isinstance(nn.Conv2d(1, 1, 1), (Doubled, nn.Linear))
    Space = space_of(lambda: Doubled(nn.ValueChoice([1, 3])))
    assert [build(Space, sample).body.out_channels for sample in samples_of(Space)] == [2, 6]


def test_labels_are_numbered_by_scope_and_restart():
    Inner = space_of(lambda: nn.Dropout(nn.ValueChoice([0.1, 0.2])))
    Outer = space_of(lambda: nn.Sequential(Inner(), nn.LayerChoice([nn.ReLU(), nn.Tanh()]), Inner()))
    for _ in range(2):
        assert list(SearchSpace(Outer()).decisions) == ['model_1_1', 'model_2', 'model_3_1']


def test_a_space_keeps_its_arguments_and_can_be_subclassed_and_pickled():
    class Wider(Net):
        def __init__(self):
            super().__init__(classes=3)
            self.tail = nn.Linear(3, nn.ValueChoice([1, 2]))

    space = pickle.loads(pickle.dumps(Net(5)))
    assert (space.trace_symbol, space.trace_kwargs) == (Net, {'classes': 5})
    assert Net.__wrapped__ is Net and 'classes' in inspect.signature(Net).parameters
    assert SearchSpace(space).build(SAMPLE).head.out_features == 5
    assert len(samples_of(Wider)) == 2 * len(samples_of(Net))


def test_a_constructor_may_edit_its_arguments():
    @model_wrapper
    class Space(nn.Module):
        def __init__(self, sizes):
            super().__init__()
            self.layer = nn.Linear(sizes.pop(), nn.ValueChoice([1, 2], label='out'))

    space = SearchSpace(Space([3, 4]))
    assert [space.build({'out': 1}).layer.in_features for _ in range(2)] == [4, 4]


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'width': 9}, r"9 is not a candidate of 'width', which takes one of \[4, 8, 16\]"),
        ({'op0': 'cnv'}, r"'cnv' is not a candidate of 'op0'.*'conv', 'skip'"),
        ({'width': None, 'widht': 8}, r"lacks the label 'width'.*\[4, 8, 16\].*'widht'"),
    ],
)
def test_a_bad_sample_names_the_label_and_what_is_allowed(change, message):
    with pytest.raises(SampleError, match=message):
        build(Net, {label: value for label, value in {**SAMPLE, **change}.items() if value is not None})


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_a_saved_sample_fixes_the_same_model(tmp_path, encoding):
    Space = space_of(lambda: nn.LayerChoice([nn.ReLU(), nn.Conv2d(1, 1, nn.ValueChoice([(1, 3), (3, 1)]))]))
    text = json.dumps({'model_1': (3, 1), 'model_2': '1'}, indent=1).replace('\n', '\r\n')
    (file := tmp_path / 'sample.json').write_bytes(text.encode(encoding))
    assert shapes(build(Space, file)) == shapes(build(Space, {'model_1': (3, 1), 'model_2': 1}))


def test_indices_that_became_floats_are_still_indices():
    Space = space_of(lambda: nn.Sequential(nn.InputChoice(3, 2), nn.LayerChoice([nn.ReLU(), nn.Tanh()])))
    inputs, layer = build(Space, {'model_1': [0.0, 2.0], 'model_2': 1.0}).body
    assert (inputs.chosen, type(layer)) == ([0, 2], nn.Tanh)


def test_a_file_that_holds_no_sample(tmp_path):
    (file := tmp_path / 'sample.json').write_text('{"width": 8,')
    with pytest.raises(SampleError, match='sample.json is not valid JSON'):
        fixed_arch(file)


def test_a_model_without_the_wrapper_is_refused():
    with pytest.raises(SpaceError, match='Sequential has no @model_wrapper'):
        SearchSpace(nn.Sequential(nn.LayerChoice([nn.ReLU(), nn.Tanh()])))


def test_a_choice_module_made_outside_the_constructor_is_refused():
    outside = nn.LayerChoice([nn.ReLU(), nn.Tanh()], label='act')

    @model_wrapper
    class Space(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.activation = activation

    with pytest.raises(SpaceError, match="'act' but was created outside"):
        SearchSpace(Space(outside))


def test_contexts_nest_and_can_be_hidden():
    with ContextStack('fixed', SAMPLE):
        with fixed_arch({**SAMPLE, 'depth': 1}):
            assert len(Net().body) == 1
        with no_fixed_arch():
            assert isinstance(Net().body, nn.Repeat)
        assert len(Net().body) == 2
    with pytest.raises(NoContextError):
        ContextStack.top('fixed')


def test_threads_and_tasks_do_not_see_each_other_s_samples():
    together = threading.Barrier(2)

    def in_thread(width):
        with fixed_arch({**SAMPLE, 'width': width}):
            together.wait(30)
            return Net().stem.out_channels

    async def in_task(width):
        with fixed_arch({**SAMPLE, 'width': width}):
            await asyncio.sleep(0)
            return Net().stem.out_channels

    async def both():
        return await asyncio.gather(in_task(4), in_task(16))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(in_thread, [4, 16])) == asyncio.run(both()) == [4, 16]
