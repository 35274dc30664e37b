"""Small names of NNI's that scripts import, in this package's terms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from ..evaluator import Evaluator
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
    base_model: object,
    evaluator: Evaluator | None,
    applied_mutators: Iterable[Mutator] | None = None,
    **engine_options: object,
) -> tuple[Model, list[Mutator]]:
    """The undecided model, with the mutators of the space and the evaluator, then `applied_mutators`.

    Args:
        base_model: An instance of a `@model_wrapper` class.
        evaluator: Its choices get mutators too.
        applied_mutators: The user's own.
        engine_options: NNI's `full_ir`, `dummy_input` and `oneshot`. They have no effect.
    """
    model, mutators = extract_mutation_from_pt_module(base_model, evaluator)
    return model, [*mutators, *(applied_mutators or ())]


def get_mutation_dict(model: Model) -> Sample:
    """What has been decided, by label.

    Args:
        model: A model that mutators have been applied to.
    """
    return model.decided


def unpack_if_only_one(samples: list[_T]) -> _T | list[_T]:
    """The item of a list of one, or else the list."""
    return samples[0] if len(samples) == 1 else samples


_unpack_if_only_one = unpack_if_only_one  # its name until NNI 2.8
