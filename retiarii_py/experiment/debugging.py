"""One trial with nothing around it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._util.switches import preserved_globals
from ..engines.base import Job
from ..engines.execution import evaluate, running_trial
from ..evaluator.reporting import running
from ..mutators import Mutator
from ..strategy import GridSearch
from .experiment import RetiariiExperiment


def debug_mutated_model(
    base_model: Any, evaluator: Any, applied_mutators: Iterable[Mutator] | None = None
) -> float | None:
    """Train the first candidate in this process, and return its metric.

    An error reaches the caller, where a debugger can catch it. Nothing is recorded, and the trial's files are removed.

    Args:
        base_model: The model space, as `RetiariiExperiment` takes it.
        evaluator: What trains a candidate.
        applied_mutators: The mutators of a space that has no inline choices.
    """
    space = RetiariiExperiment(base_model, evaluator, applied_mutators, GridSearch()).space
    sample = space.nearest({})
    with tempfile.TemporaryDirectory(prefix='retiarii-') as directory, preserved_globals():
        os.environ['NNI_OUTPUT_DIR'] = directory
        job = Job(1, sample, Path(directory), seed=0, run_id='debug')
        trial = running_trial(space, job, on_intermediate=lambda value: False)
        with running(trial):
            return evaluate(space, job, trial).metric
