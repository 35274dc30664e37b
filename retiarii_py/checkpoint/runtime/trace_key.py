"""Tells when a trace is out of date: a graph freezes every Python value that the traced code read."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import chain
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves

from ...profiler.fx.tracer import has_hooks

SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, np.generic)
_LIBRARIES = {'torch', 'numpy', *sys.stdlib_module_names} - {'__main__'}
_BOOKKEEPING = {*vars(nn.Module()), '_compiled_call_impl'} - {'training'}
_DEPTH, _LONGEST = 4, 256  # how far into objects, and along containers, changes are looked for


def sizes(args: tuple, kwargs: dict) -> Hashable:
    """The shapes of the tensors among the arguments."""
    return tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))


def situation(model: nn.Module, args: tuple, kwargs: dict) -> Hashable:
    """All but sizes that the model's code can depend on: the arguments, and the attributes and variables it names."""
    leaves, layout = tree_flatten((args, kwargs))
    inputs = tuple(
        (leaf.dim(), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else _value(leaf, frozenset())
        for leaf in leaves
    )
    modules = list(model.modules())
    attributes = (item for module in modules for item in vars(module).items())
    held = (value for name, value in attributes if type(value) is FunctionType and name not in _BOOKKEEPING)
    classes = tuple(dict.fromkeys(map(type, modules)))
    names, variables = _reach(classes, tuple(dict.fromkeys(held)))
    outside: list[Any] = [cell for function in variables for cell in function.__closure__ or ()]
    outside += [{name: function.__globals__.get(name) for name in used} for function, used in variables.items()]
    outside += [base for cls in classes for base in cls.__mro__ if not _in_library(base.__module__)]
    with torch._C.DisableTorchFunction():
        return layout, inputs, tuple(_module(module, names) for module in modules), *(_value(v, names) for v in outside)


def _module(module: nn.Module, names: frozenset[str]) -> tuple:
    tensors = chain(module._parameters.values(), module._buffers.values())
    any_name = 'getattr' in names
    return (
        type(module),
        has_hooks(module),
        *module._modules,
        *(None if tensor is None else (tensor.dtype, tensor.shape, tensor.requires_grad) for tensor in tensors),
        *(
            (name, _value(value, names))
            for name, value in vars(module).items()
            if name not in _BOOKKEEPING and (name in names or (any_name and isinstance(value, SETTINGS)))
        ),
    )


def _value(value: Any, names: frozenset[str], depth: int = _DEPTH) -> Any:
    if isinstance(value, (*SETTINGS, FunctionType, BuiltinFunctionType)):
        return value
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, CellType):
        with suppress(ValueError):  # raised by an empty one
            return _value(value.cell_contents, names, depth)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape
    if not depth or isinstance(value, nn.Module):
        return type(value)
    if isinstance(value, (list, tuple, set, dict)):
        items = chain(value, value.values()) if isinstance(value, dict) else value
        return len(value) if len(value) > _LONGEST else tuple(_value(item, names, depth - 1) for item in items)
    if isinstance(value, (ModuleType, type)) and _in_library(getattr(value, '__module__', value.__name__)):
        return value
    fields = getattr(value, '__dict__', {})
    return type(value), *(_value(fields[name], names, depth - 1) for name in names.intersection(fields))


def _in_library(module: str | None) -> bool:
    return (module or '').partition('.')[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.lru_cache(maxsize=16)
def _reach(
    classes: tuple[type[nn.Module], ...], held: tuple[FunctionType, ...]
) -> tuple[frozenset[str], dict[FunctionType, list[str]]]:
    """The names in the model's own code that `forward` can reach, and each such function with the globals it names."""
    names: set[str] = set()
    variables: dict[FunctionType, list[str]] = {}
    bases = {base for cls in classes for base in cls.__mro__}
    pending: list[Any] = [*held, *(vars(base).get('forward') for base in bases)]
    while pending:
        function = pending.pop()
        function = function.fget if isinstance(function, property) else function
        if isinstance(function, (FunctionType, staticmethod, classmethod)):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
        if type(function) is FunctionType and function not in variables and not _in_library(function.__module__):
            used = set(_names(function.__code__))
            variables[function] = [name for name in used if name in function.__globals__]
            pending += [function.__globals__[name] for name in variables[function]]
            pending += [vars(base).get(name) for name in used - names for base in bases]
            names |= used
    return frozenset({'training', *names}), variables
