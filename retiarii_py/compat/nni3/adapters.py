"""NNI 3's spaces and evaluators in a `RetiariiExperiment`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from nni.mutable import Constraint, LabeledMutable, Mutable, Numerical, SampleValidationError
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


def adapt(base_model: object, evaluator: object) -> tuple[Any, Any]:
    """The model and the evaluator as this package takes them. Whichever is not NNI's comes back as it is."""
    if isinstance(base_model, Mutable) and not is_space(base_model):
        base_model = ModelSpaceSource(base_model)
    if isinstance(evaluator, NniEvaluator):
        choices = {label: _leaf(decision_of(each, inputs=False)) for label, each in _choices_of(evaluator).items()}
        evaluator = _Hosted(evaluator, choices)
    return base_model, evaluator


def _choices_of(evaluator: NniEvaluator) -> dict[str, LabeledMutable]:
    """Its mutables by label, without the constraints."""
    mutables = evaluator.simplify() if isinstance(evaluator, Mutable) else {}
    return {label: each for label, each in mutables.items() if not isinstance(each, Constraint)}


class _Candidate(ExecutableModelSpace):
    """What `nni.get_current_parameter()` returns in a trial."""

    def __init__(self, sample: Sample, evaluator: NniEvaluator, build: Callable[[], torch.nn.Module]) -> None:
        super().__init__(ModelStatus.Training)
        self.sample = sample
        self.evaluator = evaluator
        self._build = build

    def executable_model(self) -> torch.nn.Module:
        return self._build()


class _Hosted(Evaluator):
    """Runs an evaluator of NNI's. `choices` shows its mutables to the search."""

    def __init__(self, evaluator: NniEvaluator, choices: Mapping[str, object]) -> None:
        self.evaluator = evaluator
        self.choices = choices

    def evaluate(self, model_cls: Callable[[], torch.nn.Module]) -> object:
        trial = current_trial()
        if trial is None:
            raise RuntimeError('Outside a trial, call the evaluate() of the NNI evaluator itself.')
        candidate = _Candidate(dict(trial.sample), self._frozen(trial.sample), model_cls)
        with as_nni_trial(trial, candidate):
            return candidate.execute()

    def _frozen(self, sample: Sample) -> NniEvaluator:
        """NNI's evaluator with its choices decided. In a trial, `self.choices` holds the chosen values."""
        mutables = _choices_of(self.evaluator)
        if not mutables:
            return self.evaluator
        # A choice resolves to its nearest candidate, but a range keeps the sample's own number.
        values = {
            label: sample[label] if isinstance(mutable, Numerical) else self.choices[label]
            for label, mutable in mutables.items()
        }
        try:
            return self.evaluator.freeze(values)
        except SampleValidationError as error:
            raise InvalidMutation(str(error)) from error
