"""Tensors on their way to a worker: large ones are not copied, and those on a GPU go through the host.

A template must not start CUDA, and a trial may have another card than the script had. So what the script put on a GPU
waits in host memory until the trial starts. In a scorer it stays there.
"""

from __future__ import annotations

import mmap
import os
import pickle
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .handles import Reduction

if TYPE_CHECKING:
    import numpy
    import torch

LARGE_BYTES = 1024**2
"""From this size, an array's memory is mapped by all workers, and no part of the pickle."""

_waiting: list[tuple[weakref.ref[torch.Tensor], int]] = []  # each with the GPU that it was on


def reduce_tensor_part(obj: object) -> Reduction | None:
    """How a worker gets a tensor, a storage or a device. `None` if torch's own way will do."""
    import torch

    from ..._util.torch_compat import make_subclass, untyped_storage_of

    if isinstance(obj, torch.Tensor) and obj.is_cuda:
        on_host = make_subclass(type(obj), obj.detach().cpu(), obj.requires_grad)
        vars(on_host).update(vars(obj))
        return _wait_for_gpu, (on_host, obj.get_device())
    if isinstance(obj, torch.device) and obj.type == 'cuda' and obj.index:
        return _device, (obj.index,)
    if isinstance(obj, torch.TypedStorage) and _is_large(untyped_storage_of(obj)):
        return _typed_storage, (untyped_storage_of(obj), obj.dtype)
    if isinstance(obj, torch.UntypedStorage) and _is_large(obj):
        memory = torch.empty(0, dtype=torch.uint8, device='cpu').set_(obj).numpy(force=True)
        return _storage, (pickle.PickleBuffer(memory),)  # type: ignore[arg-type]
    return None


def reduce_memmap(obj: object, shares_files: bool) -> Reduction | None:
    """How a worker gets a large `numpy.memmap`, which NumPy would read whole into the pickle. It may exceed memory."""
    import numpy

    if type(obj) is not numpy.memmap or obj.nbytes < LARGE_BYTES:
        return None
    whole = obj
    while isinstance(whole.base, numpy.memmap):
        whole = whole.base
    has_file = isinstance(whole.base, mmap.mmap) and os.path.isfile(whole.filename or '')
    if not (shares_files and has_file) or whole.mode == 'c':  # in that mode the script's changes are not in the file
        return numpy.ndarray.view, (numpy.asarray(obj), numpy.memmap)
    mode = 'r' if whole.mode == 'r' else 'c'
    mapping = {'filename': whole.filename, 'mode': mode, 'offset': whole.offset, 'shape': whole.nbytes}
    start = obj.ctypes.data - whole.ctypes.data
    return _memmap, (mapping, {'shape': obj.shape, 'dtype': obj.dtype, 'offset': start, 'strides': obj.strides})


def _memmap(mapping: dict[str, Any], layout: dict[str, Any]) -> numpy.ndarray:
    import numpy

    file_bytes = numpy.memmap(**mapping)
    array = numpy.ndarray.__new__(numpy.memmap, buffer=file_bytes, **layout)
    vars(array).update(vars(file_bytes))  # its `filename` and `flush`
    return array


def _is_large(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == 'cpu' and storage.nbytes() >= LARGE_BYTES


def _storage(memory: Any) -> torch.UntypedStorage:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    from ..._util.torch_compat import typed_storage

    return typed_storage(storage, dtype)


def _wait_for_gpu(tensor: torch.Tensor, index: int) -> torch.Tensor:
    _waiting.append((weakref.ref(tensor), index))
    return tensor


def _device(index: int) -> torch.device:
    """The script's GPU of that number, or the first if this process was given fewer."""
    import torch

    return torch.device('cuda', index if index < torch.cuda.device_count() else 0)


def move_to_gpu() -> None:
    """Put what the script had on a GPU onto this process's, if it has one. They stay the same objects."""
    import torch

    while _waiting:
        reference, index = _waiting.pop()
        tensor = reference()
        if tensor is not None and torch.cuda.is_available():
            tensor.data = tensor.data.to(_device(index))


@dataclass(frozen=True)
class CudaSettings:
    """What a script has set that only a process with a GPU can take on."""

    current_device: int = 0
    memory_fraction: float = 1.0
    default_device: int | None = None
    """The GPU that `torch.set_default_device` names."""

    @classmethod
    def of_this_process(cls) -> CudaSettings:
        """Read them, without starting CUDA for it."""
        import torch

        default = torch.get_default_device()
        if not torch.cuda.is_initialized():
            return cls(default_device=default.index if default.type == 'cuda' else None)
        fraction = torch.cuda.get_per_process_memory_fraction()
        return cls(torch.cuda.current_device(), fraction, default.index if default.type == 'cuda' else None)

    def apply(self) -> None:
        """Take them on. CUDA starts only if one of them needs it."""
        import torch

        if self == CudaSettings() or not torch.cuda.is_available():
            return
        if _device(self.current_device).index:
            torch.cuda.set_device(self.current_device)
        if self.memory_fraction < 1:
            torch.cuda.set_per_process_memory_fraction(self.memory_fraction)
        if self.default_device is not None:
            torch.set_default_device(_device(self.default_device))
