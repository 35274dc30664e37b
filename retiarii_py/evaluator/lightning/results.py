"""From what a module logs to what a trial reports."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

from ..._util.state import patched
from ...errors import MetricError
from ...trial import sign_of
from ..reporting import RunningTrial, current_trial, report_intermediate_result
from ..weights import write_state
from .direction import FIRST_LOADER, direction_of, is_same_metric, monitors
from .ranks import Shard, over_all_ranks, shards_of, validate_in_fit


def pick_metric(logged: Mapping[str, object], wanted: str | None) -> str | None:
    """Which logged name is the result: `wanted`, else `default`, `val_acc`, or the one `val...` that is no loss."""
    names = {name.removesuffix(FIRST_LOADER): name for name in logged}
    if wanted is not None:
        if wanted not in names and wanted not in logged:
            raise MetricError(f'The metric {wanted!r} was not logged. The module logs {sorted(logged)}.')
        return names.get(wanted, wanted)
    unforked = [name for name in names if not name.endswith(('_step', '_epoch'))]
    validation = [name for name in unforked if name.startswith('val') and '/dataloader_idx_' not in name]
    no_losses = [name for name in validation if 'loss' not in name]
    for options in (['default'], ['val_acc'], no_losses, validation, names, unforked):
        found = [name for name in options if name in names]
        if len(found) == 1:
            return names[found[0]]
    return None


def result_name(logged: Mapping[str, object], wanted: str | None, callbacks: Iterable[object]) -> str | None:
    """As `pick_metric`. Where no name stands out, it is the one that the callbacks monitor."""
    monitored = {monitor for monitor, _ in monitors(callbacks) if monitor in logged}
    return pick_metric(logged, wanted) or (monitored.pop() if len(monitored) == 1 else None)


def logged_result(
    trainer: Any, wanted: str | None, logged: Mapping[str, float] | None = None
) -> dict[str, float] | None:
    """Everything `logged`, by default the latest values, with the result under `default`. `None` if none stands out."""
    logged = _latest(trainer) if logged is None else logged
    name = result_name(logged, wanted, trainer.callbacks)
    return None if name is None else {**logged, 'default': logged[name]}


def _latest(trainer: pl.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


class TrialTags:
    """A callback that gives the loggers the trial's id and choices, as hyperparameters."""

    def __init__(self, trial: RunningTrial) -> None:
        self._tags = trial.tags

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        # TensorBoard shows only the first entry of a log, so this comes before Lightning's and includes that.
        own = module.hparams_initial if module._log_hyperparams else {}
        plain = {name: value for name, value in own.items() if type(value) in (bool, int, float, str)}
        for logger in trainer.loggers:
            logger.log_hyperparams({**plain, **self._tags})


class BestEpoch(NamedTuple):
    """The validation, or else the epoch, at which the monitored metric was best."""

    score: float
    logged: dict[str, float]
    state: Mapping[str, Any]


@dataclass
class FitRecord:
    """What a `Reporter` has seen so far."""

    last_own: float | None = None
    """The last result that the module reported itself."""
    is_validated: bool = False
    """Whether there has been a validation since the last step."""
    of_all_ranks: dict[str, float] | None = None
    """With several ranks, the latest logged values."""
    best: BestEpoch | None = None


class Reporter:
    """A callback that reports each validation, unless the module does so itself, and remembers the best.

    Args:
        metric: The name to report, if it is known.
        validates: Whether there is a validation. Without, the best is looked for after each epoch.
        handover: A file through which ranks that Lightning starts give their record to the process that waits.
    """

    def __init__(self, metric: str | None, validates: bool, handover: Path) -> None:
        self.metric = metric
        self.record = FitRecord()
        self._validates = validates
        self._handover = handover
        self._in_sanity_check = False
        self._report_due = False
        self._reporting = False  # tells our own report from the module's
        self._may_be_monitored = True
        self._shards: dict[str, Shard] = {}
        self._validated_state: Mapping[str, Any] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Notice the module's own reports, and drop those of the sanity check before training."""
        if (trial := current_trial()) is None:
            yield
            return
        record = trial._on_intermediate

        def on_intermediate(value: float) -> bool:
            if self._in_sanity_check:
                return False
            if not self._reporting:
                self.record.last_own = value
            return record(value)

        with patched([(trial, '_on_intermediate', on_intermediate)]):
            yield

    def on_sanity_check_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._in_sanity_check = True

    def on_sanity_check_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._in_sanity_check = False

    def on_validation_batch_end(
        self, trainer: Any, module: pl.LightningModule, *args: object, **kwargs: object
    ) -> None:
        # Taken now, since a callback that averages weights lends them to the module only while it validates.
        if self._validated_state is None and not self._in_sanity_check and self._seeks_best(trainer):
            self._validated_state = copy_on_cpu(module.state_dict())

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # The module's hooks come next and may log or report, so this waits for whatever follows them.
        if not self._in_sanity_check:
            self.record.is_validated = True
            self._make_due(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not self._validates:
            self._make_due(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, *args: object, **kwargs: object
    ) -> None:
        self.report_if_due(trainer, module)
        self.record.is_validated = False

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.world_size > 1 and trainer.enable_validation and not self.record.is_validated:
            validate_in_fit(trainer)
        self.report_if_due(trainer, module)

    def teardown(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        self.report_if_due(trainer, module)
        launcher = trainer.strategy.launcher
        if trainer.is_global_zero and type(launcher).__name__ == '_MultiProcessingLauncher':
            write_state(self.record, self._handover)

    def collect(self) -> None:
        """After `fit` or `validate`: take over what rank 0 has found, if that was another process."""
        if self._handover.exists():
            self.record = torch.load(self._handover, weights_only=False)
            self._handover.unlink()

    def _make_due(self, trainer: pl.Trainer) -> None:
        self._report_due = True
        if trainer.world_size > 1:
            self._shards = shards_of(trainer)

    def report_if_due(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Report the last validation, if that is still to do."""
        if not self._report_due:
            return
        self._report_due = False
        logged = _latest(trainer)
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            logged = self.record.of_all_ranks = over_all_ranks(logged, self._shards)
        if self._seeks_best(trainer):
            self._keep_if_best(trainer, module, logged)
        self._validated_state = None
        if not self._validates or self.record.last_own is not None:
            return
        result = logged_result(trainer, self.metric, logged)
        if result and trainer.is_global_zero:
            with patched([(self, '_reporting', True)]):
                report_intermediate_result(result)

    def _seeks_best(self, trainer: Any) -> bool:
        return self._may_be_monitored and bool(monitors(trainer.callbacks))

    def _keep_if_best(self, trainer: Any, module: pl.LightningModule, logged: dict[str, float]) -> None:
        if self.metric and not any(is_same_metric(self.metric, name) for name in logged):
            return
        name = result_name(logged, self.metric, trainer.callbacks)
        if name is None:
            return
        trial = current_trial()
        mode = (trial._optimize_mode if trial else None) or direction_of(name, trainer.callbacks)
        if mode is None or not any(is_same_metric(monitor, name) for monitor, _ in monitors(trainer.callbacks)):
            self._may_be_monitored = False
            self.record.best = None
            return
        score = sign_of(mode) * logged[name]
        best = self.record.best
        if math.isfinite(score) and (best is None or score > best.score):
            self.record.best = BestEpoch(score, logged, self._validated_state or copy_on_cpu(module.state_dict()))

    def final_values(self, trainer: pl.Trainer, module: pl.LightningModule) -> dict[str, float]:
        """What was logged at the best epoch, whose weights `module` gets back, or else at the end."""
        best = self.record.best
        if best is not None:
            if _shapes(best.state) == _shapes(module.state_dict()):
                module.load_state_dict(best.state)
                return best.logged
            warnings.warn('The network has changed since its best epoch, so the last one counts.', stacklevel=1)
        return self.record.of_all_ranks or _latest(trainer)


def copy_on_cpu(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A `state_dict` that further training does not change."""
    twin: Any = copy.copy(state)  # with the versions of its layers
    for name, value in state.items():
        twin[name] = value.to('cpu', copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
    return twin


def _shapes(state: Mapping[str, Any]) -> dict[str, object]:
    return {name: value.shape if isinstance(value, torch.Tensor) else None for name, value in state.items()}
