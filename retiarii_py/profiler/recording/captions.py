"""What a graph calls a layer or an operator, and which of its settings it shows."""

from __future__ import annotations

import functools
import inspect
import logging
import re

from torch import nn

from ..._util.calls import Args, Kwargs
from ..._util.torch_compat import children_of, schema_of
from .traits import Overload

_logger = logging.getLogger(__name__)

_ATTENTION = 'attention'
_PLAIN = {int, float, bool, str}
_LONGEST_SETTINGS = 300
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PARTS_OF_A_LAYER = {'parametrizations'}
_KERNEL_AFFIXES = re.compile(r'^_*(native_|cudnn_|safe_|unsafe_)?|(_with_indices)?_*$')
_PLAIN_NAMES = {'scaled_dot_product_attention': _ATTENTION, 'mm': 'matmul', 'bmm': 'matmul', 'addmm': 'linear'}
_UNSHOWN = {'train', 'training', 'cudnn_enable', 'cudnn_enabled', 'pin_memory', 'non_blocking'}


def is_layer(module: nn.Module) -> bool:
    """Whether it is drawn as one box, whatever it runs: one of torch's layers, or a subclass, with none inside."""
    cls: type = type(module)
    return _has_torch_base(cls) and children_of(module).keys() <= _PARTS_OF_A_LAYER


@functools.lru_cache(maxsize=1024)
def _has_torch_base(cls: type) -> bool:
    bases = [base for base in cls.__mro__ if base is not nn.Module and base.__module__.startswith('torch.nn.')]
    return bool(bases) and not issubclass(cls, _CONTAINERS)


def module_caption(module: nn.Module) -> tuple[str, str]:
    """Its class, with its window if it has one, and its settings: 'Conv2d 3×3' and '8, 16, kernel_size=(3, 3)'."""
    cls: type = type(module)
    name = cls.__name__
    size = vars(module).get('kernel_size')
    if isinstance(size, (int, tuple, list)):
        name = f'{name} {size if isinstance(size, int) else "×".join(map(str, size))}'
    try:
        settings = module.extra_repr()
    except Exception:  # the user's own, which nothing else in a search calls
        _logger.debug('A %s cannot describe itself.', name, exc_info=True)
        settings = ''
    if not settings and (_has_torch_base(cls) or not children_of(module)):
        settings = _arguments_held(module, parameter_names(cls, '__init__'))
    return name, settings[:_LONGEST_SETTINGS]


def _arguments_held(module: nn.Module, names: tuple[str, ...]) -> str:
    """For a layer that does not describe itself, such as attention: the constructor's arguments that it has kept."""
    held = [(name, vars(module).get(name)) for name in names]
    return ', '.join(f'{name}={value!r}' for name, value in held if type(value) in _PLAIN)


@functools.lru_cache(maxsize=1024)
def parameter_names(cls: type, method: str) -> tuple[str, ...]:
    """The named parameters of a method, after `self`."""
    function = inspect.getattr_static(cls, method)
    if not inspect.isfunction(function):  # as in TorchScript
        return ()
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))


class OperatorCaption:
    """Describes the calls of one operator.

    Attributes:
        name: As its function is called in Python, more or less: 'dropout' for `aten.native_dropout`.
    """

    def __init__(self, op: Overload) -> None:
        name = _KERNEL_AFFIXES.sub('', str(op.overloadpacket).rpartition('.')[2])
        self.name = _PLAIN_NAMES.get(name, name)
        self._defaults = {argument.name: argument.default_value for argument in schema_of(op).arguments}

    def settings(self, args: Args, kwargs: Kwargs) -> str:
        """The numbers and flags that a call gives, other than their defaults."""
        settings = []
        if self.name == _ATTENTION and args[0].dim() > 3:
            settings.append(f'num_heads={args[0].shape[-3]}')
        for name, value in (*zip(self._defaults, args, strict=False), *kwargs.items()):
            is_sizes = type(value) is list and all(type(item) in _PLAIN for item in value)
            if (is_sizes or type(value) in _PLAIN) and value != self._defaults.get(name) and name not in _UNSHOWN:
                settings.append(f'{name}={_shown(value)}')
        return ', '.join(settings)[:_LONGEST_SETTINGS]


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f'{value:.4g}'
    return str(tuple(value) if isinstance(value, list) else value)


operator_caption = functools.cache(OperatorCaption)
