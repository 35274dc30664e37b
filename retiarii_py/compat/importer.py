"""Answering imports of `nni.retiarii`."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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
    for name in [name for name in sys.modules if _path(name) is not None]:  # those of an installed NNI 2
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())
    importlib.import_module(_ROOT)
    worker_hooks.append(install)


def _stand_in() -> ModuleType:
    def missing(name: str) -> Any:
        raise AttributeError(f'nni.{name} is not part of Retiarii, and NNI is not installed. {_MIGRATION}')

    nni = ModuleType('nni', 'The part of NNI that Retiarii scripts use, provided by retiarii_py.')
    vars(nni).update(__spec__=ModuleSpec('nni', None, is_package=True), __path__=[], __getattr__=missing)
    vars(nni)['__version__'] = '2.10.1'  # the interface that is offered
    logger = logging.getLogger('nni')  # importing NNI sends this logger to the console, and scripts rely on that
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := logging.StreamHandler(sys.stdout))
    handler.setFormatter(logging.Formatter('[%(asctime)s] %(message)s', '%Y-%m-%d %H:%M:%S'))
    logger.propagate = False
    return nni


def _path(module_name: str) -> str | None:
    """The part of a module's name after `nni.retiarii`, or `None` if it is elsewhere."""
    return module_name[len(_ROOT) + 1 :] if f'{module_name}.'.startswith(f'{_ROOT}.') else None


def _gone(name: str, advice: str) -> ImportError:
    # Not a ModuleNotFoundError, which `from package import module` would replace with a message of its own.
    return ImportError(f'{name} is not supported by retiarii_py. {advice}')


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (inner := _path(fullname)) is None:
            return None
        if inner in MODULES:
            return ModuleSpec(fullname, self, is_package=True)
        if owners := [each for each in GONE_MODULES if f'{inner}.'.startswith(f'{each}.')]:
            raise _gone(fullname, GONE_MODULES[max(owners, key=len)])
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = _OldModule(module)
        vars(module).update(__getattr__=old.find, __dir__=old.names)


class _OldModule:
    """Looks names up on first use, so that importing `nni.retiarii.evaluator` does not import Lightning."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._name = module, module.__name__
        self._path = _path(self._name) or ''

    def _homes(self) -> Iterator[tuple[str, list[str]]]:
        for home, names in MODULES[self._path].items():
            yield f'retiarii_py.{home}', _public(f'retiarii_py.{home}') if names == ALL else names.split()

    def names(self) -> list[str]:
        return [name for _, names in self._homes() for name in names]

    def find(self, name: str) -> Any:
        if name == '__all__':
            return self.names()
        if not name.startswith('__'):
            if f'{self._path}.{name}'.lstrip('.') in MODULES:
                return importlib.import_module(f'{self._name}.{name}')
            for home, names in self._homes():
                if name in names:
                    return vars(self._module).setdefault(name, getattr(importlib.import_module(home), name))
            if advice := GONE_NAMES.get(name) or GONE_MODULES.get(f'{self._path}.{name}'.lstrip('.')):
                raise _gone(f'{self._name}.{name}', advice)
        raise AttributeError(f'module {self._name!r} has no attribute {name!r}. {_MIGRATION}')


def _public(home: str) -> list[str]:
    module = importlib.import_module(home)
    return getattr(module, '__all__', None) or [name for name in vars(module) if not name.startswith('_')]
