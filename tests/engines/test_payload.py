"""What a script's functions refer to, on its way to a worker."""

import argparse
import gzip
import logging
import os
import sqlite3
import threading

import numpy
import pytest
import torch

from retiarii_py import FunctionalEvaluator, WorkerError
from retiarii_py._util.switches import preserved_globals, read_switches, set_switches
from retiarii_py._util.torch_compat import breaks_cuda_context, is_out_of_memory
from retiarii_py.engines.workers.handles import flush_handles
from retiarii_py.engines.workers.payload import Payload, pack_for_worker, unpack
from retiarii_py.mutators import SearchSpace
from tests.engines.parts import Net


def sent(value):
    return unpack(pack_for_worker(value), publish=False)


def test_subclasses_of_module_go_by_name():
    import torch._dynamo

    backends = torch.backends
    modules = [backends, backends.cudnn, backends.cuda, backends.mps, torch.ops, torch.ops.aten, torch._dynamo.config]
    assert all(copy is module for copy, module in zip(sent(modules), modules, strict=True))


def test_what_a_script_imports_from_a_library_goes_by_name():
    from torch.nn.attention import SDPBackend

    imported = [SDPBackend, torch.ops.aten.add, torch.ops.aten.add.Tensor, os.environ]
    assert all(copy is each for copy, each in zip(sent(imported), imported, strict=True))
    assert sent(SDPBackend.MATH) == SDPBackend.MATH


DECORATED = """
import functools, torch

@torch.compiler.disable
def is_compiling():
    return torch.compiler.is_compiling()

@torch.compile(backend='eager')
def step(x):
    return x + torch.compiler.is_compiling() + 10 * is_compiling()

@torch.compile(backend='eager', fullgraph=True)
def whole(x):
    return x + is_compiling()

@torch.compile(mode='max-autotune')
def tuned(x):
    return x

class Data:
    @functools.cached_property
    def items(self):
        return []
"""


def test_compiled_functions_and_cached_properties_of_a_script_travel():
    script = {'__name__': '__main__'}
    exec(DECORATED, script)
    step, whole, tuned, data = sent([script['step'], script['whole'], script['tuned'], script['Data']()])
    assert step(torch.zeros(())) == 1 and tuned.__name__ == 'tuned' and data.items is data.items
    with pytest.raises(torch._dynamo.exc.Unsupported):
        whole(torch.zeros(()))


@pytest.mark.parametrize('mode', ['r', 'r+', 'c'])
@pytest.mark.parametrize('shares_files', [True, False])
def test_a_memory_mapped_file_is_not_read_into_the_pickle(tmp_path, mode, shares_files):
    numpy.save(tmp_path / 'tokens.npy', numpy.arange(2**20).reshape(-1, 4))
    tokens = numpy.load(tmp_path / 'tokens.npy', mmap_mode=mode)
    if mode != 'r':
        tokens[0] = -1
    is_mapped = shares_files and mode != 'c'
    arrays = [tokens, tokens[::-2, 1:] if is_mapped else tokens[9:]]
    payload = Payload.of(arrays, shares_files)
    assert len(payload.pickled) < 5000 and bool(payload.buffers) != is_mapped
    copies = unpack(payload.pickled, False, [each.copy() for each in payload.buffers])
    for copy, array in zip(copies * 2, [*arrays, *sent(copies)], strict=True):
        assert isinstance(copy, numpy.memmap) and numpy.array_equal(copy, array)
    if mode != 'r':
        copies[0][0] = 7
        assert tokens[0, 0] == -1


def test_open_files_are_opened_again(tmp_path):
    (tmp_path / 'data').write_bytes(b'abc')
    with open(tmp_path / 'results', 'w') as results, open(tmp_path / 'data', 'rb') as data:
        results.write('before\n')
        data.read(1)
        options = sent(argparse.Namespace(results=results, data=data))
        with options.results, options.data:
            options.results.write('trial\n')
            assert options.data.read() == data.read() == b'bc'
        results.write('after\n')
    assert (tmp_path / 'results').read_text() == 'before\ntrial\nafter\n'


def test_a_compressed_file_is_not_taken_for_a_plain_one(tmp_path):
    with gzip.open(tmp_path / 'results.gz', 'wt') as file, pytest.raises(WorkerError):
        sent(file)


def test_a_logger_takes_its_level_and_handlers_along(tmp_path):
    parent = logging.getLogger('a_script')
    parent.setLevel(logging.INFO)
    parent.addHandler(logging.FileHandler(tmp_path / 'log'))
    parent.handlers[0].setFormatter(logging.Formatter('> %(message)s'))
    packed = pack_for_worker(logging.getLogger('a_script.training'))
    parent.handlers.pop().close()
    parent.setLevel(logging.NOTSET)
    unpack(packed, publish=False).info('epoch 1')
    parent.handlers.pop().close()
    assert (tmp_path / 'log').read_text() == '> epoch 1\n'


def test_a_tensorboard_writer_gets_an_event_file(tmp_path):
    with pytest.importorskip('tensorboardX').SummaryWriter(str(tmp_path)) as writer, sent(writer) as copy:
        copy.add_scalar('accuracy', 1)
        flush_handles()
    assert any(b'accuracy' in file.read_bytes() for file in tmp_path.iterdir())


def test_a_progress_bar_still_counts():
    with pytest.importorskip('tqdm').tqdm(range(3), desc='epochs') as bar:
        assert list(sent(bar)) == [0, 1, 2]


def test_large_arrays_stay_out_of_the_pickle_and_views_share_one():
    tensor = torch.arange(2**20).to(torch.bfloat16)
    array = numpy.arange(2**20)
    payload = Payload.of([tensor, tensor[5::2], torch.nn.Parameter(tensor), array, torch.ones(3)])
    assert len(payload.pickled) < 5000
    assert [each.ctypes.data for each in payload.buffers] == [tensor.data_ptr(), array.ctypes.data]
    whole, view, parameter, copy, small = unpack(payload.pickled, False, [each.copy() for each in payload.buffers])
    assert whole.equal(tensor) and view.equal(tensor[5::2]) and parameter.requires_grad
    assert (copy == array).all() and small.sum() == 3


def test_a_python_without_memfd_writes_a_payload(monkeypatch):
    monkeypatch.delattr(os, 'memfd_create', raising=False)
    with Payload.of('the object').written() as file:
        file.seek(0)
        assert b'the object' in file.read()


def test_a_gpu_that_the_worker_lacks_becomes_its_first():
    assert sent(torch.device('cuda:99')) == torch.device('cuda:0')


SCRIPT = """
def record(value):
    state['db'].execute('select 1')

def train(model_cls):
    record(1)
"""


def test_what_cannot_be_sent_is_named():
    script = {'__name__': '__main__', 'state': {'db': sqlite3.connect(':memory:')}}
    exec(compile(SCRIPT, 'train.py', 'exec'), script)
    with pytest.raises(WorkerError) as caught:
        Payload.of(SearchSpace(Net(), FunctionalEvaluator(script['train'])))
    script['state']['db'].close()
    assert "`state['db']` (sqlite3.Connection), which record() at train.py:2 uses" in str(caught.value)
    with pytest.raises(WorkerError, match=r"`evaluator\.\w+\['guard'\]` \(_thread.lock\)"):
        Payload.of(SearchSpace(Net(), FunctionalEvaluator(print, guard=threading.Lock())))


@pytest.mark.skipif(not hasattr(torch.backends, 'fp32_precision'), reason='this torch has only the older flags')
def test_fp32_precision_travels():
    before = read_switches()
    with preserved_globals():
        torch.backends.cuda.matmul.fp32_precision = 'tf32'
        torch.backends.cudnn.conv.fp32_precision = 'ieee'
        switches = read_switches()
    assert read_switches() == before
    with preserved_globals():
        set_switches(switches)
        assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == ('tf32', 'ieee')


def test_errors_of_cudnn_and_triton_are_known():
    assert is_out_of_memory(RuntimeError('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED'))
    assert breaks_cuda_context(RuntimeError('cuDNN error: CUDNN_STATUS_EXECUTION_FAILED'))
    assert breaks_cuda_context(RuntimeError('Triton Error [CUDA]: an illegal memory access was encountered'))
