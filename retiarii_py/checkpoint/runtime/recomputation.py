"""Runs the checkpointed calls of a forward pass so that each can be repeated exactly, and checks that it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._util.torch_compat import next_sequence_number, no_torch_function
from ..plan import RecomputationError
from .snapshot import Snapshot, TensorState
from .witness import TensorSampler, Witness, nodes_since

_CHECKED_PASSES = 4  # in training mode, and as many in eval mode
_RRELU_NAMES = {'rrelu', 'rrelu_'}


@dataclass
class PassHistory:
    """What the passes of one planned model have shown so far."""

    checked: Counter[bool] = field(default_factory=Counter)
    """By `training`, how many were compared with their recomputation."""
    written: dict[tuple[str, bool], set[object]] = field(default_factory=dict)
    """By call name and `training`, the names and shapes of the tensors that the call updates."""


@dataclass
class _FirstRun:
    """What is kept of a call for its recomputations."""

    description: str
    snapshot: Snapshot | None
    witness: Witness | None


class RepeatablePass:
    """One forward pass. Only the first run of each call has lasting effects, and later ones see what it saw.

    Args:
        model: The model that runs.
        history: That of its plan.
        changing: Tensors that the pass is known to update.
    """

    def __init__(self, model: nn.Module, history: PassHistory, changing: Iterable[Tensor] = ()) -> None:
        self._history = history
        self._training = model.training
        self._changing = {id(tensor): tensor for tensor in changing}
        with no_torch_function():
            self._has_values = not any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))
        is_early = history.checked[model.training] < _CHECKED_PASSES
        self._sampler = TensorSampler() if is_early and self._has_values else None
        self._is_counted = False
        self._calls: dict[str, _FirstRun] = {}
        self._reads: dict[tuple[str, str], TensorState] = {}
        self._late_fills = 0  # the calls so far that fill a tensor after saving it
        self._first_to_differ: str | None = None

    def checkpoint(self, segment: Callable[..., Any], inputs: Sequence[object]) -> Any:
        """Calls `segment(*inputs)`, and again in backward in place of keeping what it saves."""
        fills_before = self._late_fills
        runs_to_end: bool | None = None

        def run(*arguments: object) -> object:
            nonlocal runs_to_end
            output = segment(*arguments)
            if runs_to_end is None:
                runs_to_end = self._late_fills > fills_before
            if runs_to_end:
                # A recomputation stops once the last tensor is saved, which is too soon for RReLU's noise.
                torch.empty(0, device='cpu', requires_grad=True).sin()
            return output

        return checkpoint(run, *inputs, use_reentrant=False)

    def read(self, call_name: str, path: str, tensor: Tensor) -> Tensor:
        """The model's `tensor` the first time that a call reads it, and afterwards what it held then."""
        if (call_name, path) in self._reads:
            return self._reads[call_name, path].as_found(path, repr(call_name))
        self._reads[call_name, path] = TensorState(tensor, id(tensor) in self._changing)
        return tensor

    def call(
        self, call_name: str, module: nn.Module | None, function: Callable[..., object], args: tuple, kwargs: dict
    ) -> object:
        """Calls `function`, which runs `module` or is a step of a graph."""
        run = partial(function, *args, **kwargs)
        if call_name in self._calls:
            return self._repeat(self._calls[call_name], run)

        witness = Witness(self._sampler) if self._sampler else None
        if witness:
            run = partial(witness.first_run, run)
        if module is None:
            self._calls[call_name] = _FirstRun(repr(call_name), None, witness)
            self._late_fills += getattr(function, '__name__', None) in _RRELU_NAMES
            return run()

        key = (call_name, module.training)
        snapshot = Snapshot(module, (args, kwargs), self._changing, self._history.written.get(key, ()))
        self._calls[call_name] = _FirstRun(f'{call_name!r} ({type(module).__name__})', snapshot, witness)
        first_node = next_sequence_number()
        with self._finding_writes(key, snapshot):
            output = run()
        self._late_fills += _runs_rrelu(module, snapshot, output, first_node)
        return output

    def _finding_writes(self, key: tuple[str, bool], snapshot: Snapshot) -> AbstractContextManager[None]:
        if snapshot.is_plain or key in self._history.written or not self._has_values:
            return nullcontext()
        return snapshot.finding_writes(self._history.written.setdefault(key, set()))

    def _repeat(self, first: _FirstRun, run: Callable[[], object]) -> object:
        with first.snapshot.reinstated(first.description) if first.snapshot else nullcontext():
            if first.witness is None:
                return run()
            if not self._is_counted:
                self._is_counted = True
                self._history.checked[self._training] += 1
            output, differs = first.witness.repeat(run, partial(self._refuse, first.description))
        if differs:  # which does no harm unless something is saved that depends on it
            self._first_to_differ = self._first_to_differ or first.description
        return output

    def _refuse(self, description: str) -> NoReturn:
        raise RecomputationError(
            f'{self._first_to_differ or description} gave other values when its checkpointing plan computed it again '
            'in backward, so the gradients would be wrong. It depends on something that has changed since the forward '
            'pass and cannot be put back, such as a global variable, an iterator or the clock. Keep that in an '
            "attribute or a buffer of the module, or train without the plan (in a search, over_memory='reject')."
        )


def _runs_rrelu(module: nn.Module, snapshot: Snapshot, output: object, first_node: int) -> bool:
    """Whether the call that gave `output` did. The graph shows it under any name, but not in place on a view."""
    if any(isinstance(each, nn.RReLU) for each in module.modules()):
        return True
    if snapshot.is_plain:
        return False
    in_graph = any(node.name().startswith('Rrelu') for node in nodes_since(output, first_node))
    return in_graph or not _RRELU_NAMES.isdisjoint(snapshot.state.code.names)
