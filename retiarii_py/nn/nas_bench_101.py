"""The cell of NAS-Bench-101 (Ying et al., 2019): any small acyclic graph between an input and an output."""

# mypy: disable-error-code="arg-type"

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ..errors import InvalidMutation, SpaceError
from ..space import construction
from ..space.decision import Chooser, Decision, InputDecision
from ..space.expressions import Holds, ValueChoice
from ..space.guards import Branch
from ..space.labels import label_or_next
from .base import ChoiceModule
from .input_choice import InputChoice
from .layer_choice import LayerChoice

Operation: TypeAlias = Callable[[int], torch.nn.Module]
Operations: TypeAlias = Sequence[Operation] | Mapping[str, Operation]
Projection: TypeAlias = Callable[[int, int], torch.nn.Module]
Graph: TypeAlias = dict[int, list[int]]
"""The sources of each node, in order. The first node is the input, and the last the output."""


class _Wiring:
    """The decisions that shape a cell's graph."""

    def __init__(self, label: str, max_num_nodes: int, max_num_edges: int) -> None:
        if max_num_nodes < 2 or max_num_edges < 1:
            raise SpaceError(f'{label!r} needs max_num_nodes of at least 2 and max_num_edges of at least 1.')
        self.label = label
        self.max_num_edges = max_num_edges
        counts = range(2, max_num_nodes + 1)
        total = sum(2**count for count in counts)  # there are far more large graphs than small ones
        self.size = Decision(f'{label}/num_nodes', 'value', counts, [2**count / total for count in counts])
        self.inputs = [InputDecision(f'{label}/input{node}', node, None, None) for node in range(1, max_num_nodes)]

    def graph(self, choose: Chooser) -> Graph:
        """The nodes that lie on a path from the input to the output. Raises `InvalidMutation`."""
        output = self.size.option(choose(self.size)) - 1
        sources = [each.option(choose(each)) for each in self.inputs[:output]]
        edges = sum(map(len, sources))
        if edges > self.max_num_edges:
            raise InvalidMutation(f'{self.label!r} has {edges} edges, over max_num_edges={self.max_num_edges}.')
        reachable: Graph = {0: []}
        for node, wanted in enumerate(sources, start=1):
            if present := [source for source in wanted if source in reachable]:
                reachable[node] = present
        if output not in reachable:
            raise InvalidMutation(f'No path leads from the input of {self.label!r} to its output.')
        needed = {output}
        for node in reversed(reachable):
            if node in needed:
                needed.update(reachable[node])
        return {node: present for node, present in reachable.items() if node in needed}


@dataclass(frozen=True)
class _Computed:
    """Holds when `node` is an inner node of the graph."""

    wiring: _Wiring
    node: int

    def holds(self, choose: Chooser) -> bool:
        try:
            return self.node in list(self.wiring.graph(choose))[:-1]
        except InvalidMutation:
            return False

    def describe(self) -> dict[str, object]:
        labels = [each.label for each in (self.wiring.size, *self.wiring.inputs)]
        return {'labels': labels, 'formula': f'node {self.node} lies between the input and the output'}


def _keyed(candidates: Operations) -> dict[Any, Operation]:
    return dict(candidates if isinstance(candidates, Mapping) else enumerate(candidates))


class NasBench101Cell(ChoiceModule):
    """Any small acyclic graph of operations between an input and an output.

    A graph with too many edges, or none from the input to the output, raises `InvalidMutation`. Unfixed, the cell
    projects its input.

    Args:
        op_candidates: A list or dict of factories, each called with a node's number of features.
        in_features: The features of the input.
        out_features: Those of the output.
        projection: A factory, called with the features of the input and of a node that reads it.
        max_num_nodes: The most nodes in a graph, the input and the output included.
        max_num_edges: The most edges.
        label: The labels are `{label}/num_nodes`, `{label}/op{i}` and `{label}/input{i}`.
    """

    def __init__(
        self,
        op_candidates: Operations,
        in_features: int,
        out_features: int,
        projection: Projection,
        max_num_nodes: int = 7,
        max_num_edges: int = 9,
        label: str | None = None,
    ) -> None:
        super().__init__()
        self.label = label_or_next(label)
        self.max_num_nodes = max_num_nodes
        self.max_num_edges = max_num_edges
        wiring = _Wiring(self.label, max_num_nodes, max_num_edges)
        self._wiring = wiring
        self.num_nodes = ValueChoice(wiring.size.candidates, prior=wiring.size.prior, label=wiring.size.label)
        self.num_nodes._decision.constraint = self.label, wiring.graph
        # These are indexed by node. Node 0, the input, has none of the three.
        self.projections = torch.nn.ModuleList([torch.nn.Identity()])
        self.ops = torch.nn.ModuleList([torch.nn.Identity()])
        self.inputs = torch.nn.ModuleList([torch.nn.Identity()])
        with construction.reserving_numbers():
            self.projections.extend(projection(in_features, out_features) for _ in wiring.inputs)
            for node in range(1, max_num_nodes - 1):
                candidates = {
                    name: construction.made_by(self, make, out_features) for name, make in _keyed(op_candidates).items()
                }
                self.ops.append(LayerChoice(candidates, label=f'{self.label}/op{node}'))
        self.inputs.extend(InputChoice(len(each.candidates), None, label=each.label) for each in wiring.inputs)

    @staticmethod
    def _fixed(
        op_candidates: Operations,
        in_features: int,
        out_features: int,
        projection: Projection,
        max_num_nodes: int = 7,
        max_num_edges: int = 9,
        label: str | None = None,
    ) -> 'FixedNasBench101Cell':
        label = label_or_next(label)
        graph = _Wiring(label, max_num_nodes, max_num_edges).graph(construction.fixed_index)
        nodes = list(graph)
        keyed = _keyed(op_candidates)
        decisions = [Decision(f'{label}/op{node}', 'layer', list(keyed)) for node in nodes[1:-1]]
        operations = [list(keyed.values())[construction.fixed_index(each)] for each in decisions]
        sources = [[nodes.index(source) for source in graph[node]] for node in nodes]
        with construction.reserving_numbers():
            return FixedNasBench101Cell(sources, operations, in_features, out_features, projection)

    def _branches(self) -> Iterator[Branch]:
        yield '', None, self.num_nodes
        yield 'projections', None, self.projections
        for node in range(1, self.max_num_nodes - 1):
            yield f'ops.{node}', _Computed(self._wiring, node), self.ops[node]
        for node in range(1, self.max_num_nodes):
            yield f'inputs.{node}', Holds(self.num_nodes > node) if node > 1 else None, self.inputs[node]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.projections[-1](x)


def _widths(sources: list[list[int]], in_features: int, out_features: int) -> list[int]:
    """The features of each node.

    The nodes that the output joins share its features, the earliest taking the odd ones. The rest are as wide as their
    widest reader.
    """
    output = len(sources) - 1
    widths = [in_features] + [0] * (output - 1) + [out_features]
    joined = [node for node in sources[output] if node]
    if out_features < len(joined):
        raise InvalidMutation(f'{len(joined)} nodes cannot share {out_features} output features.')
    for place, node in enumerate(joined):
        widths[node] = len(range(place, out_features, len(joined)))
    for node in reversed(range(1, output)):
        if node not in joined:
            widths[node] = max(widths[reader] for reader in range(node + 1, output) if node in sources[reader])
    return widths


class FixedNasBench101Cell(torch.nn.Module):
    """One graph. An inner node applies its operation to the sum of its sources, and the output joins its own."""

    def __init__(
        self,
        sources: list[list[int]],
        operations: Sequence[Operation],
        in_features: int,
        out_features: int,
        projection: Projection,
    ) -> None:
        super().__init__()
        widths = _widths(sources, in_features, out_features)
        self.sources = sources
        self.num_nodes = len(sources)
        self.in_features = in_features
        self.out_features = out_features
        self.hidden_features = widths
        # As in NNI, every node has a projection, read or not, so that the weights saved there load here.
        self.projections = torch.nn.ModuleList([torch.nn.Identity()])
        self.projections.extend(projection(in_features, width) for width in widths[1:])
        self.ops = torch.nn.ModuleList([torch.nn.Identity()])
        self.ops.extend(make(width) for make, width in zip(operations, widths[1:-1], strict=True))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        nodes = [inputs]
        for node in range(1, self.num_nodes):
            terms = [nodes[source] for source in self.sources[node] if source]
            is_output = node == self.num_nodes - 1
            if not is_output:
                terms = [term[:, : self.hidden_features[node]] for term in terms]
            elif len(terms) > 1:
                terms = [torch.cat(terms, dim=1)]
            if 0 in self.sources[node]:
                terms.append(self.projections[node](inputs))
            total = sum(terms[1:], terms[0])
            nodes.append(total if is_output else self.ops[node](total))
        return nodes[-1]

    def extra_repr(self) -> str:
        return f'sources={self.sources}'
