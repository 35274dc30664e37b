"""What tracing replaces for a while."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._util.calls import Args, Function, Kwargs
from ..._util.state import patched
from ..._util.torch_compat import device_constructors, import_compiler, is_forward_grad_enabled
from ..recording.isolation import BORROWING_LOCK
from .proxy import MetaProxy, Unknown

if TYPE_CHECKING:
    from .tracer import MetaTracer

_OTHER_FACTORIES = (
    *('arange', 'linspace', 'logspace', 'eye', 'full', 'randint', 'randperm', 'tensor', 'as_tensor'),
    *('empty_like', 'zeros_like', 'ones_like', 'full_like', 'rand_like', 'randn_like', 'randint_like'),
)


class _Capture(TorchFunctionMode):
    """Sees calls that involve no proxy, so that `torch.rand(3)` and `self.weight.t()` become nodes, not constants."""

    def __init__(self, tracer: MetaTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self._tracer.recording:
            self._tracer.drop_probes(sys._getframe(1))
            return self._tracer.record_call(func, tuple(args), kwargs or {})
        return func(*args, **(kwargs or {}))


def _example(value: object) -> object:
    if type(value) is not MetaProxy:
        return value
    return value.concrete() if value.meta is Unknown else value.meta


def _len(value: Any) -> object:
    if type(value) is MetaProxy and (isinstance(value.meta, torch.Tensor) or value.meta is Unknown):
        return value.size(0)
    return len(value)


def _isinstance(value: object, classes: Any) -> bool:
    return isinstance(value, classes) or isinstance(_example(value), classes)


def _symbolic(function: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        for arg in args:
            if type(arg) is MetaProxy and not isinstance(arg.meta, torch.Size):
                return arg.tracer.record('call_function', function, args, kwargs)
        return function(*args, **kwargs)

    return call


def _gathering(function: Function, first: int) -> Function:
    """Torch takes sizes one by one only if the first is a real integer, so this passes them as a tuple."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if len(args) > first + 1 and type(args[first]) is MetaProxy:
            args = (*args[:first], args[first:])
        return function(*args, **kwargs)

    return call


def _placing(function: Function, otherwise: Function) -> Function:
    """Older versions of torch refuse a proxy for `device` before a mode can see the call, so this records it."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        device = kwargs.get('device')
        if type(device) is MetaProxy:
            return device.tracer.record_call(function, args, kwargs)
        return otherwise(*args, **kwargs)

    return call


def _settle_torch() -> None:
    """Has torch build its tables of functions now, so that no replacement ends up in one."""
    import_compiler()
    device_constructors()
    torch.overrides.is_tensor_method_or_property(torch.zeros)


class Patches(contextlib.ExitStack):
    """Routes this thread's module calls, autograd functions and torch functions to a tracer."""

    def __init__(self, tracer: MetaTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._seen: set[type] = set()
        self._replaced: dict[int, Function] = {}

    def __enter__(self) -> Patches:
        _settle_torch()
        self.enter_context(BORROWING_LOCK)
        self._thread = threading.get_ident()
        self._patch_modules()
        self._patch_autograd_functions()
        self._patch_functions()
        self.enter_context(_Capture(self._tracer))
        return self

    def _recording(self) -> bool:
        return threading.get_ident() == self._thread and self._tracer.recording

    def _patch_modules(self) -> None:
        module_call = nn.Module.__call__
        module_setattr = nn.Module.__setattr__

        def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            if threading.get_ident() != self._thread:
                return module_call(module, *args, **kwargs)
            return self._tracer.module_called(module, module_call, args, kwargs)

        def assign(module: nn.Module, name: str, value: Any) -> None:
            if self._recording():
                self._tracer.assigning(module, name, value)
            module_setattr(module, name, value)

        self._set(nn.Module, '__call__', call)
        self._set(nn.Module, '__setattr__', assign)

    def _patch_autograd_functions(self) -> None:
        """`Function.apply` is native and often bound to a name at import, so the methods that it calls are replaced."""
        # All are made before any is set, or a subclass would wrap the replacement that it inherits.
        replacements = {each: _recorded(each, self._tracer, self._recording) for each in _autograd_functions()}
        for function, methods in replacements.items():
            for name, method in methods.items():
                self._set(function, name, staticmethod(method))

    def _patch_functions(self) -> None:
        """Those that would take a proxy for a plain number, or not know it for a tensor."""
        self._set(torch, 'is_tensor', lambda value: _isinstance(value, torch.Tensor))
        for name in ('sqrt', 'ceil', 'floor', 'log', 'log2', 'pow'):
            self._set(math, name, _symbolic(getattr(math, name)))
        for name in ('empty', 'zeros', 'ones', 'rand', 'randn'):
            function = getattr(torch, name)
            self._set(torch, name, _placing(function, _gathering(function, 0)))
        for name in _OTHER_FACTORIES:
            function = getattr(torch, name)
            self._set(torch, name, _placing(function, function))
        for name in ('expand', 'repeat', 'tile', 'view', 'reshape', 'new_empty', 'new_zeros', 'new_ones'):
            self._set(torch.Tensor, name, _gathering(getattr(torch.Tensor, name), 1))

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

    def original(self, function: Function) -> Function:
        """What `function` replaces, or itself. Torch reports a call under whatever now has the function's name."""
        return self._replaced.get(id(function), function)

    def _set(self, owner: object, name: str, value: object) -> None:
        self._replaced[id(value)] = getattr(owner, name)
        self.enter_context(patched([(owner, name, value)]))


def _autograd_functions() -> set[type[torch.autograd.Function]]:
    found = set()
    pending = torch.autograd.Function.__subclasses__()
    while pending:
        function = pending.pop()
        found.add(function)
        pending += function.__subclasses__()
    return found


def _recorded(
    function: type[torch.autograd.Function], tracer: MetaTracer, recording: Callable[[], bool]
) -> dict[str, Function]:
    """Methods for `function` that make each `apply` one node, which keeps its own `backward`."""
    forward = function.forward
    setup_context = function.setup_context
    takes_context = setup_context is torch.autograd.Function.setup_context

    @functools.wraps(forward)
    def record(*args: object, **kwargs: object) -> object:
        if not recording() or is_forward_grad_enabled():  # `apply` turns that off
            return forward(*args, **kwargs)
        return tracer.function_applied(_applying(function), args[1:] if takes_context else args, kwargs)

    def set_up(*args: Any, **kwargs: Any) -> None:
        if not recording():
            setup_context(*args, **kwargs)

    return {'forward': record} if takes_context else {'forward': record, 'setup_context': set_up}


def _applying(function: type[torch.autograd.Function]) -> Function:
    def apply(*args: object, **kwargs: object) -> object:
        return function.apply(*args, **kwargs)

    apply.__name__ = apply.__qualname__ = function.__name__
    return apply
