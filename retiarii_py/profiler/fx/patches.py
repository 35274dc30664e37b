"""What tracing replaces for a while, and the state of a model that it puts back."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from ..recording.recorder import _turn
from .proxy import MetaProxy, Unknown

if TYPE_CHECKING:
    from .tracer import MetaTracer

_ABSENT = object()


class _Capture(TorchFunctionMode):
    """Sees calls that involve no proxy, so that `torch.rand(3)` and `self.weight.t()` become nodes, not constants."""

    def __init__(self, tracer: MetaTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self._tracer.recording:
            self._tracer.drop_probes(sys._getframe(1))
            return self._tracer.record_call(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _example(value: Any) -> Any:
    if type(value) is not MetaProxy:
        return value
    return value.concrete() if value.meta is Unknown else value.meta


def _len(value: Any) -> Any:
    if type(value) is MetaProxy and (isinstance(value.meta, torch.Tensor) or value.meta is Unknown):
        return value.size(0)
    return len(value)


def _isinstance(value: Any, classes: Any) -> bool:
    return isinstance(value, classes) or isinstance(_example(value), classes)


def _symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if type(arg) is MetaProxy and not isinstance(arg.meta, torch.Size):
                return arg.tracer.record('call_function', function, args, kwargs)
        return function(*args, **kwargs)

    return call


def _gathering(function: Callable[..., Any], first: int) -> Callable[..., Any]:
    """Torch takes sizes one by one only if the first is a real integer, so this passes them as a tuple."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > first + 1 and type(args[first]) is MetaProxy:
            args = (*args[:first], args[first:])
        return function(*args, **kwargs)

    return call


def _settle_torch() -> None:
    """Has torch build its tables of functions now, so that no replacement ends up in one."""
    import torch._dynamo

    torch.utils._device._device_constructors()
    torch.overrides.is_tensor_method_or_property(torch.zeros)


class Patches(contextlib.ExitStack):
    """Routes this thread's module calls, autograd functions and torch functions to a tracer."""

    def __init__(self, tracer: MetaTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._seen: set[type] = set()
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> Patches:
        tracer, thread = self._tracer, threading.get_ident()
        _settle_torch()
        self.enter_context(_turn)
        module_call, module_setattr = nn.Module.__call__, nn.Module.__setattr__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return module_call(module, *args, **kwargs)
            return tracer.module_called(module, module_call, args, kwargs)

        def assign(module: nn.Module, name: str, value: Any) -> None:
            if recording():
                tracer.assigning(module, name, value)
            module_setattr(module, name, value)

        def recording() -> bool:
            return threading.get_ident() == thread and tracer.recording

        self._set(nn.Module, '__call__', call)
        self._set(nn.Module, '__setattr__', assign)
        # `Function.apply` is native and often bound to a name at import, so the methods that it calls are replaced.
        for function, methods in [(each, _recorded(each, tracer, recording)) for each in _autograd_functions()]:
            for name, method in methods.items():
                self._set(function, name, staticmethod(method))
        self._set(torch, 'is_tensor', lambda value: _isinstance(value, torch.Tensor))
        for name in ('sqrt', 'ceil', 'floor', 'log', 'log2', 'pow'):
            self._set(math, name, _symbolic(getattr(math, name)))
        for name in ('empty', 'zeros', 'ones', 'rand', 'randn'):
            self._set(torch, name, _gathering(getattr(torch, name), 0))
        for name in ('expand', 'repeat', 'tile', 'view', 'reshape', 'new_empty', 'new_zeros', 'new_ones'):
            self._set(torch.Tensor, name, _gathering(getattr(torch.Tensor, name), 1))
        self.enter_context(_Capture(tracer))
        return self

    def shadow_builtins(self, module: nn.Module) -> None:
        """Lets `len` and `isinstance` see through proxies in the files that define `module`."""
        for cls in type(module).__mro__:
            if cls not in self._seen:
                self._seen.add(cls)
                forward: Any = vars(cls).get('forward') if cls is not nn.Module else None
                namespace = getattr(inspect.unwrap(forward), '__globals__', {})
                for name, replacement in (('len', _len), ('isinstance', _isinstance)):
                    if namespace.get(name, getattr(builtins, name)) is getattr(builtins, name):
                        namespace[name] = replacement
                        self.callback(namespace.pop, name, None)

    def original(self, function: Any) -> Any:
        """What `function` replaces, or itself. Torch reports a call under whatever now has the function's name."""
        return self._replaced.get(id(function), function)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        self._replaced[id(value)] = getattr(owner, name)
        setattr(owner, name, value)
        self.callback(lambda: delattr(owner, name) if original is _ABSENT else setattr(owner, name, original))


def _autograd_functions() -> set[type[Function]]:
    found, pending = set(), Function.__subclasses__()
    while pending:
        found.add(function := pending.pop())
        pending += function.__subclasses__()
    return found


def _recorded(function: type[Function], tracer: MetaTracer, recording: Callable[[], bool]) -> dict[str, Any]:
    """Methods for `function` that make each `apply` one node, which keeps its own `backward`."""
    forward, setup_context = function.forward, function.setup_context
    takes_context = setup_context is Function.setup_context

    @functools.wraps(forward)
    def record(*args: Any, **kwargs: Any) -> Any:
        if not recording() or torch._C._is_fwd_grad_enabled():  # `apply` turns that off
            return forward(*args, **kwargs)
        return tracer.function_applied(_applying(function), args[takes_context:], kwargs)

    def set_up(*args: Any, **kwargs: Any) -> None:
        if not recording():
            setup_context(*args, **kwargs)

    return {'forward': record} if takes_context else {'forward': record, 'setup_context': set_up}


def _applying(function: type[Function]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return function.apply(*args, **kwargs)

    apply.__name__ = apply.__qualname__ = function.__name__
    return apply


class ModuleState:
    """The attributes of some modules, and the contents of the lists, dicts and sets among them, at one moment."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._saved = [
            (module, container, container.copy())
            for module in modules
            for container in (vars(module), *vars(module).values())
            if isinstance(container, (list, dict, set))
        ]

    def changed(self) -> Iterator[nn.Module]:
        """The modules that now hold something else."""
        for module, now, then in self._saved:
            if len(now) != len(then) or (now and not _same(now, then)):
                yield module

    def restore(self) -> None:
        """Puts everything back."""
        for _, now, then in self._saved:
            if len(now) != len(then) or (now and not _same(now, then)):
                now.clear()
                now.extend(then) if isinstance(now, list) else now.update(then)


def _same(now: Any, then: Any) -> bool:
    if isinstance(now, set):
        return now == then
    pairs = zip(now.values(), then.values(), strict=True) if isinstance(now, dict) else zip(now, then, strict=True)
    return all(a is b for a, b in pairs)
