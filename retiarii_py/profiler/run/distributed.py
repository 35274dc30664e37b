"""A followed run as rank 0 of its process group, whose other ranks are only pretended."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._util.calls import Function
from ..._util.devices import unsupported
from ..._util.state import Patch
from ..._util.torch_compat import no_torch_function
from ..recording.log import MemoryKind
from .device import GPU
from .recorder import RunRecorder, on_gpu
from .scope import Inert

_BUCKET = 25 << 20  # the default size of DistributedDataParallel's
_WITHOUT_EFFECT = (
    *('all_reduce', 'reduce', 'broadcast', 'broadcast_object_list', 'barrier', 'monitored_barrier', 'new_group'),
    *('reduce_scatter', 'reduce_scatter_tensor', 'reduce_scatter_single', 'scatter', 'all_to_all', 'all_to_all_single'),
)
_ONLY_DATA_PARALLEL = 'of the ways to train on several GPUs, only DistributedDataParallel can be followed'


def rank_zero_environment(ranks: int) -> dict[str, str]:
    """What `torchrun` sets for the first of so many processes on one machine, but for an address to meet at."""
    return {'RANK': '0', 'LOCAL_RANK': '0', 'WORLD_SIZE': str(ranks), 'LOCAL_WORLD_SIZE': str(ranks)}


def gpu_count() -> int:
    """How many GPUs the run sees: one for each rank on this machine."""
    return int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def count_buckets(recorder: RunRecorder, model: nn.Module, ranks: int) -> None:
    """Allocate the flat copies of the gradients that ranks exchange."""
    with no_torch_function():
        size = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    for start in range(0, size, _BUCKET):
        recorder.log.allocate(min(_BUCKET, size - start), MemoryKind.GRADIENTS, '(gradient buckets)')
    which = f'one of {ranks} ranks' if ranks > 1 else 'a process group of one rank'
    recorder.note(f"the figures are for {which}, with its gradient buckets but without NCCL's")


def refuse(original: Function, *args: object, **kwargs: object) -> None:
    """In place of what would shard a model, or wait for real ranks."""
    raise unsupported(original.__qualname__.partition('.')[0], _ONLY_DATA_PARALLEL)


def _refuse_meeting(original: Function, *args: object, **kwargs: object) -> None:
    """Torch's own `init_process_group` has been reached, as it is from a device mesh."""
    reason = f'{_ONLY_DATA_PARALLEL}, in a group from torch.distributed.init_process_group and with no device mesh'
    raise unsupported('a real process group', reason)


class PretendedGroup:
    """Replacements for `torch.distributed`, which start no process and open no socket."""

    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder = recorder
        self._scope = recorder.scope
        self._ranks = 0  # until the run has joined a group

    def patches(self) -> list[Patch]:
        """The replacements."""
        scope = self._scope
        patches = [scope.wrap(torch.multiprocessing, name, self._spawn) for name in ('spawn', 'start_processes')]
        if not dist.is_available():
            return patches
        wrappers: dict[str, Function] = {
            'init_process_group': self._join,
            'destroy_process_group': self._leave,
            'is_initialized': self._is_initialized,
            'get_world_size': lambda real, *args, **kwargs: self._ranks or real(*args, **kwargs),
            'get_rank': lambda real, *args, **kwargs: 0 if self._ranks else real(*args, **kwargs),
            'get_backend': lambda real, *args, **kwargs: 'nccl' if self._ranks else real(*args, **kwargs),
            'all_gather': _all_gather,
            'all_gather_into_tensor': _all_gather_into_tensor,
            'all_gather_single': _all_gather_into_tensor,
            'all_gather_object': _all_gather_object,
            'gather': _gather,
            'gather_object': _gather_object,
        }
        return [
            *patches,
            *(scope.wrap(dist, name, each, all_threads=True) for name, each in wrappers.items() if hasattr(dist, name)),
            *(scope.answer(dist, name, Inert()) for name in _WITHOUT_EFFECT if hasattr(dist, name)),
            scope.wrap(dist.distributed_c10d, 'rendezvous', _refuse_meeting, all_threads=True),
            scope.wrap(DistributedDataParallel, '__init__', self._wrap_model),
            scope.wrap(DistributedDataParallel, '__getstate__', lambda original, wrapper: dict(vars(wrapper))),
            scope.wrap(DistributedDataParallel, '__setstate__', self._copy_wrapper),
            scope.wrap(DistributedDataParallel, 'forward', _call_replica),
            scope.answer(DistributedDataParallel, 'register_comm_hook'),
            scope.answer(DistributedDataParallel, 'join', Inert()),
        ]

    def _spawn(
        self, original: Function, fn: Function, args: tuple[object, ...] = (), *_: object, **__: object
    ) -> Inert:
        fn(0, *args)
        return Inert()

    def _join(
        self,
        original: Function,
        backend: object = None,
        init_method: object = None,
        timeout: object = None,
        world_size: int = -1,
        *args: object,
        **kwargs: object,
    ) -> None:
        self._ranks = world_size if world_size > 0 else int(os.environ.get('WORLD_SIZE', 1))
        for name, value in rank_zero_environment(self._ranks).items():
            os.environ.setdefault(name, value)

    def _leave(self, original: Function, group: object = None) -> None:
        if group is None:
            self._ranks = 0

    def _is_initialized(self, original: Function) -> object:
        """Torch's own layers, such as `SyncBatchNorm`, work alone, since they would go on to the real group."""
        if sys._getframe(2).f_globals.get('__name__', '').startswith('torch.'):
            return False
        return self._ranks > 0 or original()

    def _wrap_model(
        self, original: Function, wrapper: Any, module: nn.Module, device_ids: object = None, *_: object, **__: object
    ) -> None:
        nn.Module.__init__(wrapper)
        wrapper.module = module
        wrapper.device_ids = device_ids
        wrapper.device = GPU
        wrapper.process_group = None  # which means the default group
        wrapper.static_graph = True  # so that asking for one afterwards has nothing left to do
        wrapper.require_backward_grad_sync = True
        count_buckets(self._recorder, module, dist.get_world_size())

    def _copy_wrapper(self, original: Function, wrapper: Any, state: dict[str, Any]) -> None:
        """A copy, such as an average of the weights, has buckets of its own."""
        nn.Module.__setstate__(wrapper, state)
        count_buckets(self._recorder, wrapper.module, dist.get_world_size())


def _call_replica(original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> object:
    if wrapper.device_ids:
        args, kwargs = on_gpu((args, kwargs))
    return wrapper.module(*args, **kwargs)


# In these, every rank contributes what this one does.


@torch.no_grad()
def _all_gather(original: Function, tensor_list: list[Tensor], tensor: Tensor, *_: object, **__: object) -> Inert:
    for each in tensor_list:
        if each.shape == tensor.shape:
            each.copy_(tensor)
    return Inert()


def _all_gather_into_tensor(
    original: Function, output_tensor: Tensor, input_tensor: Tensor, *_: object, **__: object
) -> Inert:
    return _all_gather(original, list(output_tensor.view(-1, *input_tensor.shape)), input_tensor)


def _gather(original: Function, tensor: Tensor, gather_list: Any = None, *_: object, **__: object) -> Inert:
    return _all_gather(original, gather_list or [], tensor)


def _all_gather_object(original: Function, object_list: list[object], obj: object, *_: object, **__: object) -> None:
    object_list[:] = [obj] * len(object_list)


def _gather_object(original: Function, obj: object, object_gather_list: Any = None, *_: object, **__: object) -> None:
    _all_gather_object(original, object_gather_list or [], obj)
