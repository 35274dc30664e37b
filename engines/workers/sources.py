"""The user's own modules, as they were when the run began."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import TypeAlias

from ..._util.frames import is_installed

Modules: TypeAlias = list[tuple[Path, dict[str, bytes]]]
"""Each folder of an import path, with its files by relative name."""

_DATA_FILE_BYTES = 1024**2
_ALL_DATA_BYTES = 32 * 1024**2
_COMPILED = ('.so', '.pyd', '.dylib')
_MOST_RESOURCE_FILES = 100  # a folder in a package with more is taken for a data set
_OWN_FOLDERS = {Path(__file__).parents[2] / name for name in ('retiarii_py', 'engines', 'mutators')}


def local_modules(with_data: bool = True) -> Modules:
    """What this process can import from outside its installed packages, whether or not it has done so yet.

    `with_data` adds the small data files inside packages. A package with compiled code is left out.
    """
    files = {Path(file) for file in map(_file_of, list(sys.modules.values())) if file and not is_installed(file)}
    in_use = {folder for file in files for folder in file.parents}
    roots = [Path(entry) for entry in dict.fromkeys(map(os.path.abspath, sys.path)) if not is_installed(entry)]
    groups = [(root, _listing(root)) for root in roots] + _editable_installs(files, roots)

    modules: Modules = []
    room = _ALL_DATA_BYTES if with_data else 0
    for root, tops in groups:
        shipped = {}
        for top in tops:
            for path in _files_to_ship(top, in_use):
                with suppress(OSError):  # what cannot be read here cannot be imported here either
                    data_bytes = 0 if path.suffix == '.py' else path.stat().st_size
                    if data_bytes <= min(_DATA_FILE_BYTES, room):
                        shipped[path.relative_to(root).as_posix()] = path.read_bytes()
                        room -= data_bytes
        modules.append((root, shipped))
    return modules


def _editable_installs(files: set[Path], roots: list[Path]) -> list[tuple[Path, list[Path]]]:
    """The top-level modules among `files` that were found without `sys.path`, each with the folder that holds it."""
    groups = []
    for name, module in list(sys.modules.items()):
        file = _file_of(module)
        if file is None or Path(file) not in files or not name.isidentifier():
            continue
        path = Path(file)
        top = path.parent if path.name == '__init__.py' else path
        if top.stem == name and top.parent not in roots:
            groups.append((top.parent, [top]))
    return groups


def _files_to_ship(top: Path, in_use: set[Path]) -> list[Path]:
    """The files of one top-level module or package. There are none for this library, or for one with compiled code."""
    if top in _OWN_FOLDERS or top.name == 'retiarii_py':
        return []
    files = list(_sources(top, in_use, in_package=False))
    return [] if any(path.suffix in _COMPILED for path in files) else files


def _file_of(module: object) -> str | None:
    file = getattr(module, '__dict__', {}).get('__file__')
    return os.path.abspath(file) if isinstance(file, str) else None


def _listing(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(('.', '__pycache__'))]
    except OSError:
        return []


def _sources(path: Path, in_use: set[Path], in_package: bool) -> Iterator[Path]:
    """The files of a module or a package. A folder with no code directly in it, such as a data set, is not entered."""
    if os.path.isfile(path):
        if in_package or path.suffix == '.py':
            yield path
        return
    if not path.name.isidentifier() or (path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())):
        return
    inside = _listing(path)
    if path in in_use or any(each.suffix == '.py' for each in inside):
        for each in inside:
            yield from _sources(each, in_use, in_package or path / '__init__.py' in inside)
    elif in_package and len(inside) <= _MOST_RESOURCE_FILES:  # a package's templates or settings
        yield from filter(os.path.isfile, inside)


class PinnedSources:
    """An import finder that gives the user's modules the code which they had when it was made."""

    def __init__(self) -> None:
        self._files = {
            str(root / name): data
            for root, files in local_modules(with_data=False)
            for name, data in files.items()
            if name.endswith('.py')
        }
        self._names = {path.parent.name if path.stem == '__init__' else path.stem for path in map(Path, self._files)}

    @classmethod
    def of_this_process(cls) -> PinnedSources:
        """In a worker, those of its run. Elsewhere, what the files hold now."""
        return next((finder for finder in sys.meta_path if isinstance(finder, cls)), None) or cls()

    def install(self) -> None:
        """Have this process import through it."""
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """What the other finders find, with a loader of the pinned code."""
        if name.rpartition('.')[2] not in self._names:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, 'find_spec')]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.origin is not None and type(spec.loader) is SourceFileLoader:
            source = self._files.get(os.path.abspath(spec.origin))
            if source is not None:
                spec.loader = _PinnedLoader(name, spec.origin, source)
        return spec


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        lines = decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source), None, lines, self.path  # tracebacks show the code that ran
        return compile(self._source, self.path, 'exec', dont_inherit=True)
