"""One training step of a Lightning module, taken outside its trainer's loop: to profile it, or for its loss."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._util.state import Patch, patched, preserved_random_state
from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import CHILDREN_TABLE, children_of
from ...profiler import MemoryProfiler
from .candidate import attach
from .modules import SupervisedLearningModule, inputs_and_target
from .trainer import setting

_MIXED = {'16': 'fp16', '16-mixed': 'fp16', 'bf16': 'bf16', 'bf16-mixed': 'bf16'}
_TRUE = {'16-true': torch.float16, 'bf16-true': torch.bfloat16, '64': torch.float64, '64-true': torch.float64}


def first_batches(loaders: Any, count: int) -> list[Any]:
    """Up to `count` batches of a loader, or of several at once. It starts no worker and draws no random number."""
    if isinstance(loaders, Mapping):
        columns = [first_batches(each, count) for each in loaders.values()]
        return [dict(zip(loaders, row, strict=True)) for row in zip(*columns, strict=False)]
    if isinstance(loaders, (list, tuple)) and loaders and all(isinstance(each, DataLoader) for each in loaders):
        return [list(row) for row in zip(*(first_batches(each, count) for each in loaders), strict=False)]
    if isinstance(loaders, DataLoader):
        loaders = copy.copy(loaders)
        vars(loaders).update(num_workers=0, timeout=0, pin_memory=False)
    generator = getattr(loaders, 'generator', None)
    state = generator and generator.get_state()
    with preserved_random_state():
        batches = list(itertools.islice(loaders, count))
    if generator:
        generator.set_state(state)
    if not batches:
        raise ValueError('The data loader gives no batch.')
    return [batch for batch in batches if rows_of(batch) != 1] or batches  # batch norm cannot train on one row


def rows_of(batch: object) -> int:
    """The batch size, as the first tensor has it."""
    return next((len(tensor) for tensor in tensors_in(batch, objects=False) if tensor.dim()), 0)


class _NoOp:
    """Stands for an optimizer, a scheduler or a logger: takes any call and does nothing."""

    def __getattr__(self, name: str) -> _NoOp:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __getitem__(self, key: object) -> _NoOp:
        return self

    def __iter__(self) -> Iterator[_NoOp]:
        return iter((self, self))  # under DARTS: the optimizer of the weights, and that of the architecture


class SilentSteps:
    """Calls a module's steps so that they log nothing and update nothing."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._metrics = [each for each in module.modules() if isinstance(each, torchmetrics.Metric)]

    @functools.cached_property
    def optimizers(self) -> Any:
        """Stand-ins for what `module.optimizers()` returns."""
        count = len(_Optimizers(self.module).parts)
        return _NoOp() if count == 1 else [_NoOp()] * count

    def loss(self, batch: object, index: int = 0) -> Tensor | None:
        """What `training_step` returns or, under manual optimization, passes to `manual_backward`."""
        module = self.module
        no_op = _NoOp()
        losses: list[Tensor] = []
        changes: list[Patch] = [(module, 'log', no_op), (module, 'log_dict', no_op)]
        for metric in self._metrics:
            changes += [(metric, name, lambda *args, **kwargs: torch.zeros(())) for name in ('forward', 'update')]
        if not module.automatic_optimization:
            changes += [(module, name, no_op) for name in ('toggle_optimizer', 'untoggle_optimizer', 'clip_gradients')]
            changes += [
                (module, 'manual_backward', lambda loss, *args, **kwargs: losses.append(loss)),
                (module, 'optimizers', lambda *args, **kwargs: self.optimizers),
                (module, 'lr_schedulers', lambda: self.optimizers),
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


class _StepAsForward(nn.Module):
    """A Lightning module whose `forward` is its training step."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.steps = SilentSteps(module)
        if not module.automatic_optimization:
            self.steps.optimizers  # noqa: B018 (they must not be built in the step that is profiled)

    def forward(self, batch: object) -> Tensor | None:
        return self.steps.loss(batch)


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
        return [configured['optimizer']]
    if isinstance(configured, (list, tuple)):
        return [optimizer for each in configured for optimizer in _optimizers_in(each)]
    return [configured] if isinstance(configured, torch.optim.Optimizer) else []


def _trainer_at_start(trainer: Any) -> Any:
    """What a module may ask of its trainer in its first step."""
    epochs = setting(trainer, 'max_epochs') or 1000
    return SimpleNamespace(
        max_epochs=epochs, max_steps=setting(trainer, 'max_steps') or -1, estimated_stepping_batches=100 * epochs,
        num_training_batches=100, accumulate_grad_batches=1, current_epoch=0, global_step=0, world_size=1,
        num_devices=1, global_rank=0, local_rank=0, is_global_zero=True, is_last_batch=False, training=True,
        sanity_checking=False, logger=_NoOp(), loggers=[], callback_metrics={}, datamodule=None,
    )  # fmt: skip


def _is_plain(module: Any) -> bool:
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


def twin_of(module: Any, trainer: Any, model: nn.Module, device: str) -> Any:
    """A shallow copy of a Lightning module that holds `model`, and can take a step outside any trainer's loop."""
    twin = copy.copy(module)
    vars(twin)[CHILDREN_TABLE] = dict(children_of(module))
    vars(twin).update(_trainer=_trainer_at_start(trainer), _device=torch.device(device))
    if module is not model:
        attach(twin, model)
    return twin


def placed(trainer: Any, module: Any, batch: object) -> Any:
    """`batch` as the steps of a module that is being trained receive it."""
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch)


def profile_target(module: Any, trainer: Any, model: nn.Module, batch: object) -> tuple[nn.Module, MemoryProfiler]:
    """The module and the profiler for a step of `model` on `batch`. `module` is left as it was."""
    precision = str(setting(trainer, 'precision'))
    if dtype := _TRUE.get(precision):
        model.to(dtype)
        batch = map_tensors(
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch, objects='skip'
        )
    mixed = _MIXED.get(precision, 'fp32')
    if _is_plain(module):
        inputs, target = inputs_and_target(batch)
        optimizer = module.make_optimizer
        if module.optimizer is torch.optim.AdamW or (
            module.optimizer is torch.optim.Adam and not module.hparams['weight_decay']
        ):
            optimizer = module.optimizer.__name__.lower()  # the profiler knows these by heart
        loss = functools.partial(_loss_against, module.criterion, target)
        inputs = inputs if isinstance(inputs, Tensor) else (inputs,)
        return model, MemoryProfiler(inputs, loss=loss, optimizer=optimizer, precision=mixed)

    twin = twin_of(module, trainer, model, 'meta')
    optimizers = functools.partial(_Optimizers, twin)
    return _StepAsForward(twin), MemoryProfiler((batch,), optimizer=optimizers, precision=mixed)
