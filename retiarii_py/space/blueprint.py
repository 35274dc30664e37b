"""What an unfixed build reveals: the decisions of a space, and when each one is in use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from .._util.state import preserved_random_state
from ..errors import SpaceError, UndecidedChoiceError
from .construction import CONSTRUCTION, FIXED, Construction, Reservations, add_decision
from .context import ContextStack, hidden
from .decision import Chooser, Decision
from .labels import NAMESPACE
from .scan import Condition, scan
from .structure import Args, Kwargs, fresh, is_module

if TYPE_CHECKING:
    import torch

Picks: TypeAlias = dict[str, tuple[Decision, int]]
"""The decisions that a candidate uses, by label, each with the number of its option."""

REQUEST = 'unfixed construction'
"""The context that hands the next space's constructor the `Construction` to fill in."""

_CACHED_BRANCHES = 1024
_T = TypeVar('_T')
_logger = logging.getLogger(__name__)


@dataclass
class Blueprint:
    """One unfixed build, without its modules."""

    decisions: dict[str, Decision]
    conditions: dict[str, list[Condition]] = field(default_factory=dict)
    """When a label is in use: if any of its conditions holds. A label that is not listed always is."""
    places: dict[str, list[str]] = field(default_factory=dict)
    """The dotted paths of the modules that use each label."""
    reservations: Reservations = field(default_factory=dict)
    failure: str | None = None
    """What the constructor raised, if it did; then only the `ModelParameterChoice`s before that are known."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of the parameters, by name."""

    @classmethod
    def of(cls, root: object, construction: Construction | None = None, into_spaces: bool = True) -> Blueprint:
        """Read an unfixed object. `construction` adds the choices that cannot be reached from it."""
        found = scan(root, into_spaces)
        decisions = dict(construction.decisions) if construction else {}
        for decision in found.decisions.values():
            add_decision(decisions, decision)
        conditions = {}
        for label, decision in decisions.items():
            uses = found.conditions.get(label, [])
            if not uses or decision.kind == 'parameter':  # a plain value leaves no trace of where it went
                uses = uses + found.owners.get(label, [()])
            if () not in uses:
                conditions[label] = uses
        reservations = construction.reservations if construction else {}
        shapes = _shapes(root) if is_module(root) else {}
        return cls(decisions, conditions, found.places, reservations, shapes=shapes)

    def walk(self, choose: Chooser) -> Picks:
        """Ask `choose` once for each decision in use, and for a condition before what it guards."""
        picks: Picks = {}

        def pick(decision: Decision) -> int:
            label = decision.label
            if label not in picks:
                picks[label] = self.decisions[label], choose(self.decisions[label])
            return picks[label][1]

        for label, decision in self.decisions.items():
            uses = self.conditions.get(label)
            if uses is None or any(all(guard.holds(pick) for guard in condition) for condition in uses):
                pick(decision)
        return picks

    def describe(self) -> dict[str, dict[str, Any]]:
        """The tree of choices as JSON."""
        return {label: self._describe(decision) for label, decision in self.decisions.items()}

    def _describe(self, decision: Decision) -> dict[str, object]:
        description = decision.describe()
        if decision.types:
            description['types'] = decision.types
        if decision.kind == 'parameter' and decision.default:
            description['default'] = decision.default
        conditions = self.conditions.get(decision.label, [])
        description['when'] = [[guard.describe() for guard in condition] for condition in conditions]
        description['places'] = self.places.get(decision.label, [])
        return description

    def parameters(self) -> list[Decision]:
        """The decisions of `ModelParameterChoice`s, in creation order."""
        return [decision for decision in self.decisions.values() if decision.kind == 'parameter']


def _shapes(module: torch.nn.Module) -> dict[str, list[int]]:
    from torch.nn.parameter import is_lazy

    return {name: [] if is_lazy(each) else list(each.shape) for name, each in module.named_parameters()}


class Blueprints:
    """The unfixed builds of one class and its arguments: one for each assignment of its `ModelParameterChoice`s."""

    def __init__(self, cls: type, args: Args, kwargs: Mapping[str, object], default: Blueprint | None = None) -> None:
        self.cls = cls
        self.args = args
        self.kwargs = kwargs
        self._default = default
        self._branches: dict[tuple[tuple[str, int], ...], Blueprint] = {}

    @property
    def default(self) -> Blueprint:
        """The build in which every `ModelParameterChoice` has its default."""
        if self._default is None:
            self._default = self._build({})
        return self._default

    def arguments(self) -> tuple[Args, Kwargs]:
        """The arguments for one more call of the class."""
        from .._util.caches import watch_in_force

        if watch := watch_in_force():  # the objects among them are shared by all calls, so they can be caches
            for argument in (*self.args, *self.kwargs.values()):
                watch.note(argument)
        return fresh((self.args, dict(self.kwargs)), {})

    def select(self, choose: Chooser) -> tuple[Blueprint, Picks]:
        """Settle the `ModelParameterChoice`s in creation order, since each can change what comes after it."""
        blueprint = self.default
        settled: Picks = {}
        structure: dict[str, int] = {}
        while unsettled := [each for each in blueprint.parameters() if each.label not in settled]:
            decision = unsettled[0]
            index = choose(decision)
            settled[decision.label] = decision, index
            if index != decision.default:
                structure[decision.label] = index
                blueprint = self._branch(structure)
        return blueprint, settled

    def walk(self, choose: Chooser) -> Picks:
        """Ask `choose` for each decision of one candidate, and return those that it uses."""
        blueprint, settled = self.select(choose)
        picks = blueprint.walk(lambda each: settled[each.label][1] if each.label in settled else choose(each))
        if not settled:
            return picks
        unused = any(label not in picks and index != each.default for label, (each, index) in settled.items())
        if unused and not self._rebuilds_from(picks):
            # An unused parameter moved the automatic labels of what is used, so the candidate depends on it after all.
            return {**settled, **picks}
        return {**{label: pick for label, pick in settled.items() if label in picks}, **picks}

    def _rebuilds_from(self, picks: Picks) -> bool:
        """Whether `picks` alone, with the default of every other parameter, lead to the same picks again."""

        def recall(decision: Decision) -> int:
            known, index = picks.get(decision.label, (decision, decision.default))
            return index if known.describe() == decision.describe() else decision.default

        def comparable(chosen: Picks) -> dict[str, object]:
            return {label: (decision.describe(), index) for label, (decision, index) in chosen.items()}

        return comparable(self.select(recall)[0].walk(recall)) == comparable(picks)

    def _branch(self, structure: dict[str, int]) -> Blueprint:
        key = tuple(structure.items())
        if key not in self._branches:
            if len(self._branches) >= _CACHED_BRANCHES:
                del self._branches[next(iter(self._branches))]
            self._branches[key] = self._build(dict(structure))
        return self._branches[key]

    def _build(self, structure: dict[str, int]) -> Blueprint:
        attempts: list[Construction] = []  # a second one follows if the constructor needs real weights

        def build() -> Blueprint:
            attempts.append(Construction(None, structure))
            with hidden(FIXED, CONSTRUCTION, NAMESPACE), ContextStack(REQUEST, attempts[-1]):
                args, kwargs = self.arguments()
                return self.cls(*args, **kwargs)._blueprint

        try:
            return without_weights(build)
        except (SpaceError, UndecidedChoiceError):
            raise
        except Exception as error:
            if not structure:
                raise
            # The constructor refuses this assignment. It is one candidate, which fails with that error in its turn.
            made = attempts[-1].decisions
            parameters = {label: each for label, each in made.items() if each.kind == 'parameter'}
            return Blueprint(parameters, failure=f'{type(error).__name__}: {error}')


def without_weights(build: Callable[[], _T]) -> _T:
    """Run a constructor only to look at it, with its weights on the meta device, and put the random state back.

    A constructor that cannot run that way, because it reads the values of a weight, is called again for real.
    """
    from .._util.caches import restored_caches
    from .._util.torch_compat import mentions_meta
    from .._util.weightless import on_meta

    with preserved_random_state():
        try:
            with restored_caches(), on_meta():
                return build()
        except (SpaceError, UndecidedChoiceError):
            raise
        except Exception as error:
            if not isinstance(error, RuntimeError) and not mentions_meta(error):
                raise
            _logger.debug('A constructor failed without weights, and is run again with them.', exc_info=True)
        return build()
