"""The stored pictures of a run: dataflow graphs, and memory over a step."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..store.store import Store
from ..trial import Cost, Trial

ATTACHMENT = 'drawings'


@dataclass
class Picture:
    """What could be found out about one network."""

    key: str
    """The digest of its sample."""
    cost: list[int] | None = None
    """In the order of `COST_FIELDS`."""
    nodes: list[list[Any]] | None = None
    """As `dataflow.nodes_of` gives them."""
    problem: str | None = None
    """Why there are no nodes."""
    timeline: dict[str, Any] | None = None


class Pool:
    """A list that holds each JSON value once."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self.values = list(values)
        self._places = {json.dumps(value): place for place, value in enumerate(self.values)}

    def add(self, value: Any) -> int:
        """The position of `value`."""
        place = self._places.setdefault(json.dumps(value), len(self.values))
        if place == len(self.values):
            self.values.append(value)
        return place


class Gallery:
    """The run's attachment. Neighbouring networks share most of their nodes, so each node is stored once.

    A frame is one network: its `cost`, and the positions of its `nodes` or else the `problem`. A trial has `frames` by
    the number of mutations of its history that are applied, from its parent's count to its own, and a `timeline`.
    """

    def __init__(self, store: Store) -> None:
        stored = store.attachment(ATTACHMENT) or {}
        self._nodes, self._frames = Pool(stored.get('nodes', ())), Pool(stored.get('frames', ()))
        self.samples: dict[str, int] = stored.get('samples', {})
        self._trials: dict[str, dict[str, Any]] = stored.get('trials', {})

    def _frame(self, trial_id: int | None, count: int) -> int | None:
        return self._trials.get(str(trial_id), {}).get('frames', {}).get(str(count))

    def has(self, trial: Trial, count: int) -> bool:
        """Whether the network after `count` mutations of the trial's history is stored."""
        return self._frame(trial.id, count) is not None

    def cost(self, trial: Trial, count: int) -> Cost | None:
        """The cost of that network, if it is stored."""
        frame = self._frame(trial.id, count)
        figures = None if frame is None else self._frames.values[frame]['cost']
        return Cost(*figures) if figures else None

    def add(self, trial: Trial, count: int, picture: Picture) -> None:
        """Keep the picture of that network. Of a sample that is known already, only the timeline is read."""
        if picture.key not in self.samples:
            nodes = [self._nodes.add(node) for node in picture.nodes] if picture.nodes else None
            frame = {'cost': picture.cost, 'nodes': nodes, 'problem': picture.problem}
            self.samples[picture.key] = self._frames.add(frame)
        entry = self._trials.setdefault(str(trial.id), {'frames': {}})
        entry['frames'][str(count)] = self.samples[picture.key]
        if picture.timeline:
            entry['timeline'] = picture.timeline

    def save(self, store: Store) -> None:
        """Write the attachment."""
        pools = {'nodes': self._nodes.values, 'frames': self._frames.values}
        store.attach(ATTACHMENT, {**pools, 'samples': self.samples, 'trials': self._trials})
        store.commit()
