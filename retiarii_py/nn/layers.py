"""The layers of `torch.nn`, made to take `ValueChoice` arguments. Calling one gives an instance of the torch class."""

from __future__ import annotations

import functools
import inspect
from typing import NoReturn

import torch

from .._util.frames import user_line
from ..errors import SampleError, SpaceError
from ..space import construction
from ..space.expressions import ValueChoiceX, first_value, has_choices, resolve
from ..space.structure import Args, Kwargs
from ..space.tracing import CLASHES, by_name, call_with_values, proxy, remember_call
from ..space.wrapper import Unbuilt

# Containers take modules, not sizes, and are subclassed and compared by identity everywhere.
_CONTAINERS = ('Module', 'Sequential', 'ModuleList', 'ModuleDict', 'ParameterList', 'ParameterDict')


class _UnbuiltLayer(Unbuilt, torch.nn.Module):
    """Stands for a layer whose constructor raised, and raises the same error if it is used."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(('_', 'trace_')):
            raise AttributeError(name)
        raise self.error

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.error


def _note_choices(layer: torch.nn.Module, real: type[torch.nn.Module], args: Args, kwargs: Kwargs) -> bool:
    """Keep the undecided arguments in `_layer_arguments`, as `(args, kwargs)`, by name where possible."""
    if construction.is_fixed() or not has_choices((args, kwargs)):
        return False
    vars(layer)['_layer_arguments'] = by_name(real.__init__, args, kwargs, skip=1)
    return True


def _name_float_sizes(error: TypeError, real: type[torch.nn.Module], args: Args, kwargs: Kwargs) -> None:
    """Raise a clearer error if a choice gave a float for a size. Torch's own names neither the layer nor the size."""
    parameters = inspect.signature(real.__init__).parameters
    for name, argument in by_name(real.__init__, args, kwargs, skip=1)[1].items():
        if not isinstance(argument, ValueChoiceX) or name not in parameters:
            continue
        annotation = str(parameters[name].annotation)
        value = resolve(argument, construction.fixed_index) if construction.is_fixed() else first_value(argument)
        if isinstance(value, float) and 'int' in annotation and 'float' not in annotation:
            raise SpaceError(
                f'The {name} of a {real.__name__} must be a whole number, but its choice gave {value!r}, at '
                f'{user_line()}. Use // or nn.ValueChoice.to_int(...), or integers as the ends of a ValueRange.'
            ) from error


def _accepting_choices(real: type[torch.nn.Module]) -> type[torch.nn.Module]:
    """The class that `retiarii_py.nn` offers in place of the torch layer `real`."""

    def make(*args: object, **kwargs: object) -> torch.nn.Module:
        args, kwargs = construction.with_ranges_decided((args, kwargs))
        try:
            layer = call_with_values(real, args, kwargs)
        except TypeError as error:
            _name_float_sizes(error, real, args, kwargs)
            raise
        except CLASHES as error:
            # Chosen values can clash in a candidate that was not chosen, which Python builds all the same.
            if isinstance(error, SampleError) or not (construction.is_fixed() and construction.current()):
                raise
            return _UnbuiltLayer(error)
        if _note_choices(layer, real, args, kwargs):
            remember_call(layer, layer_class, real.__init__, args, kwargs)
        return layer

    @functools.wraps(real.__init__)
    def __init__(self: torch.nn.Module, *args: object, **kwargs: object) -> None:
        args, kwargs = construction.with_ranges_decided((args, kwargs))
        call_with_values(functools.partial(real.__init__, self), args, kwargs)
        _note_choices(self, real, args, kwargs)

    layer_class = proxy(real, 'retiarii_py.nn', make, __init__)
    return layer_class


def torch_names() -> dict[str, object]:
    """Every public name of `torch.nn`, with its layers replaced."""
    names = {name: value for name, value in vars(torch.nn).items() if not name.startswith('_')}
    for name, value in names.items():
        is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module) and name not in _CONTAINERS
        if is_layer and not hasattr(value, '__deprecated__'):  # subclassing one of those warns
            names[name] = _accepting_choices(value)
    return names
