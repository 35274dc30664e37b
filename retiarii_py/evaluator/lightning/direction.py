"""Whether a larger or a smaller value of a logged metric is better."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...trial import OptimizeMode

FIRST_LOADER = '/dataloader_idx_0'

_SMALLER_IS_BETTER = frozenset({
    'cer', 'err', 'error', 'errors', 'fid', 'loss', 'losses', 'mae', 'mape', 'mse', 'msle', 'nll', 'perplexity', 'ppl',
    'rmse', 'smape', 'wer',
})  # fmt: skip
_LARGER_IS_BETTER = frozenset({
    'acc', 'accuracy', 'auc', 'auroc', 'bleu', 'dice', 'f1', 'iou', 'miou', 'precision', 'psnr', 'r2', 'recall',
    'reward', 'rouge', 'ssim',
})  # fmt: skip
_NEGATIONS = frozenset({'inv', 'inverse', 'minus', 'neg', 'negated', 'negative'})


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


def direction_in_name(name: str) -> OptimizeMode | None:
    """The direction that a name such as `val/top1_error` or `valAcc5` makes plain."""
    spaced = re.sub(r'(?<=[a-z])(?=[A-Z])', ' ', name)
    spellings = f'{name} {spaced}'.lower()  # `mIoU` is one word, and `valLoss` two
    words = {*re.findall(r'[a-z]+', spellings), *re.findall(r'[a-z]+\d+', spellings)}
    if words & _NEGATIONS:
        return None
    if words & _SMALLER_IS_BETTER:  # first, since a `dice_loss` is a loss
        return 'minimize'
    return 'maximize' if words & _LARGER_IS_BETTER else None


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
