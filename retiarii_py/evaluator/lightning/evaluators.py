"""`Lightning`, and its two ready-made cases."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...errors import MetricError
from ...profiler import MemoryProfiler, RunProfiler
from ...space.expressions import has_choices, resolve
from ..base import Evaluator, Goal, GoalQuery
from ..reporting import current_trial, report_final_result, save_weights
from .batches import first_batches
from .candidate import CandidateAsFactory, CandidateWatch, attach
from .legacy import adapt_hooks
from .modules import ClassificationModule, LightningModule, RegressionModule, SupervisedLearningModule
from .pausing import EpochSaver
from .preview import find_goal
from .profiling import at_first_step, is_plain, step_target
from .results import Reporter, TrialTags, logged_result
from .trainer import Trainer, adjustments, callback_class, callbacks_of, new_trainer, package_of, setting, well_behaved

if TYPE_CHECKING:
    import pytorch_lightning as pl


class Lightning(Evaluator):
    """Trains each candidate inside a Lightning module, reports every validation, and saves the weights.

    Args:
        lightning_module: From `pytorch_lightning` or `lightning.pytorch`. It gets the candidate through `set_model`,
            or else as its attribute `model`. `None` if the space is a Lightning module itself.
        trainer: Best this package's `Trainer`. Each trial gets a new one like it.
        train_dataloaders: Without any training data, the candidate is only validated.
        val_dataloaders: What the metric is taken on.
        fit_kwargs: More arguments of `Trainer.fit`.
        train_dataloader: The older name of `train_dataloaders`.
        datamodule: A `LightningDataModule`, in place of the loaders.
        metric: The logged name to report. By default `default`, `val_acc`, or the only one that starts with `val`.
            A module may also call `report_intermediate_result` and `report_final_result` itself. If a callback
            monitors the metric, the result and the weights are those of the best epoch.
    """

    _follower: RunProfiler | None = None  # for `profile_target`; it keeps the data sets from one candidate to the next
    _is_trainer_replaced = False

    def __init__(
        self,
        lightning_module: Any,
        trainer: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        fit_kwargs: Mapping[str, Any] | None = None,
        *,
        train_dataloader: Any = None,
        datamodule: Any = None,
        metric: str | None = None,
    ) -> None:
        if lightning_module is not None and not package_of(lightning_module, 'LightningModule'):
            raise TypeError(f'lightning_module must be an instance of a LightningModule, not {lightning_module!r}.')
        _check_trainer(trainer, lightning_module)
        self.module = lightning_module
        self._template = trainer
        self._use(trainer)
        self.train_dataloaders = train_dataloader if train_dataloaders is None else train_dataloaders
        self.val_dataloaders = val_dataloaders
        self.fit_kwargs = dict(fit_kwargs or {})
        if datamodule is not None:
            self.fit_kwargs['datamodule'] = datamodule
        if package_of(self.train_dataloaders, 'LightningDataModule'):
            self.fit_kwargs['datamodule'] = self.train_dataloaders
            self.train_dataloaders = None
        self.metric = metric
        self.metric_name = self._metric_name('val' if self._has('val') else 'train')
        self._batch: object = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), 'trainer': self._template, '_candidate': None}

    @property
    def trainer(self) -> Any:
        """After `fit`, the trainer that was used. One that is assigned takes the place of the one that was given."""
        return vars(self)['trainer']

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        self._template = trainer
        self._is_trainer_replaced = True
        self._use(trainer)

    def _use(self, trainer: Any) -> None:
        vars(self)['trainer'] = trainer  # where stored evaluators have it

    def evaluate(self, model_cls: Callable[[], nn.Module]) -> None:
        self.fit(model_cls)

    _execute = evaluate

    def fit(self, model: nn.Module | Callable[[], nn.Module]) -> float | None:
        """Train a network and return its metric. It works outside a search too.

        Args:
            model: The network, or a function that builds it.
        """
        if isinstance(model, nn.Module):
            return self._run(model, train=True)
        return self._run(model(), train=True, model_cls=model)

    def validate(self, model: nn.Module) -> float | None:
        """The metric of a network as it is.

        Args:
            model: The network. Its weights do not change.
        """
        return self._run(model, train=False)

    def _check_usable(self) -> None:
        if self._is_trainer_replaced and has_choices(self):
            raise ValueError(
                f'{type(self).__name__} has choices, so each trial makes it again from its arguments, without the '
                'trainer that was assigned later. Make a new evaluator instead.'
            )
        assigned = adjustments(self._template)
        if not (assigned and has_choices(self)):
            return
        remade = resolve(self, lambda decision: decision.default)
        if adjustments(remade._template) != assigned:
            raise ValueError(
                f'{type(self).__name__} has choices, so each trial makes it again from its arguments, without what was '
                f'assigned to its trainer later. Pass these as arguments: {assigned}.'
            )

    @property
    def _is_followed(self) -> bool:
        return type(self).profile_target is Lightning.profile_target

    def _disposable_copy(self) -> Lightning:
        twin = copy.copy(self)
        twin.module = copy.deepcopy(self.module)
        twin.fit_kwargs = {name: copy.copy(value) for name, value in self.fit_kwargs.items()}
        return twin

    def profile_target(self, model: nn.Module) -> tuple[nn.Module, MemoryProfiler]:
        if is_plain(self.module):
            if self._batch is None:
                [self._batch] = first_batches(self._loaders('train' if self._has('train') else 'val'), 1)
            return step_target(self.module, self._template, model, self._batch)
        self._follower = self._follower or RunProfiler()
        module, batch = at_first_step(self, model, self._follower)
        return step_target(module, self._template, model, batch)

    def _find_goal(self, query: GoalQuery) -> Goal:
        return find_goal(self, query._replace(metric_name=query.metric_name or self.metric_name))

    def _with_module(self, model: nn.Module) -> Lightning:
        """This evaluator or, if it has no module of its own, a copy whose module is the candidate."""
        if self.module is not None:
            return self
        if not package_of(model, 'LightningModule'):
            raise TypeError(
                f'Lightning(None, ...) needs a space that is a LightningModule, and {type(model).__name__} is not one.'
            )
        _check_trainer(self._template, model)
        evaluator = copy.copy(self)
        evaluator.module = model
        return evaluator

    def _run(
        self,
        model: nn.Module,
        train: bool,
        callbacks: Sequence[pl.Callback] = (),
        model_cls: Callable[[], nn.Module] | None = None,
    ) -> float | None:
        """Validate `model`, after training it if there is data for that and `train` says so."""
        if self.module is None:
            evaluator = self._with_module(model)
            result = evaluator._run(model, train, callbacks)
            self._use(evaluator.trainer)
            return result
        train = train and self._has('train')
        validates = self._has('val') and self._overrides(self.module, 'validation_step')
        if not train and not validates:
            raise ValueError(f'{type(self).__name__} has no data: pass train_dataloaders and val_dataloaders.')
        trial = current_trial()
        metric = self._metric_name('val' if validates else 'train')
        with tempfile.TemporaryDirectory() as folder, well_behaved(quiet=trial is not None):
            reporter = self._callback(Reporter, metric, validates, Path(folder, 'record.pt'))
            tags = [self._callback(TrialTags, trial)] if trial else []
            saver = self._callback(EpochSaver, reporter)
            self._prepare(model, trial.directory if trial else None, [*callbacks, *tags, reporter, saver], model_cls)
            with saver.following(trial if train else None, self.trainer), reporter.listening():
                if train:
                    self._fit(self.val_dataloaders)
                    reporter.collect()
                # Training can end between validations, and the result must be that of the weights that are kept.
                ranks_saw_to_it = train and self.trainer.world_size > 1
                if validates and not reporter.record.is_validated and not ranks_saw_to_it:
                    self._validate()
                    reporter.collect()
        result = self._final_result(reporter)
        if trial is not None and train and not trial.profiling:
            save_weights(self._candidate.state_dict() if self._candidate is self.module else self._candidate)
        return result

    def _final_result(self, reporter: Reporter) -> float | None:
        """What the module reported itself, or else what it logged. It is reported, if it has not been."""
        trial = current_trial()
        if trial is not None and trial._final is not None:
            return trial._final[0]
        if reporter.record.last_own is not None:
            report_final_result(reporter.record.last_own)
            return reporter.record.last_own
        logged = reporter.final_values(self.trainer, self.module)
        result = logged_result(self.trainer, reporter.metric if logged else None, logged)
        if result is not None:
            report_final_result(result)
            return result['default']
        if trial is not None:
            raise MetricError(
                f'{type(self.module).__name__} logs {sorted(logged)}, so its result is unclear. Pass '
                "metric='name' to Lightning, log it as 'default', or call report_final_result."
            )
        return None

    def _metric_name(self, stage: str = 'val') -> str | None:
        if self.metric is None and isinstance(self.module, SupervisedLearningModule):
            names = list(self.module.metrics)
            own_step = type(self.module).validation_step is SupervisedLearningModule.validation_step
            if names and own_step:
                return f'{stage}_{"default" if "default" in names else names[0]}'
        return self.metric

    @property
    def _package(self) -> Any:
        return package_of(self.module, 'LightningModule')

    @property
    def _datamodule(self) -> Any:
        return self.fit_kwargs.get('datamodule')

    def _callback(self, hooks: type, *args: object) -> Any:
        return callback_class(hooks, self._package)(*args)

    @staticmethod
    def _overrides(owner: object, hook: str) -> bool:
        """Whether `owner` has a `hook` of its own, as opposed to the empty one in Lightning's `core` package."""
        method = getattr(owner, hook, None)
        return method is not None and '.core.' not in getattr(method, '__module__', '').partition('lightning')[2]

    def _has(self, stage: str) -> bool:
        """Whether there is `'train'` or `'val'` data."""
        return getattr(self, f'{stage}_dataloaders') is not None or any(
            self._overrides(source, f'{stage}_dataloader') for source in (self._datamodule, self.module)
        )

    def _loaders(self, stage: str) -> Any:
        """The `'train'` or `'val'` loaders, wherever they come from."""
        if (given := getattr(self, f'{stage}_dataloaders')) is not None:
            return given
        for source in (self._datamodule, self.module):
            if self._overrides(source, f'{stage}_dataloader'):
                source.prepare_data()
                source.setup('fit')
                return getattr(source, f'{stage}_dataloader')()
        raise ValueError(f'{type(self).__name__} has no data: pass {stage}_dataloaders.')

    def _prepare(
        self,
        model: nn.Module,
        directory: Path | None,
        callbacks: list[pl.Callback],
        model_cls: Callable[[], nn.Module] | None = None,
    ) -> Any:
        """Give the module its network, and make a new trainer."""
        self._candidate = attach(self.module, model, model_cls)
        if self._candidate is not self.module:
            callbacks = [self._callback(CandidateWatch, self._candidate), *callbacks]
        if getattr(type(self.module), 'set_model', LightningModule.set_model) is not LightningModule.set_model:
            callbacks = [self._callback(CandidateAsFactory, self._candidate, model_cls), *callbacks]
        adapters = [
            self._callback(each, self.module) for each in adapt_hooks(self.module, callbacks_of(self._template))
        ]
        self._use(new_trainer(self._template, self._package, directory, [*adapters, *callbacks]))
        return self.trainer

    def _validate(self) -> None:
        self.trainer.validate(self.module, self.val_dataloaders, datamodule=self._datamodule, verbose=False)

    def _fit(self, val_dataloaders: Any, **keywords: Any) -> None:
        start = {'ckpt_path': setting(self._template, 'resume_from_checkpoint')}
        self.trainer.fit(self.module, self.train_dataloaders, val_dataloaders, **start | self.fit_kwargs | keywords)


def _check_trainer(trainer: object, module: object) -> None:
    package = package_of(module, 'LightningModule') or package_of(trainer, 'Trainer')
    if not isinstance(trainer, Trainer) and not (package and isinstance(trainer, package.Trainer)):
        other = f' or, for this module, a {package.__name__}.Trainer' if package else ''
        raise TypeError(f'trainer must be a retiarii_py.evaluator.Trainer{other}, not {trainer!r}.')


class Classification(Lightning):
    """Trains a classifier on batches of `(input, class)`, and reports its validation accuracy.

    Any argument may be a `ValueChoice`.

    Args:
        criterion: A loss, or its class or factory.
        learning_rate: The optimizer's `lr`.
        weight_decay: The optimizer's `weight_decay`.
        optimizer: Called with the parameters and those two.
        train_dataloaders: Without any training data, the candidate is only validated.
        val_dataloaders: What the metric is taken on.
        export_onnx: A file to write the candidate to, or `True` for `model.onnx` in the trial's directory.
        train_dataloader: The older name of `train_dataloaders`.
        num_classes: Accepted for NNI's sake. The accuracy needs no count.
        datamodule: A `LightningDataModule`, in place of the loaders.
        **trainer_kwargs: Those of `Trainer`, such as `max_epochs` and `precision`.
    """

    optimize_mode = 'maximize'

    def __init__(
        self,
        criterion: Any = nn.CrossEntropyLoss,
        learning_rate: Any = 1e-3,
        weight_decay: Any = 0.0,
        optimizer: Any = torch.optim.Adam,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        export_onnx: bool | str | os.PathLike[str] = False,
        train_dataloader: Any = None,
        *,
        num_classes: int | None = None,
        datamodule: Any = None,
        **trainer_kwargs: Any,
    ) -> None:
        module = ClassificationModule(criterion, learning_rate, weight_decay, optimizer, export_onnx)
        trainer = Trainer(**trainer_kwargs)
        super().__init__(
            module,
            trainer,
            train_dataloaders,
            val_dataloaders,
            train_dataloader=train_dataloader,
            datamodule=datamodule,
        )


class Regression(Lightning):
    """Trains on batches of `(input, target)`, and reports the validation's mean squared error, which is minimized.

    Any argument may be a `ValueChoice`.

    Args:
        criterion: A loss, or its class or factory.
        learning_rate: The optimizer's `lr`.
        weight_decay: The optimizer's `weight_decay`.
        optimizer: Called with the parameters and those two.
        train_dataloaders: Without any training data, the candidate is only validated.
        val_dataloaders: What the metric is taken on.
        export_onnx: A file to write the candidate to, or `True` for `model.onnx` in the trial's directory.
        train_dataloader: The older name of `train_dataloaders`.
        datamodule: A `LightningDataModule`, in place of the loaders.
        **trainer_kwargs: Those of `Trainer`, such as `max_epochs` and `precision`.
    """

    optimize_mode = 'minimize'

    def __init__(
        self,
        criterion: Any = nn.MSELoss,
        learning_rate: Any = 1e-3,
        weight_decay: Any = 0.0,
        optimizer: Any = torch.optim.Adam,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        export_onnx: bool | str | os.PathLike[str] = False,
        train_dataloader: Any = None,
        *,
        datamodule: Any = None,
        **trainer_kwargs: Any,
    ) -> None:
        module = RegressionModule(criterion, learning_rate, weight_decay, optimizer, export_onnx)
        trainer = Trainer(**trainer_kwargs)
        super().__init__(
            module,
            trainer,
            train_dataloaders,
            val_dataloaders,
            train_dataloader=train_dataloader,
            datamodule=datamodule,
        )
