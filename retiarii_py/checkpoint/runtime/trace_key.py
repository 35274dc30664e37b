"""Tells when a trace is out of date: a graph freezes every Python value that the traced code read."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from contextlib import suppress
from itertools import chain
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import nn

from ..._util.reach import in_library, reachable_code
from ..._util.torch_compat import (
    CALL_OVERRIDE,
    buffers_of,
    children_of,
    no_torch_function,
    parameters_of,
    tree_flatten,
    tree_leaves,
)
from ...profiler.fx.tracer import has_hooks

PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, np.generic)
_BOOKKEEPING = {*vars(nn.Module()), CALL_OVERRIDE} - {'training'}
_MAX_DEPTH = 4  # how far into objects changes are looked for
_MAX_LENGTH = 256  # of a longer container only the length counts


def input_sizes(args: tuple, kwargs: dict) -> Hashable:
    """The shapes of the tensors among the arguments."""
    return tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))


def trace_key(model: nn.Module, args: tuple, kwargs: dict) -> Hashable:
    """A value that is equal for two calls of `model` if one trace serves both, tensor sizes apart.

    It covers the arguments, and the attributes and variables that the model's code names.
    """
    leaves, layout = tree_flatten((args, kwargs))
    inputs = tuple(
        (leaf.dim(), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else _value_key(leaf, frozenset())
        for leaf in leaves
    )
    modules = list(model.modules())
    classes = tuple(dict.fromkeys(map(type, modules)))
    code = reachable_code(classes, _functions_held(modules))

    outside: list[object] = []  # what the code can read that no module holds
    for function, used in code.globals_by_function.items():
        outside += function.__closure__ or ()
        outside.append({name: function.__globals__.get(name) for name in used})
    outside += code.classes

    with no_torch_function():
        module_keys = tuple(_module_key(module, code.names) for module in modules)
        outside_keys = tuple(_value_key(value, code.names) for value in outside)
    return repr(layout), inputs, module_keys, outside_keys  # older versions of torch cannot hash a layout


def _functions_held(modules: list[nn.Module]) -> tuple[FunctionType, ...]:
    """The plain functions among the modules' attributes, each once."""
    attributes = (item for module in modules for item in vars(module).items())
    functions = (value for name, value in attributes if type(value) is FunctionType and name not in _BOOKKEEPING)
    return tuple(dict.fromkeys(functions))


def _module_key(module: nn.Module, names: frozenset[str]) -> tuple:
    tensors = chain(parameters_of(module).values(), buffers_of(module).values())
    reads_any_name = 'getattr' in names
    return (
        type(module),
        has_hooks(module),
        *children_of(module),
        *(None if tensor is None else (tensor.dtype, tensor.shape, tensor.requires_grad) for tensor in tensors),
        *(
            (name, _value_key(value, names))
            for name, value in vars(module).items()
            if name not in _BOOKKEEPING and (name in names or (reads_any_name and isinstance(value, PLAIN_VALUES)))
        ),
    )


def _value_key(value: object, names: frozenset[str], depth: int = _MAX_DEPTH) -> object:
    """What a trace can have frozen of `value`. Of an object's attributes only those in `names` count."""
    if isinstance(value, (*PLAIN_VALUES, FunctionType, BuiltinFunctionType)):
        return value
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, CellType):
        with suppress(ValueError):  # raised by an empty one
            return _value_key(value.cell_contents, names, depth)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape
    if not depth or isinstance(value, nn.Module):
        return type(value)
    if isinstance(value, (list, tuple, set, dict)):
        items = chain(value, value.values()) if isinstance(value, dict) else value
        return len(value) if len(value) > _MAX_LENGTH else tuple(_value_key(item, names, depth - 1) for item in items)
    if isinstance(value, (ModuleType, type)) and in_library(getattr(value, '__module__', value.__name__)):
        return value
    fields = getattr(value, '__dict__', {})
    return type(value), *(_value_key(fields[name], names, depth - 1) for name in names.intersection(fields))
