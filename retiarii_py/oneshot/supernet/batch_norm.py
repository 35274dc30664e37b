"""Batch norm in a supernet, whose running statistics average over paths and so suit none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def norms_in(model: nn.Module) -> list[Any]:
    """The layers that keep running statistics."""
    return [each for each in model.modules() if isinstance(each, _NormBase) and each.track_running_stats]


@contextmanager
def batch_statistics(model: nn.Module, training: bool = False, track: bool = False) -> Iterator[list[Any]]:
    """Put `model` in a mode, but let its norms use each batch's statistics. Only with `track` do they record them."""
    modes = [(module, module.training) for module in model.modules()]
    norms = norms_in(model)
    momenta = [norm.momentum for norm in norms]
    model.train(training)
    for norm in norms:
        # A lazy norm gets its buffers only in a call that tracks.
        norm.training, norm.track_running_stats = True, track or nn.parameter.is_lazy(norm.running_mean)
    try:
        yield norms
    finally:
        for module, mode in modes:
            vars(module)['training'] = mode
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum, norm.track_running_stats = momentum, True


def recalibrate(model: nn.Module, batches: Iterable[Any], run: Callable[[Any], Any]) -> None:
    """Set the running statistics of the norms that `run(batch)` reaches to their mean over `batches`."""
    with batch_statistics(model, track=True) as norms, torch.no_grad():
        for count, batch in enumerate(batches, start=1):
            for norm in norms:
                norm.momentum = 1 / count
            run(batch)
