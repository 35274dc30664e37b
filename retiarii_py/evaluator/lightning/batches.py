"""Batches of a Lightning evaluator's data, taken outside its trainer's loop."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..._util.state import preserved_random_state
from ..._util.tensors import tensors_in


def first_batches(loaders: Any, count: int) -> list[Any]:
    """Up to `count` batches of a loader, or of several at once. It starts no worker and draws no random number."""
    if isinstance(loaders, Mapping):
        columns = [first_batches(each, count) for each in loaders.values()]
        return [dict(zip(loaders, row, strict=True)) for row in zip(*columns, strict=False)]
    if isinstance(loaders, (list, tuple)) and loaders and all(isinstance(each, DataLoader) for each in loaders):
        return [list(row) for row in zip(*(first_batches(each, count) for each in loaders), strict=False)]
    if isinstance(loaders, DataLoader):
        loaders = copy.copy(loaders)
        vars(loaders).update(num_workers=0, timeout=0, pin_memory=False)
    generator = getattr(loaders, 'generator', None)
    state = generator and generator.get_state()
    with preserved_random_state():
        batches = list(itertools.islice(loaders, count))
    if generator:
        generator.set_state(state)
    if not batches:
        raise ValueError('The data loader gives no batch.')
    return [batch for batch in batches if rows_of(batch) != 1] or batches  # batch norm cannot train on one row


def rows_of(batch: object) -> int:
    """The batch size, as the first tensor has it."""
    return next((len(tensor) for tensor in tensors_in(batch, objects=False) if tensor.dim()), 0)


def placed(trainer: Any, module: Any, batch: object) -> Any:
    """`batch` as the steps of a module that is being trained receive it."""
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch)
