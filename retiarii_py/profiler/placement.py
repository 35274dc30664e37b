"""Keep a model's own device handling on the meta device: `.cuda()`, `device='cuda'` and tensors made in `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from .log import Kind, Phase
from .memo import META

if TYPE_CHECKING:
    from .recorder import Recorder

FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
FACTORIES = {*_device_constructors(), torch.normal} - FROM_DATA
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_FORMATS = {Tensor.__repr__, Tensor.__format__}


def is_device(value: object) -> bool:
    """Whether an argument of `Tensor.to` names a device."""
    return isinstance(value, str | torch.device) or type(value) is int


def moved(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: torch.device) -> Tensor:
    """The call `.to(...)`, `.cuda(...)` or `.cpu()`, with `device` in place of the one that it names."""
    if func is not Tensor.to:
        return args[0].to(device, memory_format=kwargs.get('memory_format', torch.preserve_format))
    if len(args) > 1 and is_device(args[1]):
        return func(args[0], device, *args[2:], **kwargs)
    if len(args) > 1 and isinstance(args[1], Tensor):
        return func(args[0], device, args[1].dtype, *args[2:], **kwargs)
    return func(*args, **{**kwargs, 'device': device} if kwargs.get('device') is not None else kwargs)


class PlacementMode(TorchFunctionMode):
    """Sees calls from Python, before torch checks that their device exists."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.ledger = recorder, recorder.ledger
        self.handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(FACTORIES, self._create),
            **dict.fromkeys((*FROM_DATA, Tensor.new_tensor), self._from_data),
            **dict.fromkeys((Tensor.to, Tensor.cuda, Tensor.cpu), self._move),
            **dict.fromkeys(_EXPORTS, self._export),
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index),
            Tensor.pin_memory: lambda func, args, kwargs: args[0],
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._any_foreign(args) or (kwargs and self._any_foreign(kwargs.values())):
            args, kwargs = tree_map_only(Tensor, self._replace, (args, kwargs))
        handler = self.handlers.get(func)
        if handler is not None:
            return handler(func, args, kwargs)
        if kwargs.get('device') is not None:
            kwargs = {**kwargs, 'device': META}
        return func(*args, **kwargs)

    def _any_foreign(self, values: Any) -> bool:
        """Whether there is a tensor that the step must not touch: one with a stand-in, or a real one that learns."""
        twins = self.ledger.twins
        for value in values:
            if isinstance(value, Tensor):
                if id(value) in twins or (not value.is_meta and value.requires_grad):
                    return True
            elif type(value) in (list, tuple) and self._any_foreign(value):
                return True
        return False

    def _replace(self, tensor: Tensor) -> Tensor:
        return self.ledger.twin(tensor, Kind.WEIGHTS) if self._any_foreign((tensor,)) else tensor

    def _stays_on_host(self, kwargs: dict[str, Any]) -> bool:
        """Optimizers keep their step counts on the CPU on purpose."""
        return self.recorder.phase is Phase.OPTIMIZER and str(kwargs.get('device')) in ('None', 'cpu')

    def _create(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._stays_on_host(kwargs) or (func is torch.normal and any(isinstance(a, Tensor) for a in args)):
            return func(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != 'pin_memory'}
        return func(*args, **{**kwargs, 'device': META})

    def _from_data(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Build the tensor on the CPU and move it, which keeps its values."""
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {'dtype': args[0].dtype, 'device': args[0].device, **kwargs}
        if self._stays_on_host(kwargs):
            return func(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            return func(*args, **{**kwargs, 'device': META})
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(args)):
            args = tree_map_only(Tensor, lambda tensor: self.ledger.read(tensor, 'torch.tensor'), args)
        options = {name: value for name, value in kwargs.items() if name not in ('requires_grad', 'pin_memory')}
        return func(*args, **{**options, 'device': 'cpu'}).to(META).requires_grad_(kwargs.get('requires_grad', False))

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target = 'cpu' if func is Tensor.cpu else args[1] if len(args) > 1 else kwargs.get('device')
        if func is not Tensor.cuda and is_device(target) and str(target) == 'cpu':
            if not args[0].is_meta:
                return func(*args, **kwargs)
            if args[0].is_floating_point():
                self.recorder.note('tensors moved to the CPU are counted as staying on the GPU')
        return moved(func, args, kwargs, META)

    def _export(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(self.ledger.read(args[0], f'Tensor.{func.__name__}'), *args[1:], **kwargs)

    def _index(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch would turn a list of indices into a meta tensor and lose them."""

        def keep(index: Any) -> Any:
            plain = type(index) is list and index and all(isinstance(item, int) for item in index)
            return torch.tensor(index, device='cpu').to(META) if plain else index

        if args[0].is_meta:
            args = (args[0], tuple(map(keep, args[1])) if type(args[1]) is tuple else keep(args[1]), *args[2:])
        return func(*args, **kwargs)
