"""The hooks of Lightning 1.x that Lightning 2 refuses, or passes over in silence."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pytorch_lightning as pl

_STAGES = ('training', 'validation', 'test')
_AROUND_EPOCHS = ('on_epoch_start', 'on_epoch_end')


def _has_hook(owner: object, name: str) -> bool:
    """Whether `owner` leaves a method to the trainer. One that another of its methods names is a helper."""
    if not hasattr(type(owner), name):
        return False
    methods = (each for cls in type(owner).__mro__ for each in vars(cls).values() if inspect.isfunction(each))
    return not any(name in method.__code__.co_names for method in methods if method.__name__ != name)


def join_step_ends(module: pl.LightningModule) -> None:
    """Have each step of `module` go on with its `training_step_end` or the like, if it has one."""
    for stage in _STAGES:
        if _has_hook(module, f'{stage}_step_end'):
            vars(module)[f'{stage}_step'] = functools.partial(_step_with_end, module, stage)


def _step_with_end(module: pl.LightningModule, stage: str, *args: object, **kwargs: object) -> Any:
    output = getattr(type(module), f'{stage}_step')(module, *args, **kwargs)
    ended = getattr(module, f'{stage}_step_end')(output)
    return output if ended is None else ended


def whole_training_step(module: pl.LightningModule, *args: object) -> Any:
    """Call the `training_step` of the module's class, and any `training_step_end`."""
    if _has_hook(module, 'training_step_end'):
        return _step_with_end(module, 'training', *args)
    return type(module).training_step(module, *args)


class EpochHooks:
    """A callback that calls `training_epoch_end` and its like, and everyone's `on_epoch_start` and `on_epoch_end`."""

    def __init__(self, module: pl.LightningModule) -> None:
        self._stages = [stage for stage in _STAGES if getattr(type(module), f'{stage}_epoch_end', None)]
        self._outputs: dict[str, defaultdict[int, list[object]]] = {}  # by stage and loader
        vars(module).update({f'{stage}_epoch_end': None for stage in self._stages})  # hides them from Lightning's check

    @staticmethod
    def is_needed(module: pl.LightningModule, callbacks: Iterable[object]) -> bool:
        """Whether `module` or one of the trainer's `callbacks` has such a hook."""
        takes_outputs = any(getattr(type(module), f'{stage}_epoch_end', None) for stage in _STAGES)
        return takes_outputs or any(_has_hook(each, name) for each in (module, *callbacks) for name in _AROUND_EPOCHS)

    def _keep(self, stage: str, output: object, loader: int) -> None:
        if stage in self._stages:
            kept = self._outputs.setdefault(stage, defaultdict(list))[loader]
            if output is not None:
                kept.append(output)

    def _start(self, trainer: Any, module: Any) -> None:
        _call_everyone('on_epoch_start', trainer, module)

    def _end(self, stage: str, trainer: Any, module: Any) -> None:
        if stage in self._stages:
            by_loader = list(self._outputs.pop(stage, {0: []}).values())
            getattr(type(module), f'{stage}_epoch_end')(module, by_loader[0] if len(by_loader) == 1 else by_loader)
        _call_everyone('on_epoch_end', trainer, module)

    on_train_epoch_start = on_validation_epoch_start = on_test_epoch_start = _start

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: object, *_: object, **__: object) -> None:
        self._keep('training', outputs, 0)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: object, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._keep('validation', outputs, dataloader_idx)

    def on_test_batch_end(
        self, trainer: Any, module: Any, outputs: object, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._keep('test', outputs, dataloader_idx)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end('training', trainer, module)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end('validation', trainer, module)

    def on_test_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end('test', trainer, module)


def _call_everyone(hook: str, trainer: Any, module: Any) -> None:
    for callback in trainer.callbacks:
        if _has_hook(callback, hook):
            getattr(callback, hook)(trainer, module)
    if _has_hook(module, hook):
        getattr(module, hook)()
