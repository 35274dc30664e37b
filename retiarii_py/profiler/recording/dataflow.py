"""A model's forward pass as a graph, taken while the recorder runs it. Nothing is traced or run again::

    with Dataflow() as flow:
        flow.watch(model)
        profile(model, x)
    flow.operations()

An edge is a storage that one operation wrote and another read. So views, and layers that run no kernel, are only edges.
"""

from __future__ import annotations

import math
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..._util.calls import Args, Function, Kwargs
from ..._util.tensors import tensors_in
from ..._util.torch_compat import base_of, children_of, no_torch_dispatch, no_torch_function, parameters_of
from . import captions
from .log import MemoryKind, Storage
from .traits import Overload

if TYPE_CHECKING:
    from .recorder import Recorder

Kind = Literal['input', 'layer', 'function', 'constant', 'output']

_COPIES = {'to_copy', 'clone', 'copy'}
_SCALARS = {int, float, bool, type(None)}

_current: ContextVar[Dataflow | None] = ContextVar('dataflow', default=None)


class Place(NamedTuple):
    """Where a module is in its model: its path, and the class of each module along that."""

    path: str
    classes: tuple[str, ...]


_TOP = Place('', ())


class Operation:
    """One box of a graph. A `'constant'` depends on no input, and counts toward the first operation that reads it.

    Attributes:
        storages: Those that it allocated; once the pass has ended, those of them that are kept for backward.
    """

    __slots__ = ('flops', 'inputs', 'kind', 'name', 'params', 'place', 'settings', 'shapes', 'storages')

    def __init__(self, kind: Kind, name: str, settings: str = '', place: Place = _TOP) -> None:
        self.kind = kind
        self.name = name
        self.settings = settings
        self.place = place
        self.shapes: tuple[tuple[int, ...], ...] = ()
        self.inputs: list[Operation] = []
        self.flops = 0
        self.params = 0
        self.storages: list[Storage] = []

    @property
    def kept_bytes(self) -> int:
        """What it keeps for backward."""
        return sum([storage.nbytes for storage in self.storages if storage.kind is MemoryKind.ACTIVATIONS])

    def absorb(self, other: Operation) -> None:
        """Take over the costs of an operation that is not drawn."""
        self.flops += other.flops
        self.params += other.params
        self.storages += other.storages
        other.flops = other.params = 0
        other.storages = []


class _Pass:
    """The graph of one forward pass, as it grows."""

    def __init__(self, recorder: Recorder) -> None:
        self.learns = torch.is_grad_enabled()
        self.operations: list[Operation] = []
        self._log = recorder.log
        self._tracker = recorder.tracker
        self._writers: dict[Storage | int, Operation] = {}
        self._counted: set[int] = set()
        self._operators_seen = len(self._log.operators)
        self._storages_seen = len(self._log.storages)
        self._output = Operation('output', 'output')
        self._length_at_output = 0

    def rank(self) -> tuple[bool, int, int]:
        """A training step ranks above validation, a look at the shapes, and a call of one more head."""
        return self.learns, sum([operation.flops for operation in self.operations]), len(self.operations)

    def _key(self, tensor: Tensor) -> Storage | int:
        """An input that is still on the host has no storage in the log."""
        entry = self._tracker.entry(tensor) if tensor.is_meta else None
        return id(tensor) if entry is None else entry.storage

    def add_inputs(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """The arguments of an outermost call that come from no operation so far."""
        cls: type = type(module)
        names = (*captions.parameter_names(cls, 'forward'), *['input'] * len(args))
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            for tensor in tensors_in(value):
                writer = self._writers.get(self._key(tensor))
                if writer is None or (writer.kind == 'constant' and not writer.params):
                    writer = self._writers[self._key(tensor)] = Operation('input', name)
                    writer.shapes = (tuple(tensor.shape),)
                    self.operations.append(writer)

    def set_output(self, result: object) -> None:
        """The result of an outermost call. If no other follows, the graph ends here."""
        tensors = tensors_in(result, objects=False)
        writers = dict.fromkeys(self._writers.get(self._key(tensor)) for tensor in tensors)
        self._output.inputs = [writer for writer in writers if writer and writer.kind != 'constant']
        self._output.shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        for operation in self.operations[self._length_at_output :]:
            operation.storages = [storage for storage in operation.storages if storage.alive and self.learns]
        self._length_at_output = len(self.operations)

    def add_layer(self, layer: nn.Module, place: Place, read: list[Tensor], written: list[Tensor]) -> None:
        """`layer` has run."""
        name, settings = captions.module_caption(layer)
        operation = Operation('layer', name, settings, place)
        if not self.add(operation, read, written):
            return
        for weight in layer.parameters() if children_of(layer) else parameters_of(layer).values():
            if weight is not None:
                self._count(operation, weight)

    def name_last_after(self, module: nn.Module, written: list[Tensor]) -> None:
        """The last operation is all that `module` has run, so it is drawn as a layer."""
        only = self.operations[-1]
        only.kind = 'layer'
        only.name, settings = captions.module_caption(module)
        only.settings = settings or only.settings
        if written:
            only.shapes = (tuple(written[0].shape),)

    def shape_last_as(self, written: list[Tensor]) -> None:
        """A module has returned `written`. If that is its last function's result in another shape, show that shape."""
        last = self.operations[-1]
        for tensor in written[:1]:
            if self._writers.get(self._key(tensor)) is last and tensor.numel() == math.prod(last.shapes[0]):
                last.shapes = (tuple(tensor.shape),)

    def add(self, operation: Operation, read: list[Tensor], written: list[Tensor]) -> bool:
        """Give `operation` all that the log has gained since the last. Returns whether it is to be drawn."""
        log = self._log
        if len(log.operators) == self._operators_seen or not written:
            return False
        for operator in log.operators[self._operators_seen :]:
            operation.flops += operator.flops
        operation.storages = log.storages[self._storages_seen :]
        self._operators_seen = len(log.operators)
        self._storages_seen = len(log.storages)
        for tensor in read:
            self._read(operation, tensor)

        writer = operation
        if operation.kind == 'function' and not operation.inputs:
            operation.kind = 'constant'
        elif operation.kind == 'function' and operation.name in _COPIES and len(operation.inputs) == 1:
            writer = operation.inputs[0]
            writer.absorb(operation)
        for tensor in written:
            if tensor.is_meta:
                self._writers[self._key(tensor)] = writer
        if writer is not operation or operation.kind == 'constant':
            return False
        operation.shapes = (tuple(written[0].shape),)
        self.operations.append(operation)
        return True

    def _read(self, operation: Operation, tensor: Tensor) -> None:
        writer = self._writers.get(self._key(tensor))
        if writer is None:
            base = base_of(tensor)
            weight = tensor if base is None else base
            if isinstance(weight, nn.Parameter):
                self._count(operation, weight)
        elif writer.kind == 'constant':
            operation.absorb(writer)
        elif writer not in operation.inputs:
            operation.inputs.append(writer)

    def _count(self, operation: Operation, weight: Tensor) -> None:
        """A shared weight counts where it is first used."""
        if id(weight) not in self._counted:
            self._counted.add(id(weight))
            operation.params += weight.numel()

    def finished(self) -> list[Operation]:
        """Without the inputs and functions that lead nowhere and cost nothing, such as checks of a mask."""
        kept = [self._output]
        needed = set(self._output.inputs)
        for each in reversed(self.operations[: self._length_at_output]):
            if each in needed or each.kind == 'layer' or each.flops or each.params or each.storages:
                kept.append(each)
                needed.update(each.inputs)
        return kept[::-1]


class Dataflow:
    """While entered, it follows the first recorder that is made, through the models that it is told to `watch`.

    Of the forward passes up to the first backward pass, it keeps the largest with gradients. A loop that calls the
    model's parts, and not the model, makes one pass of those calls.

    Attributes:
        wants_operators: Whether the recorder is to show it the operator that runs now.
        is_done: Whether it has its pass, and needs to see no more.
    """

    def __init__(self) -> None:
        self.wants_operators = False
        self.is_done = False
        self._recorder: Recorder | None = None
        self._classes: set[type] = set()
        # Modules are held weakly, so that `del model` frees their memory.
        self._places: dict[int, tuple[weakref.ref[nn.Module], Place]] = {}
        self._stack: list[tuple[nn.Module, Place]] = []
        self._open: _Pass | None = None
        self._chosen: _Pass | None = None

    def __enter__(self) -> Dataflow:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)
        self._close_pass()
        self._recorder = None

    @staticmethod
    def claimed_by(recorder: Recorder) -> Dataflow | None:
        """The one that waits for a recorder, if any."""
        flow = _current.get()
        if flow is None or flow._recorder is not None:
            return None
        flow._recorder = recorder
        return flow

    @staticmethod
    def current() -> Dataflow | None:
        """The one that is entered, if any."""
        return _current.get()

    def watch(self, model: nn.Module) -> None:
        """Follow the calls of `model` and of its modules."""
        self._classes.add(type(model))
        self._locate(model, _TOP, set())

    def _locate(self, module: nn.Module, place: Place, seen: set[int]) -> None:
        seen.add(id(module))
        self._places[id(module)] = (weakref.ref(module), place)
        prefix = f'{place.path}.' if place.path else ''
        for name, child in children_of(module).items():
            if child is not None and id(child) not in seen:
                self._locate(child, Place(prefix + name, (*place.classes, type(child).__name__)), seen)

    def operations(self) -> list[Operation]:
        """In the order in which they ran, with the output last. None if no module of a model was called."""
        return self._chosen.finished() if self._chosen else []

    def _known_place(self, module: nn.Module) -> Place | None:
        known = self._places.get(id(module))
        return known[1] if known is not None and known[0]() is module else None

    def _new_place(self, module: nn.Module) -> Place:
        """A module may have been added since its model was built, or be made for one call."""
        parent, around = self._stack[-1]
        self._locate(parent, around, set())
        name = type(module).__name__
        return self._known_place(module) or Place(f'{around.path}.{name}'.lstrip('.'), (*around.classes, name))

    def call_module(self, call: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """Return `call(*args, **kwargs)`, which runs `module`."""
        if self._stack and self.wants_operators:
            return self._call_inner(call, module, args, kwargs)
        if self._stack or self.is_done:
            return call(*args, **kwargs)
        is_copy = type(module) in self._classes and not type(module).__module__.startswith('torch.')
        if is_copy and self._known_place(module) is None:
            self.watch(module)
        if self._known_place(module) is None:
            return call(*args, **kwargs)
        return self._call_outermost(call, module, args, kwargs)

    def _call_outermost(self, call: Function, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        assert self._recorder is not None
        is_whole = self._known_place(module) is _TOP
        if is_whole or (self._open and not self._open.learns and torch.is_grad_enabled()):
            self._close_pass()
        graph = self._open = self._open or _Pass(self._recorder)
        with no_torch_function():
            graph.add_inputs(module, args, kwargs)
        result = self._call_inner(call, module, args, kwargs)
        with no_torch_function():
            graph.set_output(result)
        if is_whole:
            self._close_pass()
        return result

    def _call_inner(self, call: Function, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        graph = self._open
        assert graph is not None
        place = self._known_place(module) or self._new_place(module)
        is_layer = captions.is_layer(module)
        start = len(graph.operations)
        self._stack.append((module, place))
        self.wants_operators = not is_layer
        try:
            result = call(*args, **kwargs)
        finally:
            self._stack.pop()
            self.wants_operators = True
        if is_layer:
            with no_torch_function(), no_torch_dispatch():  # a layer's own `extra_repr` must not get into the log
                graph.add_layer(module, place, _tensors(args, kwargs), _tensors((result,)))
        elif len(graph.operations) == start + 1 and not children_of(module) and place is not _TOP:
            with no_torch_function(), no_torch_dispatch():
                graph.name_last_after(module, _tensors((result,)))
        elif len(graph.operations) > start and graph.operations[-1].kind == 'function':
            with no_torch_function(), no_torch_dispatch():
                graph.shape_last_as(_tensors((result,)))
        return result

    def call_function(self, call: Function, op: Overload, args: Args, kwargs: Kwargs) -> object:
        """Return `call(*args, **kwargs)`, which is `op`. It is one operation, whichever kernels it takes."""
        self.wants_operators = False
        try:
            result = call(*args, **kwargs)
        finally:
            self.wants_operators = True
        self.add_operator(op, args, kwargs, result)
        return result

    def add_operator(self, op: Overload, args: Args, kwargs: Kwargs, result: object) -> None:
        """`op` has run outside any layer."""
        assert self._open is not None
        module, place = self._stack[-1] if self._stack else (None, _TOP)
        caption = captions.operator_caption(op)
        operation = Operation('function', caption.name, '', place)
        if not self._open.add(operation, _tensors(args, kwargs), _tensors((result,))):
            return
        if operation.params and module is not None and place is not _TOP:  # such as the projections of attention
            with no_torch_dispatch():
                _, operation.settings = captions.module_caption(module)
        operation.settings = operation.settings or caption.settings(args, kwargs)

    def backward_begins(self) -> None:
        """The pass so far is the one to keep, unless it is the model itself that takes a gradient."""
        if not self._stack:
            self._close_pass()
            self.is_done = self._chosen is not None and self._chosen.learns

    def _close_pass(self) -> None:
        if self._open and (self._chosen is None or self._open.rank() >= self._chosen.rank()):
            self._chosen = self._open
        self._open = None
        self.wants_operators = False


def _tensors(args: Args, kwargs: Kwargs | None = None) -> list[Tensor]:
    """As `tensors_in`, but quick for the flat arguments that nearly every call has."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) in _SCALARS:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors(value)
        elif isinstance(value, dict):
            found += _tensors((), value)
    return found
