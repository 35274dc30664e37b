"""Automatic labels."""

from __future__ import annotations

import itertools
import re

from typing_extensions import Self

from .._util.frames import user_line
from ..errors import NoContextError, SpaceError
from .context import ContextStack, peek

NAMESPACE = 'model'
_SCOPED = re.compile(rf'{NAMESPACE}_\d')
_unscoped_numbers = itertools.count(1)


class UnscopedLabel(str):
    """The label of an unlabelled choice made outside any `@model_wrapper`. Its number is unique but not stable."""


class ModelNamespace:
    """A scope that numbers unlabelled choices in creation order. A nested scope takes one of its parent's numbers.

    Args:
        key: The name of its stack of contexts, and the prefix of its labels.

    Example:
        >>> with ModelNamespace():
        ...     ModelNamespace.next_label(), ModelNamespace.next_label()
        ('model_1', 'model_2')
    """

    def __init__(self, key: str = NAMESPACE) -> None:
        self.key = key
        self.name = key
        self.used = 0

    def __enter__(self) -> Self:
        parent = peek(self.key)
        self.name = parent._take() if parent else self.key
        self.used = 0
        ContextStack.push(self.key, self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        ContextStack.pop(self.key)

    def _take(self) -> str:
        self.used += 1
        return f'{self.name}_{self.used}'

    @staticmethod
    def current_context(key: str = NAMESPACE) -> ModelNamespace:
        """The innermost scope."""
        scope = peek(key)
        if scope is None:
            raise NoContextError(f'{user_line()} runs outside a search space: add @model_wrapper to the class.')
        return scope

    @staticmethod
    def next_label(key: str = NAMESPACE) -> str:
        """Use up the next number of the innermost scope."""
        scope = peek(key)
        return scope._take() if scope else UnscopedLabel(f'default_{next(_unscoped_numbers)}')


def label_or_next(label: str | None) -> str:
    """`label`, or an automatic one."""
    if label is None:
        return ModelNamespace.next_label()
    if not isinstance(label, str) or not label:
        raise SpaceError(f'A label must be a non-empty string, not {label!r}, at {user_line()}.')
    return label


def is_automatic(label: object) -> bool:
    """Whether `label` looks like one that a scope gave out."""
    return isinstance(label, str) and _SCOPED.match(label) is not None
