"""State that is borrowed and put back: random generators, attributes, and what modules hold."""

from __future__ import annotations

import operator
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import nn

Patch: TypeAlias = tuple[object, str, object]
"""An owner, the name of its attribute, and a value for it."""

_Container: TypeAlias = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

_CONTAINER_TYPES = (dict, list, set, deque)
_COMMON_CONTAINERS = {dict, OrderedDict, list, set}
_COMMON_VALUES = {type(None), bool, int, float, str, tuple}
_CONTAINER_DEPTH = 3
_ABSENT = object()


class RandomState:
    """The global CPU generators of Python, NumPy and torch, at one moment."""

    def __init__(self) -> None:
        import torch

        self._python = random.getstate()
        self._torch = torch.get_rng_state()
        numpy_random = sys.modules.get('numpy.random')  # until it is imported, nothing has drawn from it
        self._numpy = numpy_random.get_state(legacy=False) if numpy_random else None

    def restore(self) -> None:
        """Put the generators back where they were."""
        import torch

        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        if self._numpy is not None:
            sys.modules['numpy.random'].set_state(self._numpy)


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Put the global CPU generators of Python, NumPy and torch back afterwards."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


def python_draws() -> tuple[object, ...]:
    """Something that changes whenever Python's or NumPy's global generator is drawn from."""
    numpy_random = sys.modules.get('numpy.random')
    numpy_state = numpy_random.get_state(legacy=False) if numpy_random else None
    return random.getstate(), pickle.dumps(numpy_state)  # arrays do not compare with `==`, but their bytes do


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set attributes for the length of the block. One that its owner only inherited is inherited again afterwards."""
    with ExitStack() as undo:
        for owner, name, value in patches:
            own = getattr(owner, '__dict__', {})
            was_own = name in own
            original = own[name] if was_own else getattr(owner, name, _ABSENT)  # `getattr` would unwrap a staticmethod
            setattr(owner, name, value)
            # A slot, a property or a module's layer is in no `__dict__`, before or after, and has to be set back.
            if original is _ABSENT or (not was_own and name in own):
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, original)
        yield


class ModuleState:
    """The classes and attributes of some modules, and the contents of the containers among them, at one moment.

    Tensors and other objects are not copied: it notes which ones the modules hold, not what is in them.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._classes = [(module, type(module)) for module in modules]
        self._filled: list[tuple[nn.Module, _Container, _Container]] = []
        self._empty: list[tuple[nn.Module, _Container]] = []  # most are, and these need no copy
        for module, _ in self._classes:
            self._note(module, vars(module), _CONTAINER_DEPTH)

    def _note(self, module: nn.Module, container: _Container, depth: int) -> None:
        self._filled.append((module, container, _copy(container)))
        for item in _items(container):
            cls = type(item)  # every attribute of every module comes by here, and `isinstance` is slow to say no
            if cls not in _COMMON_CONTAINERS and (cls in _COMMON_VALUES or not issubclass(cls, _CONTAINER_TYPES)):
                continue
            if not item:
                self._empty.append((module, item))
            elif depth:
                self._note(module, item, depth - 1)

    def changed(self) -> Iterator[nn.Module]:
        """The modules that now hold something else. One may come more than once."""
        yield from (module for module, now, then in self._filled if not _same(now, then))
        yield from (module for module, now in self._empty if now)

    def restore(self) -> None:
        """Put everything back."""
        for _, now, then in self._filled:
            # Refilling is quicker than comparing, but a subclass may refuse writes.
            if type(now) not in _COMMON_CONTAINERS and _same(now, then):
                continue
            now.clear()
            if isinstance(now, (dict, set)):
                now.update(then)
            else:
                now.extend(then)
        for _, now in self._empty:
            if now:
                now.clear()
        for module, cls in self._classes:
            if type(module) is not cls:  # a lazy layer changes class on its first call
                module.__class__ = cls


def _items(container: _Container) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _copy(container: _Container) -> _Container:
    if isinstance(container, dict):
        return dict(container)
    return set(container) if isinstance(container, set) else list(container)


def _same(now: _Container, then: _Container) -> bool:
    if isinstance(now, set):
        return now == then
    if len(now) != len(then) or not all(map(operator.is_, now, then)):
        return False
    return not isinstance(now, dict) or all(map(operator.is_, _items(now), _items(then)))
