"""Leaving out of a saved state the pretrained tensors that a trial has not changed, and putting them back."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from .._util.pretrained import digests_of
from .._util.torch_compat import WRAPPED_CHILDREN
from ..errors import StoreError

UNCHANGED = '__unchanged__'
"""The entry of a saved state that has, for each key that was left out, its name in the candidate and its digest."""

_NOTE = 'Only the tensors that a trial changed. Load them with retiarii_py.load_weights(model, trial.directory).'


def bare_name(name: str) -> str:
    """The key of a `state_dict` without what compiling and checkpointing wrappers put into it."""
    return '.'.join(part for part in name.split('.') if part not in WRAPPED_CHILDREN)


def without_unchanged(state: Mapping[str, Any], pretrained: Mapping[str, str]) -> Mapping[str, Any]:
    """`state` without the tensors that still have their digest in `pretrained`, if those are at least half of it."""
    if not pretrained:
        return state
    names = {key: name for key in state if (name := _name_among(str(key), pretrained))}
    digests = digests_of({key: state[key] for key in names})
    unchanged = {key: [names[key], digest] for key, digest in digests.items() if digest == pretrained[names[key]]}
    sizes = {key: value.numel() * value.element_size() for key, value in state.items() if torch.is_tensor(value)}
    if not unchanged or 2 * sum(sizes[key] for key in unchanged) < sum(sizes.values()):
        return state
    rest: Any = copy.copy(state)  # with the versions of its layers
    for key in unchanged:
        del rest[key]
    rest[UNCHANGED] = unchanged
    return rest


def packed(state: Mapping[str, Any]) -> object:
    """`state` for a file that users see. A part is no dict, so that `load_state_dict` refuses it, strict or not."""
    return (_NOTE, state) if UNCHANGED in state else state


def unpacked(saved: Any) -> Mapping[str, Any]:
    """The state that `packed` was given."""
    return saved[1] if isinstance(saved, tuple) else saved


def _name_among(key: str, names: Mapping[str, str]) -> str | None:
    """The longest of `names` that `key` ends with. A wrapper of the candidate puts a prefix before it."""
    parts = bare_name(key).split('.')
    endings = ('.'.join(parts[start:]) for start in range(len(parts)))
    return next((ending for ending in endings if ending in names), None)


def with_unchanged(saved: Mapping[str, Any], model: torch.nn.Module, verify: bool = True) -> Mapping[str, Any]:
    """The whole state again, with what was left out of `saved` taken from a newly built `model`.

    Raises:
        StoreError: With `verify`, if `model` does not have the very tensors that were left out.
    """
    if UNCHANGED not in saved:
        return saved
    state: Any = copy.copy(saved)
    unchanged = state.pop(UNCHANGED)
    built = {bare_name(key): value for key, value in model.state_dict().items()}
    found = {key: built.get(bare_name(key), built.get(name)) for key, (name, _) in unchanged.items()}
    if verify:
        digests = digests_of(found)
        differing = [name for key, (name, digest) in unchanged.items() if digests.get(key) != digest]
        if differing:
            raise StoreError(
                f'The trial saved only the tensors that it changed, but the pretrained weights that the space now '
                f'loads are not those that it was trained with: {differing[0]!r} and {len(differing) - 1} more differ. '
                'Load the same file or revision as the search did.'
            )
    state.update({key: value for key, value in found.items() if value is not None})
    return state
