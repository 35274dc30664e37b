"""Keep a run from changing any file. What it writes goes to a scratch folder, where it finds it again."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._util.calls import Function
from ..._util.devices import unsupported
from ..._util.state import Patch
from ..._util.torch_compat import ZIP_WRITER
from .scope import Scope

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CACHE_VARIABLES = ('XDG_CACHE_HOME', 'HF_HOME', 'HF_HUB_CACHE', 'HF_DATASETS_CACHE', 'TORCH_HOME')


def _same_for_pathlib(patches: list[Patch]) -> list[Patch]:
    """On Python 3.10, `pathlib` calls its own references to `io.open` and the functions of `os`."""
    accessor = getattr(pathlib, '_normal_accessor', None)
    return [
        (accessor, name, replacement)
        for owner, name, replacement in patches
        if hasattr(accessor, name) and owner is (io if name == 'open' else os)
    ]


_FIRST_ARGUMENTS = ('file', 'path', 'src')
_DESTRUCTIVE_EVENTS = frozenset({'open', 'os.remove', 'os.rmdir', 'os.rename', 'os.truncate', 'shutil.rmtree'})
_guarding: list[Overlay] = []


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _guarding and event in _DESTRUCTIVE_EVENTS:
        _guarding[-1].refuse_damage(event, args)


@functools.cache
def _install_audit_hook() -> None:
    """Python cannot remove one, so it does nothing between runs."""
    sys.addaudithook(_audit)


class Overlay:
    """Python's file functions, with every change made in `scratch` in place of the file system.

    Devices and new temporary files are written for real. So are the caches of downloads and anything inside
    `writing_through`, until `has_improvised()`: from then on what the run writes may be made up.
    """

    def __init__(self, scope: Scope, scratch: str, has_improvised: Callable[[], bool]) -> None:
        self._has_improvised = has_improvised
        self._scope = scope
        self._scratch = scratch
        self._is_bypassed = False
        caches = [os.path.expanduser('~/.cache'), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        self._real_folders = [scratch, '/dev', '/proc']
        self._caches = [os.path.abspath(folder) for folder in caches]

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Stop the run before it harms a file by a route that the patches miss, such as `from os import remove`."""
        _install_audit_hook()
        _guarding.append(self)
        try:
            yield
        finally:
            _guarding.remove(self)

    def refuse_damage(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise if an audit event of the run would change a file that exists. The patches' own calls are paused."""
        if not self._scope.applies() or (event == 'open' and not args[2] & _WRITING_FLAGS):
            return
        is_relative_to_descriptor = event in ('os.remove', 'os.rmdir') and args[1] not in (None, -1)
        exists = os.path.isfile if event == 'open' else os.path.lexists
        with self._scope.paused():
            paths = [path for path in args[: 2 if event == 'os.rename' else 1] if self._shadow(path) is not None]
            paths = [path for path in paths if '__pycache__' not in os.fsdecode(path)]
            harmed = [path for path in paths if is_relative_to_descriptor or exists(path)]
            if harmed:
                reason = f'it would really change {os.fsdecode(harmed[0])}. Call it through its module, as in os.remove'
                raise unsupported(event, reason)

    @contextlib.contextmanager
    def writing_through(self) -> Iterator[None]:
        """Let a data set download and unpack itself."""
        was_bypassed = self._is_bypassed
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = was_bypassed

    def patches(self) -> list[Patch]:
        """The replacements."""
        handlers: list[tuple[object, tuple[str, ...], Function]] = [
            (builtins, ('open',), self._open),
            (io, ('open',), self._open),
            (os, ('open',), self._open_descriptor),
            (os, ('stat', 'lstat', 'access', 'scandir', 'readlink'), self._read),
            (os, ('listdir',), self._list),
            (os, ('mkdir',), self._make_folder),
            (os, ('remove', 'unlink', 'rmdir', 'chmod', 'utime', 'truncate'), self._change),
            (os, ('rename', 'replace'), self._rename),
            (os, ('symlink', 'link'), self._link),
            (shutil, ('rmtree',), self._change),
            (torch.serialization, (ZIP_WRITER,), self.write),
        ]
        patches = [self.wrap(owner, name, handler) for owner, names, handler in handlers for name in names]
        return patches + _same_for_pathlib(patches)

    def wrap(self, owner: object, name: str, handler: Function) -> Patch:
        """A patch whose `handler` sees the real file system."""

        def wrapper(original: Function, *args: Any, **kwargs: Any) -> object:
            if not args:
                args = tuple(kwargs.pop(key) for key in (*_FIRST_ARGUMENTS, 'dst') if key in kwargs)
            if not args or kwargs.get('dir_fd') is not None or kwargs.get('opener'):  # which calls `os.open`
                return original(*args, **kwargs)
            caller = sys._getframe(2).f_globals.get('__name__')
            with self._scope.paused():
                if caller == 'tempfile' and name in ('mkdir', 'open'):
                    self._allow_if_temporary(args[0])
                return handler(original, *args, **kwargs)

        return self._scope.wrap(owner, name, wrapper, all_threads=True)

    def _allow_if_temporary(self, path: object) -> None:
        """A new temporary file or folder replaces nothing, and compiled code may need to find it."""
        if isinstance(path, str) and tempfile.gettempdir() in (path, os.path.dirname(path)):
            self._real_folders += [] if os.path.exists(path) else [path]

    def _shadow(self, path: object) -> str | None:
        """Where the run's version of `path` would be. `None` if it has none, as for a descriptor or a cache."""
        is_honest = not self._has_improvised()
        if (self._is_bypassed and is_honest) or not isinstance(path, str | bytes | os.PathLike):
            return None
        absolute = os.path.abspath(os.fsdecode(path))
        folders = self._real_folders + self._caches if is_honest else self._real_folders
        if any((absolute + os.sep).startswith(folder + os.sep) for folder in folders):
            return None
        return self._scratch + absolute

    def for_reading(self, path: Any) -> Any:
        """The run's own version of a file if it has written one, else `path`."""
        with self._scope.paused():
            shadow = self._shadow(path)
            if shadow is None or not os.path.lexists(shadow) or (os.path.isdir(shadow) and os.path.isdir(path)):
                return path
            return shadow

    def for_writing(self, path: Any, keep_contents: bool = False) -> Any:
        """The path to write to in place of `path`."""
        with self._scope.paused():
            shadow = self._shadow(path)
            if shadow is None:
                return path
            if not os.path.isdir(self.for_reading(os.path.dirname(os.path.abspath(path)))):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
            os.makedirs(os.path.dirname(shadow), exist_ok=True)
            if keep_contents and os.path.isfile(path) and not os.path.lexists(shadow):
                shutil.copyfile(path, shadow)
            return shadow

    def write(self, original: Function, path: object, *args: object, **kwargs: object) -> object:
        """The handler for a function that writes the file which its first argument names."""
        return original(self.for_writing(path), *args, **kwargs)

    def _read(self, original: Function, path: object, *args: object, **kwargs: object) -> object:
        return original(self.for_reading(path), *args, **kwargs)

    def _open(self, original: Function, file: object, mode: str = 'r', *args: object, **kwargs: object) -> object:
        if not set(mode) & set('wax+'):
            return original(self.for_reading(file), mode, *args, **kwargs)
        return original(self.for_writing(file, keep_contents='w' not in mode), mode, *args, **kwargs)

    def _open_descriptor(self, original: Function, path: Any, flags: int, *args: object, **kwargs: object) -> object:
        if flags & _WRITING_FLAGS and not os.path.isdir(path):
            return original(self.for_writing(path, keep_contents=not flags & os.O_TRUNC), flags, *args, **kwargs)
        return original(self.for_reading(path), flags, *args, **kwargs)

    def _list(self, original: Function, path: Any) -> list[Any]:
        names = original(self.for_reading(path))
        shadow = self._shadow(path)
        if shadow is None or isinstance(path, bytes) or not os.path.isdir(shadow):
            return names
        return list(dict.fromkeys([*names, *original(shadow)]))

    def _make_folder(self, original: Function, path: Any, *args: object, **kwargs: object) -> None:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        original(self.for_writing(path), *args, **kwargs)

    def _change(self, original: Function, path: Any, *args: object, **kwargs: object) -> None:
        """Remove or alter the run's own version. A real file stays as it is."""
        shadow = self._shadow(path)
        if shadow is not None and os.path.lexists(shadow):
            original(shadow, *args, **kwargs)
        elif shadow is None or not os.path.lexists(path):  # the latter fails as it should
            original(path, *args, **kwargs)

    def _rename(self, original: Function, source: Any, target: Any, **kwargs: object) -> None:
        own = self._shadow(source) or source
        if os.path.lexists(own) or not os.path.lexists(source):
            original(own, self.for_writing(target), **kwargs)
        elif os.path.isdir(source):
            os.makedirs(self.for_writing(target), exist_ok=True)
        else:
            shutil.copyfile(source, self.for_writing(target))

    def _link(self, original: Function, source: Any, target: Any, *args: object, **kwargs: object) -> None:
        """A copy, since writing through a link would reach the real file."""
        if self._shadow(target) is None:
            original(source, target, *args, **kwargs)
            return
        beside = os.path.join(os.path.dirname(target), source)
        found = next(filter(os.path.isfile, map(self.for_reading, (beside, source))), os.devnull)
        shutil.copyfile(found, self.for_writing(target))
