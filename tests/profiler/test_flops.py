"""Every matrix product counts, however it is spelled, and a heavy operator that does not count says so."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import register_flop_formula

from retiarii_py.profiler import profile
from tests.profiler.models import Lambda, meta

PRODUCTS = {
    'addmm_': (lambda a, b: a.new_zeros(4, 5).addmm_(a, b), (4, 8), (8, 5), 4 * 8 * 5),
    'baddbmm_': (lambda a, b: a.new_zeros(3, 4, 5).baddbmm_(a, b), (3, 4, 8), (3, 8, 5), 3 * 4 * 8 * 5),
    'addbmm': (lambda a, b: a.new_zeros(4, 5).addbmm(a, b), (3, 4, 8), (3, 8, 5), 3 * 4 * 8 * 5),
    'addbmm_': (lambda a, b: a.new_zeros(4, 5).addbmm_(a, b), (3, 4, 8), (3, 8, 5), 3 * 4 * 8 * 5),
    'addmv': (lambda a, b: a.new_zeros(4).addmv(a, b), (4, 8), (8,), 4 * 8),
    'addmv_': (lambda a, b: a.new_zeros(4).addmv_(a, b), (4, 8), (8,), 4 * 8),
    'mv': (torch.mv, (4, 8), (8,), 4 * 8),
    'dot': (torch.dot, (8,), (8,), 8),
    'vdot': (torch.vdot, (8,), (8,), 8),
    'out=': (lambda a, b: torch.mm(a, b, out=a.new_empty(4, 5)), (4, 8), (8, 5), 4 * 8 * 5),
    'int8': (lambda a, b: torch._int_mm(a.char(), b.char()), (32, 8), (8, 16), 32 * 8 * 16),
    'conv_tbc': (lambda x, w: F.conv_tbc(x, w, w[0, 0], 1), (10, 2, 8), (3, 8, 5), 10 * 2 * 3 * 8 * 5),
    'cdist': (torch.cdist, (30, 8), (40, 8), 30 * 8 * 40),
}


def infer(function, *shapes):
    model = Lambda(lambda self, *tensors: function(*tensors))
    return profile(model, tuple(meta(*shape) for shape in shapes), training=False)


@pytest.mark.parametrize('name', PRODUCTS)
def test_products(name):
    function, left, right, multiply_adds = PRODUCTS[name]
    result = infer(function, left, right)
    assert (result.flops, result.notes) == (2 * multiply_adds, ())


def test_a_deformable_convolution_counts_as_a_plain_one():
    ops = pytest.importorskip('torchvision.ops')
    x = meta(2, 8, 9, 9).requires_grad_()
    deformable = profile(ops.DeformConv2d(8, 6, 3, stride=2, groups=2), (x, meta(2, 18, 4, 4)))
    plain = profile(torch.nn.Conv2d(8, 6, 3, stride=2, groups=2), x)
    assert (deformable.flops, deformable.step_flops, deformable.notes) == (plain.flops, plain.step_flops, ())


@pytest.mark.parametrize('scale', [None, 0.3])
@pytest.mark.parametrize('width', [4, 20, 24])
def test_padding_of_attention_heads_is_not_work(width, scale):
    model = Lambda(lambda self, x: F.scaled_dot_product_attention(x, x, x, scale=scale))
    x = meta(2, 3, 50, width).requires_grad_()
    full, half = (profile(model, x, precision=precision, gpu='L40S') for precision in ('fp32', 'bf16'))
    assert (half.flops, half.step_flops) == (full.flops, full.step_flops)
    assert half.flops == 4 * 2 * 3 * 50 * 50 * width


@pytest.mark.parametrize(
    ('function', 'name'),
    [(torch.fft.rfft2, 'fft'), (torch.linalg.inv, 'inv'), (lambda x: torch.cdist(x, x, p=1), 'cdist')],
)
def test_a_heavy_operator_without_a_count_gets_a_note(function, name):
    [note] = infer(function, (8, 8)).notes
    assert name in note and 'FLOPs' in note


def test_light_operators_with_similar_names_get_none():
    assert infer(lambda x: F.glu(F.interpolate(x, scale_factor=2, mode='linear')).cummax(1)[0], (2, 3, 8)).notes == ()


def test_a_custom_operator_has_a_note_until_it_has_a_formula():
    @torch.library.custom_op('flops_test::square', mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    square.register_fake(torch.empty_like)
    assert 'flops_test.square' in infer(square, (8, 8)).notes[0]
    register_flop_formula(torch.ops.flops_test.square)(lambda shape, **_: 2 * shape[0] ** 3)
    result = infer(square, (8, 8))
    assert (result.flops, result.notes) == (2 * 8**3, ())
