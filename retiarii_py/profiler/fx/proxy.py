"""A proxy that knows the shape and type of what it stands for."""

from __future__ import annotations

import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node, Proxy

from ..._util.calls import Args, Function, Kwargs

if TYPE_CHECKING:
    from .tracer import MetaTracer


class Unknown:
    """The example of a result that depends on a tensor's values, such as that of `item()` or `nonzero()`."""


# A trace is specific to these, so they are answered at once and leave no node.
_FIXED_ATTRIBUTES = {'dtype', 'ndim', 'layout', 'is_nested', 'is_sparse', 'is_quantized'}
_FIXED_METHODS = {'dim', 'ndimension', 'is_floating_point', 'is_complex'}


class MetaProxy(Proxy):
    """A `torch.fx.Proxy` that carries `meta`: the meta tensor, or the size or other value, that its node would give.

    Sizes stay symbolic, so a traced module takes other batch sizes. Where Python needs a definite answer (`if`,
    `range`, iteration) it gets the example's, and the graph gets a check that the answer still holds.

    Args:
        node: The node that it stands for.
        tracer: The tracer that records what is done with it.
        meta: The example.
    """

    tracer: MetaTracer

    def __init__(self, node: Node, tracer: MetaTracer, meta: Any) -> None:
        super().__init__(node, tracer)
        self.meta = meta
        tracer.proxies.append(weakref.ref(self))

    def __repr__(self) -> str:
        return f'MetaProxy({self.node.name}, {self.meta!r})'

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)
        example = self.meta
        owner = torch.Tensor if example is Unknown else example
        attribute = getattr(owner, name)
        if inspect.isroutine(attribute) and not inspect.isdatadescriptor(attribute):
            if name in _FIXED_METHODS and example is not Unknown:
                return attribute
            return lambda *args, **kwargs: self.tracer.record('call_method', name, (self, *args), kwargs)
        if name in _FIXED_ATTRIBUTES and example is not Unknown and not self.tracer.may_vary(self, name):
            return attribute
        result = self.tracer.record('call_function', getattr, (self, name), {})
        return result.concrete() if isinstance(attribute, str) else result

    def __setattr__(self, name: str, value: object) -> None:
        if name in ('node', 'tracer', 'meta'):
            super().__setattr__(name, value)
        else:
            self.tracer.record('call_function', setattr, (self, name, value), {})

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Args | None = None, kwargs: Kwargs | None = None
    ) -> Any:
        proxies: list[MetaProxy] = []
        torch.fx.node.map_aggregate((args, kwargs), lambda a: proxies.append(a) if isinstance(a, cls) else None)
        return proxies[0].tracer.record_call(func, tuple(args or ()), kwargs or {})

    def concrete(self, convert: Callable[[Any], Any] | None = None) -> Any:
        """The example, or `convert` of it, for Python code that needs a definite value."""
        return self.tracer.specialize(self, convert)

    def __bool__(self) -> bool:
        return self.concrete(bool)

    def __index__(self) -> int:
        return operator.index(self.tracer.probe(self, sys._getframe(1)))

    def __int__(self) -> int:
        return int(self.concrete())

    def __float__(self) -> float:
        return float(self.concrete())

    def __len__(self) -> int:
        return len(self.meta) if isinstance(self.meta, torch.Size) else self.concrete(len)

    def __hash__(self) -> int:
        return id(self) if _lacks_value(self.meta) else hash(self.concrete())

    def __format__(self, spec: str) -> str:
        return repr(self) if _lacks_value(self.meta) else format(self.concrete(), spec)

    def __str__(self) -> str:
        return format(self)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.meta, dict):
            return iter(self.meta)
        return iter([self[index] for index in range(len(self))])  # type: ignore[index]

    def keys(self) -> Any:
        """Those of the example, so that `**proxy` works."""
        return self.meta.keys()

    def __setitem__(self, index: object, value: object) -> None:
        self.tracer.record('call_function', operator.setitem, (self, index, value), {})

    def __round__(self, digits: int | None = None) -> Any:
        return self.tracer.record('call_function', round, (self, digits), {})

    def __divmod__(self, other: object) -> tuple[object, object]:
        return self // other, self % other  # type: ignore[operator]


def _lacks_value(example: object) -> bool:
    return isinstance(example, torch.Tensor) or example is Unknown


def _in_place(name: str) -> Callable[[MetaProxy, object], object]:
    def method(self: MetaProxy, other: object) -> object:
        if not isinstance(self.meta, torch.Tensor):
            return NotImplemented  # Python then uses the plain operator, as it does for numbers
        return self.tracer.record('call_function', getattr(operator, name), (self, other), {})

    return method


for _name in ('add', 'sub', 'mul', 'truediv', 'floordiv', 'mod', 'pow', 'and', 'or', 'xor'):
    setattr(MetaProxy, f'__i{_name}__', _in_place(f'i{_name}'))
