"""Reads from the recorder's log what each call of a forward pass costs, going forward and coming back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.calls import Function
from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import version_of
from ..recording.log import MemoryKind, Operator, Storage
from ..recording.recorder import Recorder


@dataclass(eq=False)
class CallMemory:
    """What one call did with memory. Weights and buffers are left out, and sizes are in bytes."""

    operators: list[Operator] = field(default_factory=list)
    """Those of the forward pass."""
    last_save: int | None = None
    """How many of them had run when the call last saved a tensor for backward."""
    reads: set[Storage] = field(default_factory=set)
    """Those of its arguments."""
    writes: set[Storage] = field(default_factory=set)
    """Those of its arguments that it changes in place."""
    outputs: set[Storage] = field(default_factory=set)
    keeps: set[Storage] = field(default_factory=set)
    """Those of its inputs and outputs that it saves for backward."""
    intermediates: set[Storage] = field(default_factory=set)
    """What else it makes and saves for backward."""
    forward_peak: int = 0
    backward_operators: list[Operator] = field(default_factory=list)
    backward_scratch: int = 0
    backward_peak: int = 0
    """The most that backward adds, less the intermediates that it has released by then."""
    gradients: dict[Storage, int] = field(default_factory=dict)
    """The size of the gradient of each input that gets one."""
    handed_on: int = 0
    """The memory behind those gradients, which may share it."""
    parameter_gradients: int = 0

    @property
    def flops(self) -> int:
        """Of the forward pass."""
        return sum(operator.flops for operator in self.operators)

    @property
    def backward_flops(self) -> int:
        """Of the backward pass."""
        return sum(operator.flops for operator in self.backward_operators)


def size(storages: Iterable[Storage]) -> int:
    """Their bytes in all."""
    return sum(storage.nbytes for storage in storages)


class _GraphStart(torch.autograd.Function):
    """Makes a tensor the start of a graph of its own, still writable, and hands its gradient to `receive`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        ctx.receive = receive
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            ctx.receive(gradient)
        return None, None, None


@dataclass
class _PendingBackward:
    """A call that has run forward, and the gradients that its inputs will receive."""

    usage: CallMemory
    outputs: list[Tensor]
    received: list[tuple[Storage | None, Tensor]]


class Meter:
    """Runs calls one by one under a recorder, each in an autograd graph of its own, so that none hides another.

    Plain objects among the arguments, such as an attention cache, reach the call as they are, since it may update them.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._log = recorder.log
        self._anchor = torch.empty(0, requires_grad=True)
        self._pending: list[_PendingBackward] = []
        self._learning: set[Storage] = set()  # written to by something that needs a gradient

    def storages(self, value: object) -> set[Storage]:
        """The activations and inputs behind the tensors in `value`."""
        found = map(self._recorder.storage, tensors_in(value, objects=False))
        return {storage for storage in found if storage is not None and storage.kind is not MemoryKind.WEIGHTS}

    def _cut_loose(self, tensor: Tensor, receive: Callable[[Tensor], None] = lambda gradient: None) -> Tensor:
        """The same storage, with no history and its own version counter."""
        if tensor.requires_grad or (tensor.is_floating_point() and self._recorder.storage(tensor) in self._learning):
            return _GraphStart.apply(tensor.data, self._anchor, receive)
        return tensor.data

    def forward(self, function: Function, args: tuple, kwargs: dict) -> tuple[Any, CallMemory]:
        """Calls `function`. The usage gets its backward figures from `backward`."""
        recorder = self._recorder
        log = self._log
        usage = CallMemory(reads=self.storages((args, kwargs)))
        received: list[tuple[Storage | None, Tensor]] = []
        stand_ins: dict[int, tuple[Tensor, Tensor, int]] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                return tensor
            if id(tensor) not in stand_ins:
                storage = recorder.storage(tensor)
                loose = self._cut_loose(tensor, lambda gradient: received.append((storage, gradient)))
                stand_ins[id(tensor)] = (tensor, loose, version_of(loose))
            return stand_ins[id(tensor)][1]

        def save(tensor: Tensor) -> Tensor:
            usage.keeps |= self.storages(tensor)
            usage.last_save = len(log.operators) - first_operator
            return tensor.detach()

        args, kwargs = map_tensors(stand_in, (args, kwargs), objects='skip')
        first_operator = len(log.operators)
        first_event = len(log.events)
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor), recorder.autocast():
            result = _on_device(function(*args, **kwargs))

        usage.operators = log.operators[first_operator:]
        usage.outputs = self.storages(result)
        made = self._created(first_event)
        usage.intermediates = {storage for storage in made if storage.alive and storage not in usage.outputs}
        usage.keeps &= usage.reads | usage.outputs
        usage.forward_peak = self._peak(first_event, {storage for storage in made if not storage.optional})
        outputs = tensors_in(result, objects=False)
        for tensor, loose, version in stand_ins.values():
            if version_of(loose) != version:
                usage.writes |= self.storages(loose)
                if loose.requires_grad:
                    self._learning |= self.storages(loose)
                outputs.append(loose)
                if loose.shape != tensor.shape or loose.stride() != tensor.stride():
                    tensor.data = loose.data
        outputs = list({id(tensor): tensor for tensor in outputs if tensor.grad_fn is not None}.values())
        self._pending.append(_PendingBackward(usage, outputs, received))
        if not outputs or isinstance(result, nn.Parameter):
            return result, usage
        return map_tensors(self._cut_loose, result, objects='skip'), usage

    def backward(self, wanted: set[Storage] | None) -> None:
        """Differentiates the calls, last to first. Gradients start at the `wanted` storages, or at every output."""
        recorder = self._recorder
        log = self._log
        counted: set[Storage] = set()  # the weights whose gradients a later call has made
        while self._pending:
            pending = self._pending.pop()
            usage = pending.usage
            outputs = [
                tensor
                for tensor in pending.outputs
                if wanted is None or self.storages(tensor) <= wanted  # a view of a weight has no storage here
            ]
            if not outputs:
                continue
            parameters = _parameters(outputs, self._anchor)
            gradients = [torch.empty_like(tensor) for tensor in outputs]
            first_operator = len(log.operators)
            first_event = len(log.events)
            recorder.backward(outputs, gradients)

            usage.backward_operators = log.operators[first_operator:]
            made = self._created(first_event)
            usage.backward_scratch = self._peak(first_event, {storage for storage in made if not storage.alive})
            needed = {storage for storage in made if not storage.optional}
            usage.backward_peak = self._peak(first_event, needed | usage.intermediates)
            usage.handed_on = size(self.storages([gradient for _, gradient in pending.received]))
            weights = set(map(recorder.storage, parameters))
            for storage, gradient in pending.received:
                if storage is None or storage.kind is MemoryKind.WEIGHTS:
                    weights.add(storage)
                else:
                    usage.gradients[storage] = min(storage.nbytes, gradient.numel() * gradient.element_size())
            first_seen = {storage for storage in weights if storage is not None} - counted
            usage.parameter_gradients += size(first_seen)
            counted |= first_seen
            if wanted is not None:
                wanted |= usage.gradients.keys()
            for parameter in parameters:
                parameter.grad = None

    def _created(self, first_event: int) -> list[Storage]:
        return [storage for storage in self._log.created(first_event) if storage.kind is not MemoryKind.WORKSPACES]

    def _peak(self, first_event: int, counted: set[Storage]) -> int:
        """The most that the `counted` storages add at once, from `first_event` on."""
        level = peak = 0
        for event in self._log.events[first_event:]:
            storage = self._log.storages[event if event >= 0 else ~event]
            if storage in counted:
                level += storage.nbytes if event >= 0 else -storage.nbytes
                peak = max(peak, level)
        return peak


def _on_device(result: object) -> object:
    """A floating-point tensor that `forward` makes with no device is bound for the device."""
    return result.to('meta') if isinstance(result, Tensor) and result.is_floating_point() and result.dim() else result


def _parameters(outputs: list[Tensor], anchor: Tensor) -> list[Tensor]:
    """The leaves that backward from `outputs` reaches."""
    seen: set[Any] = set()
    pending = [tensor.grad_fn for tensor in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if getattr(node, 'variable', anchor) is not anchor]
