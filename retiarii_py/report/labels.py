"""The labels of a run and the options that they took, numbered so that a trial is a short list of integers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..space.ranges import range_in_words
from ..space.values import from_json, is_stand_in, shown
from .importance import MOST_OPTIONS

StoredDecision: TypeAlias = Mapping[str, Any]
"""One label of the tree of choices, as the store's `space` has it."""

_FEW_NUMBERS = 5
_NAMED_REPR = re.compile(
    r"<class '(?:.*\.)?(\w+)'>"
    r'|<function (?:.*\.)?(\S+)>'
    r'|<built-in (?:function|method) (\w+)(?: of type object)?>'
    r'|<(\w+\.\w+): .*>'  # a member of an Enum
)


def default_value(described: StoredDecision) -> object:
    """What a label holds until it is decided."""
    if described['kind'] != 'input':
        return from_json(described['candidates'][described.get('default', 0)])
    count = described['n_chosen']
    return 0 if count == 1 else list(range(1 if count is None else count))


def _names_in_a_list(described: StoredDecision) -> list[str]:
    """What to call the candidates of a `LayerChoice` over a list: their classes, numbered where two have the same."""
    types = described.get('types')
    if not types or described['candidates'] != list(range(len(types))):
        return []
    return [name if types.count(name) == 1 else f'{name} #{place}' for place, name in enumerate(types)]


def _option_name(value: object, taken: list[str]) -> str:
    """An option as people read it. A class or a function goes by its name, with its place if that is `taken`."""
    if not is_stand_in(value):
        return shown(value)
    match = _NAMED_REPR.fullmatch(value['repr'])
    name = next(filter(None, match.groups())) if match else shown(value)
    return f'{name} #{value["index"]}' if name in taken else name


class Labels:
    """Starts from the stored tree of choices, and grows by the labels and options that only trials reveal.

    `table` is what the page gets: for each label its `name`, and its `options` as people read them and as Python
    `literals`. A label of the tree also has its `kind`, `when`, `places`, `range`, `candidates` and `first` option.
    """

    def __init__(self, space: Mapping[str, StoredDecision]) -> None:
        self.table: list[dict[str, Any]] = []
        self._label_numbers: dict[str, int] = {}
        self._option_numbers: list[dict[str, int]] = []
        self._values: list[list[Any]] = []
        for label, described in space.items():
            self._describe(label, described)

    def _describe(self, label: str, described: StoredDecision) -> None:
        number = self.number(label)
        candidates = from_json(described['candidates'])
        bounds = described.get('range')
        if bounds:
            offered = [range_in_words(bounds)]
        elif described['kind'] == 'input':  # its options are sets of these
            offered = [shown(candidate) for candidate in candidates]
        else:
            options = self.table[number]['options']
            offered = [options[self._option_number(number, candidate)] for candidate in candidates]
        self.table[number].update(
            kind=described['kind'],
            when=described.get('when'),
            places=described.get('places', [])[:1],
            range=bounds,
            candidates=offered,
            first=self._option_number(number, default_value(described)),
        )
        if names := _names_in_a_list(described):
            self.table[number].update(candidates=names, options=list(names))

    def number(self, label: str) -> int:
        """The position of `label` in the table."""
        if label not in self._label_numbers:
            self._label_numbers[label] = len(self.table)
            self.table.append({'name': label, 'literal': repr(str(label)), 'options': [], 'literals': []})
            self._option_numbers.append({})
            self._values.append([])
        return self._label_numbers[label]

    def encode(self, choices: Iterable[tuple[str, object]]) -> list[int]:
        """Labels and their values as `[label, option, label, option, ...]`."""
        encoded: list[int] = []
        for label, value in choices:
            number = self.number(label)
            encoded += number, self._option_number(number, value)
        return encoded

    def name_of(self, label: str, value: object) -> str:
        """An option as the page shows it."""
        number, option = self.encode([(label, value)])
        return self.table[number]['options'][option]

    def scales(self) -> dict[int, list[float]]:
        """For each label with too many numbers to compare one by one, where its options lie. Draws are even in that."""
        return {number: scale for number in range(len(self.table)) if (scale := self._scale(number))}

    def _scale(self, number: int) -> list[float] | None:
        """A label that only trials reveal may be a range too."""
        values = self._values[number]
        bounds = self.table[number].get('range')
        is_listed = 'kind' in self.table[number] and not bounds
        is_numeric = all(type(value) in (int, float) for value in values)
        if not is_numeric or len(values) <= (MOST_OPTIONS if is_listed else _FEW_NUMBERS):
            return None
        if bounds:
            return [math.log(value) if bounds['log'] else value for value in values]
        ranks = {value: rank for rank, value in enumerate(sorted(values))}
        return [ranks[value] for value in values]

    def _option_number(self, label_number: int, value: object) -> int:
        literal = repr(value)
        options = self._option_numbers[label_number]
        if literal not in options:
            options[literal] = len(options)
            self._values[label_number].append(value)
            names = self.table[label_number]['options']
            names.append(_option_name(value, names))
            self.table[label_number]['literals'].append(literal)
        return options[literal]
