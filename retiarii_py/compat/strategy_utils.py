"""What NNI 2 gave strategies to look at a space with, and to make its models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from ..mutators import Model, Mutator, Sampler

__all__ = ['dry_run_for_formatted_search_space', 'dry_run_for_search_space', 'filter_model', 'get_targeted_model']

Draw: TypeAlias = tuple[Mutator, int]
"""A mutator, and the number of one of its draws."""


class _Following(Sampler):
    def __init__(self, sample: Mapping[Draw, object]) -> None:
        self._sample = sample

    def choice(self, candidates: list[Any], mutator: Mutator, model: Model, index: int) -> Any:
        return self._sample[mutator, index]


def dry_run_for_search_space(model: Model, mutators: Iterable[Mutator]) -> dict[Draw, list[Any]]:
    """The candidates of each draw, if those before it take their first."""
    space: dict[Draw, list[Any]] = {}
    for mutator in mutators:
        draws, model = mutator.dry_run(model)
        space.update(((mutator, index), candidates) for index, candidates in enumerate(draws))
    return space


def dry_run_for_formatted_search_space(model: Model, mutators: Iterable[Mutator]) -> dict[str, dict[str, Any]]:
    """The same as NNI's tuners take it: by label, which is numbered where a mutator draws more than once."""
    space = dry_run_for_search_space(model, mutators)
    formatted = {}
    for (mutator, index), candidates in space.items():
        name = f'{mutator.label}_{index}' if (mutator, 1) in space else mutator.label
        formatted[name] = {'_type': 'choice', '_value': candidates}
    return formatted


def get_targeted_model(base_model: Model, mutators: Iterable[Mutator], sample: Mapping[Draw, object]) -> Model:
    """The model for `sample`, which has one candidate for each key of `dry_run_for_search_space`."""
    sampler = _Following(sample)
    for mutator in mutators:
        base_model = mutator.bind_sampler(sampler).apply(base_model)
    return base_model


def filter_model(model_filter: Callable[[Model], bool] | None, ir_model: Model) -> bool:
    """Whether the filter, if there is one, accepts the model."""
    return model_filter is None or bool(model_filter(ir_model))
