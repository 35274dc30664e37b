"""Keep a model's own device handling on the meta device: `.cuda()`, `device='cuda'` and tensors made in `forward`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._util.calls import Args, Function, Kwargs
from ..._util.devices import (
    FACTORIES,
    FROM_DATA,
    META,
    MOVES,
    is_device,
    is_factory_call,
    moved,
    requested_size,
    writes_first_argument,
)
from ..._util.torch_compat import is_all_true, tree_map_only
from .log import OFFLOADED, MemoryKind

if TYPE_CHECKING:
    from .recorder import Recorder

_EXPORTS: set[Function] = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_TRANSFERS = {Tensor.to, Tensor.type_as}
_NO_TENSORS = {int, float, bool, str, type(None)}  # `isinstance` is slow to say so

HOST_ELEMENTS = 1 << 20  # a CPU tensor made in `forward` is real up to this size, and assumed bound for the GPU beyond

# What a call's arguments hold, as bits. They are plain integers because every call is scanned.
_DEVICE = 1  # a meta tensor of the step
_HOST = 2  # a real CPU tensor
_FOREIGN = 4  # a tensor that the step must not touch: it has a meta twin, or it is real and learns


def _on_host(kwargs: Kwargs) -> bool:
    return str(kwargs.get('device')) in ('None', 'cpu')


def _moves_to_cpu(func: Function, args: Args, kwargs: Kwargs) -> bool:
    if func is not Tensor.to:
        return func is Tensor.cpu
    target = args[1] if len(args) > 1 else kwargs.get('device')
    if isinstance(target, Tensor):
        target = target.device
    return is_device(target) and str(target) == 'cpu'


class PlacementMode(TorchFunctionMode):
    """Sees calls from Python, before torch checks that their device exists."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.tracker = recorder.tracker
        self.handlers: dict[Function, Callable[[Function, Args, Kwargs], object]] = {
            **dict.fromkeys(FACTORIES, self._create),
            **dict.fromkeys((*FROM_DATA, Tensor.new_tensor), self._from_data),
            **dict.fromkeys(MOVES, self._move),
            **dict.fromkeys(_EXPORTS, self._export),
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index),
            Tensor.type: self._retype,
            Tensor.pin_memory: lambda func, args, kwargs: args[0],
            Tensor.__format__: self._format,
            is_all_true: self._assume,
        }

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        found = self._scan(args) | (self._scan(kwargs.values()) if kwargs else 0)
        if found & _FOREIGN:
            args, kwargs = tree_map_only(Tensor, self._replace, (args, kwargs))
            found = self._scan(args) | self._scan(kwargs.values())
        if found & _DEVICE and found & _HOST and func not in _TRANSFERS:
            args, kwargs = self._bring_over(func, args, kwargs)
        handler = self.handlers.get(func)
        if handler is not None:
            return handler(func, args, kwargs)
        if 'device' in kwargs and not _on_host(kwargs):
            kwargs = {**kwargs, 'device': META}
        return func(*args, **kwargs)

    def _scan(self, values: Iterable[Any]) -> int:
        """The bits of the tensors in `values`."""
        found = 0
        twins = self.tracker.twins
        for value in values:
            if type(value) in _NO_TENSORS:
                continue
            if type(value) is list or type(value) is tuple:
                if not _NO_TENSORS.issuperset(map(type, value)):
                    found |= self._scan(value)
            elif isinstance(value, Tensor):
                if id(value) in twins:
                    found |= _FOREIGN
                elif value.is_meta:
                    found |= _DEVICE
                else:
                    # An empty one holds nothing, and older versions of `checkpoint` ask such a one for its `grad_fn`.
                    found |= _FOREIGN if value.requires_grad and value.numel() else _HOST
        return found

    def _replace(self, tensor: Tensor) -> Tensor:
        return self.tracker.twin(tensor, MemoryKind.WEIGHTS) if self._scan((tensor,)) == _FOREIGN else tensor

    def _bring_over(self, func: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """A CPU tensor that meets device tensors would be on the device too. Scalars and lengths may stay."""
        target = args[0] if args and writes_first_argument(func) else None

        def bring(tensor: Tensor) -> Tensor:
            needed = not tensor.is_meta and (tensor is target or (tensor.dim() and tensor.is_floating_point()))
            return self.tracker.twin(tensor, MemoryKind.INPUTS, known=True) if needed else tensor

        return tree_map_only(Tensor, bring, (args, kwargs))

    def _create(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if not is_factory_call(func, args):
            return func(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != 'pin_memory'}
        if _on_host(kwargs) and requested_size(func, args, kwargs)[0] <= HOST_ELEMENTS:
            return func(*args, **kwargs)
        return func(*args, **{**kwargs, 'device': META})

    def _from_data(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Build the tensor on the CPU and move it, which keeps its values."""
        if func is Tensor.new_tensor:
            like = args[0]
            return self._from_data(torch.tensor, args[1:], {'dtype': like.dtype, 'device': like.device, **kwargs})
        if args and isinstance(args[0], Tensor):
            if args[0].is_meta or not _on_host(kwargs):
                kwargs = {**kwargs, 'device': META}
            return func(*args, **kwargs)
        args = tree_map_only(Tensor, lambda tensor: self.tracker.read(tensor, 'torch.tensor'), args)
        options = {name: value for name, value in kwargs.items() if name not in ('requires_grad', 'pin_memory')}
        real = func(*args, **{**options, 'device': 'cpu'})
        return (real if _on_host(kwargs) else real.to(META)).requires_grad_(kwargs.get('requires_grad', False))

    def _move(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if _moves_to_cpu(func, args, kwargs):
            if not args[0].is_meta:
                return func(*args, **kwargs)
            if args[0].is_floating_point():
                self.recorder.note(OFFLOADED)
        return moved(func, args, kwargs, META)

    def _retype(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """`x.type(torch.cuda.FloatTensor)` names a device as well as a dtype."""
        if len(args) < 2 or not hasattr(args[1], 'is_cuda') or not (args[1].is_cuda or args[0].is_meta):
            return func(*args, **kwargs)
        return args[0].to(META, args[1].dtype)

    def _format(self, func: Function, args: Args, kwargs: Kwargs) -> str:
        """A number that is only printed need not be known."""
        return '?' if args[0].is_meta and not args[0].dim() else func(*args, **kwargs)

    def _assume(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Torch's checks of values, such as those of a distribution's arguments, pass on good data."""
        return torch.tensor(True, device='cpu') if args[0].is_meta else func(*args, **kwargs)

    def _export(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        return func(self.tracker.read(args[0], f'Tensor.{func.__name__}'), *args[1:], **kwargs)

    def _index(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Torch would turn a list of indices into a meta tensor and lose them."""

        def keep(index: object) -> object:
            plain = type(index) is list and index and all(isinstance(item, int) for item in index)
            return torch.tensor(index, device='cpu').to(META) if plain else index

        if args[0].is_meta:
            index = tuple(map(keep, args[1])) if type(args[1]) is tuple else keep(args[1])
            args = (args[0], index, *args[2:])
        return func(*args, **kwargs)
