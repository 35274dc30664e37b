"""Old module paths, which pickles and users' imports still name.

When a class or function that can be in a pickle moves or is renamed, add a line to one of the two tables.
All paths in them are relative to `retiarii_py`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PREFIX = 'retiarii_py.'

MODULES = {
    'engines.payload': 'engines.workers.payload',
    'engines.placement': 'engines.gpu.placement',
    'experiment.store': 'store.store',
    'oneshot.batch_norm': 'oneshot.supernet.batch_norm',
    'oneshot.cells': 'oneshot.supernet.cells',
    'oneshot.choices': 'oneshot.supernet.choices',
    'oneshot.controller': 'oneshot.policies.controller',
    'oneshot.following': 'oneshot.supernet.adaptive_width',
    'oneshot.masking': 'oneshot.supernet.masking',
    'oneshot.mixer': 'oneshot.supernet.mixer',
    'oneshot.mixing': 'oneshot.supernet.mixing',
    'oneshot.selection': 'oneshot.supernet.selection',
    'oneshot.sized': 'oneshot.supernet.sized',
    'oneshot.slicing': 'oneshot.supernet.slicing',
    'profiler.allocator': 'profiler.cuda.allocator',
    'profiler.log': 'profiler.recording.log',
    'profiler.memo': 'profiler.recording.memo',
    'profiler.replay': 'profiler.cuda.replay',
    'space.errors': 'errors',
    'strategy.bruteforce': 'strategy',
    'strategy.samplers': 'strategy',
}
"""Modules that are gone, and the module that has their names now."""

NAMES = {
    'engines.base.WorkerError': 'errors.WorkerError',
    'engines.placement.Policy': 'engines.gpu.placement.PlacementRules',
    'engines.ray.TOKEN_FILE': 'engines.ray.host.TOKEN_FILE',
    'experiment.store.StoreError': 'errors.StoreError',
    'oneshot.following.Follower': 'oneshot.supernet.adaptive_width.AdaptiveWidth',
    'oneshot.slicing.Kind': 'oneshot.supernet.slicing.LayerSizes',
    'oneshot.supernet.Supernet': 'oneshot.supernet.supernet.Supernet',
    'profiler.allocator.Block': 'profiler.cuda.allocator.MemoryBlock',
    'profiler.allocator.Segment': 'profiler.cuda.allocator.MemorySegment',
    'profiler.log.Kind': 'profiler.recording.log.MemoryKind',
    'profiler.replay.Replay': 'profiler.cuda.replay.AllocatorTrace',
    'profiler.support.UnsupportedOperation': 'errors.UnsupportedOperation',
    'space.blueprint.Blueprints': 'space.branches.Blueprints',
    'space.context.NoContextError': 'errors.NoContextError',
}
"""Names that were renamed, or that left their module. If that module still exists, it must define no `__getattr__`."""

_OLD_HOMES = {*MODULES, *(path.rpartition('.')[0] for path in NAMES)}


def _look_up(old_module: str, name: str) -> object:
    """What `name` of `old_module` is today."""
    if f'{old_module}.{name}' in NAMES:
        new_module, _, new_name = NAMES[f'{old_module}.{name}'].rpartition('.')
        return getattr(importlib.import_module(_PREFIX + new_module), new_name)
    if old_module in MODULES and not name.startswith('__'):
        return getattr(importlib.import_module(_PREFIX + MODULES[old_module]), name)
    raise AttributeError(f'module {_PREFIX + old_module!r} has no attribute {name!r}')


def _forward_missing_names(module: ModuleType) -> None:
    vars(module)['__getattr__'] = functools.partial(_look_up, module.__name__.removeprefix(_PREFIX))


class _GoneModuleLoader(Loader):
    """Makes an empty module that takes all its names from the tables."""

    def exec_module(self, module: ModuleType) -> None:
        _forward_missing_names(module)


class _KeptModuleLoader(SourceFileLoader):
    """Loads a module from its file, as usual. Only the names that it lacks come from the tables."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward_missing_names(module)


class OldPathFinder(MetaPathFinder):
    """Answers imports of the old modules in the tables, and of no others. It belongs first in `sys.meta_path`."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not fullname.startswith(_PREFIX) or fullname.removeprefix(_PREFIX) not in _OLD_HOMES:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None:
            return ModuleSpec(fullname, _GoneModuleLoader())
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _KeptModuleLoader(fullname, spec.loader.path)
        return spec
