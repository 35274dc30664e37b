"""From what a module logs to what a trial reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...errors import MetricError
from ..reporting import current_trial, report_intermediate_result

_FIRST_LOADER = '/dataloader_idx_0'


def pick_metric(logged: Mapping[str, Any], wanted: str | None) -> str | None:
    """Which logged name is the result: `wanted`, else `default`, `val_acc`, or the one `val...` that is no loss."""
    names = {name.removesuffix(_FIRST_LOADER): name for name in logged}
    if wanted is not None:
        if wanted not in names and wanted not in logged:
            raise MetricError(f'The metric {wanted!r} was not logged. The module logs {sorted(logged)}.')
        return names.get(wanted, wanted)
    validation = [name for name in names if name.startswith('val') and not name.endswith(('_step', '_epoch'))]
    validation = [name for name in validation if '/dataloader_idx_' not in name]
    for options in (['default'], ['val_acc'], [name for name in validation if 'loss' not in name], validation, names):
        if len(found := [name for name in options if name in names]) == 1:
            return names[found[0]]
    return None


def logged_result(trainer: Any, wanted: str | None) -> dict[str, float] | None:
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
        self._checking = self._due = self._speaking = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Notice the module's own reports, and drop those of the sanity check before training."""
        if (trial := current_trial()) is None:
            yield
            return
        record = trial._on_intermediate

        def hear(value: float) -> bool:
            if self._checking:
                return False
            if not self._speaking:
                self.last_own = value
            return record(value)

        trial._on_intermediate = hear
        try:
            yield
        finally:
            trial._on_intermediate = record

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        self._checking = True

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        self._checking = False

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        # The module's hook of this name comes next and may report, so this waits for whatever follows that.
        if not self._checking:
            self.validated_at, self._due = trainer.global_step, True

    def report(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Report the last validation, if that is still to do."""
        due, self._due = self._due, False
        if due and self.last_own is None and (result := logged_result(trainer, self.metric)) and trainer.is_global_zero:
            self._speaking = True
            try:
                report_intermediate_result(result)
            finally:
                self._speaking = False

    on_train_batch_start = on_train_epoch_end = on_train_end = report
