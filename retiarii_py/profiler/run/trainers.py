"""Lightning's and Hugging Face's trainers, which count their batches and so are hurried through their own switches."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import inspect
import os
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._util.calls import Function
from ..._util.state import Patch, patched
from .distributed import count_buckets, gpu_count
from .loops import Loops
from .outsiders import set_attributes
from .recorder import RunRecorder

# The arguments of a Lightning trainer that it shows as attributes, and that bear on memory or on its hooks.
_TRAINER_SETTINGS = (
    *('precision', 'accumulate_grad_batches', 'gradient_clip_val', 'gradient_clip_algorithm', 'max_epochs'),
    *('max_steps', 'limit_train_batches', 'limit_val_batches', 'limit_test_batches', 'default_root_dir'),
)
_RECURRING_HOOK = re.compile(r'on_\w*(epoch|batch|step)')
# `finetune_function` is what Lightning's own callbacks for thawing call.
_THAWING_NAME = re.compile(r'requires_grad|unfreeze|thaw|finetune_function')


def _count_of(devices: object) -> int:
    """How many devices a trainer's argument asks for. 'auto' finds those that the run sees."""
    if isinstance(devices, str) and ',' in devices:
        devices = [index for index in devices.split(',') if index.strip()]
    if isinstance(devices, list | tuple):
        return len(devices)
    return int(str(devices)) if str(devices).isdigit() else gpu_count()


class LightningAdapter:
    """Puts each `Trainer` of one package on the run's GPU, as one of its ranks, and has it validate early."""

    def __init__(self, package: ModuleType, loops: Loops, undo: contextlib.ExitStack) -> None:
        self._package = package
        self._loops = loops
        self._recorder = loops.recorder
        self._undo = undo
        self._ranks = WeakIdKeyDictionary()

    def patches(self) -> list[Patch]:
        """The replacements."""
        trainer = self._package.Trainer
        wrap = self._recorder.scope.wrap
        entries = [wrap(trainer, name, self._start) for name in ('fit', 'validate', 'test', 'predict')]
        return [wrap(trainer, '__init__', self._construct), wrap(trainer, 'save_checkpoint', _save_if_local), *entries]

    def _construct(self, original: Function, trainer: Any, **arguments: Any) -> None:
        self._ranks[trainer] = _count_of(arguments.get('devices')) * arguments.get('num_nodes', 1)
        strategy = arguments.get('strategy', 'auto')
        strategy = strategy if isinstance(strategy, str) else type(strategy).__name__
        if any(name in strategy.lower() for name in ('fsdp', 'deepspeed', 'modelparallel')):
            self._recorder.note(f'the strategy {strategy} is not modelled: every rank is taken to hold the whole model')
        given = arguments.get('callbacks') or []
        callbacks = list(given) if isinstance(given, list | tuple) else [given]
        for callback in callbacks:  # it may be older than the run, and count towards a real one's early stopping
            self._undo.callback(set_attributes, callback, dict(vars(callback)))
            set_attributes(callback, {name: _own_copy(value) for name, value in vars(callback).items()})
        kinds = self._package.callbacks
        hurry = type('Hurry', (kinds.Callback,), {'on_train_start': self._begin, 'on_train_batch_end': self._hurry})
        arguments.update(accelerator='cuda', devices=1, num_nodes=1, strategy='auto', sync_batchnorm=False)
        arguments.update(min_epochs=None, min_steps=None, num_sanity_val_steps=0, profiler=None)
        arguments.update(val_check_interval=None, check_val_every_n_epoch=1)
        original(
            trainer,
            **arguments
            | {
                'logger': arguments.get('logger') is not False and self._logger(),
                'callbacks': [*(each for each in callbacks if not isinstance(each, _displays(kinds))), hurry()],
                'enable_progress_bar': False,
                'enable_model_summary': False,
            },
        )

    def _logger(self) -> object:
        """One that logs nothing. Modules save their samples in its folder."""
        folders = dict.fromkeys(('log_dir', 'save_dir'), os.getcwd())
        return type('DummyLogger', (self._package.loggers.logger.DummyLogger,), folders)()

    def _start(self, original: Function, trainer: Any, *args: object, **kwargs: object) -> object:
        if trainer not in self._ranks:
            self._set_up_again(trainer)
        for value in (*args, *kwargs.values()):
            self._recorder.outsiders.touch(value)
        with patched([(self._loops, 'cuts_training', False)]):
            return original(trainer, *args, **kwargs)

    def _set_up_again(self, trainer: Any) -> None:
        """One from before the run has chosen a real device. It gets back its attributes afterwards."""
        self._undo.callback(set_attributes, trainer, dict(vars(trainer)))
        arguments = {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}
        if trainer not in self._ranks:  # asking sets up one that waits for its first use
            arguments.update(devices=trainer.world_size, callbacks=trainer.callbacks, logger=bool(trainer.loggers))
            arguments.update(enable_checkpointing=bool(trainer.checkpoint_callbacks))
            self._package.Trainer.__init__(trainer, **arguments)

    def _begin(self, trainer: Any, module: nn.Module) -> None:
        if self._ranks[trainer] > 1:
            count_buckets(self._recorder, module, self._ranks[trainer])
        _note_later_thaw(self._recorder, module, [*trainer.callbacks, module])
        if trainer.reload_dataloaders_every_n_epochs:
            self._recorder.note('the trainer reloads its data loaders, and those of later epochs are not counted')

    def _hurry(self, trainer: Any, module: nn.Module, outputs: object, batch: object, index: int) -> None:
        progress = self._recorder.progress
        if not progress.is_settled or progress.has_validated or not self._loops.finish_training():
            return
        if trainer.enable_validation and any(trainer.num_val_batches or [True]):
            trainer.val_check_batch = index + 1
        else:
            trainer.should_stop = True


def _note_later_thaw(recorder: RunRecorder, model: nn.Module, hook_owners: Iterable[object]) -> None:
    """A trainer is left in its first epochs, long before a callback lets the frozen weights learn."""
    if all(weight.requires_grad for weight in model.parameters()):
        return
    for owner in filter(_may_thaw, hook_owners):
        recorder.note(
            f'{type(owner).__name__} may thaw weights later on, which is not counted. Profile that stage by itself'
        )


def _may_thaw(owner: object) -> bool:
    """Whether a hook of it that runs for each epoch or step speaks of thawing."""
    for cls in type(owner).__mro__:
        hooks = [hook for name, hook in vars(cls).items() if _RECURRING_HOOK.match(name) and inspect.isfunction(hook)]
        if any(_THAWING_NAME.search(name) for hook in hooks for name in hook.__code__.co_names):
            return True
    return False


def _save_if_local(original: Function, trainer: Any, filepath: object, *args: object, **kwargs: object) -> None:
    """Only a local file goes to the scratch folder. One in a bucket would really be overwritten."""
    if '://' not in str(filepath).removeprefix('file://'):
        original(trainer, filepath, *args, **kwargs)


def _displays(callbacks: ModuleType) -> tuple[type, ...]:
    return callbacks.ProgressBar, callbacks.ModelSummary, callbacks.DeviceStatsMonitor


def _own_copy(value: object) -> object:
    return copy.copy(value) if type(value) in (list, dict, set) else value


def transformers_trainer_patches(module: Any, loops: Loops) -> list[Patch]:
    """For `transformers.trainer`: evaluate as soon as training has settled, and save and upload nothing."""
    recorder = loops.recorder
    scope = recorder.scope

    class Hurry(module.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: object, control: Any, **kwargs: object) -> None:
            if recorder.progress.is_settled and not recorder.progress.has_validated and loops.finish_training():
                control.should_evaluate = args.eval_strategy != 'no'
                control.should_training_stop = not control.should_evaluate

    def train(original: Function, trainer: Any, *args: object, **kwargs: object) -> object:
        handler = trainer.callback_handler
        kept = [each for each in handler.callbacks if not type(each).__module__.startswith('transformers.integrations')]
        _note_later_thaw(recorder, trainer.model, kept)
        with patched([(loops, 'cuts_training', False), (handler, 'callbacks', [*kept, Hurry()])]):
            return original(trainer, *args, **kwargs)

    writers = ('save_model', '_save_checkpoint', '_load_best_model', 'init_hf_repo', 'push_to_hub')
    return [
        scope.wrap(module.Trainer, 'train', train),
        *(scope.answer(module.Trainer, name) for name in writers if hasattr(module.Trainer, name)),
    ]


def transformers_model_patches(module: Any, loops: Loops) -> list[Patch]:
    """For `transformers.modeling_utils`: pretrained weights are mapped, but never read or converted."""
    recorder = loops.recorder
    model = module.PreTrainedModel
    load = vars(model)['from_pretrained'].__func__

    def from_pretrained(cls: type, *args: object, **kwargs: object) -> object:
        if not recorder.scope.records():
            return load(cls, *args, **kwargs)
        os.environ['HF_DEACTIVATE_ASYNC_LOAD'] = '1'  # other threads are not recorded
        with patched([(recorder.host, 'loading_weights', True)]):
            return load(cls, *args, **kwargs)

    def set_use_kernels(original: Function, instance: object, use_kernels: object, *args: Any, **kwargs: Any) -> None:
        """Seeing a GPU, it would download compiled kernels, which need a real one."""
        if use_kernels and importlib.util.find_spec('kernels'):
            recorder.note("kernels from Hugging Face's hub are not modelled, so the figures are those of torch's own")

    has_kernels = hasattr(model, 'set_use_kernels')
    return [
        *([recorder.scope.wrap(model, 'set_use_kernels', set_use_kernels)] if has_kernels else []),
        (model, 'from_pretrained', classmethod(from_pretrained)),
        recorder.scope.answer(model, 'save_pretrained'),
        recorder.scope.answer(importlib.import_module('transformers.utils.hub').PushToHubMixin, 'push_to_hub'),
        recorder.scope.answer(model, 'push_to_hub'),
    ]


def forget_devices(module: ModuleType, undo: contextlib.ExitStack) -> list[Patch]:
    """For `transformers.utils.import_utils`, which remembers whether there is a GPU."""
    for name, value in vars(module).items():
        if hasattr(value, 'cache_clear') and any(word in name for word in ('cuda', 'gpu', 'tf32', 'bf16')):
            value.cache_clear()
            undo.callback(value.cache_clear)
    return []


def accelerate_patches(module: Any) -> list[Patch]:
    """For `accelerate.state`, whose classes keep the device for the whole process."""
    classes = (module.PartialState, module.AcceleratorState, module.GradientState)
    return [(cls, '_shared_state', {}) for cls in classes]
