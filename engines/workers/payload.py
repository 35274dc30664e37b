"""Sending the user's objects to another process."""

from __future__ import annotations

import functools
import io
import linecache
import logging
import marshal
import mmap
import os
import pickle
import struct
import sys
import tempfile
import threading
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, TypeAlias

import cloudpickle

from ..._util.frames import is_installed
from ..._util.switches import read_switches, set_switches
from ...errors import WorkerError
from .culprit import describe_culprit
from .definitions import reduce_decorated, reduce_import
from .handles import LoggerSettings, reduce_handle
from .sources import PinnedSources
from .tensor_transfer import LARGE_BYTES, CudaSettings, reduce_memmap, reduce_tensor_part

worker_hooks: list[Callable[[], object]] = []
"""Importable functions that each worker calls before it loads the user's objects."""

_CachedFunction = type(functools.cache(len))
_cached_functions: dict[str, Callable[..., object]] = {}
_registry_lock = threading.Lock()  # cloudpickle's list of modules that go by value is global
_HEADER = struct.Struct('QQ')  # where the index of a payload's file begins, and where it ends
_loaded: list[object] = []  # the template's object, for later pickles that refer to it


@dataclass(frozen=True)
class Preamble:
    """What makes a worker's interpreter like the driver's."""

    argv: list[str]
    hooks: list[Callable[[], object]]
    switches: dict[str, object]
    cuda: CudaSettings
    modules: PinnedSources
    sources: dict[str, Any]
    """The lines of code that has no file, such as a notebook's cells, for tracebacks."""
    root_logger: bytes

    @classmethod
    def of_this_process(cls) -> Preamble:
        """Read the driver's state. Its thread count is left out, since workers divide the cores."""
        switches = read_switches()
        del switches['threads']
        cuda = CudaSettings.of_this_process()
        if cuda.default_device is not None:
            del switches['device']
        # An entry is (size, mtime, lines, name), and one that no file backs has no mtime.
        sources = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
        root_logger = pack_for_worker(LoggerSettings.of(logging.root))
        modules = PinnedSources.of_this_process()
        return cls(list(sys.argv), list(worker_hooks), switches, cuda, modules, sources, root_logger)

    def apply(self) -> None:
        """Take that state on, but for `cuda`."""
        sys.argv[:] = self.argv
        self.modules.install()
        linecache.cache.update(self.sources)
        set_switches(self.switches)
        for hook in self.hooks:
            hook()

    def apply_logging(self) -> None:
        """Set up the root logger. This comes after the user's modules, which may do so themselves."""
        unpack(self.root_logger).apply()


@dataclass(frozen=True)
class Payload:
    """What a template loads: the driver's state, and the user's object."""

    preamble: Preamble
    pickled: bytes
    buffers: list[Any]
    """The memory of its large tensors and arrays, as NumPy arrays of bytes. These are views, not copies."""

    @classmethod
    def of(cls, value: object, shares_files: bool = True) -> Payload:
        """Pack `value`. Raises `WorkerError`, naming any part of it that cannot be sent.

        Without `shares_files` it is for another machine, and takes the contents of memory-mapped files along.
        """
        import numpy

        buffers = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE_BYTES:
                return True
            buffers.append(numpy.frombuffer(buffer.raw(), numpy.uint8))
            return False

        pickler = _WorkerPickler(buffer_callback=stays_in_pickle)
        pickler.shares_files = shares_files
        pickled = pickler.packed(value)
        return cls(Preamble.of_this_process(), pickled, buffers)

    def written(self) -> IO[bytes]:
        """A file without a name for `MappedPayload`. If it can be, it is memory, free of /dev/shm's size."""
        has_memory_files = hasattr(os, 'memfd_create')  # only on Linux, and not in all of conda's builds of Python
        file = open(os.memfd_create('retiarii'), 'w+b') if has_memory_files else tempfile.TemporaryFile()  # noqa: SIM115

        def append(data: Any) -> slice:
            start = file.seek(mmap.PAGESIZE - file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            return slice(start, start + file.write(data))

        index = append(pickle.dumps((self.preamble, append(self.pickled), [append(each) for each in self.buffers])))
        file.seek(0)
        file.write(_HEADER.pack(index.start, index.stop))
        file.flush()
        return file


class MappedPayload:
    """A payload in the template or a worker. All share the pages of its file, until one writes to a page."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pickled = slice(0)
        self._buffers: list[slice] = []
        self.cuda = CudaSettings()
        self.value: Any = None
        """The user's object, once it is loaded."""

    def load(self) -> None:
        """Take on the driver's state, and unpickle `value`."""
        memory = self._mapped()
        preamble, self._pickled, self._buffers = pickle.loads(memory[slice(*_HEADER.unpack_from(memory))])
        preamble.apply()
        self.cuda = preamble.cuda
        self.value = self.copy()
        _loaded[:] = [self.value]
        preamble.apply_logging()

    def copy(self) -> Any:
        """The object as it was packed, whatever has been done to `value`."""
        memory = self._mapped()
        return unpack(memory[self._pickled], buffers=[memory[each] for each in self._buffers])

    def _mapped(self) -> memoryview:
        return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY))


Reducers: TypeAlias = Mapping[type, Callable[[Any], Any]]
"""How to pickle the objects of some types, as in a pickler's `dispatch_table`."""


def _importable(module: ModuleType) -> bool:
    """Whether a process with this `sys.path` would find `module` under its name."""
    file = vars(module).get('__file__')
    if not isinstance(file, str) or not file.endswith('.py') or is_installed(file):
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

    def __init__(
        self, reducers: Reducers | None = None, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None
    ) -> None:
        if reducers:
            self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, dict(reducers))
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self._latest: object = None
        self.script_names: dict[str, object] = {}
        self.by_value: dict[str, bool] = {'__main__': True}
        self.registered: list[ModuleType] = []
        self._token = uuid.uuid4().hex

    def packed(self, value: object) -> bytes:
        """`value` for `unpack`. A pickler serves for one call."""
        with _registry_lock:
            try:
                self.dump(value)
                self.dump(dict(self.script_names))
            except Exception as error:
                by_value = {name for name, goes in self.by_value.items() if goes}
                culprit = describe_culprit(value, self._latest, by_value)
                raise WorkerError(
                    f'{culprit or "The space, the evaluator or a global that they use"} cannot be sent to a worker: '
                    f"{error}. Create that object inside the evaluator, or run with RetiariiExeConfig('inline')."
                ) from error
            finally:
                for module in self.registered:
                    cloudpickle.unregister_pickle_by_value(module)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        self._latest = obj
        return self._reduce(obj)

    def _reduce(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, and with it the lines of a traceback
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, functools.cached_property):  # only a class that goes by value leads here
            return reduce_decorated(obj)
        if isinstance(obj, ModuleType):
            by_value = self._goes_by_value(obj.__name__) and type(obj) is ModuleType
        else:
            by_value = isinstance(obj, (type, FunctionType, _CachedFunction)) and self._goes_by_value(obj.__module__)
        if not by_value:
            return reduce_import(obj) or super().reducer_override(obj)
        name = getattr(obj, '__qualname__', '')
        if vars(sys.modules['__main__']).get(name) is obj and obj.__module__ == '__main__':
            self.script_names[name] = obj
        if isinstance(obj, _CachedFunction):
            cached: Any = obj
            return _cached_function, (f'{self._token}/{id(obj)}', cached.__wrapped__, cached.cache_parameters())
        return reduce_decorated(obj) or super().reducer_override(obj)

    def _goes_by_value(self, name: str) -> bool:
        if name not in self.by_value:
            module = sys.modules.get(name)
            self.by_value[name] = module is None or not _importable(module)
            if module and self.by_value[name] and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        return self.by_value[name]


class _ChildPickler(_Pickler):
    """For a process that runs at the same time as this one, and so can share what this one has open."""

    def _reduce(self, obj: Any) -> Any:
        return reduce_handle(obj) or super()._reduce(obj)


class _WorkerPickler(_ChildPickler):
    """For a process that may have other GPUs than this one."""

    known: object = None
    """What the worker has from its template."""
    shares_files = True
    """Whether the worker is on this machine."""

    def _reduce(self, obj: Any) -> Any:
        if obj is self.known:
            return _template_value, ()
        return reduce_tensor_part(obj) or reduce_memmap(obj, self.shares_files) or super()._reduce(obj)


def _template_value() -> object:
    return _loaded[0]


def pack(value: object) -> bytes:
    """`value` for a file, with any class or function of a script or a notebook that it needs."""
    return _Pickler().packed(value)


def pack_for_child(value: object, reducers: Reducers) -> bytes:
    """The same for a process that `multiprocessing` spawns."""
    return _ChildPickler(reducers).packed(value)


def pack_for_worker(value: object, known: object = None) -> bytes:
    """The same for a worker. `known` is what its template has loaded, which is not sent again."""
    pickler = _WorkerPickler()
    pickler.known = known
    return pickler.packed(value)


def unpack(data: bytes | memoryview, publish: bool = True, buffers: Iterable[memoryview] = ()) -> Any:
    """A new copy of what was packed. `publish` puts the script's names in `__main__`, where `torch.save` looks."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    value = unpickler.load()
    if publish:
        vars(sys.modules['__main__']).update(unpickler.load())
    return value
