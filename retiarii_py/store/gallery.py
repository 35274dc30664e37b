"""The stored pictures of a run: dataflow graphs, and memory over a step. The report's page reads them as they are."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from typing_extensions import NotRequired, TypedDict

from ..trial import Cost, Trial
from .store import Store

ATTACHMENT = 'drawings'

_T = TypeVar('_T')


class GraphNode(NamedTuple):
    """One operation of a network. It is stored as a list, in this order."""

    kind: str
    """`'input'`, `'layer'`, `'function'` or `'output'`."""
    name: str
    settings: str
    path: str
    """That of the module in which it runs."""
    classes: list[str]
    """Those of the modules along that path."""
    shapes: list[list[int]]
    kept_bytes: int
    """What it keeps for backward."""
    flops: int
    params: int
    inputs: list[int]
    """Counted backwards from this node, so that an edit elsewhere leaves it the same."""


class Timeline(TypedDict):
    """Memory over one step, at some positions from 0 to 1."""

    position: list[float]
    reserved: list[int]
    kinds: dict[str, list[int]]
    """The bytes of weights, activations and so on."""
    phases: list[tuple[str, float]]
    """Each phase, with the position where it begins."""
    peak: dict[str, object]
    """Its `position`, `allocated` bytes, `phase`, `operator` and `module`."""
    seconds_by_module: dict[str, float]
    """The step's predicted time. The first release did not store it."""


@dataclass
class Picture:
    """What could be found out about one network."""

    key: str
    """The digest of its sample."""
    cost: list[int] | None = None
    """In the order of `COST_FIELDS`."""
    nodes: list[GraphNode] | None = None
    problem: str | None = None
    """Why there are no nodes."""
    timeline: Timeline | None = None
    tracebacks: list[str] = field(default_factory=list)
    """Of the errors on the way. They are not stored: a worker hands them to the driver, which logs them."""


class _Frame(TypedDict):
    """One network, as it is stored: a `Picture` with the positions of its nodes."""

    cost: list[int] | None
    nodes: list[int] | None
    problem: str | None


class _TrialPictures(TypedDict):
    frames: dict[str, int]
    """A frame's position, by the number of mutations of the trial's history that are applied."""
    timeline: NotRequired[Timeline]


class _UniqueList(Generic[_T]):
    """A list that holds each JSON value once."""

    def __init__(self, values: Iterable[_T]) -> None:
        self.values = list(values)
        self._positions = {json.dumps(value): position for position, value in enumerate(self.values)}

    def add(self, value: _T) -> int:
        """The position of `value`."""
        position = self._positions.setdefault(json.dumps(value), len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position


class Gallery:
    """The pictures in a store. Neighbouring networks share most of their nodes, so each node is stored once."""

    def __init__(self, store: Store) -> None:
        stored = store.attachment(ATTACHMENT) or {}
        self._nodes = _UniqueList[object](stored.get('nodes', ()))
        self._frames = _UniqueList[_Frame](stored.get('frames', ()))
        self._trials: dict[str, _TrialPictures] = stored.get('trials', {})
        self.frame_of_sample: dict[str, int] = stored.get('samples', {})
        """A frame's position, by the digest of its sample."""

    def _frame(self, trial: Trial, mutations: int) -> _Frame | None:
        pictures = self._trials.get(str(trial.id))
        position = pictures['frames'].get(str(mutations)) if pictures else None
        return None if position is None else self._frames.values[position]

    def has(self, trial: Trial, mutations: int) -> bool:
        """Whether the network after the first `mutations` of the trial's history is stored."""
        return self._frame(trial, mutations) is not None

    def cost(self, trial: Trial, mutations: int) -> Cost | None:
        """The cost of that network, if it is stored."""
        frame = self._frame(trial, mutations)
        return Cost(*frame['cost']) if frame and frame['cost'] else None

    def add(self, trial: Trial, mutations: int, picture: Picture) -> None:
        """Keep the picture of that network. Of a sample that is known already, only the timeline is read."""
        if picture.key not in self.frame_of_sample:
            nodes = [self._nodes.add(node) for node in picture.nodes] if picture.nodes else None
            frame = _Frame(cost=picture.cost, nodes=nodes, problem=picture.problem)
            self.frame_of_sample[picture.key] = self._frames.add(frame)
        pictures = self._trials.setdefault(str(trial.id), {'frames': {}})
        pictures['frames'][str(mutations)] = self.frame_of_sample[picture.key]
        if picture.timeline:
            pictures['timeline'] = picture.timeline

    def save(self, store: Store) -> None:
        """Write the pictures, and commit."""
        stored = {
            'nodes': self._nodes.values,
            'frames': self._frames.values,
            'samples': self.frame_of_sample,
            'trials': self._trials,
        }
        store.attach(ATTACHMENT, stored)
        store.commit()
