"""Checks that a recomputed call keeps for backward what its first run did, on a sample of each tensor.

The saved tensors are all that backward takes from a recomputation. Comparing those needs no more memory and no more
of the call than the plan allows for, where comparing results would need every call to run to its end.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from ..._util.tensors import tensors_in
from ..._util.torch_compat import (
    current_saved_tensors_hooks,
    never_compiled,
    next_sequence_number,
    no_torch_dispatch,
    no_torch_function,
    sequence_number_of,
)
from .snapshot import is_ordinary

_SAMPLE_SIZE = 512
_STRIDE = 2_654_435_761  # a prime, so the sample falls evenly on the rows and columns of any shape
# Kernels that add in no fixed order differ in the last bits, and later layers enlarge that. These are shares of a
# tensor's typical magnitude, by the coarsest type that the pass computes in.
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.2}
_LEAST_GPU_TOLERANCE = 0.01  # float32 may be rounded to TF32 there
_OUTLIERS = 0.03  # the share of elements that may differ, since rounding can tip a threshold or an argmax
_SAMPLED_TYPES = {*_TOLERANCES, torch.bool, torch.uint8, torch.int32, torch.int64}
# Operators that save only their operands. Of what others save, a tensor without a gradient may be a workspace that is
# partly or wholly uninitialized.
_SAVES_OPERANDS = re.compile(
    r'(Mul|Div|Addcmul|Lerp|Where|MaskedFill|Index|IndexSelect|Gather|Mm|Bmm|Addmm|Convolution)Backward\d'
)


def nodes_since(output: object, first: int) -> Iterator[Node]:
    """The autograd nodes behind `output` whose sequence number is at least `first`."""
    with no_torch_function():
        pending = [tensor.grad_fn for tensor in tensors_in(output, objects=False)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and sequence_number_of(node) >= first:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


class _Sample(NamedTuple):
    shape: torch.Size
    values: Tensor


class TensorSampler:
    """Takes and compares the samples of one pass, within the rounding of the coarsest type that it has met."""

    def __init__(self) -> None:
        self._tolerance = 0.0

    def take(self, tensor: Tensor) -> _Sample | None:
        """Some elements of `tensor`, on the CPU. `None` if they cannot be read."""
        with no_torch_function(), no_torch_dispatch():
            if not is_ordinary(tensor) or tensor.is_meta or tensor.dtype not in _SAMPLED_TYPES or not tensor.numel():
                return None
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                return None
            least = 0.0 if tensor.is_cpu else _LEAST_GPU_TOLERANCE
            self._tolerance = max(self._tolerance, least, _TOLERANCES.get(tensor.dtype, 0.0))
            positions = torch.arange(min(_SAMPLE_SIZE, tensor.numel()), device='cpu') * _STRIDE % tensor.numel()
            values = tensor.detach().take(positions.to(tensor.device)).cpu()
            return _Sample(tensor.shape, values.double() if values.is_floating_point() else values)

    def differs(self, first: _Sample | None, tensor: Tensor) -> bool:
        """Whether `tensor` is further from the one that `first` was taken of than rounding explains."""
        second = None if first is None else self.take(tensor)
        if first is None or second is None:
            return False
        with no_torch_function(), no_torch_dispatch():
            if first.shape != second.shape or first.values.dtype != second.values.dtype:
                return True
            if first.values.is_floating_point():
                scale = float(first.values.nan_to_num(0, 0, 0).square().mean().sqrt())
                close = second.values.isclose(first.values, self._tolerance, self._tolerance * scale, equal_nan=True)
            else:
                close = second.values == first.values
            return int((~close).sum()) > max(_OUTLIERS * len(close), self._allowance(first.values))

    def _allowance(self, values: Tensor) -> int:
        """One of a few indices may tip where kernels are not exact."""
        return 0 if values.is_floating_point() or self._tolerance < _LEAST_GPU_TOLERANCE else 1


class Witness:
    """Samples of what the first run of one call saved and returned."""

    def __init__(self, sampler: TensorSampler) -> None:
        self._sampler = sampler
        self._saved: list[_Sample | None] = []
        self._results: list[_Sample | None] = []

    def first_run(self, run: Callable[[], object]) -> object:
        """Calls `run`, and takes the samples."""
        constants: dict[int, int] = {}  # for each saved tensor without a gradient, the node that saved it

        def note(tensor: Tensor) -> None:
            if not tensor.requires_grad:
                constants[len(self._saved)] = next_sequence_number() - 1
            self._saved.append(self._sampler.take(tensor))

        first = next_sequence_number()
        with _watching_saves(note):
            output = run()
        nodes = nodes_since(output, first)
        trusted = {sequence_number_of(node) for node in nodes if _SAVES_OPERANDS.fullmatch(node.name())}
        for position, node_number in constants.items():
            if node_number not in trusted:
                self._saved[position] = None
        self._results = [self._sampler.take(tensor) for tensor in tensors_in(output, objects=False)]
        return output

    def repeat(self, run: Callable[[], object], on_difference: Callable[[], None]) -> tuple[object, bool]:
        """Calls `run`, and `on_difference` if it saves something else. Returns its result, and whether that differs."""
        expected = iter(self._saved)

        def compare(tensor: Tensor) -> None:
            if self._sampler.differs(next(expected, None), tensor):
                on_difference()

        with _watching_saves(compare):
            output = run()
        return output, any(map(self._sampler.differs, self._results, tensors_in(output, objects=False)))


def _watching_saves(watch: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """Shows `watch` each tensor on its way to the enclosing checkpoint."""
    hooks: Any = current_saved_tensors_hooks()
    if hooks is None:
        return nullcontext()
    pack, unpack = hooks

    @never_compiled
    def watched(tensor: Tensor) -> object:
        watch(tensor)
        return pack(tensor)

    return saved_tensors_hooks(watched, unpack)
