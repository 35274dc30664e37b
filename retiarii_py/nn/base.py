"""What the choice modules share."""

from __future__ import annotations

from typing import Any

import torch

from ..space import construction
from ..space.guards import Branching


class _FixedOrWhole(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if construction.is_fixed():
            return cls._fixed(*args, **kwargs)  # type: ignore[attr-defined]
        return super().__call__(*args, **kwargs)


class ChoiceModule(Branching, torch.nn.Module, metaclass=_FixedOrWhole):
    """A module that holds all its candidates. While a sample is fixed, calling the class returns `_fixed(...)`."""


def note_origin(module: torch.nn.Module, path: str) -> None:
    """Record that the children of a fixed `module` sit under `path` in the choice that it replaces."""
    inner = vars(module).get('_path_in_space')
    vars(module)['_path_in_space'] = f'{path}.{inner}' if inner else path
