"""Show the user's code a GPU where there is the meta device: in what it asks of a tensor, and where it sends one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ..._util.calls import Args, Function, Kwargs
from ..._util.devices import CPU, FACTORIES, META, is_device, moved
from ..._util.torch_compat import (
    can_share_tensor_object,
    default_device,
    no_torch_function,
    parse_to_arguments,
    tree_map_only,
)
from ..recording.log import MemoryKind
from ..recording.placement import PlacementMode
from .scope import is_trusted

if TYPE_CHECKING:
    from .recorder import RunRecorder

GPU = torch.device('cuda', 0)

_BETWEEN_CALLER_AND_HANDLER = (__name__, 'torch.overrides', Tensor.split.__module__, 'torch.functional')
_Tensor: Any = Tensor  # its properties, as a function mode sees them, are unknown to type checkers
_ANSWERS: dict[Function, object] = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_meta.__get__: False,
    Tensor.get_device: 0,
}


def _caller() -> FrameType:
    """The frame that made the call which the function modes are handling."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or frame.f_code.co_name == '__torch_function__'):
        frame = frame.f_back
    return frame


def calling_frame() -> FrameType:
    """For a handler of `DeviceMode`: the frame that called the function, even if that is one of torch's in Python."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get('__name__') in _BETWEEN_CALLER_AND_HANDLER:
        frame = frame.f_back
    return frame


def _type_of(device: Any) -> str:
    return 'cuda' if type(device) is int else torch.device(device).type


def _destination(func: Function, args: Args, kwargs: Kwargs) -> object:
    """The device or tensor that one of `MOVES` names, or `None` if it only converts."""
    if func is not Tensor.to:
        return GPU if func is Tensor.cuda else CPU
    if len(args) > 1 and (is_device(args[1]) or isinstance(args[1], Tensor)):
        return args[1]
    return kwargs.get('device')


def _with_named_gpu(func: Function, args: Args, kwargs: Kwargs) -> object:
    """A bare index, as in `model.to(rank)`, means the accelerator, for which torch would ask the driver."""
    if args and type(args[0]) is int:
        args = (f'cuda:{args[0]}', *args[1:])
    if type(kwargs.get('device')) is int:
        kwargs = {**kwargs, 'device': f'cuda:{kwargs["device"]}'}
    return func(*args, **kwargs)


class DeviceMode(PlacementMode):
    """Sends to the meta device what is meant for the GPU, and nothing else."""

    recorder: RunRecorder

    def __init__(self, recorder: RunRecorder) -> None:
        super().__init__(recorder)
        self._has_real_gpu = torch.cuda.is_initialized()
        own: dict[Function, Callable[[Function, Args, Kwargs], object]] = {
            **dict.fromkeys(_ANSWERS, self._ask),
            _Tensor.data.__set__: self._set_data,
            can_share_tensor_object: lambda func, args, kwargs: not recorder.is_converting_script,
            **dict.fromkeys((torch.device, parse_to_arguments), _with_named_gpu),
            Tensor.record_stream: lambda func, args, kwargs: None,
            Tensor.data_ptr: self._address,
            Tensor.type_as: lambda func, args, kwargs: self._move(Tensor.to, args, kwargs),
        }
        self.handlers.update(own)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self._has_real_gpu and func != _Tensor.data.__set__:
            args, kwargs = tree_map_only(Tensor, self._off_real_gpu, (args, kwargs))
        handler = self.handlers.get(func)
        if handler is not None:
            return handler(func, args, kwargs)
        if kwargs.get('device') is not None:
            return self._create(func, args, kwargs)
        return func(*args, **kwargs)

    def _off_real_gpu(self, tensor: Tensor) -> Tensor:
        return self.tracker.twin(tensor, MemoryKind.INPUTS, known=True) if tensor.is_cuda else tensor

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        with no_torch_function():
            return tensor.is_meta and self.tracker.entry(tensor) is not None

    def _ask(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if self._is_on_gpu(args[0]) and not is_trusted(_caller()):
            return _ANSWERS[func]
        return func(*args, **kwargs)

    def _address(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Libraries find tied weights by their addresses, which are all 0 on the meta device."""
        entry = self.tracker.entry(args[0]) if args[0].is_meta else None
        return func(*args) + ((entry.storage.index + 1) << 40 if entry else 0)

    def _meaning(self, device: object) -> str:
        """The type of device that the caller means. Torch's own code says 'meta' for a tensor on the GPU."""
        if isinstance(device, Tensor):
            return 'cuda' if self._is_on_gpu(device) else device.device.type
        kind = _type_of(device)
        if kind != 'meta':
            return kind
        caller = _caller()
        passes_on_a_choice = caller.f_code.co_name in ('__init__', 'convert', '<lambda>')  # `nn.Linear`, `Module.to`
        return 'cuda' if is_trusted(caller) and not passes_on_a_choice else 'meta'

    @contextlib.contextmanager
    def _targeting(self, target: str) -> Iterator[None]:
        self.recorder.target = target
        try:
            yield
        finally:
            self.recorder.target = None

    def _target_of_new_tensor(self, func: Function, kwargs: Kwargs) -> str:
        if kwargs.get('device') is not None:
            return self._meaning(kwargs['device'])
        return (default_device() or CPU).type

    def _create(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        kwargs = {name: value for name, value in kwargs.items() if name != 'pin_memory'}
        target = self._target_of_new_tensor(func, kwargs)
        takes_tensors = func is torch.normal and any(isinstance(arg, Tensor) for arg in args)
        if target not in ('cuda', 'meta') or takes_tensors:
            return func(*args, **kwargs)
        if func in FACTORIES and 'generator' in kwargs:
            kwargs['generator'] = None
        with self._targeting(target):
            return func(*args, **{**kwargs, 'device': META})

    def _from_data(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if func is Tensor.new_tensor:
            like = args[0]
            device = GPU if self._is_on_gpu(like) else like.device
            return self._from_data(torch.tensor, args[1:], {'dtype': like.dtype, 'device': device, **kwargs})
        if args and isinstance(args[0], Tensor) and kwargs.get('device') is None:
            return func(*args, **kwargs)
        target = self._target_of_new_tensor(func, kwargs)
        if target == 'meta':
            with self._targeting(target):
                return func(*args, **kwargs)
        if target != 'cuda' and args and isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        return super()._from_data(func, args, {**kwargs, 'device': GPU if target == 'cuda' else CPU})

    def _move(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if is_lazy(args[0]):  # it refuses nearly every question, and `Module.to` needs only its data
            with no_torch_function():
                args = (args[0].data, *args[1:])
        destination = _destination(func, args, kwargs)
        target = None if destination is None else self._meaning(destination)
        if target not in ('cuda', 'meta'):
            return func(*args, **kwargs)
        tensor = args[0]
        with self._targeting(target):
            result = moved(func, args, kwargs, META)
            changes_side = result is tensor and self._is_on_gpu(tensor) != (target == 'cuda')
            return tensor.clone() if changes_side else result

    def _retype(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """`x.type(torch.FloatTensor)` names the CPU, and `torch.cuda.FloatTensor` the GPU."""
        if len(args) < 2 or not hasattr(args[1], 'is_cuda'):
            return func(*args, **kwargs)
        return self._move(Tensor.to, (args[0], GPU if args[1].is_cuda else CPU, args[1].dtype), {})

    def _set_data(self, func: Function, args: Args, kwargs: Kwargs) -> None:
        """A parameter stays the same object when it moves, so that ties and optimizers hold."""
        tensor, data = args
        with no_torch_function():
            if tensor.is_meta != data.is_meta:
                self.recorder.outsiders.replace_contents(tensor, data)
            else:
                func(tensor, data)
                self.recorder.outsiders.data_replaced(tensor)

    def _format(self, func: Function, args: Args, kwargs: Kwargs) -> str:
        tensor, spec = args
        return format(tensor.item(), spec) if self._is_on_gpu(tensor) and not tensor.dim() else func(*args, **kwargs)


class HostOnlyMode(TorchFunctionMode):
    """For the run's other threads, which are not recorded: what they send to the GPU stays on the host."""

    def __init__(self, on_transfer: Callable[[], None]) -> None:
        super().__init__()
        self._on_transfer = on_transfer

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in (Tensor.pin_memory, Tensor.record_stream):
            return args[0]
        if func in (Tensor.to, Tensor.cuda):
            destination = _destination(func, args, kwargs)
            if is_device(destination) and _type_of(destination) == 'cuda':
                self._on_transfer()
                return moved(func, args, kwargs, CPU)
        return func(*args, **kwargs)
