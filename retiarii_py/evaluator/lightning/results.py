"""From what a module logs to what a trial reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pytorch_lightning as pl

from ..._util.state import patched
from ...errors import MetricError
from ..reporting import current_trial, report_intermediate_result

_FIRST_LOADER = '/dataloader_idx_0'


def pick_metric(logged: Mapping[str, object], wanted: str | None) -> str | None:
    """Which logged name is the result: `wanted`, else `default`, `val_acc`, or the one `val...` that is no loss."""
    names = {name.removesuffix(_FIRST_LOADER): name for name in logged}
    if wanted is not None:
        if wanted not in names and wanted not in logged:
            raise MetricError(f'The metric {wanted!r} was not logged. The module logs {sorted(logged)}.')
        return names.get(wanted, wanted)
    validation = [name for name in names if name.startswith('val') and not name.endswith(('_step', '_epoch'))]
    validation = [name for name in validation if '/dataloader_idx_' not in name]
    no_losses = [name for name in validation if 'loss' not in name]
    for options in (['default'], ['val_acc'], no_losses, validation, names):
        found = [name for name in options if name in names]
        if len(found) == 1:
            return names[found[0]]
    return None


def logged_result(trainer: pl.Trainer, wanted: str | None) -> dict[str, float] | None:
    """The latest value of everything logged, with the result under `default`. `None` if none stands out."""
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    name = pick_metric(logged, wanted)
    return None if name is None else {**logged, 'default': logged[name]}


class Reporter:
    """A callback that reports each validation, unless the module does so itself."""

    def __init__(self, metric: str | None) -> None:
        self.metric = metric
        self.validated_at: int | None = None
        """The step of the last validation."""
        self.last_own: float | None = None
        """The last result that the module reported itself."""
        self._in_sanity_check = False
        self._report_due = False
        self._reporting = False  # tells our own report from the module's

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
                self.last_own = value
            return record(value)

        with patched([(trial, '_on_intermediate', on_intermediate)]):
            yield

    def on_sanity_check_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._in_sanity_check = True

    def on_sanity_check_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._in_sanity_check = False

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # The module's hook of this name comes next and may report, so this waits for whatever follows that.
        if not self._in_sanity_check:
            self.validated_at = trainer.global_step
            self._report_due = True

    def report(self, trainer: pl.Trainer, *args: object, **kwargs: object) -> None:
        """Report the last validation, if that is still to do."""
        due = self._report_due
        self._report_due = False
        if not due or self.last_own is not None:
            return
        result = logged_result(trainer, self.metric)
        if result and trainer.is_global_zero:
            with patched([(self, '_reporting', True)]):
                report_intermediate_result(result)

    on_train_batch_start = on_train_epoch_end = on_train_end = report
