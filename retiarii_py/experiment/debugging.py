"""One trial with nothing around it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..engines.base import Job
from ..engines.execution import _evaluate
from ..engines.switches import preserved_globals
from ..evaluator.reporting import RunningTrial, running
from ..mutators import Mutator
from ..strategy import GridSearch
from .experiment import RetiariiExperiment


def debug_mutated_model(
    base_model: Any, evaluator: Any, applied_mutators: Iterable[Mutator] | None = None
) -> float | None:
    """Train the first candidate in this process, and return its metric.

    An error reaches the caller, where a debugger can catch it. Nothing is recorded, and the trial's files are removed.
    """
    space = RetiariiExperiment(base_model, evaluator, applied_mutators, GridSearch()).space
    sample = space.nearest({})
    with tempfile.TemporaryDirectory(prefix='retiarii-') as directory, preserved_globals():
        os.environ['NNI_OUTPUT_DIR'] = directory
        job = Job(1, sample, Path(directory), seed=0, run_id='debug')
        trial = RunningTrial(job.id, space.revived(sample), job.directory, job.seed, job.run_id, lambda value: False)
        with running(trial):
            return _evaluate(space, job, trial).metric
