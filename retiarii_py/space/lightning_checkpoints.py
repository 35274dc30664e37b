"""The checkpoints of a space that is a Lightning module hold the sample, for `load_from_checkpoint` to build."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from .fixing import fixed_arch

SAMPLE_FIELD = '_fixed_sample'
"""The attribute in which a candidate that is a Lightning module keeps its sample."""
_CHECKPOINT_KEY = 'retiarii_sample'


def is_lightning_module(cls: type) -> bool:
    """Whether `cls` is one of either Lightning package. Neither is imported for this."""
    return any(base.__name__ == 'LightningModule' for base in cls.__mro__)


def keep_sample_in_checkpoints(cls: Any) -> None:
    """Extend the two methods of `cls` that write and read a checkpoint, unless it inherits extended ones."""
    if not hasattr(cls.on_save_checkpoint, '_knows_samples'):
        cls.on_save_checkpoint = _saving_sample(cls.on_save_checkpoint)
    load = inspect.getattr_static(cls, 'load_from_checkpoint').__func__
    if not hasattr(load, '_knows_samples'):
        cls.load_from_checkpoint = classmethod(_loading_sample(load))


def _saving_sample(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def on_save_checkpoint(self: object, checkpoint: dict[str, Any]) -> None:
        if SAMPLE_FIELD in vars(self):
            checkpoint[_CHECKPOINT_KEY] = {str(label): value for label, value in vars(self)[SAMPLE_FIELD].items()}
        save(self, checkpoint)

    on_save_checkpoint._knows_samples = True  # type: ignore[attr-defined]
    return on_save_checkpoint


def _loading_sample(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_from_checkpoint(cls: type, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        sample = _sample_in(checkpoint_path, kwargs.get('weights_only'))
        with nullcontext() if sample is None else fixed_arch(sample, verbose=False):
            return load(cls, checkpoint_path, *args, **kwargs)

    load_from_checkpoint._knows_samples = True  # type: ignore[attr-defined]
    return load_from_checkpoint


def _sample_in(checkpoint: Any, weights_only: bool | None) -> dict[str, object] | None:
    """The sample in a checkpoint, which is a path, a URL or an open file. No tensor is kept."""
    from lightning_fabric.utilities.cloud_io import _load

    position = checkpoint.tell() if hasattr(checkpoint, 'seek') else None
    options = {} if weights_only is None else {'weights_only': weights_only}
    sample: dict[str, object] | None = _load(checkpoint, map_location='meta', **options).get(_CHECKPOINT_KEY)
    if position is not None:
        checkpoint.seek(position)
    return sample
