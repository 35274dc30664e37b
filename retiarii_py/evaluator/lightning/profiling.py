"""A Lightning module's training step as a module to `profile`. Its real `Trainer` gets it ready to take one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._util.devices import META
from ..._util.state import Patch, patched
from ..._util.tensors import map_tensors
from ..._util.torch_compat import children_of
from ...errors import UnsupportedOperation
from ...profiler import MemoryProfiler, RunProfiler
from .modules import SupervisedLearningModule, inputs_and_target
from .silent_steps import SilentSteps
from .trainer import package_of, setting, well_behaved

if TYPE_CHECKING:
    from .evaluators import Lightning

_MIXED = {'16': 'fp16', '16-mixed': 'fp16', 'bf16': 'bf16', 'bf16-mixed': 'bf16'}
_TRUE = {'16-true': torch.float16, 'bf16-true': torch.bfloat16, '64': torch.float64, '64-true': torch.float64}


def step_target(module: Any, trainer: Any, model: nn.Module, batch: object) -> tuple[nn.Module, MemoryProfiler]:
    """The module and the profiler for a training step.

    Args:
        module: Unless it `is_plain`, one that holds `model` and that a trainer has brought to its first step.
        trainer: Gives the precision.
        model: The candidate.
        batch: As the step receives it.
    """
    precision = str(setting(trainer, 'precision'))
    batch = map_tensors(Tensor.cpu, batch, objects='skip')
    if dtype := _TRUE.get(precision):
        model.to(dtype)
        batch = map_tensors(
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch, objects='skip'
        )
    mixed = _MIXED.get(precision, 'fp32')
    if not is_plain(module):
        optimizers = functools.partial(_Optimizers, module)
        return _StepAsForward(module), MemoryProfiler((batch,), optimizer=optimizers, precision=mixed)

    inputs, target = inputs_and_target(batch)
    optimizer = module.make_optimizer
    if module.optimizer is torch.optim.AdamW or (
        module.optimizer is torch.optim.Adam and not module.hparams['weight_decay']
    ):
        optimizer = module.optimizer.__name__.lower()  # the profiler knows these by heart
    loss = functools.partial(_loss_against, module.criterion, target)
    inputs = inputs if isinstance(inputs, Tensor) else (inputs,)
    return model, MemoryProfiler(inputs, loss=loss, optimizer=optimizer, precision=mixed)


def at_first_step(evaluator: Lightning, model: nn.Module, profiler: RunProfiler) -> tuple[Any, object]:
    """Follow a copy of `evaluator` until `model` is about to train. Returns its module as it is then, and the batch."""
    stop = _FirstStep()

    def fit() -> None:
        twin = evaluator._disposable_copy()._with_module(model)
        if not twin._has('train'):
            twin.train_dataloaders = twin._loaders('val')
            twin.fit_kwargs.pop('datamodule', None)
        hooks = {'on_train_batch_start': staticmethod(stop.intercept)}
        with well_behaved(quiet=True), contextlib.suppress(_StepReached):
            twin._prepare(model, None, [type('FirstStep', (twin._package.Callback,), hooks)()])
            twin._fit(twin.val_dataloaders, ckpt_path=None)

    profiler.follow(fit, name=type(evaluator).__name__)
    if stop.module is None:
        raise UnsupportedOperation('the trainer takes no training step, so there is none to profile')
    stop.undo_teardown()
    if dtype := _TRUE.get(str(setting(evaluator._template, 'precision'))):
        stop.module.to(dtype)
    return stop.module, stop.batch


class _StepReached(BaseException):
    """Leaves `Trainer.fit` at once."""


class _FirstStep:
    """Ends a fit in place of its first `training_step`, after every hook that comes before that."""

    def __init__(self) -> None:
        self.module: Any = None
        self.batch: object = None
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def intercept(self, trainer: Any, module: Any, *_: object) -> None:
        """As `on_train_batch_start`. The module's own comes after it."""
        trainer.strategy.training_step = functools.partial(self._stop, trainer, module)

    def _stop(self, trainer: Any, module: Any, batch: object, *_: object) -> None:
        self.module = module
        self.batch = map_tensors(Tensor.cpu, batch, objects='skip')
        tables = (vars(module), children_of(module), vars(trainer), vars(trainer.state))
        self._tables = [(table, dict(table)) for table in tables]
        raise _StepReached

    def undo_teardown(self) -> None:
        """Give the module and the trainer back what the end of the fit, and of following it, took from them."""
        for table, contents in self._tables:
            table.update(contents)


class _StepAsForward(nn.Module):
    """A Lightning module whose `forward` is its training step."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.steps = SilentSteps(module)

    def forward(self, batch: object) -> Tensor | None:
        with outside_the_loop(self.module, META):
            return self.steps.loss(batch)


def outside_the_loop(module: Any, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Let a module that has a trainer take steps on `device`, unseen by the trainer's loggers."""
    package: Any = package_of(module, 'LightningModule')
    patches: list[Patch] = [
        (module, '_device', device),
        (module.trainer, 'loggers', [package.loggers.logger.DummyLogger()]),
    ]
    return patched(patches)


class _Optimizers:
    """Those of `configure_optimizers`, as one."""

    def __init__(self, module: Any, parameters: Any = None) -> None:
        self.parts = _optimizers_in(module.configure_optimizers())

    def step(self) -> None:
        for part in self.parts:
            part.step()

    @property
    def state(self) -> dict[Any, Any]:
        return {parameter: state for part in self.parts for parameter, state in part.state.items()}


def _optimizers_in(configured: Any) -> list[torch.optim.Optimizer]:
    if isinstance(configured, Mapping):
        return _optimizers_in(configured.get('optimizer'))  # the settings of a scheduler have none
    if isinstance(configured, (list, tuple)):
        return [optimizer for each in configured for optimizer in _optimizers_in(each)]
    return [configured] if isinstance(configured, torch.optim.Optimizer) else []


def is_plain(module: Any) -> bool:
    """Whether the step is no more than the model, a loss and an optimizer."""
    names = ['forward', 'training_step', '_step', 'configure_optimizers', 'set_model']
    names += ['on_before_batch_transfer', 'on_after_batch_transfer']
    return isinstance(module, SupervisedLearningModule) and all(
        getattr(type(module), name) is getattr(SupervisedLearningModule, name) for name in names
    )


def _loss_against(criterion: Any, target: Any, output: Any) -> Tensor:
    rows = len(output) if isinstance(output, Tensor) and output.dim() else None

    def moved(tensor: Tensor) -> Tensor:
        if rows is not None and tensor.dim() and len(tensor) != rows:  # another batch size is being tried
            tensor = tensor.new_zeros((rows, *tensor.shape[1:]))
        return tensor.to('meta')

    if isinstance(criterion, nn.Module) and (tensors := criterion.state_dict()):
        return torch.func.functional_call(
            criterion,
            {name: each.to('meta') for name, each in tensors.items()},
            (output, map_tensors(moved, target, objects='skip')),
        )
    return criterion(output, map_tensors(moved, target, objects='skip'))
