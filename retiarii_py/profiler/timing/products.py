"""The kernels of matrix products, convolutions, attention and recurrent layers."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..cuda.allocator import round_up
from ..recording.log import Call, Operand
from .operands import bytes_of, is_channels_last, operands_in
from .rates import Arithmetic, Kernel, Rates

# The tiles of the result that a multiprocessor can work on, each with its share of the largest one's speed.
_TILES = (
    (128, 128, 1.0),
    (128, 64, 0.9),
    (64, 64, 0.75),
    (128, 32, 0.7),
    (64, 32, 0.55),
    (32, 32, 0.4),
    (128, 8, 0.25),
)
_SPLITS = (1, 4, 16, 64)  # into how many parts a long sum can be cut, to occupy more multiprocessors
_TILE_OVERHEAD = 24  # starting and storing a tile takes as long as this many terms of its sums
_LOAD_BYTES = 16  # tensor cores run at full speed on rows that are a multiple of this
_IMAGE_CHANNELS = 4


class _Product(NamedTuple):
    """`batch` products of a `rows` by `inner` matrix with an `inner` by `columns` one."""

    batch: int
    rows: int
    columns: int
    inner: int

    def kernel(self, kind: str, nbytes: int, arithmetic: Arithmetic, rates: Rates) -> Kernel:
        seconds = arithmetic.seconds(2 * math.prod(self), self._padded_flops(rates.multiprocessors))
        return Kernel(kind, arithmetic.unit, seconds, nbytes)

    def _padded_flops(self, multiprocessors: int) -> float:
        """The FLOPs that would take as long: whole tiles, in whole waves over the multiprocessors."""
        short, long = sorted((self.rows, self.columns))
        best = math.inf
        for height, width, speed in _TILES:
            tiles = self.batch * math.ceil(long / height) * math.ceil(short / width)
            for split in _SPLITS:
                terms = round_up(math.ceil(self.inner / split), 8) + _TILE_OVERHEAD
                best = min(best, round_up(tiles * split, multiprocessors) * height * width * terms / speed)
                if tiles * split >= multiprocessors:
                    break
        return 2 * best


def matrix_product(call: Call, rates: Rates) -> list[Kernel]:
    """`mm`, `bmm`, `mv` and their relatives that also add."""
    a, b = operands_in(call.args)[-2:]
    if len(b.shape) == 1:
        return [rates.scalar('reduction', call.flops, bytes_of(call))]
    product = _Product(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])
    arithmetic = rates.arithmetic(a.dtype, call.tf32)
    kind = 'batched_product' if product.batch > 1 else 'product'
    if arithmetic.unit == 'tensor' and not all(map(_is_aligned, (a, b, call.results[0]))):
        kind = 'unaligned_product'
    return [product.kernel(kind, bytes_of(call), arithmetic, rates)]


def _is_aligned(matrix: Operand) -> bool:
    return max(matrix.strides[-2:]) * matrix.itemsize % _LOAD_BYTES == 0


def other_product(call: Call, rates: Rates) -> list[Kernel]:
    """An operator of which only the FLOPs are known, such as a custom one."""
    operands = operands_in(call.args)
    arithmetic = rates.arithmetic(operands[0].dtype if operands else 'float32', call.tf32)
    return [Kernel('batched_product', arithmetic.unit, arithmetic.seconds(call.flops, call.flops), bytes_of(call))]


class _Convolution:
    """A convolution from `x` to `y`. A transposed one is the gradient of that from `y` to `x`."""

    def __init__(self, call: Call, rates: Rates, x: Operand, weight: Operand, y: Operand, settings: tuple) -> None:
        stride, _, _, transposed, _, groups = settings
        self.rates = rates
        self.x = y if transposed else x
        self.y = x if transposed else y
        self.weight = weight
        self.groups = groups
        self.stride = max(stride)
        self.window = math.prod(weight.shape[2:])
        self.positions = self.y.numel // self.y.shape[1]
        self.inputs = weight.shape[1]  # channels of a group, like `outputs`
        self.outputs = weight.shape[0] // groups
        self.channels_last = is_channels_last(x) or is_channels_last(weight)
        self.arithmetic = rates.arithmetic(x.dtype, call.tf32)
        self.nbytes = x.nbytes + weight.nbytes + y.nbytes

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == 1

    def forward(self) -> list[Kernel]:
        if self.is_depthwise:
            return [self._depthwise(self._depthwise_kind())]
        product = _Product(self.groups, self.positions, self.outputs, self._padded(self.inputs) * self.window)
        return self._as_product(self._kind(), product)

    def input_gradient(self) -> list[Kernel]:
        if self.is_depthwise:
            return [self._depthwise('depthwise_gradient')]
        product = _Product(self.groups, self.positions, self.inputs, self._padded(self.outputs) * self.window)
        return self._as_product(self._kind() if self.stride == 1 else 'strided_gradient', product)

    def weight_gradient(self) -> list[Kernel]:
        if self.is_depthwise:
            return [self._depthwise('depthwise_gradient')]
        product = _Product(self.groups, self.outputs, self._padded(self.inputs) * self.window, self.positions)
        return self._as_product('weight_gradient' if self.groups == 1 else self._kind(), product)

    def _padded(self, channels: int) -> int:
        if self.arithmetic.unit != 'tensor':
            return channels
        return round_up(channels, _IMAGE_CHANNELS if channels <= _IMAGE_CHANNELS else 8)

    def _kind(self) -> str:
        if self.groups > 1:
            return 'grouped' if self.inputs == self.outputs and self.inputs in (4, 8, 16, 32) else 'odd_grouped'
        if self.inputs <= _IMAGE_CHANNELS:
            return 'stem'
        if self.window == 1:
            return 'pointwise_nhwc' if self.channels_last else 'pointwise'
        return 'convolution_3x3' if self.window == 9 and self.stride == 1 else 'convolution'

    def _as_product(self, kind: str, product: _Product) -> list[Kernel]:
        if kind == 'grouped':  # cuDNN has kernels that put several small groups in one tile
            product = _Product(1, self.positions, self.outputs * self.groups, max(self.inputs, 16) * self.window)
        return [product.kernel(kind, self.nbytes, self.arithmetic, self.rates), *self._layout_changes()]

    def _layout_changes(self) -> list[Kernel]:
        """Tensor cores read channels-last data whose channels fill whole loads. cuDNN copies any other."""
        if self.arithmetic.unit != 'tensor':
            return []
        if self.channels_last:
            ragged = [each for each in (self.x, self.y) if each.shape[1] * each.itemsize % _LOAD_BYTES]
            return [self.rates.scalar('channel_padding', 0, 2 * each.nbytes) for each in ragged]
        if self.window == 1 and self.stride == 1:
            plane = self.positions // self.y.shape[0]
            if plane * self.y.itemsize % _LOAD_BYTES == 0:  # a plain batched product
                return []
            # cuDNN picks the better of narrow loads and copies, which costs much less than the copies.
            return [self.rates.scalar('pointwise_layout', 0, (self.x.nbytes + self.y.nbytes) / 4)]
        return [self.rates.scalar('layout', 0, 2 * each.nbytes) for each in (self.x, self.weight, self.y)]

    def _depthwise_kind(self) -> str:
        if self.channels_last:
            is_tuned = self.weight.shape[2:] in ((3, 3), (5, 5), (7, 7)) and self.outputs == 1
            return 'depthwise_nhwc' if is_tuned else 'odd_depthwise_nhwc'
        return 'depthwise' if self.window <= 9 else 'wide_depthwise'

    def _depthwise(self, kind: str) -> Kernel:
        per_result = 2 * self.window + 8 if self.channels_last else 6 * self.window + 30
        return self.rates.scalar(kind, self.y.numel * per_result, self.nbytes)


def convolution(call: Call, rates: Rates) -> list[Kernel]:
    """`aten.convolution`. cuDNN leaves the bias to a kernel of its own."""
    x, weight, bias = call.args[:3]
    y = call.results[0]
    layer = _Convolution(call, rates, x, weight, y, call.args[3:9])
    transposed = call.args[6]
    kernels = layer.input_gradient() if transposed else layer.forward()
    if bias is not None and (layer.channels_last or not layer.is_depthwise):
        kernels.append(rates.scalar('bias', 25 * y.numel, 2 * y.nbytes))
    return kernels


def convolution_backward(call: Call, rates: Rates) -> list[Kernel]:
    """`aten.convolution_backward`."""
    grad, x, weight = call.args[:3]
    layer = _Convolution(call, rates, x, weight, grad, call.args[4:10])
    transposed = call.args[7]
    wants_input, wants_weight, wants_bias = call.args[10]
    kernels = []
    if wants_input:
        kernels += layer.forward() if transposed else layer.input_gradient()
    if wants_weight:
        kernels += layer.weight_gradient()
    if wants_bias:
        kernels.append(rates.scalar('reduction', 4 * grad.numel, grad.nbytes))
    return kernels


def attention(call: Call, rates: Rates) -> list[Kernel]:
    """A fused attention kernel, forward or backward. It works on blocks of queries and keys."""
    is_backward = call.name.endswith('backward')
    query, key, value = call.args[1:4] if is_backward else call.args[:3]
    batch, heads, queries, width = query.shape
    is_flash = 'efficient' not in call.name
    scores = batch * heads * round_up(queries, 128 if is_flash else 64) * round_up(key.shape[2], 64)
    if _is_causal(call):  # the blocks above the diagonal are skipped
        scores *= min(1, 0.5 + 64 / queries)
    flops = 2 * scores * (round_up(width, 32) + round_up(value.shape[3], 32)) * (2.5 if is_backward else 1)
    arithmetic = rates.arithmetic(query.dtype)
    softmax = 4 * scores / rates.instructions
    seconds = arithmetic.seconds(flops, flops) + softmax
    return [Kernel('flash_attention' if is_flash else 'attention', arithmetic.unit, seconds, bytes_of(call))]


def _is_causal(call: Call) -> bool:
    """In all the fused kernels `is_causal` is the flag that follows the probability of dropout."""
    pairs = zip(call.args, call.args[1:], strict=False)
    return any(type(dropout) is float and causal is True for dropout, causal in pairs)


def recurrent(call: Call, rates: Rates) -> list[Kernel]:
    """A cuDNN recurrent layer, whose arguments are its input, its first state and its weight matrices.

    The matrices that take the input see all steps at once. Those that take the state see one step after another.
    """
    x, state, weights = call.args
    batch = state.shape[1]
    tokens = x.numel // x.shape[-1]
    steps = math.ceil(tokens / batch)
    arithmetic = rates.arithmetic(x.dtype, call.tf32)

    def product(rows: int, weight: Operand) -> Kernel:
        nbytes = (weight.numel + rows * sum(weight.shape)) * x.itemsize
        return _Product(1, rows, *weight.shape).kernel('product', nbytes, arithmetic, rates)

    gates = rates.scalar('elementwise', 20 * batch * weights[0].shape[0], 3 * batch * weights[0].shape[0] * x.itemsize)
    per_layer = len(weights) // state.shape[0]
    kernels = []
    for position, weight in enumerate(weights):
        kernels += [product(batch, weight), gates] * steps if position % per_layer else [product(tokens, weight)]
    if call.name.endswith('backward'):  # the same again for the inputs' gradients, and then the weights'
        kernels += [product(tokens, weight) for weight in weights]
    return kernels
