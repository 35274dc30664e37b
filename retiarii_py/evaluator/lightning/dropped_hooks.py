"""The hooks of Lightning 1.x that Lightning 2 refuses, or passes over in silence."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import pytorch_lightning as pl

from ..._util.bytecode import names_in
from ..._util.state import patched

_STAGES = ('training', 'validation', 'test')
_AROUND_EPOCHS = ('on_epoch_start', 'on_epoch_end')


def _has_hook(owner: object, name: str, argument_count: int) -> bool:
    """Whether `owner` leaves a method to the trainer. One that it uses itself, or with other arguments, is a helper."""
    hook = getattr(type(owner), name, None)
    if hook is None:
        return False
    try:
        inspect.signature(getattr(owner, name)).bind(*[None] * argument_count)
    except TypeError:
        return False
    # `test_step_end` often hands over to `validation_step_end`, which is no less a hook for that.
    other_stages = [stage for stage in _STAGES if not name.startswith(stage)] if name.endswith('_step_end') else []
    passed_over = {name, *(f'{stage}_{step}' for stage in other_stages for step in ('step', 'step_end'))}
    methods = (method for key, method in _methods_of(owner) if key not in passed_over)
    return not any(method is hook or name in _names_in(method) for method in methods)


def _methods_of(owner: object) -> list[tuple[str, FunctionType]]:
    return [(key, each) for cls in type(owner).__mro__ for key, each in vars(cls).items() if inspect.isfunction(each)]


def _names_in(method: FunctionType) -> set[str]:
    undecorated = inspect.unwrap(method)
    return names_in((undecorated if inspect.isfunction(undecorated) else method).__code__)


def _with_base_hook(owner: object, name: str) -> AbstractContextManager[None]:
    """For the call of a hook that may call `super()`'s, which was empty in 1.x and is gone."""
    base = [cls for cls in type(owner).__mro__ if cls.__name__ in ('LightningModule', 'Callback')][-1]
    return patched([(base, name, lambda *args, **kwargs: None)])


def has_step_end(module: pl.LightningModule, stage: str) -> bool:
    """Whether `module` has a `training_step_end` or the like. This reads all of its methods, so ask only once."""
    return _has_hook(module, f'{stage}_step_end', 1)


def join_step_ends(module: pl.LightningModule) -> None:
    """Have each step of `module` go on with its `training_step_end` or the like, if it has one."""
    for stage in _STAGES:
        if has_step_end(module, stage):
            vars(module)[f'{stage}_step'] = functools.partial(step_with_end, module, stage)


def step_with_end(module: pl.LightningModule, stage: str, *args: object, **kwargs: object) -> Any:
    """Call that stage's step of the module's class, and then its end."""
    output = getattr(type(module), f'{stage}_step')(module, *args, **kwargs)
    hook = f'{stage}_step_end'
    with _with_base_hook(module, hook):
        ended = getattr(module, hook)(output)
    return output if ended is None else ended


class EpochHooks:
    """A callback that calls `training_epoch_end` and its like, and everyone's `on_epoch_start` and `on_epoch_end`."""

    def __init__(self, module: pl.LightningModule) -> None:
        self._stages = [stage for stage in _STAGES if getattr(type(module), f'{stage}_epoch_end', None)]
        self._outputs: dict[str, defaultdict[int, list[object]]] = {}  # by stage and loader
        vars(module).update({f'{stage}_epoch_end': None for stage in self._stages})  # hides them from Lightning's check

    @staticmethod
    def is_needed(module: pl.LightningModule, callbacks: Sequence[object]) -> bool:
        """Whether `module` or one of the trainer's `callbacks` has such a hook."""
        takes_outputs = any(getattr(type(module), f'{stage}_epoch_end', None) for stage in _STAGES)
        return takes_outputs or any(_owners_of(name, module, callbacks) for name in _AROUND_EPOCHS)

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
            hook = f'{stage}_epoch_end'
            with _with_base_hook(module, hook):
                getattr(type(module), hook)(module, by_loader[0] if len(by_loader) == 1 else by_loader)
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


def _owners_of(hook: str, module: object, callbacks: Sequence[object]) -> list[object]:
    """Those who wait for the trainer to call `hook`. A callback that names it but lacks it calls the module's."""
    owners = [each for each in callbacks if _has_hook(each, hook, 2)]
    if not _has_hook(module, hook, 0):
        return owners
    others = (method for each in callbacks if not hasattr(type(each), hook) for _, method in _methods_of(each))
    return owners if any(hook in _names_in(method) for method in others) else [*owners, module]


def _call_everyone(hook: str, trainer: Any, module: Any) -> None:
    for owner in _owners_of(hook, module, trainer.callbacks):
        arguments = () if owner is module else (trainer, module)
        with _with_base_hook(owner, hook):
            getattr(owner, hook)(*arguments)
