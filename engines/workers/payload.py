"""Sending the user's objects to another process."""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import pickle
import sys
import threading
import uuid
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle

from ...errors import WorkerError
from ..switches import read_switches, set_switches

worker_hooks: list[Callable[[], object]] = []
"""Importable functions that each worker calls before it loads the user's objects."""

_CachedFunction = type(functools.cache(len))
_cached_functions: dict[str, Callable[..., object]] = {}
_registry_lock = threading.Lock()  # cloudpickle's list of modules that go by value is global


@dataclass(frozen=True)
class Preamble:
    """What makes a worker's interpreter like the driver's."""

    argv: list[str]
    hooks: list[Callable[[], object]]
    switches: dict[str, object]
    sources: dict[str, Any]
    """The lines of code that has no file, such as a notebook's cells, for tracebacks."""

    @classmethod
    def of_this_process(cls) -> Preamble:
        """Read the driver's state. Its thread count is left out, since workers divide the cores."""
        switches = {name: value for name, value in read_switches().items() if name != 'threads'}
        # An entry is (size, mtime, lines, name), and one that no file backs has no mtime.
        sources = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
        return cls(list(sys.argv), list(worker_hooks), switches, sources)

    def apply(self) -> None:
        """Take that state on."""
        sys.argv[:] = self.argv
        linecache.cache.update(self.sources)
        set_switches(self.switches)
        for hook in self.hooks:
            hook()


Payload: TypeAlias = tuple[Preamble, bytes]
"""What a worker loads: the driver's state, and an object from `pack`."""

Reducers: TypeAlias = Mapping[type, Callable[[Any], Any]]
"""How to pickle the objects of some types, as in a pickler's `dispatch_table`."""


def _importable(module: ModuleType) -> bool:
    """Whether a process with this `sys.path` would find `module` under its name."""
    file = vars(module).get('__file__')
    if not isinstance(file, str) or not file.endswith('.py') or '-packages' in file:
        return True
    parent_name = module.__name__.rpartition('.')[0]
    if module.__name__.partition('.')[0] in ('retiarii_py', *sys.stdlib_module_names):
        return True
    parent = sys.modules.get(parent_name)
    if parent_name and not (parent and hasattr(parent, '__path__') and _found(parent)):
        return False
    return _found(module)


def _found(module: ModuleType) -> bool:
    """Whether the import system, asked for the names of `module` and its parents, arrives at their files."""
    parent = sys.modules.get(module.__name__.rpartition('.')[0])
    for finder in sys.meta_path:
        find = getattr(finder, 'find_spec', None)
        if find and (spec := find(module.__name__, getattr(parent, '__path__', None))):
            return spec.origin == getattr(module, '__file__', None) and (parent is None or _found(parent))
    return False


def _cached_function(token: str, function: Callable[..., object], parameters: dict[str, Any]) -> object:
    """One `lru_cache` per worker, so that what a script caches, such as its data, is loaded once there.

    Stored configs name this function, so it must keep its name.
    """
    return _cached_functions.setdefault(token, functools.lru_cache(**parameters)(function))


class _Pickler(cloudpickle.Pickler):
    """Sends by value whatever a worker could not import."""

    def __init__(self, file: io.BytesIO, reducers: Reducers | None) -> None:
        if reducers:
            self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, dict(reducers))
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.script_names: dict[str, object] = {}
        self.by_value: dict[str, bool] = {'__main__': True}
        self.registered: list[ModuleType] = []
        self._token = uuid.uuid4().hex

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, and with it the lines of a traceback
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ModuleType):
            self._goes_by_value(obj.__name__)
        elif isinstance(obj, (type, FunctionType, _CachedFunction)) and self._goes_by_value(obj.__module__):
            name = getattr(obj, '__qualname__', '')
            if obj.__module__ == '__main__' and vars(sys.modules['__main__']).get(name) is obj:
                self.script_names[name] = obj
            if isinstance(obj, _CachedFunction):
                cached: Any = obj
                return _cached_function, (f'{self._token}/{id(obj)}', cached.__wrapped__, cached.cache_parameters())
        return super().reducer_override(obj)

    def _goes_by_value(self, name: str) -> bool:
        if name not in self.by_value:
            module = sys.modules.get(name)
            self.by_value[name] = module is None or not _importable(module)
            if module and self.by_value[name] and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        return self.by_value[name]


def pack(value: object, reducers: Reducers | None = None) -> bytes:
    """`value` for `unpack`, with any class or function of a script or a notebook that it needs."""
    file = io.BytesIO()
    pickler = _Pickler(file, reducers)
    with _registry_lock:
        try:
            pickler.dump(value)
            pickler.dump(dict(pickler.script_names))
        except Exception as error:
            raise WorkerError(
                f'The space, the evaluator or a global that they use cannot be sent to a worker: {error}. Create that '
                "object inside the evaluator, or run with RetiariiExeConfig('inline')."
            ) from error
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def unpack(data: bytes, publish: bool = True) -> Any:
    """A new copy of what was packed. `publish` puts the script's names in `__main__`, where `torch.save` looks."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    if publish:
        vars(sys.modules['__main__']).update(unpickler.load())
    return value
