"""Scoring candidates with the weights of a trained supernet."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from ..evaluator import Evaluator, current_trial, save_weights
from ..evaluator.base import Goal, GoalQuery
from ..space.decision import Sample
from ..space.guards import Branching
from .strategies import OneShotStrategy
from .supernet.batch_norm import batch_statistics, norms_in, recalibrate
from .supernet.supernet import CALIBRATION_BATCHES, Supernet, has_lazy_layers

if TYPE_CHECKING:
    import pytorch_lightning as pl

    from ..profiler import MemoryProfiler


class _BeforeValidation:
    """A callback that runs training steps on the trainer's device and in its precision.

    Args:
        batches: Of the training data.
        uses: Each is called with the batches, placed, and with the function that takes a step on one.
    """

    def __init__(self, batches: list[object], uses: list[Callable[..., None]]) -> None:
        self.batches = batches
        self.uses = uses

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        from ..evaluator.lightning.silent_steps import SilentSteps

        steps = SilentSteps(module)
        if not module.automatic_optimization:  # its step asks for them
            trainer.strategy.setup_optimizers(trainer)
        try:
            self._use(trainer, module, steps.loss)
        except (AttributeError, IndexError):
            # Only now, since hooks and optimizers may ask for what a trainer that only validates does not have.
            logging.getLogger(__name__).debug('The step needs what the start of training sets up.', exc_info=True)
            trainer.strategy.setup_optimizers(trainer)
            with batch_statistics(module):  # which undoes a hook's `self.train()`
                steps.start_training()
            self._use(trainer, module, steps.loss_after_hook)

    def _use(self, trainer: pl.Trainer, module: pl.LightningModule, step: Callable[[object], object]) -> None:
        from ..evaluator.lightning.batches import placed

        with trainer.precision_plugin.forward_context():
            for use in self.uses:
                use((placed(trainer, module, batch) for batch in self.batches), step)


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
        from ..evaluator.lightning.batches import first_batches

        evaluator = self.evaluator
        if self._batches is None:
            loaders = evaluator._loaders('train' if evaluator._has('train') else 'val')
            self._batches = first_batches(loaders, CALIBRATION_BATCHES)
        load = functools.partial(self.supernet._load_into, model, sample)
        is_lazy = has_lazy_layers(model)  # only a step gives such layers their shapes
        if not is_lazy:
            load([], model)
        uses: list[Callable[..., None]] = [load]  # again, in case a hook of training has initialized the weights
        if norms_in(model):
            uses.append(functools.partial(recalibrate, evaluator.module))
        takes_steps = is_lazy or norms_in(model)
        callbacks = [evaluator._callback(_BeforeValidation, self._batches, uses)] if takes_steps else []
        return evaluator._run(model, train=False, callbacks=callbacks)

    def profile_target(self, model: nn.Module) -> tuple[nn.Module, MemoryProfiler]:
        return self.evaluator.profile_target(model)

    @property
    def knows_its_step(self) -> bool:
        return self._lightning
