"""Finding out before a search which metric a Lightning module will give, by running it for one batch on the CPU."""

from __future__ import annotations

import copy
import functools
import inspect
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader

from ..._util.bytecode import with_nested
from ..._util.state import Patch, patched, preserved_random_state
from ..._util.tensors import map_tensors
from ...space.blueprint import without_weights
from ...space.fixing import fixed_arch
from ..base import Goal, GoalQuery
from ..metric_names import direction_in_name
from ..reporting import RunningTrial, running
from .direction import direction_of, is_same_metric
from .results import result_name
from .trainer import Trainer, callbacks_of, is_lightnings, setting, well_behaved

if TYPE_CHECKING:
    from .evaluators import Lightning

_REPORTS = frozenset({'report_final_result', 'report_intermediate_result'})
_LIBRARIES = frozenset({'retiarii_py', 'torch', 'pytorch_lightning', 'lightning', 'lightning_fabric'})
_SAY_WHICH = "The search maximizes it. Give the strategy optimize_mode='minimize' or optimize_mode='maximize'."

_logger = logging.getLogger(__name__)


def find_goal(evaluator: Lightning, query: GoalQuery) -> Goal:
    """The metric that `evaluator` will report, and its direction. Warns if that cannot be told."""
    metric = query.metric_name
    callbacks = callbacks_of(evaluator._template)
    from_the_name = Goal(metric, direction_of(metric, callbacks) if metric else None)
    try:
        module = without_weights(query.model_cls) if evaluator.module is None else evaluator.module
        if reporters := reporting_code([evaluator, module, *callbacks]):
            return _own_goal(reporters)
        if query.validation_only and not evaluator._overrides(module, 'validation_step'):
            return Goal(None, None)
        if from_the_name.optimize_mode and not evaluator._overrides(module, 'configure_callbacks'):
            return from_the_name
        goal = _previewed(evaluator, query)
    except Exception as error:  # it may need a GPU, or data that only the workers have
        _logger.debug('The evaluator could not be run for one batch.', exc_info=True)
        if from_the_name.optimize_mode is None:
            _warn(f'The direction of the metric is unknown, as one batch on the CPU raised {error!r:.200}.')
        return from_the_name
    if goal.optimize_mode is None and (goal.metric_name or not query.validation_only):
        _warn(f'Nothing tells whether a larger {goal.metric_name or "metric"} is better.')
    return goal


def _own_goal(reporters: list[CodeType]) -> Goal:
    """The user's code chooses what it reports, and so the direction. It only must not look like a loss."""
    texts = [constant for code in reporters for constant in code.co_consts if isinstance(constant, str)]
    losses = [text for text in texts if ' ' not in text and direction_in_name(text) == 'minimize']
    if losses:
        _warn(f'The module reports its own result, which may be {losses[0]!r}.')
    return Goal(None, None)


def _warn(problem: str) -> None:
    warnings.warn(f'{problem} {_SAY_WHICH}', stacklevel=1)


class PreviewEnded(BaseException):
    """Leaves `Trainer.fit` at once, so that no hook for the end of training runs."""


class Preview:
    """A callback that notes what is logged, and ends the fit as soon as the metric is among it."""

    def __init__(self, query: GoalQuery, callbacks: Iterable[object]) -> None:
        self.goal = Goal(query.metric_name, None)
        self._validation_only = query.validation_only
        self._logged_in_training: set[str] = set()
        self.undo = ExitStack()
        self._callbacks = list(callbacks)
        self._higher_is_better: dict[str, bool | None] = {}
        self._outputs: list[tuple[object, torchmetrics.Metric]] = []

    def setup(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        self._callbacks += trainer.callbacks  # now with those of `configure_callbacks`
        trainer.callbacks = [each for each in trainer.callbacks if _is_harmless(each)]

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.state.fn == 'validate':
            self.on_fit_start(trainer, module)

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        patches: list[Patch] = [(module, 'log', functools.partial(self._log, trainer, module.log))]
        for optimizer in trainer.optimizers:  # Adam's step would start CUDA in the driver, where there is a GPU
            patches.append((optimizer, 'step', lambda closure=None, **_: closure and closure()))
        for metric in module.modules():
            if isinstance(metric, torchmetrics.Metric):
                for name in ('forward', 'compute'):
                    patches.append((metric, name, functools.partial(self._compute, metric, getattr(metric, name))))
        self.undo.enter_context(patched(patches))

    def _compute(self, metric: torchmetrics.Metric, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        output = method(*args, **kwargs)
        self._outputs.append((output, metric))
        return output

    def _log(
        self, trainer: pl.Trainer, log: Callable[..., None], name: str, value: object, *args: Any, **kwargs: Any
    ) -> None:
        if trainer.training:
            self._logged_in_training |= {name, f'{name}_step', f'{name}_epoch'}
        source = next((metric for output, metric in self._outputs if output is value), value)
        if isinstance(source, torchmetrics.Metric):
            self._higher_is_better[name] = source.higher_is_better
        log(name, value, *args, **kwargs)

    def on_sanity_check_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        wanted = self.goal.metric_name
        names = trainer.callback_metrics
        if wanted in names or (wanted is None and any(name.startswith('val') for name in names)):
            self._conclude(trainer)  # otherwise the metric comes later, after a batch of training

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        trainer.should_stop = True

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._conclude(trainer)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.state.fn == 'validate':
            self._conclude(trainer)

    def _conclude(self, trainer: pl.Trainer) -> None:
        ignored = self._logged_in_training if self._validation_only else set()
        logged = {name: value for name, value in trainer.callback_metrics.items() if name not in ignored}
        name = result_name(logged, self.goal.metric_name, self._callbacks)
        if name is not None:
            declared = [higher for each, higher in self._higher_is_better.items() if is_same_metric(each, name)]
            self.goal = Goal(name, direction_of(name, self._callbacks, declared[0] if declared else None))
        raise PreviewEnded


def _previewed(evaluator: Lightning, query: GoalQuery) -> Goal:
    """Run a copy of `evaluator` until its metric is logged."""
    evaluator = _copy_of(evaluator)
    reported: list[float] = []

    def record(value: float) -> bool:
        reported.append(value)
        return False

    with tempfile.TemporaryDirectory() as folder, preserved_random_state(), ExitStack() as stack:
        trial = RunningTrial(0, query.sample, Path(folder), 0, 'preview', record)
        stack.enter_context(running(trial))
        stack.enter_context(fixed_arch(query.sample, verbose=False))
        stack.enter_context(well_behaved(quiet=True))
        # Lightning saves the GPUs' generators around its sanity check, which would start CUDA in the driver.
        stack.enter_context(patched([(torch.cuda, 'get_rng_state_all', list)]))
        stack.enter_context(redirect_stdout(io.StringIO()))
        warnings.simplefilter('ignore')  # the trials will give them, and `well_behaved` puts the filters back

        model = query.model_cls()
        evaluator = evaluator._with_module(model)
        callbacks = callbacks_of(evaluator._template)
        preview = evaluator._callback(Preview, query, callbacks)
        evaluator._template = Trainer(
            accelerator='cpu',
            precision='64-true' if str(setting(evaluator._template, 'precision')).startswith('64') else '32-true',
            max_epochs=setting(evaluator._template, 'max_epochs') or 1,
            limit_train_batches=1,
            limit_val_batches=1,
            logger=evaluator._package.loggers.logger.DummyLogger(),
            callbacks=copy.deepcopy([callback for callback in callbacks if _is_harmless(callback)]),
        )
        evaluator._prepare(model, trial.directory, [preview])
        with preview.undo, suppress(PreviewEnded):
            if evaluator._has('train'):
                evaluator._fit(evaluator.val_dataloaders, ckpt_path=None)
            else:
                evaluator._validate()
    return Goal(None, None) if reported or trial._final else preview.goal


def _copy_of(evaluator: Lightning) -> Lightning:
    """A copy that can be run without changing what the trials get. It shares the data sets."""
    twin = evaluator._disposable_copy()
    twin.train_dataloaders = _without_workers(evaluator.train_dataloaders)
    twin.val_dataloaders = _without_workers(evaluator.val_dataloaders)
    return twin


def _without_workers(loaders: Any) -> Any:
    def copied(loader: DataLoader[object]) -> DataLoader[object]:
        loader = copy.copy(loader)
        vars(loader).update(num_workers=0, timeout=0, pin_memory=False, persistent_workers=False)
        return loader

    return map_tensors(copied, loaders, DataLoader, objects='skip')


def _is_harmless(callback: object) -> bool:
    """Whether a preview keeps `callback`. The user's own may log the metric; Lightning's only save, show or stop."""
    return not any(is_lightnings(cls) and cls.__name__ != 'Callback' for cls in type(callback).__mro__)


def reporting_code(owners: Iterable[object]) -> list[CodeType]:
    """Of the methods of `owners` and the functions that they name, those that report."""
    pending = [member for owner in owners for cls in type(owner).__mro__ for member in vars(cls).values()]
    seen = set()
    found = []
    while pending:
        function = pending.pop()
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, '__wrapped__', None))
        if str(function.__module__).partition('.')[0] in _LIBRARIES:
            continue
        for code in with_nested(function.__code__):
            named = [function.__globals__.get(name) for name in code.co_names]
            aliases = [each.__name__ for each in named if inspect.isfunction(each)]
            picks_the_result = code.co_name == '_get_validation_metrics'
            if picks_the_result or _REPORTS.intersection([*code.co_names, *code.co_freevars, *aliases]):
                found.append(code)
            pending += named
    return found
