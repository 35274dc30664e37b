"""The record of one decision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..space.decision import Decision, InputDecision
from ..space.values import from_json, to_json


@dataclass(frozen=True, slots=True)
class MutatorRecord:
    """What a `Mutation` keeps of its mutator. `kind` is that of the `Decision`, or `'custom'`."""

    label: str
    kind: str


@dataclass(frozen=True, slots=True)
class Mutation:
    """The record of one decision, as plain data.

    Args:
        mutator: The label that was decided, and its kind.
        samples: What was drawn: the inputs of an `InputChoice`, or else one item for each draw.
        trial_id: The trial that first made the change.
    """

    mutator: MutatorRecord
    samples: list[Any]
    trial_id: int | None = None

    @property
    def label(self) -> str:
        """The label that was decided."""
        return self.mutator.label

    @property
    def value(self) -> Any:
        """The draw as a sample spells it: a list of inputs, or else the one choice."""
        return self.samples[0] if len(self.samples) == 1 else list(self.samples)

    def to_json(self) -> dict[str, Any]:
        """The record as JSON."""
        return {'label': self.label, 'kind': self.mutator.kind, 'samples': to_json(self.samples)}

    @classmethod
    def from_json(cls, data: dict[str, Any], trial_id: int | None = None) -> Mutation:
        """The inverse of `to_json`."""
        return cls(MutatorRecord(data['label'], data['kind']), from_json(data['samples']), trial_id)

    @classmethod
    def of(cls, decision: Decision, value: object) -> Mutation:
        """The record of `decision` taking `value`."""
        samples = decision.inputs(value) if isinstance(decision, InputDecision) else [decision.stored(value)]
        return cls(MutatorRecord(decision.label, decision.kind), samples)
