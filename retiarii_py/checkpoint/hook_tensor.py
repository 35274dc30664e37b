"""A tensor that reports every torch function applied to it and never overwrites its storage."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

Before = Callable[[Callable[..., Any], tuple, dict], object]
After = Callable[[Callable[..., Any], tuple, dict, Any], object]

_OPERATORS = ('add', 'sub', 'mul', 'div', 'truediv', 'floordiv', 'mod', 'pow', 'and', 'or', 'xor', 'lshift', 'rshift')
_WRITING_OPERATORS = {'__setitem__', *(f'__i{name}__' for name in _OPERATORS)}
# Named like writes, but they change only how the storage is read.
_RESHAPING = {'squeeze_', 'unsqueeze_', 't_', 'transpose_', 'swapaxes_', 'swapdims_', 'as_strided_', 'detach_'}
# About the tensor's own place in autograd, so an alias cannot stand in for it.
_BOOKKEEPING = {
    '__set__',
    '__delete__',
    'requires_grad_',
    'retain_grad',
    'register_hook',
    'register_post_accumulate_grad_hook',
    'share_memory_',
}
_PLAIN_ATTRIBUTES = {'data', 'grad', '_grad'}

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
_hooks: OrderedDict[int, tuple[Before | None, After | None]] = OrderedDict()


class HookTensor(torch.Tensor):
    """Wraps a tensor so that hooks run around each torch function applied to it, or to anything computed from it.

    In-place calls leave the wrapped storage alone: they run on a copy, which the same Python object then stands for.
    Where another live `HookTensor` views the written elements and would miss the write, they raise `RuntimeError`.

    >>> calls = []
    >>> with HookTensor.register_hooks(before=lambda func, args, kwargs: calls.append(func.__name__)):
    ...     y = HookTensor(torch.ones(2)).exp().sum()
    >>> calls
    ['exp', 'sum']
    """

    _views: weakref.WeakValueDictionary[int, HookTensor]  # all that share this storage, by id
    _leaf: torch.Tensor | None  # the wrapped tensor, if gradients accumulate there
    _viewed: torch.Tensor | None

    def __new__(cls, tensor: torch.Tensor) -> HookTensor:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f'HookTensor wraps a tensor, not {type(tensor).__name__}')
        return _wrap(_plain(tensor), cls=cls)

    @staticmethod
    def register_hooks(before: Before | None = None, after: After | None = None) -> RemovableHandle:
        """Calls `before(func, args, kwargs)` and `after(func, args, kwargs, result)` for every `HookTensor`.

        The hooks see plain tensors. Remove them with the handle's `remove()`, or use it in a `with` statement.
        """
        for hook in (before, after):
            if hook is not None and not callable(hook):
                raise TypeError(f'a hook must be callable, not {hook!r}')
        handle = RemovableHandle(_hooks)
        _hooks[handle.id] = (before, after)
        return handle

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, '__name__', '').partition('.')[0]
        if name == '__get__':
            return _attribute(args[0], func)
        if name in _BOOKKEEPING:
            return _bookkeeping(func, name, args, kwargs)
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return _differentiate(func, args, kwargs)

        written = _written(name, args, kwargs)
        stand_ins = {id(tensor): _writable(tensor, name) for tensor in written if isinstance(tensor, HookTensor)}
        sources = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, HookTensor)}
        plain = {key: _plain(tensor) for key, tensor in sources.items()} | stand_ins
        args, kwargs = tree_map_only(HookTensor, lambda tensor: plain[id(tensor)], (args, kwargs))

        hooks = list(_hooks.values())
        for before, _ in hooks:
            if before:
                before(func, args, kwargs)
        result = func(*args, **kwargs)
        for _, after in reversed(hooks):
            if after:
                after(func, args, kwargs, result)

        for key, stand_in in stand_ins.items():
            _become(sources[key], stand_in, keep_views=name in _RESHAPING)
        unchanged = {id(tensor): tensor for tensor in written} | {id(plain[key]): sources[key] for key in sources}

        def wrap(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in unchanged:
                return unchanged[id(tensor)]
            if tensor.layout != torch.strided:
                return tensor
            viewed = (source for key, source in sources.items() if _is_alias_of(tensor, plain[key]))
            return _wrap(tensor, next(viewed, None), cls)

        return result if isinstance(result, torch.Size) else tree_map_only(torch.Tensor, wrap, result)

    def __deepcopy__(self, memo: dict) -> HookTensor:
        copy = type(self)(self._detached().clone().requires_grad_(self.requires_grad))
        if self.is_leaf and self.grad is not None:
            copy.grad = self.grad.clone()
        return copy

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return type(self), (self._detached().requires_grad_(self.requires_grad),)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f'{type(self).__name__}({self._detached()!r})'

    def _detached(self) -> torch.Tensor:
        return _plain(self).detach()


def _alias(tensor: torch.Tensor, cls: type) -> Any:
    with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
        return tensor.as_subclass(cls) if tensor.requires_grad else torch.Tensor._make_subclass(cls, tensor)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd is handed aliases, so that a `HookTensor` lives no longer than the code that can read it."""
    if not isinstance(tensor, HookTensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
        return tensor.as_subclass(torch.Tensor)


def _wrap(tensor: torch.Tensor, viewed: HookTensor | None = None, cls: type[HookTensor] = HookTensor) -> HookTensor:
    wrapper = _alias(tensor, cls)
    wrapper._leaf = tensor if tensor.is_leaf and tensor.requires_grad and not tensor._is_view() else None
    wrapper._viewed = None if tensor._base is None else _plain(tensor._base)
    wrapper._views = weakref.WeakValueDictionary() if viewed is None else _views_of(viewed)
    wrapper._views[id(wrapper)] = wrapper
    return wrapper


def _views_of(tensor: HookTensor) -> weakref.WeakValueDictionary[int, HookTensor]:
    if '_views' not in vars(tensor):  # made by `as_subclass`
        tensor._views = weakref.WeakValueDictionary({id(tensor): tensor})
    return tensor._views


def _attribute(tensor: HookTensor, getter: Any) -> Any:
    name, leaf = getattr(getter.__self__, '__name__', ''), vars(tensor).get('_leaf')
    if name == '_base':
        return vars(tensor).get('_viewed')
    with torch._C.DisableTorchFunctionSubclass():
        value = getter(leaf if leaf is not None and name in ('grad', '_grad', 'is_leaf') else tensor)
    if not isinstance(value, torch.Tensor) or value is tensor:
        return value
    return _plain(value) if name in _PLAIN_ATTRIBUTES else _wrap(_plain(value), tensor, type(tensor))


def _bookkeeping(func: Any, name: str, args: tuple, kwargs: dict) -> Any:
    tensor, *rest = args
    rest = tree_map_only(HookTensor, _plain, rest)
    leaf = vars(tensor).get('_leaf')
    attribute = func.__self__.__name__ if name in ('__set__', '__delete__') else name
    if leaf is not None and attribute in ('requires_grad', 'requires_grad_'):
        if not next(iter([*rest, *kwargs.values()]), True):
            _become(tensor, leaf.detach(), keep_views=True)
            tensor._leaf = None
        return tensor
    on_leaf = leaf is not None and attribute in ('grad', '_grad', 'register_post_accumulate_grad_hook')
    with torch._C.DisableTorchFunctionSubclass():
        return func(leaf if on_leaf else tensor, *rest, **kwargs)


def _differentiate(func: Any, args: tuple, kwargs: dict) -> Any:
    """Runs backward with subclasses still enabled, or the forward that a checkpoint repeats would pass unseen."""

    def edge(tensor: HookTensor) -> Any:
        leaf = vars(tensor).get('_leaf')
        with torch._C.DisableTorchFunctionSubclass():
            return get_gradient_edge(tensor) if leaf is None else leaf

    if func is torch.autograd.grad:
        args = (args[0], tree_map_only(HookTensor, edge, args[1]), *args[2:])
    elif kwargs.get('inputs') is not None:
        inputs = kwargs['inputs']
        kwargs = {**kwargs, 'inputs': tree_map_only(HookTensor, edge, [inputs] if torch.is_tensor(inputs) else inputs)}
    args, kwargs = tree_map_only(HookTensor, _plain, (args, kwargs))
    return func(*args, **kwargs)


def _written(name: str, args: tuple, kwargs: dict) -> list[torch.Tensor]:
    targets = [kwargs.get('out')]
    if (name.endswith('_') and not name.endswith('__')) or name in _WRITING_OPERATORS or kwargs.get('inplace'):
        targets.append(args[0] if args else next(iter(kwargs.values())))
    return [leaf for leaf in tree_leaves(targets) if isinstance(leaf, torch.Tensor)]


def _writable(tensor: HookTensor, name: str) -> torch.Tensor:
    """What an in-place call gets in place of `tensor`."""
    plain = _plain(tensor)
    if name in _RESHAPING:
        return plain.detach() if name == 'detach_' else plain
    if any(other is not tensor and _overlap(plain, _plain(other)) for other in _views_of(tensor).values()):
        raise RuntimeError(
            f'{name} writes to a HookTensor that shares its elements with another live tensor, which would not see '
            'the write. Use the out-of-place form, clone one of the two, or delete the other first.'
        )
    if not torch.is_grad_enabled() and tensor.is_leaf:
        copy = plain.detach().clone().requires_grad_(plain.requires_grad)
        copy.grad = tensor.grad
        return copy
    with torch.enable_grad():
        return plain.clone()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not _is_alias_of(first, second):
        return False
    if first.element_size() != second.element_size():
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool, device='cpu')
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _become(tensor: HookTensor, value: torch.Tensor, keep_views: bool) -> None:
    """Makes `tensor` stand for `value`, for C++ too. Whoever saved it before, such as a checkpoint, has the old one."""
    other = _wrap(value, cls=type(tensor))
    views, leaf = _views_of(tensor), vars(tensor).get('_leaf')
    torch._C._swap_tensor_impl(tensor, other)
    tensor._leaf = other._leaf if other._leaf is not None or not value.requires_grad else leaf
    tensor._viewed, other._leaf = other._viewed, leaf
    if not keep_views:
        views.pop(id(tensor), None)
        tensor._views = weakref.WeakValueDictionary({id(tensor): tensor})
