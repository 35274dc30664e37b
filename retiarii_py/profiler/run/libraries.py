"""Adapt other libraries to a followed run, whether they were imported before it or are imported by it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from ..._util.calls import Function
from ..._util.frames import is_installed
from ..._util.state import Patch, patched
from ..._util.torch_compat import without_dispatch_modes, without_function_modes
from . import trainers
from .data import DataCache
from .distributed import refuse
from .files import Overlay
from .loops import Loops, steps_in
from .recorder import RunRecorder
from .scope import Inert

# Experiment trackers, whose public functions and these classes do nothing.
_TRACKERS = {
    'wandb': (),
    'mlflow': ('MlflowClient',),
    'comet_ml': ('Experiment', 'OfflineExperiment', 'ExistingExperiment'),
    'neptune': ('Run',),
    'clearml': ('Task',),
    'aim': ('Run',),
    'trackio': (),
    'swanlab': (),
    'torch.utils.tensorboard': ('SummaryWriter',),
    'tensorboardX': ('SummaryWriter',),
}

_HUB_WRITERS = (
    *('create_commit', 'preupload_lfs_files', 'upload_file', 'upload_folder', 'upload_large_folder'),
    *('delete_file', 'delete_files', 'delete_folder', 'super_squash_history'),
    *('create_repo', 'move_repo', 'delete_repo', 'create_branch', 'delete_branch', 'create_tag', 'delete_tag'),
)


def _forget(module: ModuleType) -> None:
    package, _, name = module.__name__.rpartition('.')
    sys.modules.pop(module.__name__, None)
    if package in sys.modules:
        vars(sys.modules[package]).pop(name, None)


def _switch_off(progress_bar: weakref.ref[Any]) -> None:
    """One that the run left open would be drawn when it is collected."""
    if (bar := progress_bar()) is not None:
        bar.disable = True


class Libraries:
    """Applies each library's patches once it is there. An installed library is imported as if nothing were followed."""

    def __init__(self, recorder: RunRecorder, loops: Loops, overlay: Overlay, data: DataCache) -> None:
        self._recorder = recorder
        self._scope = recorder.scope
        self._loops = loops
        self._overlay = overlay
        self._data = data
        self._undo = contextlib.ExitStack()
        self._has_misled_module = False
        self._datasets: set[type] = set()
        self._waiting: dict[str, Callable[[Any], list[Patch]]] = {
            **dict.fromkeys(_TRACKERS, self._tracker),
            'tqdm.std': self._progress_bar,
            'pytorch_lightning': self._lightning,
            'lightning.pytorch': self._lightning,
            'transformers.trainer': lambda module: trainers.transformers_trainer_patches(module, loops),
            'transformers.modeling_utils': lambda module: trainers.transformers_model_patches(module, loops),
            'transformers.utils.import_utils': lambda module: trainers.forget_devices(module, self._undo),
            'accelerate.state': trainers.accelerate_patches,
            'torch.distributed.fsdp': self._sharding,
            'torch.onnx': lambda module: [self._scope.answer(module, 'export', Inert())],
            'safetensors.torch': self._safetensors,
            'transformers.tokenization_utils_base': lambda module: [
                self._scope.answer(module.PreTrainedTokenizerBase, 'save_pretrained', ())
            ],
            'huggingface_hub.hf_api': self._hub,
            'numpy.random': lambda module: [self._scope.wrap(module, 'choice', self._draw)],
            'cv2': lambda module: [self._scope.answer(module, 'imwrite', True)],
        }

    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        """Keep the patches in place."""
        with without_dispatch_modes():  # its first use imports modules, and `_import` needs it for every import
            pass
        with self._undo, patched([self._scope.wrap(SourceFileLoader, 'exec_module', self._import)]):
            self._adapt_new()
            yield

    def _import(self, original: Function, loader: SourceFileLoader, module: ModuleType) -> None:
        if is_installed(loader.path):
            with self._scope.paused(), without_function_modes(), without_dispatch_modes():
                original(loader, module)
        else:
            self._import_users(original, loader, module)
        with self._scope.paused():
            self._adapt_new()

    def _import_users(self, original: Function, loader: SourceFileLoader, module: ModuleType) -> None:
        """A module that has seen the GPU is imported anew after the run, and so are later ones, which may copy it."""
        storages = self._recorder.log.storages
        before = (self._scope.gpu_queries, len(storages))
        self._loops.watch_globals(vars(module))
        original(loader, module)
        self._has_misled_module |= before != (self._scope.gpu_queries, len(storages))
        if self._has_misled_module:
            self._undo.callback(_forget, module)

    def _adapt_new(self) -> None:
        for name in [name for name in self._waiting if name in sys.modules]:
            self._undo.enter_context(patched(self._waiting.pop(name)(sys.modules[name])))
        self._undo.enter_context(patched(self._data.patches(self._recorder, self._overlay, self._datasets)))

    def _tracker(self, module: ModuleType) -> list[Patch]:
        public = {name: value for name, value in vars(module).items() if not name.startswith('_')}
        functions = [name for name, value in public.items() if inspect.isroutine(value)]
        patches = [self._scope.answer(module, name, Inert()) for name in functions]
        for name in public.keys() & _TRACKERS[module.__name__]:
            patches += self._inert_class(public[name])
        return patches

    def _inert_class(self, cls: type) -> list[Patch]:
        """Its methods are replaced, since code may have imported the class by name."""
        methods = [name for name in dir(cls) if not name.startswith('_') and inspect.isroutine(getattr(cls, name))]
        patches = [self._scope.answer(cls, '__init__')]
        for name in methods:
            owner, _, replacement = self._scope.answer(cls, name, Inert())
            is_bound = isinstance(inspect.getattr_static(cls, name), classmethod | staticmethod)
            patches.append((owner, name, staticmethod(replacement) if is_bound else replacement))  # type: ignore[arg-type]
        return patches

    def _lightning(self, package: ModuleType) -> list[Patch]:
        return trainers.LightningAdapter(package, self._loops, self._undo).patches()

    def _sharding(self, module: Any) -> list[Patch]:
        sharders = [(module.FullyShardedDataParallel, '__init__'), (module, 'fully_shard')]
        return [self._scope.wrap(owner, name, refuse) for owner, name in sharders]

    def _safetensors(self, module: ModuleType) -> list[Patch]:
        return [self._overlay.redirect(module, 'serialize_file'), self._overlay.redirect_reading(module, 'safe_open')]

    def _hub(self, module: Any) -> list[Patch]:
        """No repository changes. The module's functions are methods that were bound beforehand."""
        places = itertools.product((module, module.HfApi), _HUB_WRITERS)
        return [self._scope.answer(owner, name, Inert()) for owner, name in places if hasattr(owner, name)]

    def _draw(self, original: Function, a: object, size: object = None, replace: bool = True, p: Any = None) -> object:
        """`numpy.random.choice`. The stand-ins for a model's probabilities do not add up to 1."""
        if p is not None and self._recorder.has_improvised:
            p = sys.modules['numpy'].asarray(p, dtype=float)
            p = p / p.sum()
        return original(a, size, replace, p)

    def _progress_bar(self, module: Any) -> list[Patch]:
        def iterate(original: Function, bar: Any) -> object:
            steps = steps_in(bar.iterable)
            return original(bar) if steps is None else self._loops.shortened(steps)

        def construct(original: Function, bar: Any, *args: object, **kwargs: object) -> None:
            original(bar, *args, **kwargs)
            self._undo.callback(_switch_off, weakref.ref(bar))

        return [
            self._scope.wrap(module.tqdm, '__iter__', iterate),
            self._scope.wrap(module.tqdm, '__init__', construct),
        ]
