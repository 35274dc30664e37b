"""Batch norm in a supernet, whose running statistics average over paths and so suit none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..._util.torch_compat import NormBase


def norms_in(model: nn.Module) -> list[NormBase]:
    """The layers that keep running statistics."""
    return [each for each in model.modules() if isinstance(each, NormBase) and each.track_running_stats]


@contextmanager
def batch_statistics(model: nn.Module, training: bool = False, track: bool = False) -> Iterator[list[NormBase]]:
    """Put `model` in a mode, but let its norms use each batch's statistics. Only with `track` do they record them."""
    modes = [(module, module.training) for module in model.modules()]
    norms = norms_in(model)
    momenta = [norm.momentum for norm in norms]
    model.train(training)
    for norm in norms:
        # A lazy norm gets its buffers only in a call that tracks.
        is_lazy = norm.running_mean is not None and nn.parameter.is_lazy(norm.running_mean)
        norm.training = True
        norm.track_running_stats = track or is_lazy
    try:
        yield norms
    finally:
        for module, mode in modes:
            vars(module)['training'] = mode
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
            norm.track_running_stats = True


def recalibrate(model: nn.Module, batches: Iterable[object], run: Callable[[object], object]) -> None:
    """Set the running statistics of the norms that `run(batch)` reaches to their mean over `batches`."""
    with batch_statistics(model, track=True) as norms, torch.no_grad():
        for count, batch in enumerate(batches, start=1):
            for norm in norms:
                norm.momentum = 1 / count
            run(batch)
