"""What is known of one network for the report: its dataflow graph, and its memory over a step. Plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from typing_extensions import TypedDict


class GraphNode(NamedTuple):
    """One operation of a network."""

    kind: str
    """`'input'`, `'layer'`, `'function'` or `'output'`."""
    name: str
    settings: str
    path: str
    """That of the module in which it runs."""
    classes: tuple[str, ...]
    """Those of the modules along that path."""
    shapes: tuple[tuple[int, ...], ...]
    kept_bytes: int
    """What it keeps for backward."""
    flops: int
    params: int
    inputs: tuple[int, ...]
    """Counted backwards from this node, so that an edit elsewhere leaves it the same."""


class Timeline(TypedDict):
    """Memory over one step, at some positions from 0 to 1. A series that never changes is one number."""

    position: list[float]
    reserved: list[int] | int
    kinds: dict[str, list[int] | int]
    """The bytes of weights, activations and so on."""
    phases: list[tuple[str, float]]
    """Each phase, with the position where it begins."""
    peak: dict[str, object]
    """Its `position`, `allocated` bytes, `phase`, `operator` and `module`."""
    seconds_by_module: dict[str, float]
    """The step's predicted time. The first release did not store it."""


@dataclass(frozen=True)
class Picture:
    """What could be found out about one network."""

    nodes: list[GraphNode] | None = None
    timeline: Timeline | None = None
    problem: str | None = None
    """Why there are no nodes."""

    def __reduce__(self) -> tuple[object, ...]:
        """Plain tuples are pickled several times as fast, and every candidate's picture leaves its scorer so."""
        nodes = [tuple(node) for node in self.nodes] if self.nodes else None
        return _unpickled, (nodes, self.timeline, self.problem)


def _unpickled(nodes: list[tuple[object, ...]] | None, timeline: Timeline | None, problem: str | None) -> Picture:
    return Picture(list(map(GraphNode._make, nodes)) if nodes else None, timeline, problem)
