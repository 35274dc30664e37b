"""What an unfixed build reveals: the decisions of a space, and when each one is in use."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from .._util.state import preserved_random_state
from ..errors import SpaceError, UndecidedChoiceError
from .construction import Construction, Reservations, Site, add_decision
from .decision import Chooser, Decision
from .scan import Condition, Findings, scan
from .structure import is_module

if TYPE_CHECKING:
    import torch

    from .fingerprint import Fingerprint

Picks: TypeAlias = dict[str, tuple[Decision, int]]
"""The decisions that a candidate uses, by label, each with the number of its option."""

REQUEST = 'unfixed construction'
"""The context that hands the next space's constructor the `Construction` to fill in."""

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
    taken: tuple[tuple[str, int], ...] = ()
    """The option of each `ModelParameterChoice`, in creation order."""
    has_conditions: bool = False
    """Whether there is a part that not every candidate uses."""
    addresses: dict[str, Hashable] | None = None
    fingerprint: Fingerprint | None = None
    """Only of a build that was made to be compared."""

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
        blueprint = cls(decisions, conditions, found.places, has_conditions=found.has_conditions)
        if is_module(root):
            blueprint.shapes = _shapes(root)
        if construction:
            blueprint.reservations = construction.reservations
            blueprint.taken = tuple(construction.taken.items())
            blueprint.addresses = _addresses(found, construction.sites) if construction.taken else None
        return blueprint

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

    def parameters(self) -> list[tuple[Decision, int]]:
        """The decisions of `ModelParameterChoice`s, in creation order, each with the option that this build took."""
        if self.taken:
            return [(self.decisions[label], index) for label, index in self.taken]
        return [(each, each.default) for each in self.decisions.values() if each.kind == 'parameter']

    def address_of(self, label: str) -> Hashable:
        """What a decision is known by in other builds, where an automatic label may have another number."""
        return self.addresses.get(label, label) if self.addresses else label

    def by_address(self, picks: Picks) -> dict[Hashable, tuple[Decision, int]]:
        """`picks` of this build, in a form that `recalling` of another build takes."""
        return {self.address_of(label): pick for label, pick in picks.items()}

    def recalling(self, by_address: Mapping[Hashable, tuple[Decision, int]]) -> Chooser:
        """The chooser for this build that repeats the picks of another, and takes the default elsewhere."""

        def recall(decision: Decision) -> int:
            known, index = by_address.get(self.address_of(decision.label), (decision, decision.default))
            return index if known is decision or known.describe() == decision.describe() else decision.default

        return recall


def essential_conditions(when: list[list[object]] | None) -> list[list[object]]:
    """The `when` of a description, without the conditions that only add guards to another. They change nothing."""
    when = when or []
    essential = [each for each in when if not any(each[:length] in when for length in range(len(each)))]
    return [each for position, each in enumerate(essential) if each not in essential[:position]]


def _addresses(found: Findings, sites: Mapping[str, Site]) -> dict[str, Hashable]:
    """For each automatic label: the module that has it, the code that made it, and how many such came before."""
    addresses: dict[str, Hashable] = {}
    counts: Counter[Hashable] = Counter()
    for label, site in sites.items():
        place = found.places[label][0] if label in found.places else found.owner_paths.get(label)
        addresses[label] = place, site, counts[place, site]
        counts[place, site] += 1
    return addresses


def _shapes(module: torch.nn.Module) -> dict[str, list[int]]:
    from torch.nn.parameter import is_lazy

    return {name: [] if is_lazy(each) else list(each.shape) for name, each in module.named_parameters()}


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
