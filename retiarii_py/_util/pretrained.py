"""Pretrained weights that a constructor loads: skipped in a weightless build, and noted in a trial's."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import inspect
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch

from .calls import Function
from .replacing import Replacements, Replacing

_in_force: ContextVar[Replacements | None] = ContextVar('retiarii_py.loaders', default=None)

# Arguments of `from_pretrained` that say where the files are, and those that only concern the checkpoint.
_LOCATING = ('cache_dir', 'local_files_only', 'proxies', 'revision', 'subfolder', 'token')
_LOADING = (
    *('adapter_name', 'device_map', 'disable_mmap', 'force_download', 'generation_config', 'ignore_mismatched_sizes'),
    *('key_mapping', 'low_cpu_mem_usage', 'max_memory', 'offload_buffers', 'offload_folder', 'tqdm_class', 'variant'),
    *('trust_remote_code', 'use_kernels', 'use_safetensors', 'weights_only', '_commit_hash', '_from_auto'),
    '_from_pipeline',
)
# With these, the model's modules depend on more than its configuration.
_RESHAPING = ('quantization_config', 'gguf_file', 'fusion_config', 'kernel_config', 'distributed_config', 'tp_plan')


def checkpoints_skipped() -> contextlib.AbstractContextManager[None]:
    """A context in which transformers and timm build a pretrained model from its configuration alone."""
    replacements: Replacements = {
        'transformers.modeling_utils': {
            'PreTrainedModel.from_pretrained': _from_configuration,
            'PreTrainedModel.resize_token_embeddings': _resize_without_reading,
        },
        'timm.models._builder': {'load_pretrained': _load_nothing},
        'timm.models._factory': {'load_checkpoint': _load_nothing},
    }
    return Replacing(replacements, _in_force).applied()


def _load_nothing(original: Function, *args: object, **kwargs: object) -> None:
    pass


def _resize_without_reading(original: Function, model: object, /, *args: object, **kwargs: object) -> object:
    """By default the new rows are drawn from the statistics of the old ones, which have no values here."""
    if 'mean_resizing' in inspect.signature(original).parameters:  # from transformers 4.46 on
        kwargs['mean_resizing'] = False
    return original(model, *args[:2], **kwargs)


def _from_configuration(original: Function, cls: Any, /, *args: Any, **kwargs: Any) -> object:
    with _quiet_transformers():
        model = _unloaded_model(cls, *args, **kwargs) if _configuration_suffices(args, kwargs) else None
        return original(cls, *args, **{**kwargs, 'force_download': False}) if model is None else model


def _configuration_suffices(args: Sequence[object], kwargs: Mapping[str, Any]) -> bool:
    is_adapter = (kwargs.get('adapter_kwargs') or {}).get('_adapter_model_path')
    is_plain = not any(kwargs.get(name) for name in (*_RESHAPING, 'state_dict', 'output_loading_info'))
    is_recent = int(sys.modules['transformers'].__version__.partition('.')[0]) >= 5  # 4 has other rules for dtypes
    return len(args) == 1 and is_plain and is_recent and not is_adapter


def _unloaded_model(cls: Any, name: str, /, **kwargs: Any) -> torch.nn.Module | None:
    """The modules that `cls.from_pretrained` would give, or `None` if the checkpoint is a quantized one."""
    location = {key: kwargs.pop(key) for key in _LOCATING if key in kwargs}
    for key in (*_LOADING, *_RESHAPING, 'adapter_kwargs', 'state_dict', 'output_loading_info'):
        kwargs.pop(key, None)
    old_spelling = kwargs.pop('torch_dtype', None)
    dtype = kwargs.pop('dtype', None) or old_spelling
    config = kwargs.pop('config', None)
    if hasattr(config, 'to_dict'):
        config = copy.deepcopy(config)
    else:
        config, kwargs = cls.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **location, **kwargs
        )
    if getattr(config, 'quantization_config', None) or isinstance(dtype, dict):
        return None
    if dtype in (None, 'auto'):
        dtype = config.dtype or torch.float32
    config.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    config.name_or_path = name
    model = cls._from_config(config, dtype=config.dtype, **kwargs)
    _keep_in_float32(model, config.dtype)
    return model.eval()


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Loading leaves the layers in full precision that a model names as too sensitive for half."""
    names = list(model._keep_in_fp32_modules_strict or ()) if dtype in (torch.float16, torch.bfloat16) else []
    if dtype is torch.float16:
        names += model._keep_in_fp32_modules or ()
    for path, module in model.named_modules():
        if any(f'.{name}.' in f'.{path}.' for name in names):
            module.float()


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Without its progress bar and its report on missing weights, which the real build will give."""
    switches = sys.modules['transformers'].utils.logging
    with contextlib.ExitStack() as undo:
        undo.callback(switches.set_verbosity, switches.get_verbosity())
        switches.set_verbosity(logging.ERROR)
        if switches.is_progress_bar_enabled():
            undo.callback(switches.enable_progress_bar)
            switches.disable_progress_bar()
        yield


@contextlib.contextmanager
def checkpoints_noted() -> Iterator[set[str]]:
    """Collect the digest of each tensor that torch, safetensors or transformers reads from a file in this context."""
    found: set[str] = set()
    if _in_force.get() is not None:  # a weightless build
        yield found
        return

    def load_file(original: Function, *args: object, **kwargs: object) -> object:
        loaded = original(*args, **kwargs)
        source = args[0] if args else kwargs.get('f', kwargs.get('filename'))
        if isinstance(source, str | os.PathLike):  # a buffer may be gone by the time of the export
            found.update(digests_of(dict(enumerate(_tensors_in(loaded)))).values())
        return loaded

    def from_pretrained(original: Function, cls: type, /, *args: object, **kwargs: Any) -> object:
        model, report = original(cls, *args, **{**kwargs, 'output_loading_info': True})
        if kwargs.get('state_dict') is None and not getattr(model, '_hf_peft_config_loaded', False):
            found.update(digests_of(_loaded_part(model, report)).values())
        return (model, report) if kwargs.get('output_loading_info') else model

    replacements: Replacements = {
        'torch': {'load': load_file},
        'safetensors.torch': {'load_file': load_file},
        'transformers.modeling_utils': {'PreTrainedModel.from_pretrained': from_pretrained},
    }
    with Replacing(replacements, _in_force).applied():
        yield found


def _tensors_in(loaded: object) -> Iterator[object]:
    """The values of a checkpoint, which may keep its `state_dict` under some key."""
    if isinstance(loaded, torch.nn.Module):
        loaded = loaded.state_dict()
    if isinstance(loaded, Mapping):
        for value in loaded.values():
            yield from _tensors_in(value)
    else:
        yield loaded


def _loaded_part(model: Any, report: Mapping[str, Any]) -> dict[str, object]:
    """The state of a transformers model, without the tensors that it may have drawn at random."""
    new = {*report['missing_keys'], *(key if isinstance(key, str) else key[0] for key in report['mismatched_keys'])}
    unreported = model._keys_to_ignore_on_load_missing or ()
    state = model.state_dict(keep_vars=True)
    drawn = {id(state[name]) for name in state if name in new or any(re.search(each, name) for each in unreported)}
    return {name: value for name, value in state.items() if id(value) not in drawn}  # by id, for tied weights


def digests_of(state: Mapping[Any, object]) -> dict[Any, str]:
    """A hash of the type, shape and values of each ordinary tensor in `state`."""
    tensors = {name: value for name, value in state.items() if _is_ordinary(value)}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(tensors, pool.map(_digest, tensors.values()), strict=True))


def _is_ordinary(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


def _digest(tensor: Any) -> str:
    digest = hashlib.sha256(f'{tensor.dtype} {tuple(tensor.shape)}'.encode())
    if tensor.numel():
        values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        digest.update(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy())
    return digest.hexdigest()
