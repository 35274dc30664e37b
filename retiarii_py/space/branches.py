"""The unfixed builds of one space: one for each assignment of its `ModelParameterChoice`s, made when it is reached."""

from __future__ import annotations

import contextvars
from collections.abc import Container, Hashable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias, TypeVar

from .._util.state import RandomState
from ..errors import SpaceError, UndecidedChoiceError
from .blueprint import REQUEST, Blueprint, Picks, without_weights
from .construction import CONSTRUCTION, FIXED, Construction
from .context import ContextStack, hidden
from .decision import Chooser, Decision
from .labels import NAMESPACE
from .scan import Condition
from .structure import Args, Kwargs, fresh

_Structure: TypeAlias = tuple[tuple[str, int], ...]
"""The `ModelParameterChoice`s that are not at their default, each with the number of its option."""

_CACHED_BUILDS = 1024
_MOST_TRACED = 32  # `ModelParameterChoice`s in a candidate. Finding where one is used takes a build or more
_OPTIONS_TRIED = 8
_RENUMBERINGS = 4
_K = TypeVar('_K')
_V = TypeVar('_V')


class Blueprints:
    """The unfixed builds of one class or function and its arguments."""

    def __init__(self, cls: Any, args: Args, kwargs: Mapping[str, object], default: Blueprint | None = None) -> None:
        self.cls = cls
        self.args = args
        self.kwargs = kwargs
        self._default = default
        self._forks: dict[tuple[_Structure, str, int], Blueprint] = {}
        """A build that starts with this structure and then takes this option of this label, whatever it takes later."""
        self._exact: dict[tuple[_Structure, bool], Blueprint] = {}
        self._footprints: dict[tuple[_Structure, str], list[Condition]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Blueprints, (self.cls, self.args, self.kwargs, self._default)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Only pickles of the first release have a state."""
        vars(self).update(state, _forks={}, _exact={}, _footprints={})

    @property
    def default(self) -> Blueprint:
        """The build in which every `ModelParameterChoice` has its default."""
        if self._default is None:
            self._default = self._build(None)
        return self._default

    def arguments(self) -> tuple[Args, Kwargs]:
        """The arguments for one more call of the class."""
        from .._util.caches import watch_in_force

        if watch := watch_in_force():  # the objects among them are shared by all calls, so they can be caches
            for argument in (*self.args, *self.kwargs.values()):
                watch.note(argument)
        return fresh((self.args, dict(self.kwargs)), {})

    def select(self, choose: Chooser) -> tuple[Blueprint, Picks]:
        """Settle the `ModelParameterChoice`s in creation order, since each can change what comes after it.

        Known builds are followed as far as they agree with the answers. Then one new build asks for the rest.
        """
        settled: Picks = {}

        def settle(decision: Decision) -> int:
            if decision.label not in settled:
                settled[decision.label] = decision, choose(decision)
            return settled[decision.label][1]

        blueprint = self.default
        while label := next((each.label for each, index in blueprint.parameters() if settle(each) != index), None):
            key = _structure(settled), label, settled[label][1]
            if key not in self._forks:
                with _Outside(settle) as ask:
                    _remember(self._forks, key, self._build(ask))
                return self._forks[key], settled
            if self._forks[key] is blueprint:  # a constructor that does not make the same choices each time
                break
            blueprint = self._forks[key]
        return blueprint, settled

    def walk(self, choose: Chooser) -> Picks:
        """Ask `choose` for each decision of one candidate, and return those that it uses."""
        blueprint, settled = self.select(choose)
        picks = blueprint.walk(lambda each: settled[each.label][1] if each.label in settled else choose(each))
        if not settled:
            return picks
        everything = settled | {label: pick for label, pick in picks.items() if label not in settled}
        confined = self.unused_parameters(blueprint, picks, settled)
        used = {label: pick for label, pick in everything.items() if label in picks and label not in confined}
        if all(label in used for label, _ in _structure(settled)):
            return used
        reset = self._with_defaults(blueprint, used, compare=bool(confined))
        return everything if reset is None else reset

    def unused_parameters(self, blueprint: Blueprint, picks: Picks, labels: Container[str]) -> set[str]:
        """Those of `labels` that are `ModelParameterChoice`s and change only parts that `picks` leave out."""
        parameters = blueprint.parameters()
        if not blueprint.has_conditions or len(parameters) > _MOST_TRACED:
            return set()
        by_address = blueprint.by_address(picks)
        unused = set()
        for position, (decision, _) in enumerate(parameters):
            if decision.label not in labels or decision.label not in picks or decision.label in blueprint.places:
                continue
            # Most exist in the default build, and one look at them there serves every candidate.
            earlier = {each.label: (each, index) for each, index in parameters[:position]}
            start = () if self._in_default(blueprint, decision) else _structure(earlier)
            footprint = self._footprint(start, decision)
            if footprint and () not in footprint:
                recall = self._exactly(start, fingerprint=True).recalling(by_address)
                if not any(all(guard.holds(recall) for guard in condition) for condition in footprint):
                    unused.add(decision.label)
        return unused

    def _in_default(self, blueprint: Blueprint, decision: Decision) -> bool:
        twin = self.default.decisions.get(decision.label)
        same_place = self.default.address_of(decision.label) == blueprint.address_of(decision.label)
        return twin is not None and same_place and twin.describe() == decision.describe()

    def _footprint(self, start: _Structure, decision: Decision) -> list[Condition]:
        """The conditions of the parts that change when, after `start`, `decision` leaves its default."""
        key = start, decision.label
        if key not in self._footprints:
            conditions: list[Condition] = []
            for index in range(min(decision.size, _OPTIONS_TRIED)):
                if index != decision.default and () not in conditions:
                    conditions += self._differences(start, (*start, (decision.label, index)))
            _remember(self._footprints, key, conditions)
        return self._footprints[key]

    def _differences(self, structure: _Structure, other: _Structure) -> list[Condition]:
        """Where two builds differ. If one fails, that is everywhere; the error is raised when a walk gets there."""
        with suppress(SpaceError, UndecidedChoiceError):
            first = self._exactly(structure, fingerprint=True).fingerprint
            second = self._exactly(other, fingerprint=True).fingerprint
            if first and second:
                return list(first.differences(second))
        return [()]

    def _with_defaults(self, blueprint: Blueprint, used: Picks, compare: bool) -> Picks | None:
        """The same candidate with its unused parameters at their defaults, or `None` if that is another network.

        Resetting one can renumber the automatic labels after it, so decisions are matched by their addresses.
        """
        by_address = blueprint.by_address(used)
        structure = _structure(used)
        for _ in range(_RENUMBERINGS):
            reset = self._exactly(structure, compare)
            recall = reset.recalling(by_address)
            wanted = _structure({each.label: (each, recall(each)) for each, _ in reset.parameters()})
            if wanted == structure:
                break
            structure = wanted
        else:
            return None
        picks = reset.walk(recall)
        unused = self.unused_parameters(
            reset, picks, {each for each in picks if reset.address_of(each) not in by_address}
        )
        picks = {label: pick for label, pick in picks.items() if label not in unused}
        if reset.failure or _comparable(reset.by_address(picks)) != _comparable(by_address):
            return None
        if compare:
            original = _structure({each.label: (each, index) for each, index in blueprint.parameters()})
            differences = self._differences(structure, original)
            if any(all(guard.holds(recall) for guard in condition) for condition in differences):
                return None
        ordered = sorted(picks, key=lambda label: picks[label][0].kind != 'parameter')
        same = {label for label in used if reset.address_of(label) == blueprint.address_of(label)}
        return {label: used[label] if label in same else picks[label] for label in ordered}

    def _exactly(self, structure: _Structure, fingerprint: bool) -> Blueprint:
        """The build with `structure`, and the default of every other parameter."""
        options = dict(structure)

        def look_up(decision: Decision) -> int:
            index = options.get(decision.label, decision.default)
            return index if index < decision.size else decision.default

        key = structure, fingerprint
        if key not in self._exact:
            _remember(self._exact, key, self._build(look_up, fingerprint))
        return self._exact[key]

    def _build(self, ask: Chooser | None, fingerprint: bool = False) -> Blueprint:
        """Run the constructor without weights. `ask` settles its `ModelParameterChoice`s as it makes them."""
        from .fingerprint import Fingerprinter, TensorHistory

        attempts: list[Construction] = []  # a second one follows if the constructor needs real weights

        def build() -> Blueprint:
            attempts.append(Construction(None, ask))
            tensors = TensorHistory()
            with hidden(FIXED, CONSTRUCTION, NAMESPACE), ContextStack(REQUEST, attempts[-1]):
                args, kwargs = self.arguments()
                with tensors if fingerprint else nullcontext():
                    model = self.cls(*args, **kwargs)
            blueprint: Blueprint = model._blueprint
            if fingerprint:
                blueprint.fingerprint = Fingerprinter(tensors, blueprint.address_of).read(model)
            return blueprint

        try:
            return without_weights(build)
        except (SpaceError, UndecidedChoiceError):
            raise
        except Exception as error:
            if ask is None:
                raise
            # The constructor refuses this assignment. It is one candidate, which fails with that error in its turn.
            made = attempts[-1]
            parameters = {label: made.decisions[label] for label in made.taken}
            return Blueprint(parameters, failure=f'{type(error).__name__}: {error}', taken=tuple(made.taken.items()))


class _ChooserError(BaseException):
    """Carries a chooser's error out through a constructor, which must not take it for its own."""


class _Outside:
    """A context that gives a chooser which a weightless constructor can call as if it were not running.

    The chooser keeps the caller's contexts and random state, and its tensors are real.
    """

    def __init__(self, choose: Chooser) -> None:
        self._choose = choose
        self._context = contextvars.copy_context()
        self._random = RandomState()

    def __enter__(self) -> Chooser:
        return self._ask

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._random.restore()
        if isinstance(error, _ChooserError):
            raise error.args[0] from None

    def _ask(self, decision: Decision) -> int:
        from .._util.torch_compat import no_torch_function

        with no_torch_function():
            constructors = RandomState()
            self._random.restore()
            try:
                return self._context.run(self._choose, decision)
            except Exception as error:
                raise _ChooserError(error) from None
            finally:
                self._random = RandomState()
                constructors.restore()


def _structure(picks: Picks) -> _Structure:
    parameters = ((label, each, index) for label, (each, index) in picks.items() if each.kind == 'parameter')
    return tuple((label, index) for label, each, index in parameters if index != each.default)


def _comparable(picks: Mapping[Hashable, tuple[Decision, int]]) -> dict[Hashable, object]:
    return {address: (decision.describe(), index) for address, (decision, index) in picks.items()}


def _remember(cache: dict[_K, _V], key: _K, value: _V) -> None:
    if len(cache) >= _CACHED_BUILDS:
        del cache[next(iter(cache))]
    cache[key] = value
