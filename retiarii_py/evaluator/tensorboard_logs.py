"""Putting a trial's id and choices into the TensorBoard logs that its evaluator opens."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from .._util.calls import Function
from .._util.replacing import Replacements, Replacing
from .reporting import RunningTrial

_WRITER_MODULES = ('torch.utils.tensorboard.writer', 'tensorboardX.writer')

_in_force: ContextVar[Replacements | None] = ContextVar('retiarii_py.writers', default=None)


def tag_writer(writer: Any, trial: RunningTrial) -> None:
    """Give a `SummaryWriter` the trial's tags, as the text `trial`."""
    writer.add_text('trial', json.dumps(trial.tags))


def new_writers_tagged(trial: RunningTrial | None) -> AbstractContextManager[None]:
    """A context in which each `SummaryWriter` that is created gets the tags of `trial`."""
    if trial is None or trial.profiling:
        return nullcontext()

    def __init__(original: Function, writer: object, /, *args: object, **kwargs: object) -> None:
        original(writer, *args, **kwargs)
        tag_writer(writer, trial)

    replacements = {module: {'SummaryWriter.__init__': __init__} for module in _WRITER_MODULES}
    return Replacing(replacements, _in_force).applied()
