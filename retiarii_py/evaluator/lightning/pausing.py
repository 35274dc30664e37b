"""Saving a Lightning trial between epochs, and going on from there."""

from __future__ import annotations

import copy
import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import pytorch_lightning as pl

from ..._util.state import patched
from ..reporting import RunningTrial, TrialPruned
from ..resuming import LoopState
from ..unchanged import with_unchanged, without_unchanged
from .results import FitRecord, Reporter, copy_on_cpu

_logger = logging.getLogger(__name__)


class EpochSaver:
    """A callback that does for `Trainer.fit` what `resumable` does for a loop, in a trial of one process.

    It does not hand Lightning a `ckpt_path`. That restarts inside the saved epoch, with a data order and a plateau
    scheduler other than those of a run that went through.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._loop: LoopState | None = None
        self._saved: Any = None
        self._can_save = True
        self._pretrained: Mapping[str, str] = {}

    @contextmanager
    def following(self, trial: RunningTrial | None, trainer: pl.Trainer) -> Iterator[None]:
        """Save and restore the `fit` inside the block."""
        if trial is None or trainer.world_size > 1 or not LoopState.can_follow(trial):
            yield
            return
        self._loop = LoopState(trial)
        self._pretrained = trial._pretrained
        with patched([(trial, '_on_intermediate', self._loop)]):
            yield

    def on_train_start(self, trainer: Any, module: pl.LightningModule) -> None:
        self._first_epoch = trainer.current_epoch
        self._first_setup = _setup(trainer)
        self._saved = self._loop.load() if self._loop else None
        if self._saved is not None:
            self._load(trainer, *self._saved['state'])

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._loop is None:
            return
        if self._saved is not None:
            self._loop.go_on_from(self._saved)
            self._saved = None
        elif trainer.current_epoch > self._first_epoch and self._can_save and _setup(trainer) == self._first_setup:
            self._reporter.report_if_due(trainer, module)
            try:
                self._loop.between_steps(trainer.current_epoch, lambda: self._state(trainer))
            except (pickle.PicklingError, TypeError, AttributeError):  # the user never asked for a checkpoint
                _logger.warning('This trial cannot be saved, so it cannot be paused.', exc_info=True)
                self._can_save = False

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *args: object) -> None:
        # After a validation within an epoch, where nothing is saved.
        if self._loop is not None and self._loop.told_to_stop:
            raise TrialPruned

    def _state(self, trainer: pl.Trainer) -> tuple[dict[str, Any], FitRecord]:
        """The checkpoint and the reporter's record, each without the pretrained tensors that have not changed."""
        checkpoint = _checkpoint(trainer)
        weights = checkpoint.get('state_dict')  # `on_save_checkpoint` may have removed or renamed its entries
        if self._pretrained and weights and weights.keys() <= trainer.lightning_module.state_dict().keys():
            checkpoint['state_dict'] = without_unchanged(weights, self._pretrained)
        record = copy.copy(self._reporter.record)
        if record.best is not None:
            record.best = record.best._replace(state=without_unchanged(record.best.state, self._pretrained))
        return checkpoint, record

    def _load(self, trainer: pl.Trainer, checkpoint: dict[str, Any], record: FitRecord) -> None:
        """Take up a `_state`. The best epoch comes first, while the module still has all its pretrained tensors."""
        module = trainer.lightning_module
        if record.best is not None:
            record.best = record.best._replace(state=copy_on_cpu(with_unchanged(record.best.state, module)))
        self._reporter.record = record
        if checkpoint.get('state_dict'):
            checkpoint['state_dict'] = with_unchanged(checkpoint['state_dict'], module)
        _restore(trainer, checkpoint)


def _setup(trainer: pl.Trainer) -> list[object]:
    """What a checkpoint cannot restore. Once a callback has changed it, as for fine-tuning, nothing more is saved."""
    return [
        [parameter.requires_grad for parameter in trainer.lightning_module.parameters()],
        [len(optimizer.param_groups) for optimizer in trainer.optimizers],
        [type(config.scheduler) for config in trainer.lr_scheduler_configs],
    ]


def _checkpoint(trainer: Any) -> dict[str, Any]:
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint()
    return {name: value for name, value in checkpoint.items() if 'hyper_parameters' not in name}


def _restore(trainer: Any, checkpoint: dict[str, Any]) -> None:
    connector = trainer._checkpoint_connector
    with patched([(connector, '_loaded_checkpoint', checkpoint)]):
        connector.restore_datamodule()
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
    # The counters alone, since `load_state_dict` would also have the loops take up an epoch in its middle.
    loops = checkpoint['loops']['fit_loop']
    for path, state in loops.items():
        if path.endswith('_progress') and 'val_loop' not in path:
            attrgetter(path)(trainer.fit_loop).load_state_dict(state)
    trainer.fit_loop.epoch_loop.on_load_checkpoint(loops['epoch_loop.state_dict'])
    trainer.fit_loop.epoch_progress.reset_on_restart()  # it was saved as the next epoch was about to begin
