"""Hooks in the form of Lightning 1.x, which also passed the number of the optimizer or of the data loader."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .dropped_hooks import has_step_end, step_with_end

# For each hook: how many arguments it has in Lightning 2, and where among them 1.x had the optimizer's number.
_INDEXED = {
    'backward': (1, 2),
    'configure_gradient_clipping': (3, 1),
    'lr_scheduler_step': (2, 1),
    'on_before_optimizer_step': (1, 1),
    'optimizer_step': (4, 3),
    'optimizer_zero_grad': (3, 3),
}
# These had a last argument, the loader's number, which Lightning 2 passes only if there are several or not at all.
_WITH_LOADER = {
    'on_train_batch_start': 2,
    'on_train_batch_end': 3,
    'on_validation_batch_start': 2,
    'on_validation_batch_end': 3,
    'on_test_batch_start': 2,
    'on_test_batch_end': 3,
}
_CALLBACK_ARGUMENTS = 2  # the trainer and the module, which come first


def pass_indices(module: pl.LightningModule, callbacks: Sequence[pl.Callback]) -> None:
    """Let Lightning 2 call those hooks of `module` and `callbacks` that take 1.x's arguments."""
    for name, (count, _) in _INDEXED.items():
        parameters = _parameters(module, name)
        if 'optimizer_idx' in parameters or (len(parameters) > count and _is_required(parameters, _INDEXED[name][1])):
            vars(module)[name] = functools.partial(_call_with_index, module, name)
    for name, count in _WITH_LOADER.items():
        _pass_loader(module, name, count)
        for callback in callbacks:
            _pass_loader(callback, name, count + _CALLBACK_ARGUMENTS)


def _pass_loader(owner: object, hook: str, count: int) -> None:
    if hasattr(type(owner), hook) and _is_required(_parameters(owner, hook), count):
        vars(owner)[hook] = functools.partial(_call_with_loader, owner, hook, count)


def _parameters(owner: object, hook: str) -> dict[str, inspect.Parameter]:
    """The positional ones, without `self`."""
    parameters = list(inspect.signature(getattr(type(owner), hook)).parameters.values())[1:]
    return {each.name: each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD}


def _is_required(parameters: dict[str, inspect.Parameter], position: int) -> bool:
    return any(each.default is each.empty for each in list(parameters.values())[position:])


def _call_with_index(module: pl.LightningModule, hook: str, *args: Any, **kwargs: Any) -> Any:
    arguments = [*args, *kwargs.values()]  # Lightning names some, in their order, and 1.x did not
    optimizers = module.trainer.optimizers
    if hook == 'backward':
        arguments = [args[0], optimizers[0]]
    owners = [getattr(argument, 'optimizer', argument) for argument in arguments]  # of a wrapper or a scheduler
    index = next((number for number, each in enumerate(optimizers) if any(each is owner for owner in owners)), 0)
    arguments.insert(_INDEXED[hook][1], index)
    parameters = _parameters(module, hook)
    while _is_required(parameters, len(arguments)):  # `on_tpu`, `using_native_amp` and `using_lbfgs`
        arguments.append(False)
    return getattr(type(module), hook)(module, *arguments)


def _call_with_loader(owner: object, hook: str, count: int, *args: Any, dataloader_idx: int = 0) -> Any:
    arguments = [*args, dataloader_idx][: count + 1]
    return getattr(type(owner), hook)(owner, *arguments)


class StepForEachOptimizer:
    """A callback for `training_step(batch, batch_idx, optimizer_idx)`, which Lightning 2 refuses.

    With several optimizers it turns to manual optimization, and steps them and their schedulers as 1.x did.
    """

    def __init__(self, module: pl.LightningModule) -> None:
        self._module = module
        self._takes_turns = False
        self._has_step_end = has_step_end(module, 'training')
        module.automatic_optimization = True  # an earlier fit may have turned it off
        vars(module).update(training_step=self.training_step, configure_optimizers=self.configure_optimizers)

    @staticmethod
    def is_needed(module: pl.LightningModule) -> bool:
        """Whether `module` has such a step, and leaves the optimizers to Lightning."""
        step = module.training_step
        was_adapted = inspect.ismethod(step) and isinstance(step.__self__, StepForEachOptimizer)
        is_automatic = module.automatic_optimization or was_adapted
        return is_automatic and 'optimizer_idx' in _parameters(module, 'training_step')

    def configure_optimizers(self) -> Any:
        configured: Any = type(self._module).configure_optimizers(self._module)
        is_pair = isinstance(configured, (list, tuple)) and isinstance(configured[0], (list, tuple))
        optimizers = configured[0] if is_pair else configured
        self._takes_turns = isinstance(optimizers, (list, tuple)) and len(optimizers) > 1
        self._module.automatic_optimization = not self._takes_turns
        return configured

    def training_step(self, batch: object, batch_idx: int) -> Any:
        if not self._takes_turns:
            return self._step(batch, batch_idx, 0)
        module: Any = self._module
        for index, optimizer in enumerate(module.optimizers()):
            module.toggle_optimizer(optimizer)
            output = self._step(batch, batch_idx, index)
            loss = output['loss'] if isinstance(output, Mapping) else output
            if loss is not None:
                optimizer.zero_grad()
                module.manual_backward(loss)
                optimizer.step()
            module.untoggle_optimizer(optimizer)
        self._step_schedulers('step', batch_idx)
        return None

    def _step(self, batch: object, batch_idx: int, optimizer_idx: int) -> Any:
        if self._has_step_end:
            return step_with_end(self._module, 'training', batch, batch_idx, optimizer_idx)
        return type(self._module).training_step(self._module, batch, batch_idx, optimizer_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._takes_turns:
            self._step_schedulers('epoch', trainer.current_epoch)

    def _step_schedulers(self, interval: str, number: int) -> None:
        for config in self._module.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau):
                raise NotImplementedError('With several optimizers, ReduceLROnPlateau needs manual optimization.')
            if config.interval == interval and (number + 1) % config.frequency == 0:
                config.scheduler.step()
