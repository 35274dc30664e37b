"""Named stacks of values, private to each thread and asyncio task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from typing_extensions import Self

from ..errors import NoContextError

# The mapping is replaced, never edited: a task inherits its parent's and must not write through to it.
_stacks: ContextVar[Mapping[str, tuple[object, ...]]] = ContextVar('retiarii_py.stacks', default=MappingProxyType({}))


class ContextStack:
    """Makes `value` the top of the stack named `key` for the length of a `with` block.

    Args:
        key: The name of the stack.
        value: What `top(key)` returns meanwhile.

    Example:
        >>> with ContextStack('fixed', {'width': 16}):
        ...     ContextStack.top('fixed')
        {'width': 16}
    """

    def __init__(self, key: str, value: object) -> None:
        self.key = key
        self.value = value

    def __enter__(self) -> Self:
        self.push(self.key, self.value)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.pop(self.key)

    @staticmethod
    def push(key: str, value: object) -> None:
        """Open a context that `pop` closes."""
        stacks = _stacks.get()
        _stacks.set({**stacks, key: (*stacks.get(key, ()), value)})

    @staticmethod
    def pop(key: str) -> Any:
        """Close the innermost context under `key` and return its value."""
        value = ContextStack.top(key)
        stacks = _stacks.get()
        _stacks.set({**stacks, key: stacks[key][:-1]})
        return value

    @staticmethod
    def top(key: str) -> Any:
        """The innermost value under `key`. Raises `NoContextError` outside one."""
        stack = _stacks.get().get(key)
        if not stack:
            raise NoContextError(f'No {key!r} context is open.')
        return stack[-1]


def get_current_context(key: str) -> Any:
    """The same as `ContextStack.top(key)`."""
    return ContextStack.top(key)


def peek(key: str) -> Any:
    """The innermost value under `key`, or `None`."""
    stack = _stacks.get().get(key)
    return stack[-1] if stack else None


@contextmanager
def hidden(*keys: str) -> Iterator[None]:
    """Make the stacks under `keys` look empty."""
    token = _stacks.set({key: stack for key, stack in _stacks.get().items() if key not in keys})
    try:
        yield
    finally:
        _stacks.reset(token)
