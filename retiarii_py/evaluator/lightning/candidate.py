"""Handing the candidate to a Lightning module, and making sure that the module runs it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ..._util.state import ModuleState
from ..._util.torch_compat import CALL_OVERRIDE, plain_call_of
from ...errors import MetricError


def attach(module: Any, model: nn.Module, model_cls: Callable[[], nn.Module] | None = None) -> nn.Module:
    """Hand `model` to a Lightning module, which need not be one of ours. Returns the network that it holds for it.

    Args:
        module: It may be `model` itself.
        model: The candidate.
        model_cls: Builds another like it, for a `set_model` that wants several.
    """
    if module is model:
        return model
    if not hasattr(module, 'set_model'):
        module.model = model
        return model
    before = set(module.modules())
    _set_model(module, model, _maker_of(model, model_cls))
    held = list(module.modules())
    if model in held:
        return model
    copies = (part for part in held if type(part) is type(model) and part not in before)
    return next(copies, model)


def _maker_of(model: nn.Module, model_cls: Callable[[], nn.Module] | None) -> Callable[[], nn.Module]:
    return model_cls or functools.partial(copy.deepcopy, model)


def _set_model(module: Any, model: nn.Module, another: Callable[[], nn.Module]) -> None:
    """`set_model` gets the network. One that was written for NNI calls its argument, fails, and gets a factory."""
    calls = 0

    def factory() -> nn.Module:
        nonlocal calls
        calls += 1
        return model if calls == 1 else another()

    before = ModuleState([module])
    try:
        module.set_model(model)
    except Exception as error:
        before.restore()  # torch would refuse to put the factory where the network has been stored
        try:
            module.set_model(factory)
        except Exception:
            if calls:
                raise
        if not calls:  # it wanted no factory, so the first error is the real one
            raise error from error.__cause__


class CandidateAsFactory:
    """A callback for a `set_model` that stores what it takes for a factory, to call it in `setup` or a like hook.

    Until the steps begin, calling the candidate without the arguments that it needs gives the candidate itself, and
    after that others like it. That starts anew with each stage, so a validation after the fit gets the trained one.

    Args:
        model: The candidate.
        model_cls: Builds another like it.
    """

    def __init__(self, model: nn.Module, model_cls: Callable[[], nn.Module] | None) -> None:
        self._model = model
        self._another = _maker_of(model, model_cls)
        self._was_given = False
        self._own_override: Callable[..., object] | None = None

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        fields = vars(self._model)
        self._was_given = False
        self._own_override = fields.get(CALL_OVERRIDE)
        fields[CALL_OVERRIDE] = self._call  # unlike a hook, it stays out of copies of the candidate

    def _call(self, *args: object, **kwargs: object) -> object:
        try:
            return (self._own_override or plain_call_of(self._model))(*args, **kwargs)
        except Exception:
            if args or kwargs or not inspect.signature(self._model.forward).parameters:
                raise
        if self._was_given:
            return self._another()
        self._was_given = True
        return self._model

    def _end(self, *_: object, **__: object) -> None:
        fields = vars(self._model)
        if fields.get(CALL_OVERRIDE) != self._call:  # it has ended, or a hook has compiled the candidate
            return
        del fields[CALL_OVERRIDE]
        if self._own_override is not None:
            fields[CALL_OVERRIDE] = self._own_override

    on_train_start = on_validation_start = on_exception = teardown = _end


class CandidateWatch:
    """A callback that fails the trial if a whole epoch, or a lone validation, goes by without the candidate."""

    def __init__(self, candidate: nn.Module) -> None:
        self._candidate = candidate
        self._has_run = False
        self._has_stepped = False
        self._hooks: list[RemovableHandle] = []

    def _watch(self, *_: object, **__: object) -> None:
        """Listen for every part, as a step may call `model.encode` or `model.forward` in place of the model itself.

        The hook is global, since a checkpointing plan cannot cut a module that has one of its own.
        """
        if self._has_run:
            return
        self._has_stepped = True
        parts = set(map(id, self._candidate.modules()))

        def heard(module: nn.Module, inputs: object) -> None:
            self._has_run |= id(module) in parts

        self._hooks = [register_module_forward_pre_hook(heard)]

    def _unhook(self, *_: object, **__: object) -> None:
        while self._hooks:  # between batches there are none, so copies and checkpoints of the module get none
            self._hooks.pop().remove()

    on_train_batch_start = on_validation_batch_start = _watch
    on_train_batch_end = on_validation_batch_end = on_exception = _unhook

    def on_after_backward(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not self._has_run:  # its weights can be used without a call
            self._has_run = any(parameter.grad is not None for parameter in self._candidate.parameters())

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._has_stepped and not self._has_run:
            raise MetricError(
                f'{type(module).__name__} never ran the candidate, so its metric says nothing about it. Its steps must '
                'call self.model. If it builds its own network, put the choices there and @model_wrapper on the '
                'class, pass it as the space, and use Lightning(None, trainer, ...).'
            )

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.state.fn == 'validate':
            self.on_train_epoch_end(trainer, module)
