"""What is worked out directly, because torch's own way is slow, must be what torch's own way gives."""

import itertools

import pytest
import torch
from torch import nn

from retiarii_py._util.devices import empty_meta
from retiarii_py._util.torch_compat import suggest_memory_format
from retiarii_py.profiler import on_meta
from retiarii_py.profiler.cuda.scratch import memory_format
from retiarii_py.profiler.recording.shapes import KERNELS

aten = torch.ops.aten
SHAPES = [(), (0, 3), (5,), (2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 4, 1), (2, 3, 2, 2, 2)]


def layouts(shape):
    dense = torch.empty(shape, device='meta')
    yield dense
    if shape:
        yield torch.empty(shape[-1:], device='meta').expand(shape)
        yield torch.empty(*shape[:-1], 2 * shape[-1], device='meta')[..., ::2]
    if len(shape) > 3:
        yield torch.empty(shape[0], *shape[2:], shape[1], device='meta').movedim(-1, 1)


def geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


@pytest.mark.parametrize('shape', SHAPES)
def test_results_are_laid_out_as_torch_would(shape):
    assert geometry(empty_meta(shape, torch.half)) == geometry(torch.empty(shape, dtype=torch.half))
    for x in layouts(shape):
        assert memory_format(x) == suggest_memory_format(x)
        assert geometry(KERNELS[aten.clone.default](x)) == geometry(x.clone())
    for x, y in itertools.product(layouts(shape), [*layouts(shape), torch.empty(shape, device='meta').double(), 2]):
        assert geometry(KERNELS[aten.add.Tensor](x, y)) == geometry(x + y)


def test_only_weightless_tensors_go_unfilled():
    fills = dict(vars(nn.init))
    with on_meta():
        norm = nn.BatchNorm1d(2)
        assert nn.init.zeros_(norm.weight) is norm.weight
        assert nn.init.constant_(nn.Parameter(torch.zeros(2)), 3).tolist() == [3, 3]
    assert norm.running_var.tolist() == [1, 1]
    assert vars(nn.init) == fills
