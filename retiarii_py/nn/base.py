"""What the choice modules share."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

import torch

from .._util.old_scripts import serves_nni
from .._util.torch_compat import children_of
from ..space import construction
from ..space.guards import Branching
from ..space.inheritance import PATH_IN_SPACE
from ..space.structure import Kwargs


class _FixedOrWhole(type):
    """A metaclass: a call gives the choice with all its candidates or, under `fixed_arch`, the chosen one."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        kwargs = cls._without_old_keywords(kwargs)  # type: ignore[attr-defined]
        if construction.is_fixed():
            return cls._fixed(*args, **kwargs)  # type: ignore[attr-defined]
        return super().__call__(*args, **kwargs)


class ChoiceModule(Branching, torch.nn.Module, metaclass=_FixedOrWhole):
    """A module that holds all its candidates. While a sample is fixed, calling the class returns `_fixed(...)`."""

    _dropped_keywords: ClassVar[tuple[str, ...]] = ()
    """Keywords of NNI 1 that Retiarii still took and ignored."""

    def __getattr__(self, name: str) -> Any:
        if name == 'key' and self._takes_old_name(name):
            return self.label
        return super().__getattr__(name)

    def _takes_old_name(self, name: str) -> bool:
        """Whether `name` has NNI 1's meaning. A property would hide a candidate or a weight that is called so."""
        return serves_nni() and name not in children_of(self)

    @classmethod
    def _without_old_keywords(cls, kwargs: Kwargs) -> Kwargs:
        """`kwargs` with NNI 1's `key` as `label`, and without the keywords that are ignored."""
        for name in kwargs.keys() & cls._dropped_keywords:
            warnings.warn(f'{cls.__name__} ignores {name}=.', stacklevel=3)
        return {
            'label' if name == 'key' else name: value
            for name, value in kwargs.items()
            if name not in cls._dropped_keywords
        }


def note_origin(module: torch.nn.Module, path: str) -> None:
    """Record that the children of a fixed `module` sit under `path` in the choice that it replaces."""
    inner = vars(module).get(PATH_IN_SPACE)
    vars(module)[PATH_IN_SPACE] = f'{path}.{inner}' if inner else path
