"""From a space to its mutators, and from a history back to networks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..errors import SampleError
from ..space.decision import Chooser, following
from .model import Model
from .mutation import Mutation
from .mutator import ManyChooseManyMutator, Mutator
from .search_space import SearchSpace


class _Constraint(Mutator):
    """Draws nothing, and raises `InvalidMutation` if the draws before it do not combine."""

    def __init__(self, label: str, check: Callable[[Chooser], object]) -> None:
        super().__init__(label=label)
        self._check = check

    def mutate(self, model: Model) -> None:
        self._check(following(model.decided))

    def dry_run(self, model: Model) -> tuple[list[list[object]], Model]:
        return [], model

    def _mutations(self, model: Model) -> list[Mutation]:
        return []


def extract_mutation_from_pt_module(space: object, evaluator: object = None) -> tuple[Model, list[Mutator]]:
    """The model with nothing decided, and one mutator for each label of the unfixed build.

    `ModelParameterChoice`s come first, since they can change the candidates of the rest, which follow in the order of
    their modules. Last come the checks of cells that not every draw makes valid.

    Args:
        space: An instance of a class with `@model_wrapper`.
        evaluator: Its `ValueChoice` arguments get mutators too.
    """
    search_space = SearchSpace(space, evaluator)
    order = {label: position for position, label in enumerate(search_space.source.blueprint.places)}
    decisions = sorted(
        search_space.decisions.values(),
        key=lambda decision: -1 if decision.kind == 'parameter' else order.get(decision.label, len(order)),
    )
    mutators: list[Mutator] = [ManyChooseManyMutator(decision.label) for decision in decisions]
    mutators += [_Constraint(*decision.constraint) for decision in decisions if decision.constraint]
    return Model(search_space), mutators


def replay(
    space: object, history: Iterable[Mutation | Mapping[str, Any]], applied_mutators: Iterable[Mutator] | None = None
) -> Iterator[Model]:
    """The model after each mutation of `history`, with undecided choices at their first candidate.

    Args:
        space: The base model, or `experiment.space`.
        history: A trial's mutations, or their JSON.
        applied_mutators: With a base model: those of the experiment, if it had any.
    """
    mutations = [each if isinstance(each, Mutation) else Mutation.from_json(dict(each)) for each in history]
    edit = next((each for each in mutations if each.mutator.kind == 'module'), None)
    if not isinstance(space, SearchSpace):
        if edit and not applied_mutators:
            raise SampleError(f'{edit.label!r} was decided by a ModuleMutator: pass applied_mutators to replay().')
        space = SearchSpace(space, applied_mutators=applied_mutators)
    space.check(Model(space, mutations).decided)
    for count in range(1, len(mutations) + 1):
        model = Model(space, mutations[:count])
        space.nearest(model.decided)  # makes the labels of this step's branch known to the space
        yield model
