"""Lightning modules that are handed their network."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from ..._util.old_scripts import serves_nni
from ...space import trace
from ..reporting import current_trial, report_intermediate_result

_logger = logging.getLogger(__name__)


class LightningModule(pl.LightningModule):
    """A Lightning module that gets the candidate through `set_model` and holds it as `model`."""

    model: nn.Module
    running_mode = 'multi'
    """`'oneshot'` while `model` is a supernet."""

    def set_model(self, model: nn.Module | Callable[[], nn.Module]) -> None:
        """Take the candidate.

        Args:
            model: A network, or a function that builds one.
        """
        self.model = model if isinstance(model, nn.Module) else model()


class AccuracyWithLogits(nn.Module):
    """The share of right answers in a batch. As in torchmetrics, `compute` gives that of all batches since `reset`.

    Args:
        threshold: With one, each output is a yes or a no of its own. Without, the greatest output names the class.

    Example:
        >>> AccuracyWithLogits()(torch.tensor([[0.1, 0.9], [0.8, 0.2]]), torch.tensor([1, 1]))
        tensor(0.5000)
    """

    # Not buffers, which would change the `state_dict`. A module that was pickled without them starts from these.
    _right: Tensor | int = 0
    _counted: Tensor | int = 0

    def __init__(self, threshold: float | None = None) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        right, counted = self._count(output, target)
        return right / counted.clamp(min=1)

    def update(self, pred: Tensor, target: Tensor) -> None:
        """Count a batch, as a call does too."""
        self._count(pred, target)

    def compute(self) -> Tensor:
        """The share of right answers that this process has counted since `reset`."""
        return self._right / torch.as_tensor(self._counted).clamp(min=1)

    def reset(self) -> None:
        """Forget the batches so far."""
        self._right = self._counted = 0

    def _count(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Add a batch to the totals. Returns how many of its answers are right, and how many it has."""
        if self.threshold is not None:
            is_right = (output > self.threshold) == (target > 0.5)
            counts = torch.ones_like(is_right)
        else:
            classes = target.argmax(1) if target.shape == output.shape else target
            is_right = output.argmax(1) == classes
            counts = classes >= 0  # losses ignore the class -100
        right = is_right.sum()
        counted = counts.sum()
        self._right = right + torch.as_tensor(self._right, device=right.device)
        self._counted = counted + torch.as_tensor(self._counted, device=right.device)
        return right, counted


def _instance(made: Any) -> Any:
    """A loss or a metric, which may be given as its class or as another factory."""
    return made() if isinstance(made, type) or _is_factory(made) else made


def _is_factory(made: object) -> bool:
    """Whether it is a `partial` of a class or a function without parameters, unlike a loss that is a function."""
    if isinstance(made, functools.partial):
        return isinstance(made.func, type)
    return inspect.isfunction(made) and not inspect.signature(made).parameters


class SupervisedLearningModule(LightningModule):
    """Trains on batches of `(input, target)`. Logs `train_loss`, `val_loss`, and each metric under both prefixes.

    Args:
        criterion: A loss, or its class or factory.
        metrics: By name, modules that take the output and the target, or their classes.
        learning_rate: The optimizer's `lr`.
        weight_decay: The optimizer's `weight_decay`.
        optimizer: Called with the parameters and those two.
        export_onnx: A file to write the candidate to, or `True` for `model.onnx` in the trial's directory.
    """

    def __init__(
        self,
        criterion: Any,
        metrics: Mapping[str, Any],
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
        export_onnx: bool | str | os.PathLike[str] | None = False,
    ) -> None:
        super().__init__()
        if not callable(optimizer):
            raise TypeError(f'optimizer must be a class such as torch.optim.Adam, not {optimizer!r}.')
        if not callable(criterion):
            raise TypeError(f'criterion must be a loss such as torch.nn.CrossEntropyLoss, not {criterion!r}.')
        self.hparams.update(learning_rate=learning_rate, weight_decay=weight_decay)
        self.criterion = _instance(criterion)
        self.optimizer = optimizer
        self.metrics = nn.ModuleDict({name: _instance(metric) for name, metric in metrics.items()})
        self.export_onnx = export_onnx

    @property
    def export_onnx(self) -> bool | str | os.PathLike[str] | None:
        """As it was given, until the candidate is written. A script for NNI gets a `Path` or `None`, as from NNI."""
        return self._onnx_file() if serves_nni() else vars(self)['export_onnx']

    @export_onnx.setter
    def export_onnx(self, target: bool | str | os.PathLike[str] | None) -> None:
        vars(self)['export_onnx'] = target

    def _onnx_file(self) -> Path | None:
        target = vars(self)['export_onnx']
        if not target:
            return None
        if isinstance(target, (str, os.PathLike)):
            return Path(target)
        trial = current_trial()
        return (trial.directory if trial else Path()) / 'model.onnx'

    def forward(self, x: Any) -> Any:
        return self.model(x)

    def _step(self, batch: Any, stage: str) -> Tensor:
        x, y = inputs_and_target(batch)
        output = self(x)
        loss = self.criterion(output, y)
        rows = len(y) if isinstance(y, Tensor) and y.dim() else None
        self.log(f'{stage}_loss', loss, prog_bar=True, batch_size=rows)
        for name, metric in self.metrics.items():
            value = metric(output.detach() if isinstance(output, Tensor) else output, y)
            self.log(f'{stage}_{name}', value, prog_bar=True, on_step=False, on_epoch=True, batch_size=rows)
        return loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._step(batch, 'train')

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, 'val')
        if self.export_onnx and self.running_mode == 'multi':  # after the step, which gives lazy layers their shapes
            self._export(batch[0])

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, 'test')

    def on_validation_epoch_end(self) -> None:
        """A subclass written for NNI picks its result by overriding `_get_validation_metrics`."""
        picks_its_result = type(self)._get_validation_metrics is not SupervisedLearningModule._get_validation_metrics
        if picks_its_result and self.running_mode == 'multi' and not self.trainer.sanity_checking:
            report_intermediate_result(self._get_validation_metrics())

    def _get_validation_metrics(self) -> Any:
        """The latest value of the only metric, or else of each by its name."""
        values = {name: float(self.trainer.callback_metrics[f'val_{name}']) for name in self.metrics}
        return values.popitem()[1] if len(values) == 1 else values

    def configure_optimizers(self) -> Any:
        return self.make_optimizer(self.parameters())

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """The optimizer, for any parameters."""
        return self.optimizer(parameters, lr=self.hparams['learning_rate'], weight_decay=self.hparams['weight_decay'])

    def _export(self, example: object) -> None:
        path = self._onnx_file()
        self.export_onnx = False  # once is enough
        try:
            torch.onnx.export(self.model, (example,), path)
        except Exception as error:  # a picture of the network is not worth the trial
            _logger.debug('The export to ONNX failed.', exc_info=True)
            warnings.warn(f'The candidate could not be exported to ONNX: {error}', stacklevel=1)


def _threshold_for(loss: object) -> float | None:
    """The output above which a binary loss means yes. `None` for any other loss."""
    if isinstance(loss, nn.BCEWithLogitsLoss):
        return 0.0
    if isinstance(loss, nn.BCELoss):
        return 0.5
    return None


def inputs_and_target(batch: object) -> tuple[Any, Any]:
    """The two halves of a supervised batch."""
    if not isinstance(batch, (list, tuple)) or len(batch) != 2:
        size = f' of {len(batch)}' if isinstance(batch, (list, tuple)) else ''
        raise TypeError(
            f'Classification and Regression need batches of (input, target), not a {type(batch).__name__}{size}. '
            'For other batches, write a LightningModule and pass it to Lightning(...).'
        )
    return batch[0], batch[1]


@trace
class ClassificationModule(SupervisedLearningModule):
    """The module of `Classification`. Its metric is `val_acc`.

    Args:
        criterion: A loss, or its class or factory.
        learning_rate: The optimizer's `lr`.
        weight_decay: The optimizer's `weight_decay`.
        optimizer: Called with the parameters and those two.
        export_onnx: A file to write the candidate to, or `True` for `model.onnx` in the trial's directory.
        num_classes: Accepted for NNI's sake. The accuracy needs no count.
    """

    def __init__(
        self,
        criterion: Any = nn.CrossEntropyLoss,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
        export_onnx: bool | str | os.PathLike[str] | None = False,
        num_classes: int | None = None,
    ) -> None:
        loss = _instance(criterion)
        metrics = {'acc': AccuracyWithLogits(_threshold_for(loss))}
        super().__init__(loss, metrics, learning_rate, weight_decay, optimizer, export_onnx)


@trace
class RegressionModule(SupervisedLearningModule):
    """The module of `Regression`. Its metric is `val_mse`.

    Args:
        criterion: A loss, or its class or factory.
        learning_rate: The optimizer's `lr`.
        weight_decay: The optimizer's `weight_decay`.
        optimizer: Called with the parameters and those two.
        export_onnx: A file to write the candidate to, or `True` for `model.onnx` in the trial's directory.
    """

    def __init__(
        self,
        criterion: Any = nn.MSELoss,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
        export_onnx: bool | str | os.PathLike[str] | None = False,
    ) -> None:
        super().__init__(criterion, {'mse': nn.MSELoss}, learning_rate, weight_decay, optimizer, export_onnx)
