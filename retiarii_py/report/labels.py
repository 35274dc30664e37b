"""The labels of a run and the options that they took, numbered so that a trial is a short list of integers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..space.values import from_json, is_stand_in


def shown(value: Any) -> str:
    """A choice as people read it."""
    return str(value['repr'] if is_stand_in(value) else value)


def undecided(described: Mapping[str, Any]) -> Any:
    """What a label of the stored tree of choices holds until it is decided."""
    if described['kind'] != 'input':
        return from_json(described['candidates'][described.get('default', 0)])
    count = described['n_chosen']
    return 0 if count == 1 else list(range(1 if count is None else count))


class Labels:
    """Starts from the stored tree of choices, and grows by the labels and options that only trials reveal."""

    def __init__(self, space: Mapping[str, Mapping[str, Any]]) -> None:
        self.table: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}
        self._options: list[dict[str, int]] = []
        for label, described in space.items():
            entry = self.table[self.number(label)]
            candidates = from_json(described['candidates'])
            for candidate in () if described['kind'] == 'input' else candidates:
                self.pair(label, candidate)
            entry.update({name: described.get(name) for name in ('kind', 'types', 'when')})
            entry['places'] = described.get('places', [])[:1]
            entry['candidates'] = [shown(candidate) for candidate in candidates]
            entry['first'] = self.pair(label, undecided(described))[1]

    def number(self, label: str) -> int:
        """The position of `label` in the table."""
        if label not in self._numbers:
            self._numbers[label] = len(self.table)
            self.table.append({'name': label, 'literal': repr(str(label)), 'options': [], 'literals': []})
            self._options.append({})
        return self._numbers[label]

    def pair(self, label: str, value: Any) -> tuple[int, int]:
        """The position of `label`, and that of `value` among its options."""
        number, literal = self.number(label), repr(value)
        options = self._options[number]
        if literal not in options:
            options[literal] = len(options)
            self.table[number]['options'].append(shown(value))
            self.table[number]['literals'].append(literal)
        return number, options[literal]
