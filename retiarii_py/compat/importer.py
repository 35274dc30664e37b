"""Answering imports of `nni.retiarii`."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from . import trial_api
from .names import ALL, GONE_MODULES, GONE_NAMES, MODULES

_ROOT = 'nni.retiarii'
_MIGRATION = 'See docs/migration.md of retiarii-py.'


def install() -> None:
    """Make `nni.retiarii`, `nni.trace` and NNI's trial functions resolve to this package, here and in workers.

    NNI need not be installed. If it is, the rest of it works as before. A second call changes nothing.
    """
    from ..engines.workers.payload import worker_hooks

    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    try:
        nni = importlib.import_module('nni')
    except ImportError:
        nni = sys.modules['nni'] = _stand_in()
    trial_api.attach(nni)
    for name in [name for name in sys.modules if _inner_path(name) is not None]:  # those of an installed NNI 2
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())
    importlib.import_module(_ROOT)
    worker_hooks.append(install)


def _stand_in() -> ModuleType:
    """A module `nni` for where NNI is not installed."""

    def missing(name: str) -> NoReturn:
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


def _is_within(module_name: str, package: str) -> bool:
    return module_name == package or module_name.startswith(f'{package}.')


def _inner_path(module_name: str) -> str | None:
    """The part of a module's name after `nni.retiarii`, or `None` if it is elsewhere."""
    return module_name[len(_ROOT) + 1 :] if _is_within(module_name, _ROOT) else None


def _gone(name: str, advice: str) -> ImportError:
    # Not a ModuleNotFoundError, which `from package import module` would replace with a message of its own.
    return ImportError(f'{name} is not supported by retiarii_py. {advice}')


class _Finder(MetaPathFinder, Loader):
    """Makes the modules that `names.MODULES` lists, and refuses those of `GONE_MODULES` with advice."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        inner = _inner_path(fullname)
        if inner is None:
            return None
        if inner in MODULES:
            return ModuleSpec(fullname, self, is_package=True)
        gone = [package for package in GONE_MODULES if _is_within(inner, package)]
        if gone:
            raise _gone(fullname, GONE_MODULES[max(gone, key=len)])  # the nearest package has the best advice
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = _OldModule(module)
        vars(module).update(__getattr__=old.find, __dir__=old.names)


class _OldModule:
    """Looks names up on first use, so that importing `nni.retiarii.evaluator` does not import Lightning."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._name = module.__name__
        self._path = _inner_path(self._name) or ''

    def _homes(self) -> Iterator[tuple[str, list[str]]]:
        """Each of our modules that this one takes names from, with those names."""
        for relative, names in MODULES[self._path].items():
            home = f'retiarii_py.{relative}'
            yield home, _public(home) if names == ALL else names.split()

    def names(self) -> list[str]:
        """The module's `__dir__` and `__all__`."""
        return [name for _, names in self._homes() for name in names]

    def find(self, name: str) -> object:
        """The module's `__getattr__`."""
        if name == '__all__':
            return self.names()
        if name.startswith('__'):  # tools probe for these, which must not import anything
            raise self._no_attribute(name)
        submodule = f'{self._path}.{name}' if self._path else name
        if submodule in MODULES:
            return importlib.import_module(f'{self._name}.{name}')
        for home, names in self._homes():
            if name in names:
                return vars(self._module).setdefault(name, getattr(importlib.import_module(home), name))
        if advice := GONE_NAMES.get(name) or GONE_MODULES.get(submodule):
            raise _gone(f'{self._name}.{name}', advice)
        raise self._no_attribute(name)

    def _no_attribute(self, name: str) -> AttributeError:
        return AttributeError(f'module {self._name!r} has no attribute {name!r}. {_MIGRATION}')


def _public(home: str) -> list[str]:
    module = importlib.import_module(home)
    return getattr(module, '__all__', None) or [name for name in vars(module) if not name.startswith('_')]
