"""Mutators draw from a sampler and write the draw into a model's history."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from typing_extensions import Self

from .._util.state import patched
from ..space.decision import Decision, InputDecision
from ..space.values import is_plain
from .model import Model, ModelStatus
from .mutation import Mutation, MutatorRecord

_T = TypeVar('_T')


class Sampler:
    """Decides for a mutator. Subclasses implement `choice`."""

    def choice(self, candidates: list[Any], mutator: Mutator, model: Model, index: int) -> Any:
        """Return one of `candidates`.

        Args:
            candidates: What the mutator offers.
            mutator: The mutator that asks.
            model: The model that it is being applied to.
            index: The number of this draw among the mutator's draws on this model, from 0.
        """
        raise NotImplementedError(f'{type(self).__name__} must implement choice().')

    def mutation_start(self, mutator: Mutator, model: Model) -> None:
        """Called before a mutator's first draw."""

    def mutation_end(self, mutator: Mutator, model: Model) -> None:
        """Called after its last."""


class _FirstCandidates(Sampler):
    def __init__(self) -> None:
        self.offered: list[list[object]] = []

    def choice(self, candidates: list[Any], mutator: Mutator, model: Model, index: int) -> Any:
        self.offered.append(candidates)
        return candidates[0]


class Mutator:
    """One step from a model towards a candidate. Subclasses implement `mutate`, and draw with `choice`.

    Args:
        sampler: What decides its draws. `bind_sampler` sets one later.
        label: Its name in a history. By default that of its class.
    """

    def __init__(self, sampler: Sampler | None = None, label: str | None = None) -> None:
        self.sampler = sampler
        self.label = label or type(self).__name__
        self._model: Model | None = None
        self._draws: list[object] = []

    def bind_sampler(self, sampler: Sampler) -> Self:
        """Set the sampler, and return the mutator."""
        self.sampler = sampler
        return self

    def apply(self, model: Model) -> Model:
        """A new model with this mutator's draw at the end of its history."""
        if self.sampler is None:
            raise RuntimeError(f'The mutator {self.label!r} has no sampler: call bind_sampler() first.')
        mutated = model.fork()
        self._model = mutated
        self._draws = []
        mutated.status = ModelStatus.Mutating
        try:
            self.sampler.mutation_start(self, mutated)
            self.mutate(mutated)
            self.sampler.mutation_end(self, mutated)
            mutated.history.extend(self._mutations(mutated))
        finally:
            self._model = None
        mutated.status = ModelStatus.Frozen
        return mutated

    def dry_run(self, model: Model) -> tuple[list[list[Any]], Model]:
        """The candidates of each draw, and the model that taking the first of each gives."""
        recorder = _FirstCandidates()
        with patched([(self, 'sampler', recorder)]):
            return recorder.offered, self.apply(model)

    def mutate(self, model: Model) -> None:
        """Make this mutator's draws."""
        raise NotImplementedError(f'{type(self).__name__} must implement mutate().')

    def choice(self, candidates: Iterable[_T]) -> _T:
        """Ask the sampler for one of `candidates`."""
        offered = list(candidates)
        chosen = self._ask(offered)
        if not is_plain(chosen):
            self._draws[-1] = Decision(self.label, 'value', offered).stored(chosen)
        return chosen

    def _ask(self, offered: list[_T]) -> _T:
        if self.sampler is None or self._model is None:
            raise RuntimeError('choice() can only be called while the mutator is being applied.')
        chosen = self.sampler.choice(offered, self, self._model, len(self._draws))
        self._draws.append(chosen)
        return chosen

    def _mutations(self, model: Model) -> list[Mutation]:
        """What the draws of the latest `mutate` add to the history."""
        return [Mutation(MutatorRecord(self.label, 'custom'), self._draws)]

    def __repr__(self) -> str:
        return f'{type(self).__name__}(label={self.label!r})'


class ManyChooseManyMutator(Mutator):
    """Decides one label, for every choice that carries it.

    A layer or a value takes one draw, `n_chosen` inputs take that many, and "any subset" takes a yes or no per input.

    Args:
        label: The label to decide.
        decision: What the label means. By default the model's space is asked.
    """

    def __init__(self, label: str, decision: Decision | None = None) -> None:
        super().__init__(label=label)
        self._decision = decision
        self._made: list[Mutation] = []

    def mutate(self, model: Model) -> None:
        decision = self._decision or model.space.decision(self.label, model.decided)
        value: object
        if not isinstance(decision, InputDecision):
            value = self._ask(decision.offered())
        elif decision.n_chosen is None:
            value = [each for each in decision.candidates if self.choice([False, True])]
        else:
            value = [self.choice(decision.candidates) for _ in range(decision.n_chosen)]
        self._made = [Mutation.of(decision, value)]

    def _mutations(self, model: Model) -> list[Mutation]:
        return self._made
