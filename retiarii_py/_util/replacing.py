"""Standing in for functions of libraries that may not have been imported yet."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TypeAlias

from .calls import Function
from .state import Patch, patched

Replacements: TypeAlias = Mapping[str, Mapping[str, Function]]
"""By module, and by dotted name in it: a function to call instead, with the original as its first argument."""


class Replacing(MetaPathFinder):
    """Replaces functions of libraries for the current context, also of those that are imported meanwhile.

    Args:
        replacements: What to call instead.
        in_force: Holds them while they apply. Of two that share this variable, the inner suspends the outer.
    """

    def __init__(self, replacements: Replacements, in_force: ContextVar[Replacements | None]) -> None:
        self._in_force = in_force
        self._replacements = replacements
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._undo:
            self._undo.callback(self._in_force.reset, self._in_force.set(self._replacements))
            for name in self._replacements:
                if name in sys.modules:
                    self._patch(sys.modules[name])
            sys.meta_path.insert(0, self)
            self._undo.callback(sys.meta_path.remove, self)
            yield

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._replacements or self._in_force.get() is not self._replacements:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._patch(module)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _patch(self, module: ModuleType) -> None:
        patches: list[Patch] = []
        for path, replacement in self._replacements[module.__name__].items():
            class_name, _, name = path.rpartition('.')
            owner = vars(module).get(class_name) if class_name else module
            original = vars(owner).get(name) if owner else None  # another thread may still be importing it
            if isinstance(original, classmethod):
                patches.append((owner, name, classmethod(self._gated(original.__func__, replacement))))
            elif original is not None:
                patches.append((owner, name, self._gated(original, replacement)))
        self._undo.enter_context(patched(patches))

    def _gated(self, original: Function, replacement: Function) -> Function:
        replacements = self._replacements

        @functools.wraps(original)
        def call(*args: object, **kwargs: object) -> object:
            if self._in_force.get() is replacements:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return call
