"""What the name of a metric says about it."""

from __future__ import annotations

import re

from ..trial import OptimizeMode

_SMALLER_IS_BETTER = frozenset({
    'cer', 'err', 'error', 'errors', 'fid', 'loss', 'losses', 'mae', 'mape', 'mse', 'msle', 'nll', 'perplexity', 'ppl',
    'rmse', 'smape', 'wer',
})  # fmt: skip
_LARGER_IS_BETTER = frozenset({
    'acc', 'accuracy', 'auc', 'auroc', 'bleu', 'dice', 'f1', 'iou', 'miou', 'precision', 'psnr', 'r2', 'recall',
    'reward', 'rouge', 'ssim',
})  # fmt: skip
_NEGATIONS = frozenset({'inv', 'inverse', 'minus', 'neg', 'negated', 'negative'})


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
