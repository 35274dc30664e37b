"""Logged values over all ranks of a data-parallel trainer, where Lightning gives each rank only its own shard's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch.distributed


class Shard(NamedTuple):
    """How one rank's value of a metric combines with the others'."""

    reduction: Literal['mean', 'sum', 'max', 'min'] = 'mean'
    rows: int = 1


def shards_of(trainer: Any) -> dict[str, Shard]:
    """The values that the running loop has logged without `sync_dist`. Lightning has no public view of them."""
    shards = {}
    results = trainer._results
    for result in results.values():
        meta = result.meta
        if not result.is_tensor or meta.sync.should:
            continue
        if meta.is_mean_reduction:
            shard = Shard('mean', max(int(result.cumulated_batch_size), 1))
        elif meta.is_max_reduction or meta.is_min_reduction:
            shard = Shard('max' if meta.is_max_reduction else 'min')
        else:
            shard = Shard('sum')
        shards.update(dict.fromkeys(results._forked_name(result, on_step=False), shard))
    return shards


def over_all_ranks(logged: Mapping[str, float], shards: Mapping[str, Shard]) -> dict[str, float]:
    """Each value as the whole data gives it. Every rank must call this, though they may have logged other names."""
    ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(ranks, (dict(logged), dict(shards)))
    parts: dict[str, list[tuple[float, Shard]]] = {}
    for values, their_shards in ranks:
        for name, value in values.items():
            parts.setdefault(name, []).append((value, their_shards.get(name, Shard())))
    return {name: _combined(each) for name, each in parts.items()}


def validate_in_fit(trainer: Any) -> None:
    """Validate as `fit` does after an epoch. `Trainer.validate` would start new ranks, without what `fit` set up."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def _combined(parts: list[tuple[float, Shard]]) -> float:
    values = [value for value, _ in parts]
    reduction = parts[0][1].reduction
    if reduction == 'sum':
        return sum(values)
    if reduction != 'mean':
        return max(values) if reduction == 'max' else min(values)
    if len(set(values)) == 1:  # Lightning or torchmetrics has combined it already
        return values[0]
    return sum(value * shard.rows for value, shard in parts) / sum(shard.rows for _, shard in parts)
