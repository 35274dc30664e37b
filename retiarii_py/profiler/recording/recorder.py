"""The recorder: runs PyTorch code on meta tensors as a CUDA device would, and logs operators and memory.

Both `profile` and the fx view drive it::

    with Recorder(gpu='L40S', precision='bf16') as recorder, recorder.borrow(model):
        x = recorder.adopt(x)
        recorder.phase = Phase.FORWARD
        with recorder.autocast():
            y = model(x)
        recorder.backward([y], [torch.empty_like(y)])
    recorder.log.operators
"""

from __future__ import annotations

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.calls import Function
from ..._util.state import collector_paused
from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import (
    CALL_OVERRIDE,
    COMPILED_CHILD,
    children_of,
    current_autograd_node,
    next_sequence_number,
    no_torch_function,
    plain_call_of,
    run_backward,
    sequence_number_of,
)
from ..cuda.autocast import Autocast
from ..cuda.gpus import Gpu, find_gpu
from ..cuda.routing import as_on_cuda
from .dataflow import Dataflow
from .dispatch import OperatorMode
from .isolation import BORROWING_LOCK, eager, own_randomness
from .log import UNCOMPILED, Log, MemoryKind, Operator, Phase, Storage
from .memo import plain_call
from .placement import PlacementMode
from .storages import StorageTracker
from .values import Value
from .weights import meta_weights

_SMALL_INPUT = 4096  # elements
_READS_INPUT = 'the model reads the values of a floating-point input, so the figures hold for those that were given'
PRECISIONS = {'fp32': None, 'fp16': torch.float16, 'bf16': torch.bfloat16}


def readable_inputs(inputs: object) -> set[int]:
    """The ids of the floating-point inputs whose values a model may read: small real ones, such as boxes.

    The first tensor is the data itself, which is often given as `torch.empty`.
    """
    others = tensors_in(inputs, objects=False)[1:]
    return {
        id(each) for each in others if each.is_floating_point() and not each.is_meta and each.numel() <= _SMALL_INPUT
    }


def _remove_labels(modules: list[tuple[str, nn.Module]]) -> None:
    """`meta_weights` would do it too, but by writing every attribute of every module anew."""
    for _, module in modules:
        vars(module).pop(CALL_OVERRIDE, None)


class Recorder:
    """While entered, every operator in this thread runs on meta tensors and is appended to `log`.

    Args:
        gpu: As for `profile`.
        precision: As for `profile`. It applies inside `autocast()`.

    Attributes:
        phase: The part of the step that is running. The caller sets it as it goes.
        module: The path of the module whose `forward` is running, if any.
        notes: The assumptions that the figures rest on.
        guesses: Whether masks and indices that depend on unknown values may be read, as guesses.
        drew_on_host: Whether a random CPU tensor has been made, so that a number read later may be random.
        dataflow: Takes the graph of the forward pass, if one is wanted.
        has_sparse_gradients: Whether a layer asked for a sparse gradient, and was given a dense one.
    """

    def __init__(self, gpu: str | Gpu | None = None, precision: str = 'fp32') -> None:
        self.gpu: Gpu = find_gpu(gpu)
        self.precision = precision
        self.phase = Phase.PLACEHOLDER
        self.module: str | None = None
        self.log = Log([Operator('load', self.phase, '', 0, 0)])
        self.notes: list[str] = []
        self.tracker = StorageTracker(self.log, self.note)
        self.casts = Autocast()
        self.guesses = False
        self.drew_on_host = False
        self.dataflow = Dataflow.claimed_by(self)
        self.has_sparse_gradients = False
        self._kept: list[object] = []
        self._cublas_threads: set[str] = set()
        # Autograd numbers its nodes. Those from `_sequence_numbers[i]` on were made by `_sequence_modules[i]`.
        self._sequence_numbers: list[int] = [-1]
        self._sequence_modules: list[str] = ['']

    def __enter__(self) -> Recorder:
        with contextlib.ExitStack() as stack:
            stack.enter_context(BORROWING_LOCK)
            stack.enter_context(own_randomness())
            stack.enter_context(collector_paused())
            stack.enter_context(eager())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.set_detect_anomaly(False))  # it reads every gradient
            stack.enter_context(as_on_cuda(self))
            stack.callback(torch.set_autocast_enabled, 'cuda', torch.is_autocast_enabled('cuda'))
            torch.set_autocast_enabled('cuda', False)
            for mode in self._modes():
                stack.enter_context(mode)
            stack.callback(self.casts.cache.clear)
            stack.callback(self._kept.clear)
            stack.callback(self.tracker.close)
            self._stack = stack.pop_all()
        return self

    def _modes(self) -> list[contextlib.AbstractContextManager[object]]:
        return [PlacementMode(self), OperatorMode(self)]

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def borrow(self, model: nn.Module, training: bool | None = None) -> Iterator[nn.Module]:
        """Give `model` meta weights and label its operators by module. Afterwards it is as it was."""
        modules = list(model.named_modules())
        with contextlib.ExitStack() as stack:
            with no_torch_function():
                stack.enter_context(meta_weights(modules, self.tracker))
            for path, module in modules:
                if vars(module).get(CALL_OVERRIDE) or COMPILED_CHILD in children_of(module):
                    self.note(UNCOMPILED)
                vars(module)[CALL_OVERRIDE] = self._labelled(path, self._followed(plain_call_of(module), module))
                if isinstance(module, torch.jit.ScriptModule):
                    stack.callback(setattr, module, 'training', module.training)
            stack.callback(_remove_labels, modules)
            if training is not None and not (training and model.training):  # keep layers frozen in eval mode
                model.train(training)
            yield model

    def adopt(self, inputs: object) -> Any:
        """`inputs` with every tensor copied to the device. Integers and booleans keep their values.

        So do the tensors of a plain object, such as a config, which the model may read as numbers, and the
        `readable_inputs`.
        """
        arguments = {id(tensor) for tensor in tensors_in(inputs, objects=False)}
        readable = readable_inputs(inputs)

        def adopt_one(tensor: Tensor) -> Tensor:
            discrete = not (tensor.is_floating_point() or tensor.is_complex())
            twin = self.tracker.twin(tensor, MemoryKind.INPUTS, known=discrete or id(tensor) not in arguments)
            if id(tensor) in readable:
                value = Value.copy_of(twin, tensor.detach())
                value.caveat = _READS_INPUT
                self.tracker.track(twin, MemoryKind.INPUTS, '').value = value
            if discrete and tensor.is_meta and tensor.dim() > 1:
                caveat = 'the model reads a mask or token ids given as a meta tensor, which was taken to be all ones'
                self.tracker.track(twin, MemoryKind.INPUTS, '').value = Value.constant(twin, 1, caveat)
            return twin

        with no_torch_function():
            return map_tensors(adopt_one, inputs, objects='copy_if_needed')

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """The autocast region for this recorder's precision. Leaving it frees the cached half weights."""
        dtype = PRECISIONS[self.precision]
        return torch.autocast('cuda', dtype) if dtype else contextlib.nullcontext()

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool = False) -> None:
        """Run backward. Unlike `Tensor.backward`, this keeps checkpointed code on the meta device as it reruns."""
        self.phase = Phase.BACKWARD
        if self.dataflow:
            self.dataflow.backward_begins()
        run_backward(
            tuple(outputs), tuple(gradients), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True
        )

    def storage(self, tensor: Tensor) -> Storage | None:
        """The log's record of the memory behind a tensor; `None` for one that is not on the device."""
        with no_torch_function():
            entry = self.tracker.entry(tensor)
        return None if entry is None else entry.storage

    def keep(self, value: object) -> None:
        """Hold on to `value`, so that the log shows its tensors as still alive."""
        self._kept.append(value)

    def note(self, text: str) -> None:
        """Record an assumption, once."""
        if text not in self.notes:
            self.notes.append(text)

    def note_kernel(self, name: str, flops: int, args: Sequence[object] = ()) -> None:
        """Log a kernel that has no meta counterpart. `args` are those that its time depends on."""
        with no_torch_function():
            call = plain_call(name, args, flops=flops)
        self.log.operators.append(Operator(name, self.phase, self.current_module(), flops, len(self.log.events), call))

    def use_cublas(self) -> None:
        """A thread's first matrix product takes a workspace for good, and backward has a thread of its own."""
        thread = 'autograd' if self.phase is Phase.BACKWARD else 'main'
        if thread not in self._cublas_threads:
            self._cublas_threads.add(thread)
            self.log.allocate(self.gpu.cublas_workspace, MemoryKind.WORKSPACES, '')

    def result_kind(self) -> MemoryKind:
        """Results are activations in the forward pass, also when backward reruns a checkpointed part of it."""
        if self.phase is Phase.BACKWARD:
            return MemoryKind.ACTIVATIONS if torch.is_grad_enabled() else MemoryKind.TEMPORARIES
        return MemoryKind.TEMPORARIES if self.phase is Phase.OPTIMIZER else MemoryKind.ACTIVATIONS

    def current_module(self) -> str:
        """The path of the running module or, in backward, of the one that made the running autograd node."""
        if self.module is not None:
            return self.module
        if self.phase is Phase.BACKWARD and (node := current_autograd_node()) is not None:
            return self._sequence_modules[bisect_right(self._sequence_numbers, sequence_number_of(node)) - 1]
        return ''

    def _followed(self, call: Function, module: nn.Module) -> Function:
        """`call`, which runs `module`, as part of the dataflow graph."""
        return call if self.dataflow is None else functools.partial(self.dataflow.call_module, call, module)

    def _labelled(self, path: str, call: Function) -> Function:
        def labelled(*args: object, **kwargs: object) -> object:
            outer = self.module
            self._enter_module(path)
            try:
                return call(*args, **kwargs)
            finally:
                self._enter_module(outer)

        return labelled

    def _enter_module(self, module: str | None) -> None:
        self.module = module
        self._sequence_numbers.append(next_sequence_number())
        self._sequence_modules.append(module or '')
