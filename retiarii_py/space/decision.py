"""One label and what it may be set to. Nothing here knows about torch."""

from __future__ import annotations

import math
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

from .._util.frames import user_line
from ..errors import SampleError, SpaceError
from .values import (
    as_saved,
    from_numpy,
    is_plain,
    is_stand_in,
    may_print_otherwise,
    portable,
    shows_a_choice,
    stable_repr,
    stand_in,
    to_json,
)

Kind: TypeAlias = Literal['layer', 'input', 'value', 'parameter', 'module']
Sample: TypeAlias = dict[str, Any]
"""One candidate: what was chosen for each label that it uses."""
Chooser: TypeAlias = Callable[['Decision'], int]
"""Answers a decision with the number of one of its options."""

_SHOWN = 12  # candidates in an error message


class Decision:
    """A label with `size` options, numbered from 0.

    `option(i)` is what a sample holds for option `i`, and `index` is its inverse.

    Args:
        label: Its name in a sample.
        kind: What made it: a `LayerChoice` (`'layer'`), a `ValueChoice` or a depth (`'value'`), a
            `ModelParameterChoice` (`'parameter'`), a `ModuleMutator` (`'module'`) or an `InputChoice` (`'input'`, see
            `InputDecision`).
        candidates: The values to choose from, in order.
        prior: The probability with which `draw` takes each candidate. By default all are as likely.
        default: The number of the option that stands while nothing is decided.

    Example:
        >>> width = Decision('width', 'value', [16, 32, 64])
        >>> width.size, width.option(1), width.index(64)
        (3, 32, 2)
    """

    constraint: tuple[str, Callable[[Chooser], object]] | None = None
    """A name, and a check that raises `InvalidMutation` if the decisions around this one do not combine."""

    def __init__(
        self,
        label: str,
        kind: Kind,
        candidates: Iterable[object],
        prior: Iterable[float] | None = None,
        default: int = 0,
    ) -> None:
        if isinstance(candidates, (str, bytes, set, frozenset, Mapping)) or not isinstance(candidates, Iterable):
            raise TypeError(
                f'The candidates of {label!r} must be a list or another ordered collection, '
                f'not {type(candidates).__name__}, at {user_line()}.'
            )
        if hasattr(candidates, 'tolist'):  # an array or a tensor
            candidates = candidates.tolist()
        self.label = label
        self.kind = kind
        self.candidates = [from_numpy(candidate) for candidate in candidates]
        self.default = default
        self.types: list[str] | None = None
        """Of a `LayerChoice`: the class name of each candidate."""
        self.prior = None if prior is None else [float(weight) for weight in prior]
        if not self.candidates:
            raise SpaceError(f'The choice {label!r} has no candidates, at {user_line()}.')
        if self.prior is not None and not _is_distribution(self.prior, len(self.candidates)):
            raise SpaceError(
                f'The prior of {label!r} must be {len(self.candidates)} probabilities that add up to 1, '
                f'not {self.prior}, at {user_line()}.'
            )

    @property
    def size(self) -> int:
        """How many options there are."""
        return len(self.candidates)

    @property
    def listable(self) -> bool:
        """Whether going through `candidates` makes sense. It does not for a continuous or very long `ValueRange`."""
        return True

    @cached_property
    def numeric(self) -> bool:
        """Whether the options are numbers, so that near ones are likely to behave alike."""
        return self.kind != 'layer' and all(type(each) in (int, float) and is_plain(each) for each in self.candidates)

    @cached_property
    def _stored(self) -> list[object]:
        return [each if is_plain(each) else stand_in(index, each) for index, each in enumerate(self.candidates)]

    @cached_property
    def _options(self) -> list[object]:
        # An object goes into a sample only if its repr can find its twin in a later build; two lambdas cannot.
        reprs = Counter(map(stable_repr, self.candidates))
        return [
            each if reprs[stable_repr(each)] == 1 and not shows_a_choice(repr(each)) else stored
            for each, stored in zip(self.candidates, self._stored, strict=True)
        ]

    @cached_property
    def _plain_indices(self) -> dict[str, int]:
        """By repr, since `(1,)`, `(1.0,)` and `(True,)` are equal but are different candidates."""
        return {repr(each): index for index, each in reversed(list(enumerate(self.candidates))) if is_plain(each)}

    def option(self, index: int) -> Any:
        """What a sample holds for option `index`."""
        return self._options[index]

    def stored_option(self, index: int) -> Any:
        """`option(index)` as plain data: a candidate that JSON cannot hold becomes its index and its repr."""
        return self._stored[index]

    def spread(self, count: int) -> list[int]:
        """The numbers of at most `count` options, which is at least 2, evenly spread from the first to the last."""
        return sorted({step * (self.size - 1) // (count - 1) for step in range(count)})

    def offered(self) -> list[Any]:
        """What a `Sampler` gets to choose from."""
        return [self.option(index) for index in range(self.size)]

    def draw(self, rng: random.Random) -> int:
        """The number of a random option, following the prior."""
        if self.prior is None:
            return rng.randrange(self.size)
        return rng.choices(range(self.size), self.prior)[0]

    def index(self, value: object) -> int:
        """The number of the option that `value` stands for. Raises `SampleError` if there is none."""
        exact = (
            self._plain_indices.get(repr(value))
            if is_plain(value)
            else _first(each is value for each in self.candidates)
        )
        if exact is not None:
            return exact
        value = from_numpy(value)
        if self.kind == 'layer':
            name = _name(value).removeprefix(f'layerchoice_{self.label}_')  # as NNI's 'base' engine exported it
            found = _first(_name(candidate) == name for candidate in self.candidates)
        elif is_stand_in(value):
            found = self._find_stand_in(value)
        else:
            found = _first(_same(candidate, value) for candidate in self.candidates)
        if found is None:
            raise SampleError(f'{value!r} is not a candidate of {self.label!r}, which takes {self.allowed()}.')
        return found

    def _find_stand_in(self, value: dict[str, Any]) -> int | None:
        """The candidate with the stored repr. The stored index decides only where reprs cannot."""
        index = value['index']
        saved = str(value['repr'])
        reprs = list(map(stable_repr, self.candidates))
        matches = [place for place, each in enumerate(reprs) if each == saved]
        if not matches:
            matches = [place for place, each in enumerate(reprs) if portable(each) == portable(saved)]
        if index in matches:
            return index
        if matches:
            return matches[0] if len(matches) == 1 else None
        if not 0 <= index < self.size:
            return None
        if shows_a_choice(saved):  # in a fixed build, the candidate shows what was chosen instead
            return index
        if may_print_otherwise(self.candidates[index], saved):
            warnings.warn(
                f'The sample has {saved} for {self.label!r}, and no candidate prints like that. Taking the one in '
                f'its position, {reprs[index]}, which is right unless the candidates were edited.',
                stacklevel=2,
            )
            return index
        return None

    def stored(self, value: object) -> Any:
        """`value`, in any accepted spelling, as plain data."""
        return self._stored[self.index(value)]

    def allowed(self) -> str:
        """The options, in words."""
        more = f' and {self.size - _SHOWN} more' if self.size > _SHOWN else ''
        return f'one of [{", ".join(map(stable_repr, self.candidates[:_SHOWN]))}]{more}'

    def describe(self) -> dict[str, Any]:
        """The decision as JSON. Two decisions are interchangeable when these are equal."""
        return {'kind': self.kind, 'candidates': to_json(self._stored)}

    def __repr__(self) -> str:
        return f'Decision({self.label!r}: {self.allowed()})'


class InputDecision(Decision):
    """A subset of inputs. The subsets are numbered and never listed: 60 inputs have 2^60."""

    def __init__(self, label: str, n_candidates: int, n_chosen: int | None, prior: Iterable[float] | None) -> None:
        super().__init__(label, 'input', range(n_candidates), prior)
        if n_chosen is not None and not 0 <= n_chosen <= n_candidates:
            raise SpaceError(
                f'n_chosen of {label!r} is {n_chosen}, but must be None or from 0 to n_candidates={n_candidates}, '
                f'at {user_line()}.'
            )
        self.n_chosen = n_chosen
        self.default = 1 if n_chosen is None else 0  # the first input alone, not the empty set
        self.numeric = False

    @property
    def size(self) -> int:
        count = len(self.candidates)
        return 2**count if self.n_chosen is None else math.comb(count, self.n_chosen)

    def option(self, index: int) -> Any:
        if self.n_chosen is None:
            return [each for each in self.candidates if index >> each & 1]
        chosen: list[int] = []
        for each in reversed(self.candidates):  # the combinatorial number system
            wanted = self.n_chosen - len(chosen)
            if not wanted:
                break
            subsets_below = math.comb(each, wanted)
            if subsets_below <= index:
                index -= subsets_below
                chosen.append(each)
        return chosen[0] if self.n_chosen == 1 else chosen[::-1]

    stored_option = option

    def draw(self, rng: random.Random) -> int:
        if self.prior is None or self.n_chosen is None:
            return rng.randrange(self.size)
        # The smallest of these keys are a weighted draw without replacement.
        keys = [rng.expovariate(weight) if weight else math.inf for weight in self.prior]
        return self.index(sorted(self.candidates, key=keys.__getitem__)[: self.n_chosen])

    def inputs(self, value: object) -> list[int]:
        """The inputs that `value` names, in its order and with its repeats."""
        value = from_numpy(value)
        chosen = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        names = {str(each): each for each in self.candidates}
        if self.n_chosen not in (None, len(chosen)) or any(_name(each) not in names for each in chosen):
            raise SampleError(f'{value!r} is not a candidate of {self.label!r}, which takes {self.allowed()}.')
        return [names[_name(each)] for each in chosen]

    def index(self, value: object) -> int:
        """As `Decision.index`. Inputs that repeat or are out of order count as the nearest subset."""
        chosen = set(self.inputs(value))
        if self.n_chosen is None:
            return sum(1 << each for each in chosen)
        spare = (each for each in self.candidates if each not in chosen)
        while len(chosen) < self.n_chosen:
            chosen.add(next(spare))
        return sum(math.comb(each, place) for place, each in enumerate(sorted(chosen), start=1))

    def stored(self, value: object) -> Any:
        chosen = self.inputs(value)
        return chosen[0] if self.n_chosen == 1 else chosen

    def allowed(self) -> str:
        count = 'any number' if self.n_chosen is None else self.n_chosen
        return f'{count} of the inputs 0 to {len(self.candidates) - 1}'

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), 'n_chosen': self.n_chosen}


def following(sample: Mapping[str, object]) -> Chooser:
    """The chooser that takes what `sample` holds, and the default where it holds nothing."""
    return lambda decision: decision.index(sample[decision.label]) if decision.label in sample else decision.default


def _is_distribution(probabilities: list[float], size: int) -> bool:
    return len(probabilities) == size and min(probabilities) >= 0 and abs(sum(probabilities) - 1) < 1e-4


def _name(key: object) -> str:
    """A key or an index as text. One that has been through a table of floats reads as it did before."""
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


def _first(matches: Iterable[bool]) -> int | None:
    return next((index for index, match in enumerate(matches) if match), None)


def _same(candidate: object, value: object) -> bool:
    """Whether `value` spells `candidate`, allowing for what JSON and another process do to it."""
    if is_plain(value) and isinstance(candidate, (list, tuple, dict, int, float, str)):
        saved = as_saved(candidate)
        return is_plain(saved) and saved == as_saved(value)
    return not is_plain(value) and stable_repr(candidate) == stable_repr(value)
