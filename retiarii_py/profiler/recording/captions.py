"""What a graph calls a layer or an operator, and which of its settings it shows."""

from __future__ import annotations

import functools
import inspect
import logging
import re
from typing import NamedTuple

from torch import Tensor, nn

from ..._util.calls import Args, Kwargs
from ..._util.torch_compat import children_of, schema_of
from .traits import Overload

_logger = logging.getLogger(__name__)

ATTENTION = 'attention'

_LONGEST_SETTINGS = 300
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_KERNEL_AFFIXES = re.compile(r'^_*(native_|cudnn_|safe_|unsafe_)?|(_with_indices)?_*$')
_PLAIN_NAMES = {'scaled_dot_product_attention': ATTENTION, 'mm': 'matmul', 'bmm': 'matmul', 'addmm': 'linear'}
_UNSHOWN_ARGUMENTS = {'train', 'training', 'cudnn_enable', 'cudnn_enabled', 'pin_memory', 'non_blocking'}


class Caption(NamedTuple):
    """Such as 'Conv2d 3×3' and '8, 16, kernel_size=(3, 3)'."""

    name: str
    settings: str


def is_layer(module: nn.Module) -> bool:
    """Whether it is drawn as one box, whatever it runs: one of torch's layers, or a subclass, with none inside."""
    return _has_torch_base(type(module)) and children_of(module).keys() <= {'parametrizations'}


@functools.lru_cache(maxsize=1024)
def _has_torch_base(cls: type) -> bool:
    bases = [base for base in cls.__mro__ if base is not nn.Module and base.__module__.startswith('torch.nn.')]
    return bool(bases) and not issubclass(cls, _CONTAINERS)


def module_caption(module: nn.Module) -> Caption:
    """Its class, with its window if it has one, and its settings."""
    name = type(module).__name__
    size = vars(module).get('kernel_size')
    if isinstance(size, int | tuple | list):
        name = f'{name} {size if isinstance(size, int) else "×".join(map(str, size))}'
    try:
        settings = module.extra_repr()
    except Exception:  # the user's own, which nothing else in a search calls
        _logger.debug('A %s cannot describe itself.', name, exc_info=True)
        settings = ''
    if not settings and (_has_torch_base(type(module)) or not children_of(module)):
        settings = _arguments_held(module)
    return Caption(name, settings[:_LONGEST_SETTINGS])


def _arguments_held(module: nn.Module) -> str:
    """For a layer that does not describe itself, such as attention: the constructor's arguments that it has kept."""
    held = [(name, vars(module).get(name)) for name in parameter_names(type(module), '__init__')]
    return ', '.join(f'{name}={value!r}' for name, value in held if isinstance(value, int | float | str))


@functools.lru_cache(maxsize=1024)
def parameter_names(cls: type, method: str) -> tuple[str, ...]:
    """The named parameters of a method, after `self`."""
    function = inspect.getattr_static(cls, method)
    if not inspect.isfunction(function):  # as in TorchScript
        return ()
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))


@functools.cache
def operator_name(op: Overload) -> str:
    """As its function is called in Python, more or less: 'dropout' for `aten.native_dropout`."""
    name = _KERNEL_AFFIXES.sub('', str(op.overloadpacket).rpartition('.')[2])
    return _PLAIN_NAMES.get(name, name)


def operator_settings(op: Overload, args: Args, kwargs: Kwargs) -> str:
    """The numbers and flags that a call gives, other than their defaults."""
    defaults = _defaults(op)
    settings = [
        f'{name}={tuple(value) if isinstance(value, list) else value}'
        for name, value in (*zip(defaults, args, strict=False), *kwargs.items())
        if _is_plain(value) and name not in _UNSHOWN_ARGUMENTS and value != defaults.get(name)
    ]
    query = args[0] if operator_name(op) == ATTENTION else None
    if isinstance(query, Tensor) and query.dim() > 3:
        settings.insert(0, f'num_heads={query.shape[-3]}')
    return ', '.join(settings)[:_LONGEST_SETTINGS]


@functools.cache
def _defaults(op: Overload) -> dict[str, object]:
    return {argument.name: argument.default_value for argument in schema_of(op).arguments}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(type(item) in (int, float) for item in value)
    return type(value) in (int, float, bool, str)
