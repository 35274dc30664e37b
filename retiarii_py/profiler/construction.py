"""Build a model without allocating its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .recording.memo import META
from .recording.placement import FROM_DATA, is_factory_call, moved, requested_size, writes_first_argument
from .support import device_errors_as_unsupported, unsupported

SMALL = 1 << 14  # elements up to which a floating-point tensor stays real
SMALL_DISCRETE = 1 << 20  # the same for integers and booleans, which hold indices and masks rather than weights

_CPU = torch.device('cpu')
_DRAWS = {nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.normal_}
_FILLS = {*_DRAWS, nn.init.constant_, Tensor.fill_, Tensor.zero_, Tensor.erfinv_, Tensor.clamp_, Tensor.bernoulli_}
_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.nonzero, torch.nonzero),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
}
_GROWS = {
    *(Tensor.repeat, Tensor.expand, Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
    *(Tensor.matmul, Tensor.__matmul__, torch.matmul, torch.mm, torch.outer, torch.kron),
}


def _is_small(count: int, dtype: torch.dtype | type | None) -> bool:
    discrete = not (dtype.is_floating_point or dtype.is_complex) if type(dtype) is torch.dtype else dtype in (bool, int)
    return count <= (SMALL_DISCRETE if discrete else SMALL)


def _all_meta(arguments: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(META), arguments)


class _ConstructionMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_factory_call(func, args):
            return self._create(func, args, kwargs)
        if func in _FILLS:
            target = args[0] if args else kwargs['tensor']
            # No mode sees `torch.Tensor(rows, columns)`, but its pages take no memory until they are written.
            if target.is_meta or (func in _DRAWS and target.numel() > SMALL):
                return target
        if func in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return moved(func, args, kwargs, args[0].device)
        if func in _READS and args[0].is_meta:
            raise unsupported(f'Tensor.{func.__name__}', 'the constructor reads a weight or a large tensor')
        if func in FROM_DATA and kwargs.get('device') not in (None, META):
            kwargs = {**kwargs, 'device': getattr(args[0], 'device', _CPU) if args else _CPU}
        if func in _GROWS:
            meta_args, meta_kwargs = _all_meta((args, kwargs))
            result = func(*meta_args, **meta_kwargs)
            if not _is_small(result.numel(), result.dtype):
                return result
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if len({leaf.is_meta for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}) < 2:
                if isinstance(error, NotImplementedError) and 'Meta' in str(error):  # callers may swallow that type
                    raise unsupported(func.__name__, 'the constructor needs the values of a weight') from error
                raise
        return self._mixed(func, args, kwargs)

    def _create(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        # torch's layers make their weights with `torch.empty(..., device=None)`.
        if (func is torch.empty and 'device' in kwargs) or str(kwargs.get('device')) == 'meta':
            return func(*args, **{**kwargs, 'device': META})
        if kwargs.get('out') is not None:
            return func(*args, **kwargs)
        small = _is_small(*requested_size(func, args, kwargs))
        return func(*args, **{**kwargs, 'device': _CPU if small else META})

    def _mixed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Real and meta tensors met: the result is meta, and so is a real tensor that the call writes to."""
        if writes_first_argument(func) and isinstance(args[0], Tensor) and not (args[0].is_meta or args[0]._is_view()):
            stand_in = Tensor._make_subclass(type(args[0]), args[0].detach().to(META), args[0].requires_grad)
            torch.utils.swap_tensors(args[0], stand_in)
        args, kwargs = _all_meta((args, kwargs))
        return func(*args, **kwargs)


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Construct modules with their weights on the meta device, where they take no memory.

    Unlike under `torch.device('meta')`, small tensors that a constructor makes stay real, so it can read them.
    Torch's random state is left as it was.
    """
    state = torch.get_rng_state()
    try:
        with device_errors_as_unsupported(), _ConstructionMode():
            yield
    finally:
        torch.set_rng_state(state)
