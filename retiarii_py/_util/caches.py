"""Taking the stand-ins of a weightless construction out of the user's caches again.

A cache is filled by code that is on the stack while the tensor is made, and it is filled afterwards. So when a function
first shows up there, it is not too late to note what the globals, classes and closures that it names hold.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .frames import first_argument, is_installed, is_users, is_users_module

_DEPTH = 5  # references followed from a function's names
_FEW = 16  # a container with more items than this is data, or a cache itself, and holds no further caches
_MANY = 10_000  # and one with more than this is data
_ABSENT = object()
_CachedFunction: Any = type(functools.cache(len))
_METHOD_TYPES = (FunctionType, staticmethod, classmethod, _CachedFunction)

_watch: ContextVar[CacheWatch | None] = ContextVar('retiarii_py.cache_watch', default=None)


class _Contents:
    """What a dict, list, set or deque held."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._then: Any = dict(dict.items(container)) if isinstance(container, dict) else list(container)

    def added(self) -> list[object]:
        known = set(map(id, _items(self._then)))
        return [item for item in _items(self._container) if id(item) not in known]

    def restore(self, kept: Collection[int]) -> None:
        """Put the contents back. Of what was added, only the objects whose ids are in `kept` stay."""
        now = self._container
        staying = set(map(id, self.added())).intersection(kept)
        if isinstance(now, dict):
            contents: Any = {**self._then, **{key: item for key, item in dict.items(now) if id(item) in staying}}
        else:
            contents = [*self._then, *(item for item in now if id(item) in staying)]
        now.clear()
        if isinstance(now, (dict, set)):
            now.update(contents)
        else:
            now.extend(contents)


class _Variables:
    """What some of the variables in a module's globals, a class or an object held."""

    def __init__(self, owner: dict[str, Any] | type) -> None:
        self._owner = owner
        self._now = vars(owner) if isinstance(owner, type) else owner
        self._then: dict[str, object] = {}

    def note(self, names: Collection[str]) -> list[object]:
        """Watch `names` too, and return their values."""
        for name in names:
            self._then.setdefault(name, self._now.get(name, _ABSENT))
        return [self._now[name] for name in names if name in self._now]

    def _changed(self) -> list[str]:
        return [name for name, value in self._then.items() if self._now.get(name, _ABSENT) is not value]

    def added(self) -> list[object]:
        return [self._now.get(name) for name in self._changed()]

    def restore(self, kept: Collection[int]) -> None:
        for name in self._changed():
            if id(self._now.get(name)) in kept:
                continue
            value = self._then[name]
            if isinstance(self._owner, type) and value is _ABSENT:
                delattr(self._owner, name)
            elif isinstance(self._owner, type):
                setattr(self._owner, name, value)
            elif value is _ABSENT:
                del self._owner[name]
            else:
                self._owner[name] = value


class _Closure:
    """What the variables that a function shares with its enclosing one held."""

    def __init__(self, cells: tuple[CellType, ...]) -> None:
        self._cells = cells
        self.values = list(map(_cell_value, cells))

    def added(self) -> list[object]:
        return [now for now, then in zip(map(_cell_value, self._cells), self.values, strict=True) if now is not then]

    def restore(self, kept: Collection[int]) -> None:
        for cell, value in zip(self._cells, self.values, strict=True):
            if value is not _ABSENT and id(_cell_value(cell)) not in kept:
                cell.cell_contents = value


class CacheWatch:
    """The places where the code of one weightless construction could keep something, and what they held before."""

    def __init__(self) -> None:
        self.misplaced = False
        """Whether a tensor that was meant for a GPU stayed on the CPU. Then a real tensor may be a stand-in too."""
        self.results: dict[int, object] = {}
        """By id: the models that the user asked for without weights, and may keep anywhere."""
        self._codes: set[CodeType] = set()
        self._settled: dict[int, CodeType] = {}  # those whose later calls show nothing new; by id, which hashes quickly
        self._calls: set[tuple[CodeType, object]] = set()
        self._seen: dict[int, object] = {}  # holding each object keeps its id from being reused
        self._variables: dict[int, _Variables] = {}
        self._groups: list[list[_Contents | _Variables | _Closure]] = []  # each is restored as a whole
        self._cached_functions: list[Any] = []

    def note_frame(self, frame: FrameType) -> None:
        """Watch what the function running in `frame` can reach by name."""
        code = frame.f_code
        if id(code) in self._settled:
            return
        self._codes.add(code)
        if not is_users(frame):
            self._settled[id(code)] = code
            return
        if code.co_name != '__init__':  # subclasses share a constructor, but not their caches
            self._settled[id(code)] = code
        first = first_argument(frame)
        cls = first if issubclass(type(first), type) else type(first)
        if (code, cls) in self._calls:
            return
        self._calls.add((code, cls))
        for value in (*self._variables_of(frame.f_globals).note(_global_names(code)), cls):
            self.note(value, (code.co_name, *code.co_names))

    def note_methods(self, classes: Iterable[type]) -> None:
        """Watch what any of the user's methods of `classes` can reach by name, before one of them runs."""
        known = len(self._cached_functions)
        for cls in classes:
            bases = [base for base in cls.__mro__ if is_users_module(base.__module__)]
            for member in (member for base in bases for member in vars(base).values()):
                code = getattr(inspect.unwrap(member), '__code__', None) if type(member) in _METHOD_TYPES else None
                if code is not None and not is_installed(code.co_filename):
                    self.note(member)
                    self.note(cls, code.co_names)
        functions = map(inspect.unwrap, self._cached_functions[known:])
        self._codes.update(function.__code__ for function in functions if type(function) is FunctionType)

    def note(self, value: Any, names: Collection[str] = (), depth: int = _DEPTH) -> None:
        """Watch `value` and what it holds. Of a class or a Python module, only the attributes in `names`."""
        if depth:
            for part in self._parts(value, names):
                self.note(part, names, depth - 1)
            if type(value) is FunctionType and is_users_module(value.__module__):
                self._note_globals_of(value, depth - 1)

    def _note_globals_of(self, function: FunctionType, depth: int) -> None:
        """A helper that only stores what it is given is never on the stack while a tensor is made."""
        code = function.__code__
        if depth >= _DEPTH - 2 and id(code) not in self._seen:
            self._seen[id(code)] = code
            for value in self._variables_of(function.__globals__).note(_global_names(code)):
                self.note(value, code.co_names, depth)

    def _parts(self, value: Any, names: Collection[str]) -> list[object]:
        """Start watching `value`, and return what it refers to."""
        kind = type(value)  # `isinstance` would ask a lazy proxy for its class
        if issubclass(kind, type):
            bases = [base for base in value.__mro__ if is_users_module(base.__module__)]
            return [part for base in bases for part in self._variables_of(base).note(names)]
        if issubclass(kind, ModuleType):
            return self._variables_of(vars(value)).note(names) if is_users_module(value.__name__) else []
        if id(value) in self._seen or issubclass(kind, (torch.nn.Module, torch.Tensor)):
            return []
        self._seen[id(value)] = value
        if issubclass(kind, (dict, list, set, deque, tuple)):
            if len(value) <= _MANY and not issubclass(kind, tuple):
                self._groups.append([_Contents(value)])
            return list(_items(value)) if len(value) <= _FEW else []
        if kind is _CachedFunction:
            self._cached_functions.append(value)
            return []
        if kind is FunctionType:
            return self._parts_of_function(value)
        if kind in (MethodType, staticmethod, classmethod):
            return [value.__func__, getattr(value, '__self__', None)]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if is_users_module(kind.__module__) or kind.__name__.endswith('Namespace'):
            return self._parts_of_object(value)
        return []

    def _parts_of_function(self, function: FunctionType) -> list[object]:
        if not is_users_module(function.__globals__.get('__name__')):
            return [vars(function).get('__wrapped__')]
        closure = _Closure(function.__closure__ or ())
        self._groups.append([closure])
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [*closure.values, *defaults, vars(function)]

    def _parts_of_object(self, value: object) -> list[object]:
        """An object is restored together with its containers, since a cache class keeps those in step."""
        if not type(value).__dictoffset__:
            return []
        attributes = vars(value)
        containers = [each for each in attributes.values() if isinstance(each, (dict, list, set, deque))]
        self._groups.append([_Contents(each) for each in (attributes, *containers) if len(each) <= _MANY])
        return list(attributes.values())

    def _variables_of(self, owner: dict[str, Any] | type) -> _Variables:
        if id(owner) not in self._variables:
            self._variables[id(owner)] = _Variables(owner)
            self._groups.append([self._variables[id(owner)]])
        return self._variables[id(owner)]

    def restore(self) -> None:
        """Put back whatever has gained a stand-in, and empty the `functools` caches that hold one."""
        spoilt = [group for group in self._groups if any(self._holds_stand_in(each.added()) for each in group)]
        for group in spoilt:
            for each in group:
                each.restore(self.results)
        for function in self._cached_functions:
            code = getattr(inspect.unwrap(function), '__code__', None)
            if (code is None or code in self._codes) and self._holds_stand_in([function]):
                function.cache_clear()

    def _holds_stand_in(self, values: list[object]) -> bool:
        seen = set(self.results)
        while values:
            value: Any = values.pop()
            kind = type(value)
            if id(value) in seen or issubclass(kind, (type, ModuleType, FrameType)):
                continue
            seen.add(id(value))
            if issubclass(kind, torch.Tensor):
                if self.misplaced or value.is_meta:
                    return True
            elif kind is FunctionType:
                values += value.__closure__ or ()
            else:
                values += gc.get_referents(value)
        return False


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    """The globals that `code` uses, and its own name. `co_names` would have those of attributes too."""
    used = (each.argval for each in dis.get_instructions(code) if each.opname in ('LOAD_GLOBAL', 'STORE_GLOBAL'))
    return frozenset((code.co_name, *used))


def _items(container: Any) -> Collection[object]:
    return dict.values(container) if isinstance(container, dict) else container  # a subclass may load on access


def _cell_value(cell: CellType) -> object:
    with suppress(ValueError):  # a variable that was never assigned
        return cell.cell_contents
    return _ABSENT


def watch_in_force() -> CacheWatch | None:
    """That of the innermost `restored_caches`."""
    return _watch.get()


@contextmanager
def restored_caches() -> Iterator[CacheWatch]:
    """At the end, take out of the user's caches what the weightless constructions in the block left there.

    `on_meta` does this by itself. Put it around more, if the model is run afterwards and may need its caches then.
    """
    watch = CacheWatch()
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        _watch.reset(token)
        watch.restore()
