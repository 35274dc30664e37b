"""Moving weights between a whole space and one of its fixed models."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

PATH_IN_SPACE = '_path_in_space'
"""The attribute of a chosen module that says where its children sit in the choice that it replaces."""


@contextmanager
def original_state_dict_hooks(model: torch.nn.Module) -> Iterator[None]:
    """A context in which a fixed `model` saves and loads its weights under the names that they have in the space.

    So `model.load_state_dict(space.state_dict())` takes the chosen candidates' weights and passes over the others.

    Args:
        model: A space's class, built under `fixed_arch`.
    """
    prefixes = dict(_prefixes(model, '', ''))
    choices = tuple(own for own, in_space in prefixes.items() if own != in_space)  # the outermost sit alike in both

    def name_in_space(key: str) -> str:
        owner = key[: key.rfind('.') + 1]
        while owner not in prefixes:  # a hook of the user's can write keys that belong to no module
            owner = owner[: owner.rfind('.', 0, -1) + 1]
        return prefixes[owner] + key[len(owner) :]

    names = {key: name_in_space(key) for key in model.state_dict(keep_vars=True)}

    def before_loading(module: object, weights: dict[str, object], prefix: str, *details: object) -> None:
        chosen = {prefix + own: weights[prefix + name] for own, name in names.items() if prefix + name in weights}
        for key in [key for key in weights if key.startswith(prefix) and key.startswith(choices, len(prefix))]:
            del weights[key]
        weights.update(chosen)

    def after_saving(module: object, weights: dict[str, object], prefix: str, *details: object) -> None:
        renamed = {prefix + name: weights.pop(prefix + own) for own, name in names.items() if prefix + own in weights}
        weights.update(renamed)

    with model.register_load_state_dict_pre_hook(before_loading), model.register_state_dict_post_hook(after_saving):
        yield


def _prefixes(module: torch.nn.Module, own: str, in_space: str) -> Iterator[tuple[str, str]]:
    """For each module: the prefix of its keys in the fixed model, and in the space."""
    from .._util.torch_compat import children_of

    if path := vars(module).get(PATH_IN_SPACE):
        in_space += f'{path}.'
    yield own, in_space
    for name, child in children_of(module).items():
        if child is not None:
            yield from _prefixes(child, f'{own}{name}.', f'{in_space}{name}.')
