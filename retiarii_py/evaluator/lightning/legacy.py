"""What scripts for Lightning 1.x pass to a `Trainer` and define on a module."""

from __future__ import annotations

import warnings
from typing import Any

import pytorch_lightning as pl
import torch

from .dropped_hooks import EpochHooks, join_step_ends
from .optimizer_index import StepForEachOptimizer, pass_indices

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
_LOADER_KEYWORDS = {
    'fit': {'train_dataloader': 'train_dataloaders'},
    'validate': {'val_dataloaders': 'dataloaders'},
    'test': {'test_dataloaders': 'dataloaders'},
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
    if str(new.get('accelerator')).startswith(('ddp', 'dp')):
        new.setdefault('strategy', new.pop('accelerator'))
    if 'gpus' in arguments and not arguments['gpus']:
        new.setdefault('accelerator', 'cpu')
    for old, accelerator in _DEVICES.items():
        if not arguments.get(old):
            continue
        if old == 'gpus' and not torch.cuda.is_available():
            warnings.warn(f'Trainer(gpus={arguments[old]!r}) finds no GPU, and trains on the CPU.', stacklevel=1)
            new['accelerator'] = 'cpu'
        else:
            new.setdefault('accelerator', accelerator)
            new.setdefault('devices', arguments[old])
    if new.get('strategy') == 'dp':  # it split each batch, which one device takes whole
        warnings.warn("Lightning 2 has no strategy 'dp', so this trains on one device.", stacklevel=1)
        devices = new.get('devices')
        new.update(strategy='auto', devices=devices[:1] if isinstance(devices, list) else 1)
    if new.get('precision') in (16, '16', 'bf16'):
        new['precision'] = f'{new["precision"]}-mixed'
    return new


def modern_keywords(method: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords of the trainer's `fit`, `validate` or `test`, under their present names."""
    return {_LOADER_KEYWORDS[method].get(name, name): value for name, value in keywords.items()}


def adapt_hooks(module: pl.LightningModule, callbacks: list[pl.Callback]) -> list[type]:
    """Let Lightning 2 call the old hooks of `module` and `callbacks`.

    Returns:
        The classes of the further callbacks that this takes. Each is made from the module.
    """
    pass_indices(module, callbacks)
    needed: list[type] = []
    if StepForEachOptimizer.is_needed(module):
        needed.append(StepForEachOptimizer)
    if EpochHooks.is_needed(module, callbacks):
        needed.append(EpochHooks)
    join_step_ends(module)
    return needed
