"""Calling the steps of a module that its `Trainer` has set up, between that trainer's own calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from ..._util.state import Patch, patched


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _Idle:
    """An optimizer or a scheduler that can be looked at, but takes no step."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return _do_nothing if name in ('step', 'zero_grad') else getattr(self._real, name)

    def __getitem__(self, index: int) -> _Idle:
        return _Idle(self._real[index])

    def __iter__(self) -> Iterator[_Idle]:
        return map(_Idle, self._real)  # under DARTS: the optimizer of the weights, and that of the architecture


def _idle(getter: Callable[..., Any], *args: object, **kwargs: object) -> object:
    """What `module.optimizers` or `module.lr_schedulers` returns, made idle."""
    found = getter(*args, **kwargs)
    if found is None:
        return None
    return [_Idle(each) for each in found] if type(found) is list else _Idle(found)


class SilentSteps:
    """Calls a module's steps so that they log nothing and update nothing."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._metrics = [each for each in module.modules() if isinstance(each, torchmetrics.Metric)]

    def _without_logging(self) -> list[Patch]:
        return [(self.module, 'log', _do_nothing), (self.module, 'log_dict', _do_nothing)]

    def start_training(self) -> None:
        """Call the module's hooks that lead up to its first batch, for a trainer that only validates."""
        with patched(self._without_logging()):
            self.module.on_fit_start()
            self.module.on_train_start()
            self.module.on_train_epoch_start()

    def loss_after_hook(self, batch: object) -> Tensor | None:
        """`loss`, after the module's `on_train_batch_start`."""
        with patched(self._without_logging()):
            self.module.on_train_batch_start(batch, 0)
        return self.loss(batch)

    def loss(self, batch: object, index: int = 0) -> Tensor | None:
        """What `training_step` returns or, under manual optimization, passes to `manual_backward`."""
        module = self.module
        losses: list[Tensor] = []
        changes = self._without_logging()
        for metric in self._metrics:
            changes += [(metric, name, lambda *args, **kwargs: torch.zeros(())) for name in ('forward', 'update')]
        if not module.automatic_optimization:
            changes += [
                (module, name, _do_nothing) for name in ('toggle_optimizer', 'untoggle_optimizer', 'clip_gradients')
            ]
            changes += [
                (module, 'manual_backward', lambda loss, *args, **kwargs: losses.append(loss)),
                (module, 'optimizers', functools.partial(_idle, module.optimizers)),
                (module, 'lr_schedulers', functools.partial(_idle, module.lr_schedulers)),
            ]
        with patched(changes):
            output = _call_step(module.training_step, batch, index)
        if losses:
            return sum(losses[1:], losses[0])
        return output.get('loss') if isinstance(output, Mapping) else output

    def logged(self, batch: object, index: int = 0) -> dict[str, Any]:
        """What `validation_step` logs for this one batch."""
        values: dict[str, Any] = {}
        changes = [
            (self.module, 'log', lambda name, value, *args, **kwargs: values.update({name: value})),
            (self.module, 'log_dict', lambda dictionary, *args, **kwargs: values.update(dictionary)),
        ]
        with patched(changes):
            _call_step(self.module.validation_step, batch, index)
        values = {
            name: each.compute() if isinstance(each, torchmetrics.Metric) else each for name, each in values.items()
        }
        for metric in self._metrics:
            metric.reset()
        return values


def _call_step(step: Any, batch: object, index: int) -> Any:
    code = getattr(step, '__code__', None)
    return step(batch) if code and code.co_argcount == 2 and 'args' not in code.co_varnames else step(batch, index)
