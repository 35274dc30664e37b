"""A candidate's saved weights: taken from what a training loop holds, and fitted to the candidate again."""

from __future__ import annotations

import logging
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from .._util.files import check_archive, replacing
from .._util.torch_compat import COMPILED_CHILD
from ..errors import StoreError
from ..space.blueprint import without_weights
from ..space.lightning_checkpoints import is_lightning_module
from ..space.wrapper import is_space
from .unchanged import bare_name, unpacked, with_unchanged

_LONGEST_REASON = 400

_logger = logging.getLogger(__name__)


def state_of(model: nn.Module | Mapping[str, Any]) -> Mapping[str, Any]:
    """The `state_dict` of the candidate in `model`, or `model` itself if it is one."""
    if isinstance(model, Mapping):
        return model if type(model) is OrderedDict else dict(model)  # a `state_dict` also has its layers' versions
    if not isinstance(model, nn.Module):
        raise TypeError(f'save_weights takes a module or its state_dict, not a {type(model).__name__}.')
    return _unwrapped(model).state_dict()


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module inside any wrappers, which would put a prefix on the keys of its `state_dict`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel):
        return _unwrapped(model.module)
    if hasattr(model, COMPILED_CHILD):
        return _unwrapped(getattr(model, COMPILED_CHILD))
    if is_lightning_module(type(model)):
        candidates = set(_outermost_spaces(model))
        if len(candidates) == 1:
            return candidates.pop()
    return model


def _outermost_spaces(module: nn.Module) -> Iterator[nn.Module]:
    if is_space(module):
        yield module
        return
    for child in module.children():
        yield from _outermost_spaces(child)


def write_state(state: object, file: Path) -> None:
    """Save `state` whole or not at all. Raises `StoreError` if the file system refuses."""
    try:
        with replacing(file) as partial, partial.open('wb') as stream:
            torch.save(state, stream)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch raises again as it closes the file
        if not isinstance(cause, OSError):
            raise
        raise StoreError(f'Could not write {file}: {cause.strerror or cause}.') from cause


def load_into(model: nn.Module, file: Path) -> None:
    """Give a newly built candidate the weights in `file`. Raises `StoreError` if that is damaged."""
    if not file.is_file():
        raise FileNotFoundError(f'There is no {file}. Only the best trials keep theirs: see config.keep_weights.')
    check_archive(file)
    try:
        saved = torch.load(file, map_location='cpu', weights_only=True)
    except (RuntimeError, pickle.UnpicklingError) as error:  # the archive's index has no checksum
        raise StoreError(f'{file} is damaged, or holds more than weights: {error}') from error
    model.load_state_dict(fitted_state(with_unchanged(unpacked(saved), model), model))


def fitted_state(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """`state` under the names that `model` has, if it is that of one such network inside wrappers. Else as it is."""
    wanted = {bare_name(name): name for name in model.state_dict()}
    if not wanted or state.keys() == set(wanted.values()):
        return state
    saved = {bare_name(str(name)): value for name, value in state.items()}
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in saved if name == first or name.endswith(f'.{first}')]
    matches = [prefix for prefix in prefixes if _names_under(prefix, saved) == wanted.keys()]
    if len(matches) != 1:  # of two, such as a student and its teacher, either could be the one that was scored
        return state
    return {name: saved[matches[0] + bare] for bare, name in wanted.items()}


def _names_under(prefix: str, state: Mapping[str, Any]) -> set[str]:
    return {name.removeprefix(prefix) for name in state if name.startswith(prefix)}


def why_unloadable(file: Path, model_cls: Callable[[], nn.Module]) -> str | None:
    """What would stop the export from loading `file` into the candidate, if anything."""
    try:
        state = torch.load(file, map_location='cpu', weights_only=True, mmap=True)
        model = without_weights(model_cls)
    except pickle.UnpicklingError:
        return 'It holds objects other than tensors and plain data.'
    except Exception:  # the user's constructor may need a GPU, or the file be the user's own
        _logger.debug('The saved weights could not be checked.', exc_info=True)
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # of copying into meta tensors
            model.load_state_dict(fitted_state(with_unchanged(unpacked(state), model, verify=False), model))
    except Exception as error:  # a module's own loading hook may raise anything
        reason = ' '.join(str(error).partition('\n')[2].split()) or str(error)
        return reason if len(reason) <= _LONGEST_REASON else f'{reason[:_LONGEST_REASON]}...'
    return None


def frozen_bytes(model_cls: Callable[[], nn.Module]) -> int:
    """The size of the parameters that the candidate's constructor freezes, or 0 if that cannot be told."""
    try:
        model = without_weights(model_cls)
    except Exception:  # the user's constructor may need a GPU
        _logger.debug('The frozen parameters could not be counted.', exc_info=True)
        return 0
    frozen = [each for each in model.parameters() if not each.requires_grad and not nn.parameter.is_lazy(each)]
    return sum(each.numel() * each.element_size() for each in frozen)
