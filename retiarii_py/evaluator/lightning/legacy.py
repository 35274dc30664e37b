"""What scripts for Lightning 1.x pass to a `Trainer` and define on a module."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import pytorch_lightning as pl
import torch

_RENAMED = {
    'checkpoint_callback': 'enable_checkpointing',
    'distributed_backend': 'strategy',
    'replace_sampler_ddp': 'use_distributed_sampler',
    'terminate_on_nan': 'detect_anomaly',
    'weights_save_path': 'default_root_dir',
}
_SWITCHES = {
    'progress_bar_refresh_rate': 'enable_progress_bar',
    'reload_dataloaders_every_epoch': 'reload_dataloaders_every_n_epochs',
    'weights_summary': 'enable_model_summary',
}
_DEVICES = {'gpus': 'gpu', 'num_processes': 'cpu', 'tpu_cores': 'tpu'}
# These changed nothing about what `fit` learns.
_DROPPED = frozenset({
    'amp_backend', 'amp_level', 'auto_lr_find', 'auto_scale_batch_size', 'auto_select_gpus', 'flush_logs_every_n_steps',
    'log_gpu_memory', 'move_metrics_to_cpu', 'prepare_data_per_node', 'process_position', 'track_grad_norm',
})  # fmt: skip
OLD_ARGUMENTS = frozenset({*_RENAMED, *_SWITCHES, *_DEVICES, *_DROPPED, 'resume_from_checkpoint'})
_DROPPED_HOOKS = {
    'on_epoch_start': 'on_train_epoch_start',
    'on_epoch_end': 'on_train_epoch_end',
    'training_step_end': 'training_step',
    'validation_step_end': 'validation_step',
}


def modernized(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a 2.x `Trainer` that mean the same. `None` always meant the default."""
    new = {name: value for name, value in arguments.items() if name not in OLD_ARGUMENTS and value is not None}
    for old, name in _RENAMED.items():
        if arguments.get(old) is not None:
            new.setdefault(name, arguments[old])
    for old, name in _SWITCHES.items():
        if old in arguments:
            new.setdefault(name, bool(arguments[old]))
    if str(new.get('accelerator')).startswith('ddp'):
        new.setdefault('strategy', new.pop('accelerator'))
    if 'gpus' in arguments and not arguments['gpus']:
        new.setdefault('accelerator', 'cpu')
    for old, accelerator in _DEVICES.items():
        if not arguments.get(old):
            continue
        if old == 'gpus' and not torch.cuda.is_available():
            warnings.warn(f'Trainer(gpus={arguments[old]!r}) finds no GPU, and trains on the CPU.', stacklevel=1)
            new.setdefault('accelerator', 'cpu')
        else:
            new.setdefault('accelerator', accelerator)
            new.setdefault('devices', arguments[old])
    if new.get('precision') in (16, '16', 'bf16'):
        new['precision'] = f'{new["precision"]}-mixed'
    return new


def warn_of_dropped_hooks(module: pl.LightningModule) -> None:
    """Lightning 2 passes over these in silence. One that the module's own methods name may be a helper."""
    functions = (each for cls in type(module).__mro__ for each in vars(cls).values() if inspect.isfunction(each))
    hooks = [name for name in _DROPPED_HOOKS if hasattr(type(module), name)]
    named = {name for function in functions for name in function.__code__.co_names} if hooks else set()
    for name in hooks:
        if name not in named:
            warnings.warn(
                f'Lightning 2 never calls {type(module).__name__}.{name}. Move its code to {_DROPPED_HOOKS[name]}.',
                stacklevel=1,
            )


class EpochEndHooks:
    """A callback that calls `training_epoch_end` and `validation_epoch_end`, which Lightning 2 refuses."""

    NAMES = ('training_epoch_end', 'validation_epoch_end')

    def __init__(self, module: pl.LightningModule) -> None:
        self.hooks = {name: hook for name in self.NAMES if (hook := getattr(type(module), name, None))}
        self.outputs: dict[str, list[object]] = {name: [] for name in self.hooks}
        vars(module).update(dict.fromkeys(self.hooks))  # hides them from Lightning's check

    def _keep(self, name: str, output: object) -> None:
        if name in self.hooks and output is not None:
            self.outputs[name].append(output)

    def _call(self, name: str, module: pl.LightningModule) -> None:
        if name in self.hooks:
            outputs = self.outputs[name]
            self.outputs[name] = []
            self.hooks[name](module, outputs)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: object, *args: object, **kwargs: object
    ) -> None:
        self._keep('training_epoch_end', outputs)

    def on_validation_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: object, *args: object, **kwargs: object
    ) -> None:
        self._keep('validation_epoch_end', outputs)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._call('training_epoch_end', module)

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._call('validation_epoch_end', module)
