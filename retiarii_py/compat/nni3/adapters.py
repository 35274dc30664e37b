"""NNI 3's spaces and evaluators in a `RetiariiExperiment`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from nni.mutable import Constraint, Mutable, Numerical, SampleValidationError
from nni.nas.evaluator import Evaluator as NniEvaluator
from nni.nas.space import ExecutableModelSpace, ModelStatus

from ...errors import InvalidMutation
from ...evaluator import Evaluator, current_trial
from ...space.decision import Sample
from ...space.expressions import _leaf
from ...space.wrapper import is_space
from .channel import as_nni_trial
from .decisions import decision_of
from .source import ModelSpaceSource


def adapt(base_model: Any, evaluator: Any) -> tuple[Any, Any]:
    """The model and the evaluator as this package takes them. Whichever is not NNI's comes back as it is."""
    if isinstance(base_model, Mutable) and not is_space(base_model):
        base_model = ModelSpaceSource(base_model)
    if isinstance(evaluator, NniEvaluator):
        choices = {label: _leaf(decision_of(each, inputs=False)) for label, each in _choices_of(evaluator).items()}
        evaluator = _Hosted(evaluator, choices)
    return base_model, evaluator


def _choices_of(evaluator: NniEvaluator) -> dict[str, Any]:
    mutables = evaluator.simplify() if isinstance(evaluator, Mutable) else {}
    return {label: each for label, each in mutables.items() if not isinstance(each, Constraint)}


class _Candidate(ExecutableModelSpace):
    """What `nni.get_current_parameter()` returns in a trial."""

    def __init__(self, sample: Sample, evaluator: NniEvaluator, build: Callable[[], torch.nn.Module]) -> None:
        super().__init__(ModelStatus.Training)
        self.sample, self.evaluator, self._build = sample, evaluator, build

    def executable_model(self) -> torch.nn.Module:
        return self._build()


class _Hosted(Evaluator):
    """Runs an evaluator of NNI's. `choices` shows its mutables to the search."""

    def __init__(self, evaluator: NniEvaluator, choices: dict[str, Any]) -> None:
        self.evaluator, self.choices = evaluator, choices

    def evaluate(self, model_cls: Callable[[], torch.nn.Module]) -> Any:
        trial, evaluator = current_trial(), self.evaluator
        if trial is None:
            raise RuntimeError('Outside a trial, call the evaluate() of the NNI evaluator itself.')
        if mutables := _choices_of(evaluator):
            # A choice resolves to its nearest candidate, but a range keeps the sample's own number.
            values = {
                label: (trial.sample if isinstance(each, Numerical) else self.choices)[label]
                for label, each in mutables.items()
            }
            try:
                evaluator = evaluator.freeze(values)
            except SampleValidationError as error:
                raise InvalidMutation(str(error)) from error
        candidate = _Candidate(dict(trial.sample), evaluator, model_cls)
        with as_nni_trial(trial, candidate):
            return candidate.execute()
