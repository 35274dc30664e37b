"""Scoring candidates with the weights of a trained supernet."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from ..evaluator import Evaluator, current_trial, save_weights
from ..evaluator.base import Goal, GoalQuery
from ..space.decision import Sample
from ..space.guards import Branching
from .strategies import OneShotStrategy
from .supernet.batch_norm import norms_in, recalibrate
from .supernet.supernet import CALIBRATION_BATCHES, Supernet

if TYPE_CHECKING:
    import pytorch_lightning as pl

    from ..profiler import MemoryProfiler


class _Recalibration:
    """A callback, so that batch norm is recalibrated on the trainer's device and in its precision."""

    def __init__(self, batches: list[object]) -> None:
        self.batches = batches

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        from ..evaluator.lightning.step import SilentSteps, placed

        with trainer.precision_plugin.forward_context():
            recalibrate(module, (placed(trainer, module, batch) for batch in self.batches), SilentSteps(module).loss)


class InheritedWeights(Evaluator, Branching):
    """Gives each candidate its weights from a supernet and scores it without training.

    Args:
        supernet: A trained `Supernet`, or the strategy that trained it.
        evaluator: A Lightning evaluator, of which only the validation runs, or a function from a module to its metric.
        data: The batches that recalibrate batch norm. By default the first ten of the evaluator's training data.
    """

    def __init__(
        self, supernet: Supernet | OneShotStrategy, evaluator: Any, data: Iterable[object] | None = None
    ) -> None:
        self.supernet = supernet._supernet() if isinstance(supernet, OneShotStrategy) else supernet
        if not isinstance(self.supernet, Supernet):
            raise TypeError(f'supernet must be a Supernet or a one-shot strategy that has run, not {supernet!r:.80}.')
        self._lightning = isinstance(evaluator, Evaluator) and hasattr(evaluator, 'validate')
        if not (self._lightning or callable(evaluator)):
            raise TypeError(f'evaluator must be a Lightning evaluator or a function of a module, not {evaluator!r}.')
        self.evaluator = evaluator
        self.optimize_mode = evaluator.optimize_mode if self._lightning else None
        self.metric_name = evaluator.metric_name if self._lightning else None
        self._batches = None if data is None else list(itertools.islice(data, CALIBRATION_BATCHES))

    def _find_goal(self, query: GoalQuery) -> Goal:
        if not self._lightning:
            return super()._find_goal(query)
        return self.evaluator._find_goal(query._replace(validation_only=True))

    def _branches(self) -> Iterator[tuple[str, None, object]]:
        yield '', None, self.evaluator  # the supernet's choices are the space's, not this evaluator's

    def evaluate(self, model_cls: Callable[[], nn.Module]) -> Any:
        """Build `model_cls()`, load its share of the supernet's weights, and return its metric."""
        trial = current_trial()
        if trial is None:
            raise RuntimeError('InheritedWeights runs in a trial. Outside one, call supernet.inherit(sample, data).')
        model = model_cls()
        if self._lightning:
            metric = self._validate(model, trial.sample)
        else:
            metric = self.evaluator(self.supernet._pass_on(model, trial.sample, self._batches or []))
        save_weights(model)
        return metric

    def _validate(self, model: nn.Module, sample: Sample) -> float | None:
        from ..evaluator.lightning import step

        evaluator = self.evaluator
        if self._batches is None:
            loaders = evaluator._loaders('train' if evaluator._has('train') else 'val')
            self._batches = step.first_batches(loaders, CALIBRATION_BATCHES)
        steps = step.SilentSteps(step.twin_of(evaluator.module, evaluator._template, model, 'cpu'))
        self.supernet._load_into(model, sample, self._batches, steps.loss)
        callbacks = [evaluator._callback(_Recalibration, self._batches)] if norms_in(model) else []
        return evaluator._run(model, train=False, callbacks=callbacks)

    def profile_target(self, model: nn.Module) -> tuple[nn.Module, MemoryProfiler]:
        return self.evaluator.profile_target(model)

    @property
    def knows_its_step(self) -> bool:
        return self._lightning
