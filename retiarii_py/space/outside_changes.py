"""Changes made across the edge of a space's constructor, which its candidates would miss or would pass on."""

from __future__ import annotations

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from .._util.bytecode import closure_of, names_in
from ..errors import SpaceError
from .structure import Args, Kwargs, instances_in, is_module

if TYPE_CHECKING:
    import torch


class _WeightStamp(NamedTuple):
    """Differs once a parameter has been replaced or written to."""

    address: int
    version: int


_as_constructed: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, _WeightStamp]] = weakref.WeakKeyDictionary()


def note_weights(space: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
    """Remember the parameters that a space has just made. Candidates do get those of a module among its arguments."""
    import torch

    given = {id(weight) for part in instances_in((args, kwargs), torch.nn.Module) for weight in part.parameters()}
    _as_constructed[space] = {name: stamp for name, stamp in _stamps_of(space).items() if stamp.address not in given}


def warn_of_lost_weights(space: torch.nn.Module) -> None:
    """Warn if parameters of `space` were loaded or written since `note_weights`, as each candidate is built anew."""
    now = _stamps_of(space)
    changed = [name for name, stamp in _as_constructed.get(space, {}).items() if now.get(name, stamp) != stamp]
    if changed:
        warnings.warn(
            f'{changed[0]!r} of this {type(space).__name__} was loaded or changed after its constructor, so the '
            'candidates will not have it: each is constructed anew. Load or initialize it inside the constructor, '
            'or search a @model_wrapper function that calls from_pretrained or load_state_dict.',
            stacklevel=3,
        )


def _stamps_of(space: torch.nn.Module) -> dict[str, _WeightStamp]:
    import torch

    from .._util.torch_compat import version_of

    return {
        name: _WeightStamp(id(weight), version_of(weight))
        for name, weight in space.named_parameters()
        if not (torch.nn.parameter.is_lazy(weight) or weight.is_inference() or weight.is_meta)
    }


@contextmanager
def refusing_edits_of_shared(function: Callable[..., object], args: Args, kwargs: Kwargs) -> Iterator[None]:
    """Around the call of a function space: raise if it changes the layers of a module that it did not make."""
    given = {f'argument {position}': value for position, value in enumerate(args, start=1)}
    values: dict[str, Any] = {**_variables_named_by(inspect.unwrap(function)), **given, **kwargs}
    layers = {name: list(value.named_modules()) for name, value in values.items() if is_module(value)}
    yield
    for name, before in layers.items():
        if list(values[name].named_modules()) != before:
            raise SpaceError(
                f'{function.__name__} changes the layers of the {type(values[name]).__name__} that it gets from '
                f'outside ({name}), so each candidate would keep the changes of the one before. Load the model inside '
                'the function, or change a copy.deepcopy of it.'
            )


def _variables_named_by(function: Callable[..., object]) -> dict[str, object]:
    if not inspect.isfunction(function):  # a decorator was put around a class or a partial
        return {}
    named = {name: function.__globals__.get(name) for name in sorted(names_in(function.__code__))}
    return named | closure_of(function)
