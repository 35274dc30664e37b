"""The kernels that CUDA launches for an operator, and the host's time to launch them.

Instruction counts are rough. They only decide where a kind of kernel stops being bound by memory, and the fitted
constants correct them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..recording.log import Call
from . import products
from .operands import bytes_of, fastest_dimension, is_channels_last, is_laid_out_like, operands_in
from .rates import Kernel, Rates

_Rule = Callable[[Call, Rates], list[Kernel]]

_STRIDED = 25  # instructions to work out where an element is, when a running index does not tell
_TRANSCENDENTAL = ('gelu', 'silu', 'mish', 'tanh', 'sigmoid', 'exp', 'log', 'erf', 'pow', 'softplus', 'sin', 'cos')
_BLOCK_THREADS = 1024
_TENSORS_PER_LAUNCH = 48  # of a kernel that updates a list of tensors
# The passes over the parameters' bytes, and the operators, of the optimizers' default implementations.
_UPDATES = {'sgd update': (8, 3), 'adam update': (18, 7), 'adamw update': (20, 8)}


def _plain_name(call: Call) -> str:
    """'softmax' for `aten._softmax`, and 'add' for `aten.add_`."""
    return call.name.removeprefix('aten.').strip('_')


def _elementwise(call: Call, rates: Rates) -> list[Kernel]:
    """Also the rule for any operator that has none: it reads its arguments and writes its results."""
    results = operands_in(call.results)
    if not results:
        return [rates.scalar('elementwise', 0, bytes_of(call))]
    name = _plain_name(call)
    result = results[0]
    sources = [x for x in operands_in(call.args[1:] if name == 'copy' else call.args) if x.shape]
    nbytes = sum(x.nbytes for x in (*sources, *results))
    instructions = 16 if name.removesuffix('_backward') in _TRANSCENDENTAL else 3
    along = fastest_dimension(result)
    if any(x.nbytes * 8 > result.nbytes and fastest_dimension(x) != along for x in sources):
        return [rates.scalar('transpose', (instructions + _STRIDED) * result.numel, nbytes)]
    if not all(is_laid_out_like(x, result) for x in sources):
        return [rates.scalar('strided', (instructions + _STRIDED) * result.numel, nbytes)]
    if any(x.dtype != result.dtype for x in sources):
        return [rates.scalar('cast', (instructions + 10) * result.numel, nbytes)]
    return [rates.scalar('elementwise', instructions * result.numel, nbytes)]


def _nothing(call: Call, rates: Rates) -> list[Kernel]:
    return []


def _fill(call: Call, rates: Rates) -> list[Kernel]:
    return [rates.scalar('elementwise', 0, sum(x.nbytes for x in operands_in(call.results)))]


def _passes(kind: str, reads: int, instructions: int) -> _Rule:
    """A kernel that reads its first argument `reads` times, and runs `instructions` for each of its elements."""

    def rule(call: Call, rates: Rates) -> list[Kernel]:
        x = operands_in((call.args, call.results))[0]
        return [rates.scalar(kind, instructions * x.numel, bytes_of(call) + (reads - 1) * x.nbytes)]

    return rule


def _rearrange(kind: str) -> _Rule:
    """A kernel that fetches each element of its result from somewhere, and does not touch the rest of its source."""

    def rule(call: Call, rates: Rates) -> list[Kernel]:
        result = call.results[0]
        return [rates.scalar(kind, _STRIDED * result.numel, min(bytes_of(call), 2 * result.nbytes))]

    return rule


def _fill_and_copy(call: Call, rates: Rates) -> list[Kernel]:
    x = call.args[0]
    return [*_fill(call, rates), rates.scalar('strided', _STRIDED * x.numel, 2 * x.nbytes)]


def _scatter(call: Call, rates: Rates) -> list[Kernel]:
    """Only the elements that the indices name are written. Unless it works in place, the rest is copied first."""
    target, *rest = operands_in(call.args)
    count = max((x.numel for x in rest), default=0)
    nbytes = sum(x.nbytes for x in rest) + 2 * count * target.itemsize
    copy = [] if call.name.endswith('_') else [rates.scalar('elementwise', 0, 2 * target.nbytes)]
    return [*copy, rates.scalar('gather', 2 * _STRIDED * count, nbytes)]


def _reduction(call: Call, rates: Rates) -> list[Kernel]:
    if len(operands_in(call.args)) != 1:  # the `max` of two tensors
        return _elementwise(call, rates)
    x = call.args[0]
    instructions = 20 if _plain_name(call).startswith(('var', 'std')) else 6
    return [rates.scalar('reduction', instructions * x.numel + 200 * call.results[0].numel, bytes_of(call))]


def _contiguous_copy(call: Call, rates: Rates) -> list[Kernel]:
    """What a kernel that works on dense rows does first to a strided argument."""
    x = call.args[0]
    if fastest_dimension(x) in (-1, None) or x.shape[-1] == 1:
        return []
    return [rates.scalar('transpose', _STRIDED * x.numel, 2 * x.nbytes)]


def _layer_norm(call: Call, rates: Rates) -> list[Kernel]:
    """A block of threads takes each row, however short it is."""
    x, shape = call.args[:2]
    rows = x.numel // math.prod(shape)
    return [*_contiguous_copy(call, rates), rates.scalar('layer_norm', 20 * x.numel + 12000 * rows, bytes_of(call))]


def _softmax(call: Call, rates: Rates) -> list[Kernel]:
    """Short rows stay in registers. Longer ones are read three times, though mostly from the cache."""
    x, dim = call.args[:2]
    length = x.shape[dim] if x.shape else 1
    kind = 'softmax' if length <= 1024 else 'long_softmax'
    if math.prod(x.shape[dim:][1:]) > 1:
        kind = 'strided_softmax'
    return [*_contiguous_copy(call, rates), rates.scalar(kind, 25 * x.numel, bytes_of(call))]


def _batch_norm(call: Call, rates: Rates) -> list[Kernel]:
    x = call.args[0]
    kind = 'batch_norm_nhwc' if is_channels_last(x) else 'batch_norm'
    training = 'no_training' not in call.name and any(arg is True for arg in call.args)
    if training:
        return [rates.scalar(f'training_{kind}', 25 * x.numel, 3 * x.nbytes)]
    planes = 0 if is_channels_last(x) or len(x.shape) < 3 else x.shape[0] * x.shape[1]  # each takes a block of threads
    return [rates.scalar(kind, 12 * x.numel + 2000 * planes, 2 * x.nbytes)]


def _batch_norm_backward(call: Call, rates: Rates) -> list[Kernel]:
    x = call.args[0]
    kind = 'training_batch_norm_nhwc' if is_channels_last(x) else 'training_batch_norm'
    return [rates.scalar(kind, 40 * x.numel, 5 * x.nbytes)]


def _pool(call: Call, rates: Rates) -> list[Kernel]:
    x, size = call.args[:2]
    result = call.results[0]
    if 'adaptive' in call.name:
        window = max(1.0, x.numel / result.numel)
    else:
        dimensions = 3 if '3d' in call.name else 2
        window = math.prod(size) if len(size) > 1 else size[0] ** dimensions
    kind = 'max_pool' if 'max' in call.name else 'average_pool'
    return [rates.scalar(kind, (60 + 8 * window) * result.numel, bytes_of(call))]


def _resample(call: Call, rates: Rates) -> list[Kernel]:
    """Interpolation, and the gradients of it and of pooling: much index arithmetic for each element."""
    count = max(x.numel for x in operands_in((call.args, call.results)))
    return [rates.scalar('resample', 80 * count, bytes_of(call))]


def _interpolate(call: Call, rates: Rates) -> list[Kernel]:
    """Linear and cubic interpolation have a thread for each position, which goes through all images and channels."""
    x, result = call.args[0], call.results[0]
    if 'bilinear' in call.name and is_channels_last(x):
        return _resample(call, rates)
    planes = x.shape[0] * x.shape[1]
    threads = max(result.numel // planes, _BLOCK_THREADS * rates.multiprocessors)  # fewer would be no quicker
    return [rates.scalar('interpolation', 30 * planes * threads, bytes_of(call))]


def _sort(call: Call, rates: Rates) -> list[Kernel]:
    """A radix sort makes a pass for each byte of its keys."""
    x = operands_in((call.args, call.results))[0]
    return [rates.scalar('gather', 40 * x.numel, bytes_of(call))] * x.itemsize


def _list_update(call: Call, rates: Rates) -> list[Kernel]:
    """A foreach or fused operator. One that works in place writes its first list, and a fused one its state too."""
    first = operands_in(call.args[:1])
    written = 0 if call.results and call.results[0] else sum(x.nbytes for x in first)
    nbytes = bytes_of(call) + written * (3 if 'adam' in call.name else 1)
    launches = max(1, math.ceil(len(first) / _TENSORS_PER_LAUNCH))
    return [rates.scalar('elementwise', 0, nbytes / launches)] * launches


def _update(call: Call, rates: Rates) -> list[Kernel]:
    """A whole step of a built-in optimizer, whose arguments are the bytes and the number of its parameters."""
    nbytes, count = call.args
    passes, operators = _UPDATES[call.name]
    launches = operators * max(1, math.ceil(count / _TENSORS_PER_LAUNCH))
    # Each operator goes over all parameters before the next starts, so only a small model stays in the cache.
    whole = rates.scalar('elementwise', 0, passes * nbytes / operators)
    return [whole] * operators + [rates.scalar('elementwise', 0, 0)] * (launches - operators)


_NAMES: dict[_Rule, str] = {
    products.matrix_product: 'mm addmm bmm baddbmm addbmm mv addmv dot int_mm',
    products.convolution: 'convolution',
    products.convolution_backward: 'convolution_backward',
    products.recurrent: 'cudnn_rnn cudnn_rnn_backward',
    _nothing: 'empty empty_like empty_strided new_empty new_empty_strided resize set lift_fresh local_scalar_dense '
    'squeeze unsqueeze transpose t as_strided detach record_stream',
    _fill: 'zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full fill zero rand_like randn_like '
    'uniform normal bernoulli',
    _reduction: 'sum mean amax amin max min argmax argmin prod any all var std var_mean std_mean linalg_vector_norm '
    'norm logsumexp',
    _layer_norm: 'native_layer_norm fused_rms_norm',
    _softmax: 'softmax log_softmax safe_softmax',
    _batch_norm: 'native_batch_norm cudnn_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training',
    _batch_norm_backward: 'native_batch_norm_backward cudnn_batch_norm_backward',
    _passes('group_norm', 2, 40): 'native_group_norm',
    _passes('norm_backward', 3, 50): 'native_layer_norm_backward native_group_norm_backward fused_rms_norm_backward',
    _passes('softmax', 4, 25): 'softmax_backward_data',
    _passes('softmax', 1, 25): 'log_softmax_backward_data',
    _passes('elementwise', 1, 30): 'native_dropout',
    _pool: 'max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d adaptive_avg_pool2d '
    'adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d',
    _rearrange('concatenation'): 'cat stack',
    _rearrange('gather'): 'index index_select gather embedding take roll flip repeat im2col nll_loss_forward '
    'nll_loss2d_forward reflection_pad2d replication_pad2d',
    _fill_and_copy: 'constant_pad_nd slice_backward select_backward embedding_dense_backward nll_loss_backward '
    'nll_loss2d_backward',
    _scatter: 'index_put index_put_impl index_add index_copy scatter scatter_add scatter_reduce',
    _interpolate: 'upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d',
    _sort: 'sort topk',
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def _rule_for(call: Call) -> _Rule:
    name = _plain_name(call)
    if call.name in _UPDATES:
        return _update
    if name in _RULES:
        return _RULES[name]
    if name.startswith('scaled_dot_product'):
        return products.attention
    if name.startswith(('foreach_', 'fused_adam', 'fused_sgd', 'amp_foreach_')):
        return _list_update
    if name.startswith(('upsample', 'grid_sampler', 'col2im')) or ('pool' in name and 'backward' in name):
        return _resample
    return products.other_product if call.flops else _elementwise


def kernels_of(call: Call, rates: Rates) -> list[Kernel]:
    """What the GPU runs for `call`."""
    rule = _rule_for(call)
    results = operands_in(call.results)
    arguments = operands_in(call.args)
    if results and not any(x.numel for x in results):
        return []
    is_degenerate = not all(x.numel for x in arguments[:1]) or (bool(results) and not arguments)
    if is_degenerate and rule is not _nothing:  # it has nothing to read, or the log does not say what it read
        return _fill(call, rates)
    return rule(call, rates)


def host_work(call: Call) -> tuple[str, float]:
    """The kind of `call` for the host, and the nominal seconds from Python to its launch."""
    rule = _rule_for(call)
    if rule is _update:
        return 'operator', 60e-6 + 1.5e-6 * call.args[1] * _UPDATES[call.name][1]
    if rule is _list_update:
        return 'operator', 10e-6 + 1e-6 * len(operands_in(call.args[:1]))
    if rule is products.convolution:
        return 'convolution', 30e-6
    if rule is products.convolution_backward:
        return 'convolution', 60e-6
    if rule is products.recurrent:
        return 'convolution', 150e-6
    if rule in (_batch_norm, _batch_norm_backward):
        return 'batch_norm', 30e-6
    if rule in (products.matrix_product, products.attention, _layer_norm):
        return 'operator', 20e-6
    return 'operator', 3e-6 if rule is _nothing else 10e-6
