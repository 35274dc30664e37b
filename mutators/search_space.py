"""Everything that is searched: a network's inline choices, the module mutators' and the evaluator's."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import InvalidMutation, SampleError, SpaceError
from ..space.blueprint import Blueprint, Picks, without_weights
from ..space.bulk import KnownBulk
from ..space.construction import add_decision, missing_label
from ..space.context import peek
from ..space.decision import Chooser, Decision, InputDecision, Sample, following
from ..space.expressions import ValueChoiceX, has_choices, relabelled, resolve
from ..space.labels import UnscopedLabel
from ..space.scan import decisions_in
from ..space.structure import substitute
from ..space.values import is_stand_in, to_json
from .model import Model
from .module_mutator import ModuleMutator
from .mutation import Mutation
from .mutator import Mutator
from .sources import source_of

if TYPE_CHECKING:
    import torch

PRETRAINED = 'pretrained tensors'
"""The context that holds a dict, in which `build` notes the digest of each tensor that came from a file, by name."""

_logger = logging.getLogger(__name__)


class SearchSpace:
    """The candidates of one experiment. They are walked, one decision at a time, and never listed.

    Args:
        model: An instance of a class with `@model_wrapper`; with `applied_mutators`, any module.
        evaluator: Its `ValueChoice` arguments are searched too.
        applied_mutators: `ModuleMutator`s that edit each network, in this order.

    Example:
        >>> from retiarii_py import model_wrapper, nn
        >>> @model_wrapper
        ... class Net(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.act = nn.LayerChoice({'relu': nn.ReLU(), 'tanh': nn.Tanh()}, label='act')
        >>> space = SearchSpace(Net())
        >>> sample = space.walk(lambda decision: decision.size - 1)
        >>> sample, space.build(sample).act
        ({'act': 'tanh'}, Tanh())
    """

    _evaluator_bulk = KnownBulk()  # for a space that the first release pickled

    def __init__(
        self, model: object, evaluator: object = None, applied_mutators: Iterable[Mutator] | None = None
    ) -> None:
        self.mutators = [_checked(mutator) for mutator in applied_mutators or ()]
        self.source = source_of(model, bool(self.mutators))
        with KnownBulk().extended() as bulk:
            has_choices(evaluator)  # meets the containers that `evaluator_for` will meet, and no others
        with bulk.extended():
            self.evaluator, self._evaluator_choices = _read_evaluator(evaluator, self.source.blueprint)
        self._evaluator_bulk = bulk if self._evaluator_choices.decisions else KnownBulk()
        self.decisions: dict[str, Decision] = dict(self.source.blueprint.decisions)
        """Every decision met so far, by label. It grows as walks reach new branches."""
        for decision in self._evaluator_choices.decisions.values():
            add_decision(self.decisions, decision)
        if self.mutators:
            self._walk(lambda decision: decision.default, validate=True)

    def walk(self, choose: Chooser) -> Sample:
        """One candidate. `choose(decision)` is asked once per label, and answers with the number of an option.

        Which labels are asked for can depend on the earlier answers. The sample is plain data.
        """
        return {label: decision.stored_option(index) for label, (decision, index) in self._walk(choose).items()}

    def _walk(self, choose: Chooser, validate: bool = False) -> Picks:
        """The network's decisions, then the mutators' and the evaluator's. `validate` also checks the mutators."""
        picks = self.source.walk(choose)

        def pick(decision: Decision) -> int:
            if decision.label in picks:
                earlier, _ = picks[decision.label]
                add_decision({decision.label: earlier}, decision)  # raises unless the two mean the same
            else:
                picks[decision.label] = decision, choose(decision)
            return picks[decision.label][1]

        if self.mutators:
            self._walk_mutators(picks, pick, validate)
        self._evaluator_choices.walk(pick)
        self.decisions.update((label, decision) for label, (decision, _) in picks.items())
        return picks

    def _walk_mutators(self, picks: Picks, pick: Chooser, validate: bool) -> None:
        """Let the mutators edit the network of `picks`, since only that shows which decisions they have."""
        sample = {label: decision.option(index) for label, (decision, index) in picks.items()}
        builders = [self.source.outline, self.source.build]  # the second, if an edit turns out to need the weights
        choosing = False  # stays true if `pick` raises, which is no fault of the candidate's

        def choose(decision: Decision) -> int:
            nonlocal choosing
            choosing = True
            index = pick(decision)
            choosing = False
            return index

        def edit() -> None:
            build = builders.pop(0)
            self._apply_mutators(build(sample), choose, validate)

        try:
            without_weights(edit)
        except InvalidMutation:
            return  # the candidate is rejected when it is built
        except Exception as error:
            # If the first candidate raises, the code is at fault. Another one fails with this error in its turn.
            if validate or choosing or isinstance(error, SpaceError):
                raise
            _logger.debug('The mutators could not edit the candidate %s.', sample, exc_info=True)

    def _apply_mutators(self, network: torch.nn.Module, choose: Chooser, validate: bool) -> None:
        # With inline choices, a mutator's targets may be in other candidates than this one.
        must_match = validate and not self.source.blueprint.decisions
        for mutator in self.mutators:
            matches = mutator._edit(network, choose)
            if must_match and not matches:
                raise SpaceError(
                    f'The mutator {mutator.label!r} matches no module of {self.source.cls.__name__}: it looks '
                    f'for {mutator.types} under the names {mutator.patterns}.'
                )
        undecided = list(decisions_in(network)) if validate else []
        if undecided:
            raise SpaceError(
                f'A mutator put the choice {undecided[0]!r} into the network, where nothing would decide it. '
                'In mutate_module, choose with self.choice(...).'
            )

    def _follow(
        self, sample: Mapping[str, object], lenient: bool, complete: bool = False
    ) -> list[tuple[Decision, object]]:
        """The decisions that `sample` leads through, each with its value as plain data.

        A label that is absent takes its default, unless the sample has to be `complete`. So does one whose value is no
        candidate, if `lenient`.
        """
        given: dict[Decision, object] = {}
        absent: list[Decision] = []

        def choose(decision: Decision) -> int:
            if decision.label not in sample:
                absent.append(decision)
                return decision.default
            try:
                given[decision] = decision.stored(sample[decision.label])  # keeps the order of inputs
                return decision.index(sample[decision.label])
            except SampleError:
                if not lenient:
                    raise
            return decision.default

        picks = self._walk(choose)
        needed = [each for each in absent if each.kind != 'parameter' or each.label in picks]
        if complete and needed:
            raise missing_label(needed[0], sample, self.decisions)
        return [(each, given.get(each, each.stored_option(index))) for each, index in picks.values()]

    def nearest(self, sample: Mapping[str, object]) -> Sample:
        """The candidate that follows `sample` where it can, and takes the first candidate elsewhere."""
        return {decision.label: value for decision, value in self._follow(sample, lenient=True)}

    def check(self, sample: Mapping[str, object]) -> None:
        """Raise `SampleError` if a label that `sample` has, and uses, is set to no candidate."""
        self._follow(sample, lenient=False)

    def mutate(self, sample: Mapping[str, object]) -> tuple[Sample, Model]:
        """Turn a sample into mutations, one for each label that it uses.

        Returns:
            The sample without its unused labels, and the model whose history leads to it.

        Raises:
            SampleError: `sample` is no candidate.
        """
        used = self._follow(sample, lenient=False, complete=True)
        history = [Mutation.of(decision, _as_drawn(decision, value)) for decision, value in used]
        return {decision.label: value for decision, value in used}, Model(self, history)

    def revived(self, sample: Mapping[str, object]) -> Sample:
        """`sample` with the classes, functions and dtypes that its plain data stands for."""
        if not any(map(is_stand_in, sample.values())):
            return dict(sample)
        revived = dict(sample)
        for decision, value in self._follow(sample, lenient=True):
            if decision.label in sample and is_stand_in(value):
                revived[decision.label] = decision.option(decision.index(sample[decision.label]))
        return revived

    def decision(self, label: str, decided: Mapping[str, object]) -> Decision:
        """The meaning of `label`, given what has been decided."""
        blueprint = self.source.blueprint_for(following(decided))
        decision = blueprint.decisions.get(label) or self.decisions.get(label)
        if decision is None:
            raise SpaceError(f'{self.source.cls.__name__} has no choice {label!r}. It has {list(self.decisions)}.')
        return decision

    @staticmethod
    def key(sample: Mapping[str, object]) -> bytes:
        """A short digest that is equal for equal samples from `walk` or a store."""
        text = json.dumps({label: to_json(value) for label, value in sample.items()}, sort_keys=True)
        return hashlib.blake2b(text.encode(), digest_size=12).digest()

    def build(self, sample: Mapping[str, object], **overrides: object) -> torch.nn.Module:
        """A new, untrained network for `sample`. `overrides` replace arguments of the space's constructor."""
        pretrained = peek(PRETRAINED)
        if pretrained is None or overrides:
            return self._edited(self.source.build(sample, **overrides), sample, self.mutators)
        from .._util.pretrained import checkpoints_noted, digests_of

        with checkpoints_noted() as from_files:
            network = self._edited(self.source.build(sample), sample, self.mutators)
        if from_files:
            digests = digests_of(network.state_dict())
            pretrained.update({name: digest for name, digest in digests.items() if digest in from_files})
        return network

    def build_before(self, mutator: ModuleMutator, sample: Mapping[str, object]) -> torch.nn.Module:
        """The network as `mutator` receives it."""
        return self._edited(self.source.build(sample), sample, self.mutators[: self.mutators.index(mutator)])

    @staticmethod
    def _edited(
        network: torch.nn.Module, sample: Mapping[str, object], mutators: list[ModuleMutator]
    ) -> torch.nn.Module:
        for mutator in mutators:
            mutator._edit(network, _strictly(sample))
        return network

    def including(self, mutator: ModuleMutator) -> SearchSpace:
        """This space, with `mutator` after the others unless it is among them."""
        if mutator in self.mutators:
            return self
        space = copy.copy(self)
        space.mutators = [*self.mutators, mutator]
        space.decisions = dict(self.decisions)
        return space

    def evaluator_for(self, sample: Mapping[str, object]) -> Any:
        """The evaluator, with the values of `sample` for its choices."""
        if not self._evaluator_choices.decisions:
            return self.evaluator
        with self._evaluator_bulk.extended():
            return resolve(self.evaluator, _strictly(sample))

    def describe(self) -> dict[str, dict[str, Any]]:
        """The tree of choices as JSON, as far as it can be seen before anything is decided."""
        tree = {**self._evaluator_choices.describe(), **self.source.blueprint.describe()}
        first = self._walk(lambda decision: decision.default)
        for label, (decision, _) in first.items():
            if label not in tree:  # a mutator's, which only a walk reveals
                tree[label] = {**decision.describe(), 'when': [], 'places': []}
        return {label: tree[label] for label in (*self.source.blueprint.decisions, *first, *tree)}


def _as_drawn(decision: Decision, value: object) -> object:
    """`value` as a mutator would draw it: "any subset" is a yes or no for each input, so it has no order or repeats."""
    if isinstance(decision, InputDecision) and decision.n_chosen is None:
        return decision.option(decision.index(value))
    return value


def _strictly(sample: Mapping[str, object]) -> Chooser:
    """The chooser that takes what `sample` holds, and raises `SampleError` where it holds nothing."""

    def choose(decision: Decision) -> int:
        if decision.label not in sample:
            raise missing_label(decision, sample)
        return decision.index(sample[decision.label])

    return choose


def _checked(mutator: object) -> ModuleMutator:
    if not isinstance(mutator, ModuleMutator):
        raise SpaceError(
            f'{type(mutator).__name__} cannot be one of applied_mutators: this engine has no graph to edit. Subclass '
            'retiarii_py.ModuleMutator, which edits modules, or put a LayerChoice in the model.'
        )
    if not hasattr(mutator, 'patterns'):
        raise SpaceError(f'{type(mutator).__name__}.__init__ must call super().__init__().')
    return mutator


def _read_evaluator(evaluator: object, network: Blueprint) -> tuple[Any, Blueprint]:
    """Number the evaluator's unlabelled choices within it, so that they are the same in every process."""
    found = decisions_in(evaluator, into_spaces=False)  # it may hold a supernet, for its weights
    if not found:
        return evaluator, Blueprint({})
    unlabelled = [label for label in found if isinstance(label, UnscopedLabel) and label not in network.decisions]
    if unlabelled:
        labels: dict[str, str] = {label: f'evaluator_{number}' for number, label in enumerate(unlabelled, start=1)}
        evaluator = substitute(evaluator, ValueChoiceX, lambda expression: relabelled(expression, labels))
    left = decisions_in(resolve(evaluator, lambda decision: 0), into_spaces=False)
    stuck = [decision for label, decision in left.items() if label not in network.decisions]
    if stuck:
        raise SpaceError(
            f'The evaluator holds {stuck[0]} where no trial could fill in its value. Pass it as an '
            'argument of the evaluator: directly, in a list, dict or dataclass, or to a class wrapped in '
            'retiarii_py.trace.'
        )
    return evaluator, Blueprint.of(evaluator, into_spaces=False)
