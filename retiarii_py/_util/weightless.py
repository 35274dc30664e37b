"""Build a model without allocating its weights."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .caches import CacheWatch, restored_caches, watch_in_force
from .calls import Args, Function, Kwargs
from .devices import (
    CPU,
    FROM_DATA,
    META,
    MOVES,
    device_errors_as_unsupported,
    is_device,
    is_factory_call,
    moved,
    requested_size,
    unsupported,
    writes_first_argument,
)
from .frames import first_argument, is_users
from .pretrained import checkpoints_skipped
from .state import Patch, collector_paused, patched
from .torch_compat import (
    INIT_FILLS,
    LOADED_INTO_META,
    is_unimplemented_on_meta,
    is_view,
    make_subclass,
    no_torch_function,
    script_as,
    switch_grad_mode,
    tree_leaves,
    tree_map_only,
)

SMALL = 1 << 14  # elements up to which a floating-point tensor stays real
SMALL_DISCRETE = 1 << 20  # the same for integers and booleans, which hold indices and masks rather than weights

_DRAWS = {nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.normal_}
_FILLS = {*_DRAWS, nn.init.constant_, Tensor.fill_, Tensor.zero_, Tensor.erfinv_, Tensor.clamp_, Tensor.bernoulli_}
_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.nonzero, torch.nonzero),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
}
# Most of a layer's calls are these, which neither make a tensor nor read its values.
_INERT = {
    *(switch_grad_mode, Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_contiguous),
    *(Tensor.shape.__get__, Tensor.grad_fn.__get__),  # type: ignore[attr-defined, union-attr]
}
_GROWS = {
    *(Tensor.repeat, Tensor.expand, Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
    *(Tensor.matmul, Tensor.__matmul__, torch.matmul, torch.mm, torch.outer, torch.kron),
}


def _is_small(count: int, dtype: torch.dtype | type | None) -> bool:
    if isinstance(dtype, torch.dtype):
        discrete = not (dtype.is_floating_point or dtype.is_complex)
    else:
        discrete = dtype in (bool, int)  # torch takes Python's types as dtypes too
    return count <= (SMALL_DISCRETE if discrete else SMALL)


def _mixes_real_and_meta(args: Args, kwargs: Kwargs) -> bool:
    return len({leaf.is_meta for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}) == 2


def _all_meta(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return tree_map_only(Tensor, lambda tensor: tensor.to(META), (args, kwargs))


def _address(value: Any) -> int:
    """Where the data of a dense, real tensor is, and 0 for anything else."""
    if type(value) not in (Tensor, nn.Parameter):
        return 0
    return value.untyped_storage().data_ptr() if value.is_cpu and value.layout == torch.strided else 0


def _resets_buffer(func: Function, args: Args) -> bool:
    """Whether a call sets a real tensor to one number, as every batch norm does three times."""
    is_fill = func is Tensor.zero_ or (func is Tensor.fill_ and len(args) == 2 and type(args[1]) is int)
    return is_fill and args[0].is_cpu


def _names_a_gpu(func: Function, args: Args, kwargs: Kwargs) -> bool:
    device = args[1] if func is Tensor.to and len(args) > 1 else kwargs.get('device')
    if device is None:
        return func is Tensor.cuda
    return func is Tensor.cuda or (is_device(device) and not str(device).startswith(('cpu', 'meta')))


class _ConstructionMode(TorchFunctionMode):
    """Sends weights and large tensors to the meta device, and keeps small ones on the CPU."""

    def __init__(self, caches: CacheWatch) -> None:
        super().__init__()
        self._caches = caches
        self._outer_frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._callers: dict[FrameType, None] = {}
        """Those of the last call, outermost first. The watch has seen them."""
        self._own_memory: set[int] = set()
        """The addresses of the real tensors that the construction has made. Any other is the user's."""
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        """By id: a tensor of the user's that a weight was written to, and the meta tensor that took the write."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if ((func in _INERT or _resets_buffer(func, args)) and not self._twins) or self._look_at_callers():
            return func(*args, **kwargs)
        if self._twins:
            args, kwargs = tree_map_only(Tensor, self._twin_or_same, (args, kwargs))
        if func is torch.empty and 'device' in kwargs and kwargs['device'] is None:  # a weight of one of torch's layers
            return func(*args, **{**kwargs, 'device': META})
        if _names_a_gpu(func, args, kwargs):
            self._caches.misplaced = True
        result = self._call(func, args, kwargs)
        address = 0 if args and result is args[0] else _address(result)
        if address and address not in map(_address, args):
            self._own_memory.add(address)
        return result

    def _look_at_callers(self) -> bool:
        """Show the callers to the cache watch, and say if one is an import, whose tensors stay and must be real."""
        frames = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame not in self._outer_frames and frame not in self._callers:
            if frame.f_code.co_filename == '<frozen importlib._bootstrap>':
                return True
            frames.append(frame)
            frame = frame.f_back
        in_users_block = frame is not None and frame in self._outer_frames and is_users(frame)
        if in_users_block and frames and frames[-1].f_code.co_name == '__init__':
            model = first_argument(frames[-1])
            self._caches.results[id(model)] = model
        while self._callers and next(reversed(self._callers)) is not frame:
            self._callers.popitem()
        for caller in reversed(frames):
            self._callers[caller] = None
            self._caches.note_frame(caller)
        return False

    def _twin_or_same(self, tensor: Tensor) -> Tensor:
        return self._twins[id(tensor)][1] if id(tensor) in self._twins else tensor

    def _call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if is_factory_call(func, args):
            return self._create(func, args, kwargs)
        if func in _FILLS:
            target = args[0] if args else kwargs['tensor']
            # No mode sees `torch.Tensor(rows, columns)`, but its pages take no memory until they are written.
            if target.is_meta or (func in _DRAWS and target.numel() > SMALL):
                return target
        if func in MOVES:
            return moved(func, args, kwargs, args[0].device)
        if func in _READS and args[0].is_meta:
            raise unsupported(f'Tensor.{func.__name__}', 'the constructor reads a weight or a large tensor')
        if func in FROM_DATA and kwargs.get('device') not in (None, META):
            kwargs = {**kwargs, 'device': getattr(args[0], 'device', CPU) if args else CPU}
        if func in _GROWS:
            meta_args, meta_kwargs = _all_meta(args, kwargs)
            result = func(*meta_args, **meta_kwargs)
            if not _is_small(result.numel(), result.dtype):
                return result
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not _mixes_real_and_meta(args, kwargs):
                if is_unimplemented_on_meta(error):  # callers may swallow a `NotImplementedError`
                    raise unsupported(func.__name__, 'the constructor needs the values of a weight') from error
                raise
        return self._mixed(func, args, kwargs)

    def _create(self, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
        # Given a device, torch's layers pass it to `torch.empty`.
        if (func is torch.empty and 'device' in kwargs) or str(kwargs.get('device')) == 'meta':
            return func(*args, **{**kwargs, 'device': META})
        if kwargs.get('out') is not None:
            return func(*args, **kwargs)
        small = _is_small(*requested_size(func, args, kwargs))
        return func(*args, **{**kwargs, 'device': CPU if small else META})

    def _mixed(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Real and meta tensors met: the result is meta, and so is a real tensor that the call writes to."""
        target = args[0] if writes_first_argument(func) else None
        if isinstance(target, Tensor) and not target.is_meta and not is_view(target):
            stand_in = make_subclass(type(target), target.detach().to(META), target.requires_grad)
            if _address(target) in self._own_memory:
                torch.utils.swap_tensors(target, stand_in)
            else:
                self._twins[id(target)] = target, stand_in
                args = (stand_in, *args[1:])
        args, kwargs = _all_meta(args, kwargs)
        return func(*args, **kwargs)


def _skipped_on_meta(fill: Function) -> Function:
    """Torch's `fill`, without the three calls through our mode that it takes to do nothing to a weight."""

    def fill_if_real(tensor: Tensor, *args: object) -> Tensor:
        with no_torch_function():
            is_idle = type(tensor) is nn.Parameter and tensor.is_meta and watch_in_force() is not None
        return tensor if is_idle else fill(tensor, *args)

    return fill_if_real


_QUICK_FILLS: list[Patch] = [
    (nn.init, name, _skipped_on_meta(vars(nn.init)[name])) for name in INIT_FILLS if name in vars(nn.init)
]


def _as_cpu(function: Function) -> Function:
    """`function`, taking 'meta' for 'cpu'. Torch has no autocast for it, and a forward pass may ask for its input's."""

    def named(value: object) -> object:
        return 'cpu' if isinstance(value, str) and value == 'meta' else value

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        return function(*map(named, args), **{name: named(value) for name, value in kwargs.items()})

    return wrapper


_AUTOCAST_QUERIES = [
    (torch, name, script_as(f'aten::{name}', _as_cpu(getattr(torch, name))))
    for name in ('is_autocast_enabled', 'get_autocast_dtype')
]


@contextlib.contextmanager
def _quiet_loading() -> Iterator[None]:
    """Hide the warning that `load_state_dict` gives for each weight that has nowhere to go.

    `warnings.catch_warnings` would make Python repeat the user's own warnings after each construction.
    """
    filters: Any = warnings.filters
    entry = 'ignore', re.compile(LOADED_INTO_META), UserWarning, None, 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the constructor has reset the filters
            filters.remove(entry)


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Construct modules with their weights on the meta device, where they take no memory.

    Unlike under `torch.device('meta')`, small tensors that a constructor makes stay real, so it can read them.
    Torch's random state is left as it was, and so are tensors that existed before. What a constructor puts into a
    cache (`functools.cache`, a global, a class attribute) is taken out again at the end, if it has no weights.
    Pretrained models of transformers and timm are built from their configurations, without their checkpoints.

    Raises:
        UnsupportedOperation: A constructor needs the values of a weight, or a real GPU.

    Example:
        >>> with on_meta():
        ...     layer = nn.Linear(100_000, 100_000)
        ...     rates = torch.linspace(0, 1, 3).tolist()
        >>> layer.weight.is_meta, rates
        (True, [0.0, 0.5, 1.0])
    """
    state = torch.get_rng_state()
    outer = watch_in_force()
    watching = contextlib.nullcontext(outer) if outer else restored_caches()
    try:
        with (
            collector_paused(),
            watching as caches,
            device_errors_as_unsupported(),
            _quiet_loading(),
            patched([*_AUTOCAST_QUERIES, (torch.autocast, '__init__', _as_cpu(torch.autocast.__init__))]),
            checkpoints_skipped(),
            patched(_QUICK_FILLS),
            _ConstructionMode(caches),
        ):
            yield
    finally:
        torch.set_rng_state(state)
