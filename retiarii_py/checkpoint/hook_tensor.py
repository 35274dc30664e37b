"""A tensor that reports every torch function applied to it and never overwrites its storage."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from .._util.torch_compat import (
    BASE_PROPERTY,
    GRAD_PROPERTIES,
    base_of,
    is_alias_of,
    is_view,
    make_subclass,
    no_subclass_torch_function,
    swap_tensor_contents,
    tree_leaves,
    tree_map_only,
)

Before = Callable[[Callable[..., object], tuple, dict], object]
After = Callable[[Callable[..., object], tuple, dict, Any], object]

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
_PLAIN_ATTRIBUTES = {'data', *GRAD_PROPERTIES}

_hooks: OrderedDict[int, tuple[Before | None, After | None]] = OrderedDict()


class HookTensor(torch.Tensor):
    """Wraps a tensor so that hooks run around each torch function applied to it, or to anything computed from it.

    In-place calls leave the wrapped storage alone: they run on a copy, which the same Python object then stands for.
    Where another live `HookTensor` views the written elements and would miss the write, they raise `RuntimeError`.

    Args:
        tensor: The tensor to wrap. It shares its storage and its place in autograd.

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
        return _wrap(unwrapped(tensor), cls=cls)

    @staticmethod
    def register_hooks(before: Before | None = None, after: After | None = None) -> RemovableHandle:
        """Calls two functions around each torch function on any `HookTensor`. They see plain tensors.

        Args:
            before: Called as `before(func, args, kwargs)`.
            after: Called as `after(func, args, kwargs, result)`.

        Returns:
            A handle. Remove the hooks with its `remove()`, or use it in a `with` statement.
        """
        for hook in (before, after):
            if hook is not None and not callable(hook):
                raise TypeError(f'a hook must be callable, not {hook!r}')
        handle = RemovableHandle(_hooks)
        _hooks[handle.id] = (before, after)
        return handle

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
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
        plain = {key: unwrapped(tensor) for key, tensor in sources.items()} | stand_ins
        args, kwargs = tree_map_only(HookTensor, lambda tensor: plain[id(tensor)], (args, kwargs))

        result = _call_with_hooks(func, args, kwargs)

        for key, stand_in in stand_ins.items():
            _become(sources[key], stand_in, keep_views=name in _RESHAPING)
        unchanged = {id(tensor): tensor for tensor in written} | {id(plain[key]): sources[key] for key in sources}

        def wrap(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in unchanged:
                return unchanged[id(tensor)]
            if tensor.layout != torch.strided:
                return tensor
            viewed = (source for key, source in sources.items() if is_alias_of(tensor, plain[key]))
            return _wrap(tensor, next(viewed, None), cls)

        return result if isinstance(result, torch.Size) else tree_map_only(torch.Tensor, wrap, result)

    def __deepcopy__(self, memo: dict) -> HookTensor:
        copy = type(self)(self._detached().clone().requires_grad_(self.requires_grad))
        if self.is_leaf and self.grad is not None:
            copy.grad = self.grad.clone()
        return copy

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        return type(self), (self._detached().requires_grad_(self.requires_grad),)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f'{type(self).__name__}({self._detached()!r})'

    def _detached(self) -> torch.Tensor:
        return unwrapped(self).detach()


def _call_with_hooks(func: Callable[..., object], args: tuple, kwargs: dict) -> object:
    hooks = list(_hooks.values())  # a hook may remove itself
    for before, _ in hooks:
        if before:
            before(func, args, kwargs)
    result = func(*args, **kwargs)
    for _, after in reversed(hooks):
        if after:
            after(func, args, kwargs, result)
    return result


def _alias(tensor: torch.Tensor, cls: type) -> Any:
    with no_subclass_torch_function(), torch.enable_grad():
        return tensor.as_subclass(cls) if tensor.requires_grad else make_subclass(cls, tensor)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A plain alias. Autograd gets these, so a `HookTensor` lives no longer than the code that can read it."""
    if not isinstance(tensor, HookTensor):
        return tensor
    with no_subclass_torch_function(), torch.enable_grad():
        return tensor.as_subclass(torch.Tensor)


def _wrap(tensor: torch.Tensor, viewed: HookTensor | None = None, cls: type[HookTensor] = HookTensor) -> HookTensor:
    wrapper = _alias(tensor, cls)
    base = base_of(tensor)
    wrapper._leaf = tensor if tensor.is_leaf and tensor.requires_grad and not is_view(tensor) else None
    wrapper._viewed = None if base is None else unwrapped(base)
    wrapper._views = weakref.WeakValueDictionary() if viewed is None else _views_of(viewed)
    wrapper._views[id(wrapper)] = wrapper
    return wrapper


def _views_of(tensor: HookTensor) -> weakref.WeakValueDictionary[int, HookTensor]:
    if '_views' not in vars(tensor):  # made by `as_subclass`
        tensor._views = weakref.WeakValueDictionary({id(tensor): tensor})
    return tensor._views


def _attribute(tensor: HookTensor, getter: Any) -> Any:
    """Reads a property of `tensor`, such as `grad` or `T`."""
    name = getattr(getter.__self__, '__name__', '')
    leaf = vars(tensor).get('_leaf')
    if name == BASE_PROPERTY:
        return vars(tensor).get('_viewed')
    with no_subclass_torch_function():
        value = getter(leaf if leaf is not None and name in (*GRAD_PROPERTIES, 'is_leaf') else tensor)
    if not isinstance(value, torch.Tensor) or value is tensor:
        return value
    return unwrapped(value) if name in _PLAIN_ATTRIBUTES else _wrap(unwrapped(value), tensor, type(tensor))


def _bookkeeping(func: Any, name: str, args: tuple, kwargs: dict) -> Any:
    """Makes one of the `_BOOKKEEPING` calls, on the wrapped leaf where it concerns that."""
    tensor, *rest = args
    rest = tree_map_only(HookTensor, unwrapped, rest)
    leaf = vars(tensor).get('_leaf')
    attribute = func.__self__.__name__ if name in ('__set__', '__delete__') else name
    if leaf is not None and attribute in ('requires_grad', 'requires_grad_'):
        requires_grad = next(iter([*rest, *kwargs.values()]), True)
        if not requires_grad:
            _become(tensor, leaf.detach(), keep_views=True)
            tensor._leaf = None
        return tensor
    on_leaf = leaf is not None and attribute in (*GRAD_PROPERTIES, 'register_post_accumulate_grad_hook')
    with no_subclass_torch_function():
        return func(leaf if on_leaf else tensor, *rest, **kwargs)


def _differentiate(func: Callable[..., object], args: tuple, kwargs: dict) -> object:
    """Runs backward with subclasses still enabled, or the forward that a checkpoint repeats would pass unseen."""

    def edge(tensor: HookTensor) -> object:
        leaf = vars(tensor).get('_leaf')
        with no_subclass_torch_function():
            return get_gradient_edge(tensor) if leaf is None else leaf

    if func is torch.autograd.grad:
        args = (args[0], tree_map_only(HookTensor, edge, args[1]), *args[2:])
    elif kwargs.get('inputs') is not None:
        inputs = kwargs['inputs']
        kwargs = {**kwargs, 'inputs': tree_map_only(HookTensor, edge, [inputs] if torch.is_tensor(inputs) else inputs)}
    args, kwargs = tree_map_only(HookTensor, unwrapped, (args, kwargs))
    return func(*args, **kwargs)


def _written(name: str, args: tuple, kwargs: dict) -> list[torch.Tensor]:
    """The tensors that a call of the torch function `name` writes to."""
    targets = [kwargs.get('out')]
    if (name.endswith('_') and not name.endswith('__')) or name in _WRITING_OPERATORS or kwargs.get('inplace'):
        targets.append(args[0] if args else next(iter(kwargs.values())))
    return [leaf for leaf in tree_leaves(targets) if isinstance(leaf, torch.Tensor)]


def _writable(tensor: HookTensor, name: str) -> torch.Tensor:
    """What an in-place call gets in place of `tensor`."""
    plain = unwrapped(tensor)
    if name in _RESHAPING:
        return plain.detach() if name == 'detach_' else plain
    if any(other is not tensor and _overlap(plain, unwrapped(other)) for other in _views_of(tensor).values()):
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
    """Whether two tensors may share an element."""
    if not is_alias_of(first, second):
        return False
    if first.element_size() != second.element_size():
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool, device='cpu')
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _become(tensor: HookTensor, value: torch.Tensor, keep_views: bool) -> None:
    """Makes `tensor` stand for `value`, for C++ too. Whoever saved it before, such as a checkpoint, has the old one."""
    other = _wrap(value, cls=type(tensor))
    views = _views_of(tensor)
    leaf = vars(tensor).get('_leaf')
    swap_tensor_contents(tensor, other)
    tensor._leaf = other._leaf if other._leaf is not None or not value.requires_grad else leaf
    tensor._viewed = other._viewed
    other._leaf = leaf
    if not keep_views:
        views.pop(id(tensor), None)
        tensor._views = weakref.WeakValueDictionary({id(tensor): tensor})
