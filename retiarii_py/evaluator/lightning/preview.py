"""Finding out before a search which metric a Lightning module will give, by running it for one batch on the CPU."""

from __future__ import annotations

import copy
import functools
import inspect
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from ..._util.state import Patch, patched, preserved_random_state
from ..._util.tensors import map_tensors
from ...space.decision import Sample
from ...space.fixing import fixed_arch
from ..base import Goal
from ..reporting import RunningTrial, running
from .direction import direction_in_name, direction_of, is_same_metric
from .results import result_name
from .trainer import Trainer, callbacks_of, is_lightnings, setting, well_behaved

if TYPE_CHECKING:
    from .evaluators import Lightning

_REPORTS = frozenset({'report_final_result', 'report_intermediate_result'})
_SAY_WHICH = "The search maximizes it. Give the strategy optimize_mode='minimize' or optimize_mode='maximize'."

_logger = logging.getLogger(__name__)


def find_goal(evaluator: Lightning, model_cls: Callable[[], nn.Module], sample: Sample, metric: str | None) -> Goal:
    """The metric that `evaluator` will report, and its direction. Warns if that cannot be told."""
    try:
        with preserved_random_state():
            module = model_cls() if evaluator.module is None else evaluator.module
        callbacks = callbacks_of(evaluator._template)
        if reporters := _reporting_code([module, *callbacks]):
            return _own_goal(reporters)
        has_more_callbacks = evaluator._overrides(module, 'configure_callbacks')
        mode = direction_of(metric, callbacks) if metric and not has_more_callbacks else None
        goal = Goal(metric, mode) if mode else _previewed(evaluator, model_cls, sample, metric)
    except Exception as error:  # it may need a GPU, or data that only the workers have
        _logger.debug('The evaluator could not be run for one batch.', exc_info=True)
        goal = Goal(metric, direction_of(metric, callbacks_of(evaluator._template)) if metric else None)
        if goal.optimize_mode is None:
            _warn(f'The direction of the metric is unknown, as one batch on the CPU raised {error!r:.200}.')
        return goal
    if goal.optimize_mode is None:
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

    def __init__(self, metric: str | None, callbacks: Iterable[object]) -> None:
        self.goal = Goal(metric, None)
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
        patches: list[Patch] = [(module, 'log', functools.partial(self._log, module.log))]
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

    def _log(self, log: Callable[..., None], name: str, value: object, *args: Any, **kwargs: Any) -> None:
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
        name = result_name(trainer.callback_metrics, self.goal.metric_name, self._callbacks)
        if name is not None:
            declared = [higher for logged, higher in self._higher_is_better.items() if is_same_metric(logged, name)]
            self.goal = Goal(name, direction_of(name, self._callbacks, declared[0] if declared else None))
        raise PreviewEnded


def _previewed(evaluator: Lightning, model_cls: Callable[[], nn.Module], sample: Sample, metric: str | None) -> Goal:
    """Run a copy of `evaluator` until its metric is logged."""
    evaluator = _copy_of(evaluator)
    reported: list[float] = []

    def record(value: float) -> bool:
        reported.append(value)
        return False

    with tempfile.TemporaryDirectory() as folder, preserved_random_state(), ExitStack() as stack:
        trial = RunningTrial(0, sample, Path(folder), 0, 'preview', record)
        stack.enter_context(running(trial))
        stack.enter_context(fixed_arch(sample, verbose=False))
        stack.enter_context(well_behaved(quiet=True))
        stack.enter_context(redirect_stdout(io.StringIO()))
        warnings.simplefilter('ignore')  # the trials will give them, and `well_behaved` puts the filters back

        model = model_cls()
        evaluator = evaluator._with_module(model)
        callbacks = callbacks_of(evaluator._template)
        preview = evaluator._callback(Preview, metric, callbacks)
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
    twin = copy.copy(evaluator)
    twin.module = copy.deepcopy(evaluator.module)
    twin.fit_kwargs = {name: copy.copy(value) for name, value in evaluator.fit_kwargs.items()}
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


def _reporting_code(owners: Iterable[object]) -> list[CodeType]:
    """The methods of `owners` that report a result themselves. That may be only when training ends."""
    classes = [cls for owner in owners for cls in type(owner).__mro__ if not cls.__module__.startswith('retiarii_py.')]
    methods = [inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each)]
    codes = [code for method in methods if inspect.isfunction(method) for code in _with_nested(method.__code__)]
    return [code for code in codes if _REPORTS.intersection([*code.co_names, *code.co_freevars])]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
