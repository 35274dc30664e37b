"""Small names of NNI's that scripts import, in this package's terms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from ..mutators import Model, Mutator, extract_mutation_from_pt_module
from ..space.decision import Sample
from ..space.expressions import ValueChoiceX
from ..strategy import Strategy

__all__ = ['BaseStrategy', 'ChoiceOf', 'MaybeChoice', 'ValueChoiceX', 'get_mutation_dict', 'preprocess_model']

_T = TypeVar('_T')

BaseStrategy = Strategy
MaybeChoice: TypeAlias = _T | ValueChoiceX
ChoiceOf: TypeAlias = MaybeChoice[_T]


def preprocess_model(
    base_model: Any, evaluator: Any, applied_mutators: Iterable[Mutator] | None = None, **engine_options: Any
) -> tuple[Model, list[Mutator]]:
    """The undecided model, with the mutators of the space and the evaluator, then `applied_mutators`."""
    model, mutators = extract_mutation_from_pt_module(base_model, evaluator)
    return model, [*mutators, *(applied_mutators or ())]


def get_mutation_dict(model: Model) -> Sample:
    """What has been decided, by label."""
    return model.decided


def _unpack_if_only_one(samples: list[Any]) -> Any:
    return samples[0] if len(samples) == 1 else samples
