"""Answering imports of `nni.retiarii`, and of the rest of NNI 2."""

from __future__ import annotations

import functools
import importlib
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from . import trial_api
from .names import (
    ALL,
    BORROWED,
    GONE_NAMES,
    NOT_RETIARII,
    OLDER_NAMES,
    OTHER_MODULES,
    OTHER_NAMES,
    advice_for,
    homes_of,
    is_within,
)
from .nas_version import NasVersion, version_meant_by
from .refusal import refused

_MIGRATION = 'See docs/migration.md of retiarii-py.'


def install(nas: NasVersion | None = None) -> None:
    """Make `nni.retiarii`, `nni.trace` and NNI's trial functions resolve to this package, here and in workers.

    NNI need not be installed. If it is, the rest of it works as before. A second call changes nothing.

    Args:
        nas: Whose `nni.nas` the program means: 2 for that of NNI 2.9 and 2.10, which resolves to this package too, or
            3 for that of the installed NNI 3.0. By default it is read from the names that the program uses.
    """
    namespaces = sys._getframe(1).f_globals, vars(sys.modules['__main__'])
    install_for([Path(each['__file__']) for each in namespaces if each.get('__file__')], nas)


def install_for(scripts: Sequence[Path], nas: NasVersion | None) -> NasVersion:
    """`install` for the program that starts in `scripts`. Returns whose `nni.nas` it has."""
    from ..engines.workers.payload import worker_hooks

    if nas not in (None, 2, 3):
        raise ValueError(f'nas must be 2, 3 or None, not {nas!r}.')
    for finder in sys.meta_path:
        if isinstance(finder, _Finder):
            if nas not in (None, finder.nas):
                raise RuntimeError(f"nni.nas is NNI {finder.nas}'s already. Pass nas={nas} to the first install().")
            return finder.nas
    try:
        nni = importlib.import_module('nni')
    except ImportError:
        nni = sys.modules['nni'] = _stand_in()
    nni3_folder = Path(nni.__path__[0]) if nni.__version__.startswith('3.') else None
    if nni3_folder is None:
        if nas == 3:
            raise ImportError("NNI 3's nni.nas needs NNI 3.0: pip install 'retiarii-py[nni]'.")
        nas = 2
    elif nas is None:
        nas = 3 if 'nni.nas' in sys.modules else version_meant_by(scripts)
    trial_api.attach(nni)
    finder = _Finder(nas, nni3_folder)
    for name in list(filter(finder.replaces, sys.modules)):  # those of an installed NNI
        del sys.modules[name]
    sys.meta_path.insert(0, finder)
    for package in finder.packages:
        importlib.import_module(package)
    worker_hooks.append(functools.partial(install, nas))
    return nas


def _stand_in() -> ModuleType:
    """A module `nni` for where NNI is not installed."""

    def missing(name: str) -> object:
        if name in OTHER_MODULES:
            return importlib.import_module(f'nni.{name}')
        if name in OTHER_NAMES:
            return vars(nni).setdefault(name, refused('nni', name, NOT_RETIARII))
        raise AttributeError(f'nni.{name} is not part of Retiarii, and NNI is not installed. {_MIGRATION}')

    nni = ModuleType('nni', 'The part of NNI that Retiarii scripts use, provided by retiarii_py.')
    vars(nni).update(__spec__=ModuleSpec('nni', None, is_package=True), __path__=[], __getattr__=missing)
    vars(nni)['__version__'] = '2.10.1'  # the interface that is offered
    _log_to_console()
    return nni


def _log_to_console() -> None:
    """Importing NNI sends its logger to the console, and scripts rely on that."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter('[%(asctime)s] %(message)s', '%Y-%m-%d %H:%M:%S'))
    logger = logging.getLogger('nni')
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False


class _Finder(MetaPathFinder, Loader):
    """Makes the modules that `names` lists, both those that are supported and those that are gone."""

    def __init__(self, nas: NasVersion, nni3_folder: Path | None) -> None:
        self.nas = nas
        self.packages = ('nni.retiarii', 'nni.nas') if nas == 2 else ('nni.retiarii',)
        self._nni3_folder = nni3_folder

    def replaces(self, name: str) -> bool:
        """Whether the module `name` is ours even if an installed NNI has one."""
        return any(is_within(name, package) for package in self.packages)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.replaces(fullname):
            is_of_nni2 = self.nas == 2 and any(is_within(fullname, f'nni.{name}') for name in OTHER_MODULES)
            if not is_of_nni2 or PathFinder.find_spec(fullname, path):
                return None
        if is_within(fullname, 'nni.nas.hub'):
            return ModuleSpec(fullname, _HubAlias(), is_package=True)
        is_listed = homes_of(fullname) is not None
        if not is_listed and self._nni3_folder and is_within(fullname, 'nni.retiarii.hub.pytorch'):
            from .hub import find_in_hub

            return find_in_hub(fullname, self._nni3_folder)
        is_gone = not is_listed and advice_for(fullname) and not _is_offered(fullname)
        return ModuleSpec(fullname, self, is_package=True) if is_listed or is_gone else None

    def exec_module(self, module: ModuleType) -> None:
        old = _OldModule(module)
        vars(module).update(__getattr__=old.find, __dir__=old.names)


def _is_offered(fullname: str) -> bool:
    """Whether this is the name of a class or function. `mock.patch` tries to import those, which must not hide them."""
    parent, _, name = fullname.rpartition('.')
    return homes_of(parent) is not None and parent in sys.modules and name in sys.modules[parent].__all__


class _HubAlias(Loader):
    """Gives a module of `nni.retiarii.hub` its second name, under `nni.nas.hub`."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.replace('nni.nas', 'nni.retiarii', 1))


class _OldModule:
    """Looks names up on first use, so that importing `nni.retiarii.evaluator` does not import Lightning."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._name = module.__name__

    def _homes(self) -> Iterator[tuple[str, list[str]]]:
        """Each module that this one takes names from, with those names."""
        for path, names in (homes_of(self._name) or {}).items():
            home = path if is_within(path, 'nni') else f'retiarii_py.{path}'
            yield home, _public(home) if names == ALL else names.split()

    def _borrowed(self) -> Iterator[tuple[str, list[str]]]:
        """The same for the names that it has without listing them. Outside Retiarii they mean other things."""
        if advice_for(self._name) != NOT_RETIARII:
            yield from ((f'retiarii_py.{path}', names.split()) for path, names in BORROWED.items())

    def names(self) -> list[str]:
        """The module's `__dir__` and `__all__`."""
        return [name for _, names in self._homes() for name in names]

    def find(self, name: str) -> object:
        """The module's `__getattr__`."""
        if name == '__all__':
            return self.names()
        if name.startswith('__'):  # tools probe for these, which must not import anything
            raise self._no_attribute(name)
        submodule = f'{self._name}.{name}'
        if homes_of(submodule) is not None:
            return importlib.import_module(submodule)
        current_name = OLDER_NAMES.get(name, name)
        for home, names in itertools.chain(self._homes(), self._borrowed()):
            if current_name in names:
                return vars(self._module).setdefault(name, getattr(importlib.import_module(home), current_name))
        if advice_for(submodule) != advice_for(self._name):  # a module with advice of its own
            return importlib.import_module(submodule)
        advice = GONE_NAMES.get(name)
        if advice is None and not name.startswith('_'):  # tools probe for these too
            advice = advice_for(self._name)
        if advice is None:
            raise self._no_attribute(name)
        return vars(self._module).setdefault(name, refused(self._name, name, advice))

    def _no_attribute(self, name: str) -> AttributeError:
        return AttributeError(f'module {self._name!r} has no attribute {name!r}. {_MIGRATION}')


def _public(home: str) -> list[str]:
    module = importlib.import_module(home)
    return getattr(module, '__all__', None) or [name for name in vars(module) if not name.startswith('_')]
