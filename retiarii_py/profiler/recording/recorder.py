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
import copy
import dataclasses
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..cuda.autocast import Autocast
from ..cuda.gpus import Gpu, find_gpu
from ..cuda.routing import as_on_cuda
from .dispatch import OperatorMode
from .isolation import collector_paused, eager, own_randomness
from .log import Log, MemoryKind, Operator, Phase, Storage
from .placement import PlacementMode
from .stand_in import meta_weights
from .storages import StorageTracker
from .values import Value

PRECISIONS = {'fp32': None, 'fp16': torch.float16, 'bf16': torch.bfloat16}

# A recording borrows the model's attributes and the global random state, so they take turns.
_turn = threading.RLock()


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, nn.utils.rnn.PackedSequence):  # its batch sizes stay on the CPU
        data, _, order, inverse = value
        return type(value)(function(data), value.batch_sizes, *map_tensors(function, (order, inverse)))
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, '_fields') else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for name, item in value.items():
            mapped[name] = map_tensors(function, item)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_tensors(function, getattr(value, field.name)))
    return value


class Recorder:
    """While entered, every operator in this thread runs on meta tensors and is appended to `log`.

    The caller sets `phase` as it goes. `notes` collects the assumptions that the figures rest on.
    """

    def __init__(self, gpu: str | None = None, precision: str = 'fp32') -> None:
        self.gpu: Gpu = find_gpu(gpu)
        self.precision = precision
        self.phase = Phase.PLACEHOLDER
        self.module: str | None = None
        self.log = Log([Operator('load', self.phase, '', 0, 0)])
        self.notes: list[str] = []
        self.ledger = StorageTracker(self.log, self.note)
        self.casts = Autocast()
        self.drew_on_host = self.has_sparse_gradients = False
        self._kept: list[object] = []
        self._cublas_threads: set[bool] = set()
        self._sequence_numbers: list[int] = [-1]
        self._sequence_modules: list[str] = ['']

    def __enter__(self) -> Recorder:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_turn)
            for isolate in (own_randomness, collector_paused, eager):
                stack.enter_context(isolate())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(as_on_cuda(self))
            stack.callback(torch.set_autocast_enabled, 'cuda', torch.is_autocast_enabled('cuda'))
            torch.set_autocast_enabled('cuda', False)
            stack.enter_context(PlacementMode(self))
            stack.enter_context(OperatorMode(self))
            stack.callback(self.casts.cache.clear)
            stack.callback(self._kept.clear)
            stack.callback(self.ledger.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def borrow(self, model: nn.Module, training: bool | None = None) -> Iterator[nn.Module]:
        """Give `model` meta weights and label its operators by module. Afterwards it is as it was."""
        modules = list(model.named_modules())
        with contextlib.ExitStack() as stack:
            with torch._C.DisableTorchFunction():
                stack.enter_context(meta_weights(modules, self.ledger))
            for path, module in modules:
                if vars(module).get('_compiled_call_impl') or '_orig_mod' in module._modules:
                    self.note('torch.compile is not modelled, so the figures are those of the uncompiled model')
                module.__dict__['_compiled_call_impl'] = self._labelled(path, module._call_impl)
                if isinstance(module, torch.jit.ScriptModule):
                    stack.callback(setattr, module, 'training', module.training)
            if training is not None and not (training and model.training):  # keep layers frozen in eval mode
                model.train(training)
            yield model

    def adopt(self, inputs: Any) -> Any:
        """`inputs` with every tensor copied to the device. Integers and booleans keep their values."""

        def adopt_one(tensor: Tensor) -> Tensor:
            discrete = not (tensor.is_floating_point() or tensor.is_complex())
            twin = self.ledger.twin(tensor, MemoryKind.INPUTS, known=discrete)
            if discrete and tensor.is_meta and tensor.dim() > 1:
                caveat = 'the model reads a mask or token ids given as a meta tensor, which was taken to be all ones'
                self.ledger.track(twin, MemoryKind.INPUTS, '').value = Value(twin, torch.tensor, ((1,), {}), 0, caveat)
            return twin

        with torch._C.DisableTorchFunction():
            return map_tensors(adopt_one, inputs)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The autocast region for this recorder's precision. Leaving it frees the cached half weights."""
        dtype = PRECISIONS[self.precision]
        return torch.autocast('cuda', dtype) if dtype else contextlib.nullcontext()

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool = False) -> None:
        """Run backward. Unlike `Tensor.backward`, this keeps checkpointed code on the meta device as it reruns."""
        self.phase = Phase.BACKWARD
        torch.autograd.graph._engine_run_backward(
            tuple(outputs), tuple(gradients), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True
        )

    def storage(self, tensor: Tensor) -> Storage | None:
        """The log's record of the memory behind a tensor; `None` for one that is not on the device."""
        with torch._C.DisableTorchFunction():
            entry = self.ledger.entry(tensor)
        return None if entry is None else entry.storage

    def keep(self, value: object) -> None:
        """Hold on to `value`, so that the log shows its tensors as still alive."""
        self._kept.append(value)

    def note(self, text: str) -> None:
        """Record an assumption, once."""
        if text not in self.notes:
            self.notes.append(text)

    def note_kernel(self, name: str, flops: int) -> None:
        """Log a kernel that has no meta counterpart."""
        self.log.operators.append(Operator(name, self.phase, self.current_module(), flops, len(self.log.events)))

    def use_cublas(self) -> None:
        """A thread's first matrix product takes a workspace for good, and backward has a thread of its own."""
        thread = self.phase is Phase.BACKWARD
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
        if self.phase is Phase.BACKWARD and (node := torch._C._current_autograd_node()) is not None:
            return self._sequence_modules[bisect_right(self._sequence_numbers, node._sequence_nr()) - 1]
        return ''

    def _labelled(self, path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def labelled(*args: Any, **kwargs: Any) -> Any:
            outer = self.module
            self._switch(path)
            try:
                return call(*args, **kwargs)
            finally:
                self._switch(outer)

        return labelled

    def _switch(self, module: str | None) -> None:
        self.module = module
        self._sequence_numbers.append(torch.autograd._get_sequence_nr())
        self._sequence_modules.append(module or '')
