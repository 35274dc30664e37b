"""Whether a larger or a smaller value of a logged metric is better."""

from __future__ import annotations

from collections.abc import Iterable

from ...trial import OptimizeMode
from ..metric_names import direction_in_name

FIRST_LOADER = '/dataloader_idx_0'


def direction_of(name: str, callbacks: Iterable[object], higher_is_better: bool | None = None) -> OptimizeMode | None:
    """What the callbacks that monitor `name` say, or else its torchmetric, or else the name. `None` if none tells."""
    monitored = {mode for monitor, mode in monitors(callbacks) if is_same_metric(monitor, name)}
    named = direction_in_name(name)
    # 'min' is the callbacks' default, so beside an accuracy it is an oversight.
    if len(monitored) == 1 and not (monitored == {'minimize'} and named == 'maximize'):
        return monitored.pop()
    if higher_is_better is not None:
        return 'maximize' if higher_is_better else 'minimize'
    return named


def monitors(callbacks: Iterable[object]) -> list[tuple[str, OptimizeMode]]:
    """What each `EarlyStopping` and `ModelCheckpoint` watches, and which way."""
    found: list[tuple[str, OptimizeMode]] = []
    for callback in callbacks:
        monitor = getattr(callback, 'monitor', None)  # by attribute, as each Lightning package has its own classes
        mode = getattr(callback, 'mode', None)
        if isinstance(monitor, str) and mode in ('min', 'max'):
            found.append((monitor, 'minimize' if mode == 'min' else 'maximize'))
    return found


def is_same_metric(one: str, other: str) -> bool:
    """Whether two names differ only in what Lightning appends."""
    return _stem(one) == _stem(other)


def _stem(name: str) -> str:
    return name.removesuffix(FIRST_LOADER).removesuffix('_epoch')
