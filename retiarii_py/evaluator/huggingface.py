"""Training each candidate with a `transformers.Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._util.checks import suggestion
from .._util.state import Patch, patched
from ..errors import MetricError
from ..trial import STATE_FOLDER
from .base import FunctionalEvaluator
from .metric_names import direction_in_name
from .reporting import RunningTrial, current_trial, report_intermediate_result, save_weights
from .resuming import LoopState
from .tensorboard_logs import tag_writer

if TYPE_CHECKING:
    import torch

_DEFAULT_SEED = 42  # that of `TrainingArguments`
_TIMINGS = ('_runtime', '_per_second', '_preparation_time')


class HuggingFace(FunctionalEvaluator):
    """Trains each candidate with the `transformers.Trainer` that a function makes.

    It reports each evaluation, seeds the trainer from the trial, saves the weights, and can be paused.

    Args:
        function: Called as `function(model_cls, **kwargs)`. It returns a `Trainer` that has an `eval_dataset`, and
            that has not trained yet.
        metric: The entry of an evaluation that is optimized, with or without `eval_` before it.
        greater_is_better: By default `True`, unless the metric's name is that of a loss or an error, such as `wer`.
        **kwargs: The function's further arguments. Any may be a `ValueChoice`.
    """

    def __init__(
        self, function: Callable[..., Any], metric: str = 'loss', greater_is_better: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(function, **kwargs)
        self.metric_name: str = metric if metric.startswith('eval_') else f'eval_{metric}'
        if greater_is_better is None:
            greater_is_better = not metric.endswith('loss') and direction_in_name(metric) != 'minimize'
        self.optimize_mode = 'maximize' if greater_is_better else 'minimize'

    def evaluate(self, model_cls: Callable[[], torch.nn.Module]) -> dict[str, Any]:
        from transformers import Trainer

        trainer = self.function(model_cls, **self.arguments)
        if not isinstance(trainer, Trainer):
            raise TypeError(f'The function of a HuggingFace evaluator must return a Trainer, not {trainer!r}.')
        if trainer.eval_dataset is None:
            raise ValueError('The Trainer needs an eval_dataset, on which the candidate is judged.')
        if trainer.state.global_step:
            raise ValueError('The Trainer has trained already. Return it without calling train(): the evaluator does.')
        trial = current_trial()
        if trial is not None:
            _adapt_to_trial(trainer, trial)
        metrics = _Training(trainer, self.metric_name).run(trial)
        if trainer.model is not None and trainer.is_world_process_zero() and not _is_sharded(trainer):
            save_weights(trainer.model, whole=False)
        entries = {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS)}
        return {'default': _entry(metrics, self.metric_name), **entries}


def _adapt_to_trial(trainer: Any, trial: RunningTrial) -> None:
    """Give the trainer the trial's seed unless it has one of its own, and a folder that no other trial writes to."""
    from transformers import set_seed

    arguments = trainer.args
    if arguments.seed == _DEFAULT_SEED:
        arguments.seed = trial.seed
        set_seed(trial.seed)
    if not Path(arguments.output_dir).resolve().is_relative_to(trial.directory.resolve()):
        arguments.output_dir = str(trial.directory / STATE_FOLDER / 'output')
    arguments.restore_callback_states_from_checkpoint = True  # such as the patience that early stopping has left
    if not trial.profiling and trainer.is_world_process_zero():
        _name_logs(trainer, trial)


def _name_logs(trainer: Any, trial: RunningTrial) -> None:
    """Put the trial's id in the name that trackers show, and give TensorBoard a folder that stays, with the choices."""
    from transformers.integrations import TensorBoardCallback

    arguments = trainer.args
    arguments.run_name = f'{arguments.run_name or trial.run_id}-trial-{trial.id}'
    for callback in trainer.callback_handler.callbacks:
        if not isinstance(callback, TensorBoardCallback):
            continue
        if callback.tb_writer is None:
            owner = callback if hasattr(callback, 'logging_dir') else arguments  # the latter in transformers 4
            shared = owner.logging_dir
            owner.logging_dir = str(Path(shared, f'trial-{trial.id}') if shared else trial.directory / 'tensorboard')
            callback._init_summary_writer(arguments)
        tag_writer(callback.tb_writer, trial)


def _is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def _entry(metrics: Mapping[str, Any], name: str) -> Any:
    if name not in metrics:
        raise MetricError(f'The evaluation has no {name!r}, only {list(metrics)}.{suggestion(name, list(metrics))}')
    return metrics[name]


class _Training:
    """One call of `Trainer.train`.

    It wraps two methods of the trainer. A callback would see each evaluation set apart, and would be called before the
    trainer has noted its best result, stepped a plateau scheduler and saved its own checkpoint.
    """

    def __init__(self, trainer: Any, metric_name: str) -> None:
        self._trainer = trainer
        self._metric_name = metric_name
        self._metrics: Mapping[str, Any] = {}
        self._evaluated_at: int | None = None
        self._saved_at: int | None = None

    def run(self, trial: RunningTrial | None) -> Mapping[str, Any]:
        """Train, and return the evaluation of the model that the trainer ends with."""
        trainer = self._trainer
        with patched([(trainer, 'evaluate', functools.partial(self._evaluate, trainer.evaluate))]):
            if trial is not None and LoopState.can_follow(trial) and not _is_sharded(trainer):
                self._train_resumably(trial)
            else:
                trainer.train()
        is_current = self._evaluated_at == trainer.state.global_step and not trainer.args.load_best_model_at_end
        return self._metrics if is_current else trainer.evaluate()

    def _evaluate(self, evaluate: Callable[..., Mapping[str, Any]], *args: object, **kwargs: Any) -> Mapping[str, Any]:
        metrics = evaluate(*args, **kwargs)
        if kwargs.get('metric_key_prefix', 'eval') == 'eval':  # not one of several sets, nor a callback's own
            self._metrics = metrics
            self._evaluated_at = self._trainer.state.global_step
            report_intermediate_result(_entry(metrics, self._metric_name))
        return metrics

    def _train_resumably(self, trial: RunningTrial) -> None:
        from .unchanged import with_unchanged

        trainer = self._trainer
        loop = LoopState(trial)
        log_save_evaluate = trainer._maybe_log_save_evaluate

        def after_step(*args: object, **kwargs: object) -> None:
            log_save_evaluate(*args, **kwargs)
            step = trainer.state.global_step
            if step == self._evaluated_at and step != self._saved_at and not trainer.control.should_training_stop:
                self._saved_at = step
                loop.between_steps(step, lambda: self._save(trial))

        patches: list[Patch] = [(trial, '_on_intermediate', loop), (trainer, '_maybe_log_save_evaluate', after_step)]
        saved = loop.load()
        checkpoint = _pause_folder(trial) / f'checkpoint-{saved["step"]}' if saved else None
        if saved is None or checkpoint is None or not checkpoint.is_dir():
            with patched(patches):
                trainer.train()
            return

        def load_weights(*args: object, **kwargs: object) -> None:
            trainer.model.load_state_dict(with_unchanged(saved['state'], trainer.model))

        patches += [(trainer, '_load_from_checkpoint', load_weights), (trainer.args, 'eval_on_start', False)]
        with patched(patches):
            loop.go_on_from(saved)
            trainer.train(resume_from_checkpoint=str(checkpoint))

    def _save(self, trial: RunningTrial) -> Mapping[str, Any]:
        """Have the trainer save all but the weights, and return those. Of a PEFT model it would save only adapters."""
        from .unchanged import without_unchanged

        trainer = self._trainer
        settings = {
            'output_dir': str(_pause_folder(trial)),
            'save_strategy': 'no',  # or this would count as the user's best checkpoint
            'save_total_limit': 2,
            'save_only_model': False,
            'push_to_hub': False,
        }

        def make_folder(folder: str, **options: object) -> None:
            Path(folder).mkdir(parents=True, exist_ok=True)

        patches: list[Patch] = [(trainer.args, name, value) for name, value in settings.items()]
        with patched([*patches, (trainer, 'save_model', make_folder)]):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        return without_unchanged(trainer.model.state_dict(), trial._pretrained)


def _pause_folder(trial: RunningTrial) -> Path:
    return trial.directory / STATE_FOLDER / 'trainer'
