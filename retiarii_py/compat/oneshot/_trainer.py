"""What the four trainers share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from ...errors import SpaceError
from ...oneshot.policies.base import Policy
from ...oneshot.supernet.batch_norm import batch_statistics
from ...oneshot.supernet.mixer import Mixer
from ...oneshot.supernet.selection import Path
from ...space.decision import Sample
from .interface import BaseOneShotTrainer
from .utils import AverageMeterGroup, replace_input_choice, replace_layer_choice, to_device

_logger = logging.getLogger('nni.retiarii.oneshot')

Metrics = Callable[..., Mapping[str, object]]
"""From the output and the target to the values to log, by name."""


class SupernetTrainer(BaseOneShotTrainer):
    """Makes `model` a supernet. `nas_modules` lists what stands in the place of each choice, with its label."""

    _policy: Policy
    train_loader: DataLoader
    valid_loader: DataLoader
    dataset: Any

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        metrics: Metrics,
        num_epochs: int,
        batch_size: int,
        workers: int,
        device: torch.device | str | int | None,
        log_frequency: int | None,
        replacements: tuple[type, type],
    ) -> None:
        self.model = model
        self.loss = loss
        self.metrics = metrics
        self.num_epochs = num_epochs
        self.batch_size = batch_size
        self.workers = workers
        self.log_frequency = log_frequency
        self.device = torch.device('cuda' if torch.cuda.is_available() else 'cpu') if device is None else device
        self._mixer = Mixer(model)
        layer_class, input_class = replacements
        self.nas_modules = replace_layer_choice(model, layer_class)
        self.nas_modules += replace_input_choice(model, input_class)
        if all(decision.size == 1 for decision in self._mixer.decisions.values()):
            raise SpaceError(f'{type(model).__name__} has no choice to search. Was it built inside fixed_arch?')
        model.to(self.device)

    def _init_dataloader(self) -> None:
        """The weights train on the first half of the data set, and the architecture on the second."""
        rows = range(len(self.dataset))
        self.train_loader, self.valid_loader = (
            DataLoader(self.dataset, self.batch_size, sampler=SubsetRandomSampler(half), num_workers=self.workers)
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])
        )

    def _logits_and_loss(self, X: object, y: object) -> tuple[Any, Tensor]:
        logits = self.model(X)
        return logits, self.loss(logits, y)

    def _descend(self, optimizer: torch.optim.Optimizer, loss: Tensor, grad_clip: float | None = None) -> None:
        optimizer.zero_grad()
        if loss.requires_grad:  # a path need not have weights
            loss.backward()
        if grad_clip:
            weights = [each for group in optimizer.param_groups for each in group['params']]
            nn.utils.clip_grad_norm_(weights, grad_clip)
        optimizer.step()

    def _batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        return (to_device(batch, self.device) for batch in loader)

    def _meter(
        self, epoch: int, loader: DataLoader, stage: str = 'Step'
    ) -> Callable[[int, object, object, Tensor], None]:
        """A function that takes the outcome of each step, and logs every `log_frequency` steps."""
        meters = AverageMeterGroup()

        def record(step: int, logits: object, y: object, loss: Tensor) -> None:
            meters.update({**self.metrics(logits, y), 'loss': loss.item()})
            if self.log_frequency and step % self.log_frequency == 0:
                position = epoch + 1, self.num_epochs, stage, step + 1, len(loader)
                _logger.info('Epoch [%s/%s] %s [%s/%s]  %s', *position, meters)

        return record

    def _train_one_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def fit(self) -> None:
        """Search for `num_epochs` epochs."""
        for epoch in range(self.num_epochs):
            self._train_one_epoch(epoch)

    def export(self) -> Sample:
        """The best architecture so far, as a sample for `fixed_arch`."""
        return self._sample(self._policy.best())

    def _sample(self, path: Path) -> Sample:
        return {label: decision.option(path[label]) for label, decision in self._mixer.decisions.items()}


class ValidationData:
    """The `valid_loader` of a trainer, for a policy that scores paths."""

    def __init__(self, trainer: SupernetTrainer, reward: Callable[[Any, Any], Any]) -> None:
        self._trainer = trainer
        self._reward = reward
        self._rest: Iterator[Any] = iter(())

    def batch(self) -> Any:
        """The next batch. A last one of a single row is skipped, since batch norm cannot take it."""
        loader = self._trainer.valid_loader
        while True:
            for batch in self._rest:
                if len(batch[1]) > 1 or min(self._trainer.batch_size, len(loader)) == 1:
                    return batch
            if not len(loader):
                raise ValueError('The validation data is empty.')
            self._rest = self._trainer._batches(loader)

    def scores(self, batch: Sequence[Any], paths: Iterable[Path]) -> list[float]:
        """The reward of each path on `batch`."""
        (x, y) = batch
        model = self._trainer.model
        scores = []
        with torch.no_grad(), batch_statistics(model):
            for path in paths:
                self._trainer._mixer.apply(path)
                scores.append(float(self._reward(model(x), y)))
        return scores
