"""The validation data of a Lightning evaluator, as a policy uses it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._util.state import patched
from ..evaluator.lightning.batches import placed, rows_of
from ..evaluator.lightning.results import pick_metric
from ..evaluator.lightning.silent_steps import SilentSteps
from .supernet.batch_norm import batch_statistics
from .supernet.mixer import Mixer
from .supernet.selection import Path


def endless(loader: Iterable[object]) -> Iterator[object]:
    """The batches of `loader`, over and over, without a last one of a single row, which batch norm cannot take."""
    while True:
        first = None
        for batch in loader:
            rows = rows_of(batch)
            first = rows if first is None else first
            if rows != 1 or first == 1:
                yield batch
        if first is None:
            raise ValueError('The validation loader gives no batch.')


def first_loader(loaders: Any) -> Any:
    """Lightning validates on each loader of a list in turn; the metric is that of the first."""
    several = isinstance(loaders, (list, tuple)) and loaders and isinstance(loaders[0], DataLoader)
    return loaders[0] if several else loaders


class LightningHeldOut:
    """Runs the module's own steps on validation batches, on the trainer's device and in its precision.

    Its `sign` is 1 if the metric is to be maximized, and -1 if minimized.
    """

    def __init__(
        self, trainer: pl.Trainer, module: pl.LightningModule, mixer: Mixer, loader: Iterable[object], sign: int
    ) -> None:
        self.trainer = trainer
        self.module = module
        self.mixer = mixer
        self.loader = loader
        self.sign = sign
        self.metric: str | None = None
        """What `validation_step` logs as a path's score. Without one, the score is the negated training loss."""
        self.steps = SilentSteps(module)
        self.restart()

    def restart(self) -> None:
        """Begin the loader again."""
        self._batches = endless(self.loader)

    def placed(self, batch: object) -> object:
        """`batch` as the module's steps receive it."""
        return placed(self.trainer, self.module, batch)

    def batch(self) -> object:
        """The next batch, placed."""
        return self.placed(next(self._batches))

    def loss(self, batch: object) -> Tensor | None:
        """The training loss of a placed batch."""
        with self.trainer.precision_plugin.forward_context():
            return self.steps.loss(batch)

    def gradients(self, batch: object, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Those of the training loss. All are `None` if there is no loss, or if they overflow in fp16."""
        loss = self.loss(batch)
        if loss is None or not loss.requires_grad:
            return [None] * len(parameters)
        scaler = getattr(self.trainer.precision_plugin, 'scaler', None)
        if scaler is None:
            return torch.autograd.grad(loss, parameters, allow_unused=True)
        scale = scaler.get_scale()  # fp16 gradients underflow without it, and now and then overflow with it
        gradients = torch.autograd.grad(loss * scale, parameters, allow_unused=True)
        if not all(each is None or each.isfinite().all() for each in gradients):
            return [None] * len(parameters)
        return [None if each is None else each / scale for each in gradients]

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        with torch.no_grad(), batch_statistics(self.module), self.trainer.precision_plugin.forward_context():
            yield

    def without_logging(self) -> AbstractContextManager[None]:
        """For calling the module's hooks where Lightning would refuse what they log."""
        return patched((self.module, name, lambda *args, **kwargs: None) for name in ('log', 'log_dict'))

    def _logged(self, batch: object) -> dict[str, Any]:
        with self._scoring():
            return self.steps.logged(batch)

    def find_metric(self, batch: object, wanted: str | None, required: bool) -> None:
        """Settle `metric` by what one `validation_step` logs. If `wanted` is `required`, its absence is an error."""
        try:
            logged = self._logged(batch)
        except AttributeError:  # no validation has begun yet, and its hooks make something that the step needs
            with self.without_logging():
                self.module.on_validation_start()
                self.module.on_validation_epoch_start()
            logged = self._logged(batch)
        if required or wanted is None or wanted in logged:
            self.metric = pick_metric(logged, wanted)
        else:
            self.metric = None

    def scores(self, batch: object, paths: Iterable[Path]) -> list[float]:
        """How well each path does on a placed batch. Larger is better."""
        values: list[Any] = []
        with self._scoring():
            for path in paths:
                self.mixer.apply(path)
                values.append(self.steps.logged(batch)[self.metric] if self.metric else self.steps.loss(batch))
        sign = self.sign if self.metric else -1
        return [sign * float(value) for value in values]  # only now, since each `float` waits for the GPU
