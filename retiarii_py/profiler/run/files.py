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
import tarfile
import tempfile
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from ..._util.calls import Function
from ..._util.devices import unsupported
from ..._util.state import Patch, patched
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


_LEADING_ARGUMENTS = ('file', 'path', 'src', 'dst')
_PATH_KEYWORDS = ('f', 'filename')
_DESTRUCTIVE_EVENTS = frozenset({'open', 'os.remove', 'os.rmdir', 'os.rename', 'os.truncate', 'shutil.rmtree'})
_guarding: list[Overlay] = []


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _is_within(absolute: str, paths: Container[str]) -> bool:
    """Whether a path or one of the folders above it is among `paths`."""
    while absolute not in paths:
        parent = os.path.dirname(absolute)
        if parent == absolute:
            return False
        absolute = parent
    return True


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _guarding and event in _DESTRUCTIVE_EVENTS:
        _guarding[-1].refuse_damage(event, args)


@functools.cache
def _install_audit_hook() -> None:
    """Python cannot remove one, so it does nothing between runs."""
    sys.addaudithook(_audit)


class _Entry:
    """An `os.DirEntry` at `path` for the file at `source`."""

    def __init__(self, path: str, source: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self._source = source

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._source, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self._source)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._source) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._source) and (follow_symlinks or not self.is_symlink())


class _Listing(contextlib.AbstractContextManager['_Listing']):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        pass

    def close(self) -> None:
        pass


class Overlay:
    """Python's file functions, with every change made in `scratch` in place of the file system.

    Devices and new temporary files are written for real. So are new files in the caches of downloads and inside
    `writing_through`, until `has_improvised()`: from then on what the run writes may be made up.
    """

    def __init__(self, scope: Scope, scratch: str, has_improvised: Callable[[], bool]) -> None:
        self._has_improvised = has_improvised
        self._scope = scope
        self._scratch = scratch
        self._is_bypassed = False
        caches = [os.path.expanduser('~/.cache'), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        self._caches = {_absolute(folder) for folder in caches}
        self._temporary = {scratch}
        self._downloaded: set[str] = set()  # what the run has made for real
        self._links: set[str] = set()  # that the run has made for real, and that may lead to older files
        self._removed: set[str] = set()  # what is still there, but no longer for the run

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
            (os, ('stat', 'lstat', 'access', 'readlink', 'listxattr', 'getxattr', 'chdir'), self._read),
            (os, ('listdir',), self._list),
            (os, ('scandir',), self._scan),
            (os, ('mkdir',), self._make_folder),
            (os, ('remove', 'unlink', 'rmdir'), self._remove),
            (os, ('chmod', 'chown', 'utime', 'truncate', 'setxattr'), self._change),
            (os, ('rename', 'replace'), self._rename),
            (os, ('symlink', 'link'), self._link),
            (shutil, ('rmtree',), self._remove),
            (tarfile, ('bltn_open',), self._open),
            (torch.serialization, (ZIP_WRITER,), self.write),
        ]
        patches = [
            self.wrap(owner, name, handler)
            for owner, names, handler in handlers
            for name in names
            if hasattr(owner, name)
        ]
        savers = (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.export)
        patches += [self.redirect(owner, 'save') for owner in savers]
        patches += [self.redirect_reading(owner, 'load') for owner in (torch.jit, torch.export)]
        return patches + _same_for_pathlib(patches)

    def wrap(self, owner: object, name: str, handler: Function) -> Patch:
        """A patch whose `handler` sees the real file system."""

        def wrapper(original: Function, *args: Any, **kwargs: Any) -> object:
            args += tuple(kwargs.pop(key) for key in _LEADING_ARGUMENTS if key in kwargs)
            if not args or kwargs.get('dir_fd') is not None or kwargs.get('opener'):  # which calls `os.open`
                return original(*args, **kwargs)
            caller = sys._getframe(2).f_globals.get('__name__')
            with self._scope.paused():
                if caller == 'tempfile' and name in ('mkdir', 'open'):
                    self._allow_if_temporary(args[0])
                return handler(original, *args, **kwargs)

        return self._scope.wrap(owner, name, wrapper, all_threads=True)

    def redirect(self, owner: object, name: str) -> Patch:
        """A patch for a function in which compiled code writes the file that the second argument names."""
        return self._with_other_path(owner, name, 1, self.for_writing)

    def redirect_reading(self, owner: object, name: str) -> Patch:
        """A patch for a function in which compiled code reads the file that the first argument names."""
        return self._with_other_path(owner, name, 0, self.for_reading)

    def _with_other_path(self, owner: object, name: str, position: int, other_path: Function) -> Patch:
        def wrapper(original: Function, *args: object, **kwargs: object) -> object:
            paths = {key: other_path(kwargs[key]) for key in _PATH_KEYWORDS if key in kwargs}
            positional = [other_path(arg) if index == position else arg for index, arg in enumerate(args)]
            return original(*positional, **kwargs | paths)

        return self._scope.wrap(owner, name, wrapper, all_threads=True)

    def _allow_if_temporary(self, path: object) -> None:
        """A new temporary file or folder replaces nothing, and compiled code may need to find it."""
        if isinstance(path, str) and tempfile.gettempdir() == os.path.dirname(path) and not os.path.lexists(path):
            self._temporary.add(path)

    def _shadow(self, path: object) -> str | None:
        """Where the run's version of `path` would be. `None` if it has none, as for a descriptor or a download."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        absolute = _absolute(path)
        is_device = absolute.startswith(('/dev/', '/proc/')) and not absolute.startswith('/dev/shm/')
        is_real = is_device or _is_within(absolute, self._temporary) or self._is_download(absolute)
        return None if is_real and not _is_within(absolute, self._links) else self._scratch + absolute

    def _is_download(self, absolute: str) -> bool:
        """Whether a file may be made and changed for real. One that is older than the run never is."""
        if self._has_improvised() or _is_within(absolute, self._removed):
            return False
        if _is_within(absolute, self._downloaded):
            return True
        if not (self._is_bypassed or _is_within(absolute, self._caches)):
            return False
        is_new = not os.path.lexists(absolute) and not os.path.lexists(self._scratch + absolute)
        return is_new and os.path.isdir(os.path.dirname(absolute))

    def _is_visible(self, path: Any) -> bool:
        """Whether there is a real file or folder that the run has not removed."""
        return os.path.lexists(path) and not _is_within(_absolute(path), self._removed)

    def for_reading(self, path: Any) -> Any:
        """The run's own version of a file if it has written or removed one, else `path`."""
        with self._scope.paused():
            shadow = self._shadow(path)
            if shadow is None:
                return path
            if _is_within(_absolute(path), self._removed):
                return shadow
            return shadow if os.path.lexists(shadow) and not (os.path.isdir(shadow) and os.path.isdir(path)) else path

    def for_writing(self, path: Any, keep_contents: bool = False) -> Any:
        """The path to write to in place of `path`."""
        with self._scope.paused():
            shadow = self._shadow(path)
            if shadow is None:
                if isinstance(path, str | bytes | os.PathLike):
                    self._note_download(_absolute(path))
                return path
            if not os.path.isdir(self.for_reading(os.path.dirname(_absolute(path)))):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
            os.makedirs(os.path.dirname(shadow), exist_ok=True)
            if keep_contents and os.path.isfile(path) and self._is_visible(path) and not os.path.lexists(shadow):
                shutil.copyfile(path, shadow)
            return shadow

    def _note_download(self, absolute: str) -> None:
        if self._is_download(absolute):
            self._downloaded.add(absolute)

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
        if shadow is None or isinstance(path, bytes):
            return names
        names = [name for name in names if _absolute(os.path.join(path, name)) not in self._removed]
        return list(dict.fromkeys([*names, *(original(shadow) if os.path.isdir(shadow) else [])]))

    def _scan(self, original: Function, path: Any) -> object:
        """For `glob` and `os.walk`: a folder that the run has changed is listed with the changes."""
        shadow = self._shadow(path)
        if shadow is None or isinstance(path, bytes):
            return original(self.for_reading(path))
        if not os.path.isdir(shadow) and _absolute(path) not in map(os.path.dirname, self._removed):
            return original(self.for_reading(path))
        paths = [os.path.join(path, name) for name in self._list(os.listdir, path)]
        return _Listing([_Entry(each, self.for_reading(each)) for each in paths])

    def _make_folder(self, original: Function, path: Any, *args: object, **kwargs: object) -> None:
        if self._is_visible(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        original(self.for_writing(path), *args, **kwargs)

    def _change(self, original: Function, path: Any, *args: object, **kwargs: object) -> None:
        """Alter the run's own version. A real file stays as it is."""
        shadow = self._shadow(path)
        if shadow is None:
            original(path, *args, **kwargs)
        elif os.path.lexists(shadow) or not self._is_visible(path):  # the latter fails as it should
            original(shadow, *args, **kwargs)

    def _remove(self, original: Function, path: Any, *args: object, **kwargs: object) -> None:
        """A real file stays, but the run no longer sees it."""
        is_real = self._shadow(path) is not None and self._is_visible(path)
        if is_real and original.__name__ == 'rmdir' and self._list(os.listdir, path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(path))
        self._change(original, path, *args, **kwargs)
        if is_real:
            self._removed.add(_absolute(path))

    def _rename(self, original: Function, source: Any, target: Any, **kwargs: object) -> None:
        shadow = self._shadow(source)
        if shadow is None:
            original(source, self.for_writing(target), **kwargs)
            return
        is_real = self._is_visible(source)
        with patched([(self, '_has_improvised', lambda: True)]):  # what was not written for real is not moved there
            destination = self.for_writing(target)
        if os.path.lexists(shadow) or not is_real:
            original(shadow, destination, **kwargs)
        elif os.path.isdir(source):
            os.makedirs(destination, exist_ok=True)
        else:
            shutil.copyfile(source, destination)
        if is_real:
            self._removed.add(_absolute(source))

    def _link(self, original: Function, source: Any, target: Any, *args: object, **kwargs: object) -> None:
        """A copy, since writing through a link would reach the real file."""
        beside = os.path.join(os.path.dirname(target), source)
        if self._shadow(target) is None and beside == self.for_reading(beside):
            original(source, self.for_writing(target), *args, **kwargs)
            self._links.add(_absolute(target))
            return
        found = next(filter(os.path.isfile, map(self.for_reading, (beside, source))), os.devnull)
        shutil.copyfile(found, self.for_writing(target))
