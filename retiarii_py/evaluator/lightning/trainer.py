"""A `Trainer` that is set up where and when it trains."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import pytorch_lightning as pl
import torch

from ..._util.checks import nearest_name
from ...space import trace
from .cluster import leave_the_job, plugins_for_trial
from .legacy import OLD_ARGUMENTS, adapt_hooks, modern_keywords, modernized

_PACKAGES = {'pytorch_lightning': 'pytorch_lightning', 'lightning': 'lightning.pytorch'}
_ADVICE = r'.*(does not have many workers|smaller than the logging interval|LeafSpec|exists and is not empty|`srun`)'
# A script may assign these later, on the trainer or on its `fit_loop`.
_ADJUSTABLE = (
    'accumulate_grad_batches', 'check_val_every_n_epoch', 'gradient_clip_algorithm', 'gradient_clip_val',
    'limit_train_batches', 'limit_val_batches', 'log_every_n_steps', 'max_epochs', 'max_steps', 'min_epochs',
    'min_steps', 'num_sanity_val_steps', 'reload_dataloaders_every_n_epochs', 'val_check_interval',
)  # fmt: skip


@trace
class Trainer(pl.Trainer):
    """Lightning's `Trainer`. Its arguments may be `ValueChoice`s, and those of Lightning 1.x, such as `gpus`, work.

    It looks for devices only when it is first used, so a machine without a GPU can describe a trial that needs one.

    Args:
        **arguments: Those of `pytorch_lightning.Trainer`.
    """

    callbacks: list[pl.Callback]

    def __init__(self, **arguments: Any) -> None:
        known = {*inspect.signature(pl.Trainer).parameters, *OLD_ARGUMENTS}
        for name in arguments.keys() - known:
            nearest = nearest_name(name, known)
            hint = f' Did you mean {nearest!r}?' if nearest else ''
            raise TypeError(f'Trainer takes no argument {name!r}.{hint}')
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        """Runs Lightning's constructor when an attribute is first missed. `_own_callbacks` marks that it has run."""
        fields = vars(self)
        if name.startswith(('__', 'trace_')) or '_own_callbacks' in fields or '_arguments' not in fields:
            raise AttributeError(f'{type(self).__name__!r} object has no attribute {name!r}')
        assigned = adjustments(self)
        fields['_own_callbacks'] = []
        try:
            pl.Trainer.__init__(self, **modernized(self._arguments | assigned))
        except BaseException:
            del fields['_own_callbacks']
            raise
        fields['_own_callbacks'] = list(self.callbacks)
        fields['_unadjusted'] = {key: value for key, value in _adjustable(self).items() if key not in assigned}
        return getattr(self, name)

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, and also with the keywords and hooks of Lightning 1.x."""
        if checkpoint := setting(self, 'resume_from_checkpoint'):
            kwargs.setdefault('ckpt_path', checkpoint)
        with self._calling_old_hooks(model):
            super().fit(model, *args, **modern_keywords('fit', kwargs))

    def validate(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Lightning's, and also with the keywords and hooks of Lightning 1.x."""
        with self._calling_old_hooks(model):
            return super().validate(model, *args, **modern_keywords('validate', kwargs))

    def test(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Lightning's, and also with the keywords and hooks of Lightning 1.x."""
        with self._calling_old_hooks(model):
            return super().test(model, *args, **modern_keywords('test', kwargs))

    @contextmanager
    def _calling_old_hooks(self, model: object) -> Iterator[None]:
        module = self.lightning_module if model is None else model
        needed = adapt_hooks(module, self.callbacks) if isinstance(module, pl.LightningModule) else []
        adapters = [callback_class(each, pl)(module) for each in needed]
        self.callbacks[:0] = adapters
        try:
            yield
        finally:
            self.callbacks[:] = [each for each in self.callbacks if each not in adapters]


def package_of(thing: object, base: str) -> ModuleType | None:
    """`pytorch_lightning` or `lightning.pytorch`: the one that has the class named `base` that `thing` derives from."""
    for cls in type(thing).__mro__:
        if cls.__name__ == base and (name := _PACKAGES.get(cls.__module__.partition('.')[0])):
            return importlib.import_module(name)
    return None


def is_lightnings(cls: type) -> bool:
    """Whether `cls` comes with either Lightning package."""
    return cls.__module__.partition('.')[0] in _PACKAGES


@functools.cache
def callback_class(hooks: type, package: ModuleType) -> Any:
    """`hooks` as a `Callback` of `package`. The two packages refuse each other's."""
    return type(hooks.__name__, (hooks, package.Callback), {})


def setting(trainer: object, name: str) -> Any:
    """An argument of a trainer, or `None` for the default. One of ours is not set up for this."""
    if not isinstance(trainer, Trainer):
        return getattr(trainer, name, None)
    return adjustments(trainer).get(name, trainer._arguments.get(name))


def adjustments(trainer: object) -> dict[str, Any]:
    """The settings that have been assigned since one of our trainers was made. It is not set up for this."""
    if not isinstance(trainer, Trainer):
        return {}
    fields = vars(trainer)
    if '_own_callbacks' not in fields:
        logger = {'logger': trainer.loggers or False} if '_loggers' in fields else {}
        return {name: fields[name] for name in _ADJUSTABLE if name in fields} | logger
    now = _adjustable(trainer)
    return {name: value for name, value in now.items() if (name, value) not in fields.get('_unadjusted', now).items()}


def _adjustable(trainer: pl.Trainer) -> dict[str, Any]:
    """The settings that a script may assign, as the arguments that would give them."""
    return {name: getattr(trainer, name) for name in _ADJUSTABLE} | {'logger': list(trainer.loggers) or False}


def callbacks_of(trainer: Any) -> list[Any]:
    """The callbacks that the user gave a trainer. One of ours is not set up for this."""
    if not isinstance(trainer, Trainer):
        return list(trainer.callbacks)
    given = trainer._arguments.get('callbacks') or []
    fields = vars(trainer)
    added = [each for each in fields.get('callbacks', []) if each not in fields['_own_callbacks']]
    return [*(given if isinstance(given, (list, tuple)) else [given]), *added]


def new_trainer(template: Any, package: ModuleType, directory: Path | None, callbacks: list[pl.Callback]) -> Any:
    """An unused trainer like `template`, with more callbacks. With a `directory`, it is quiet and writes only there."""
    if not isinstance(template, Trainer):
        return _copied(template, package, directory, callbacks)
    arguments = modernized(template._arguments | adjustments(template))
    own = callbacks_of(template)
    if directory is not None:
        arguments.setdefault('default_root_dir', directory)
        switches = {
            'enable_model_summary': package.callbacks.ModelSummary,
            'enable_progress_bar': package.callbacks.ProgressBar,
            'enable_checkpointing': package.callbacks.Checkpoint,
        }
        for switch, kind in switches.items():  # each is off, unless the user gave a callback that needs it
            arguments.setdefault(switch, any(isinstance(callback, kind) for callback in own))
        if arguments.setdefault('devices', 1) != 1 and arguments.get('strategy', 'auto') in ('auto', 'ddp'):
            arguments['strategy'] = 'ddp_fork' if _several(arguments['devices']) else 'auto'  # 'ddp' reruns the program
        arguments['plugins'] = plugins_for_trial(arguments.get('plugins'), arguments.get('strategy'), package)
    trainer = package.Trainer(**{**arguments, 'callbacks': [*own, *callbacks]})
    if directory is not None:
        leave_the_job(trainer, package)
    return trainer


def _several(devices: int | str | list[int] | tuple[int, ...]) -> bool:
    """Whether a trainer's `devices` means more than one."""
    if devices in ('auto', -1, '-1'):
        return torch.cuda.device_count() > 1
    if isinstance(devices, (list, tuple)):
        return len(devices) > 1
    return ',' in str(devices) or int(devices) > 1


def _copied(template: Any, package: ModuleType, directory: Path | None, callbacks: list[pl.Callback]) -> Any:
    trainer = copy.deepcopy(template)
    trainer.callbacks.extend(callbacks)
    if directory is not None:
        leave_the_job(trainer, package)
        root = trainer.default_root_dir
        trainer._default_root_dir = str(directory)
        for logger in trainer.loggers:
            for name in ('_root_dir', '_save_dir'):  # the default logger was made with the old directory
                if str(getattr(logger, name, None)) == root:
                    setattr(logger, name, str(directory))
    return trainer


@contextmanager
def well_behaved(quiet: bool) -> Iterator[None]:
    """Let Ctrl-C out as itself, where Lightning ignores it from then on and exits. `quiet` drops banners and tips."""
    names = ('pytorch_lightning', 'lightning.pytorch', 'lightning_fabric', 'lightning.fabric') if quiet else ()
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    handler = signal.getsignal(signal.SIGINT)
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            if quiet:
                warnings.filterwarnings('ignore', _ADVICE)
            yield
    except SystemExit as exit:
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
        raise exit.__context__ from None
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
