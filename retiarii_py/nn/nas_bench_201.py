"""The cell of NAS-Bench-201 (Dong and Yang, 2020)."""

# mypy: disable-error-code="arg-type, var-annotated"

from collections.abc import Callable, Mapping, Sequence

import torch

from ..errors import SpaceError
from ..space import construction
from ..space.labels import label_or_next
from .cell import add_up
from .layer_choice import Candidates, LayerChoice

Operation = Callable[[int, int], torch.nn.Module]


class NasBench201Cell(torch.nn.Module):
    """A chain of nodes, each the sum of one chosen operation on every earlier node. The last is the output.

    Args:
        op_candidates: A list or dict of factories, each called with an edge's input and output features.
        in_features: The features of the input.
        out_features: Those of every other node.
        num_tensors: How many nodes there are, the input included.
        label: The edge from node `i` to node `j` has the label `{label}/{i}_{j}`.
    """

    def __init__(
        self,
        op_candidates: Sequence[Operation] | Mapping[str, Operation],
        in_features: int,
        out_features: int,
        num_tensors: int = 4,
        label: str | None = None,
    ) -> None:
        super().__init__()
        self.label = label_or_next(label)
        if num_tensors < 2:
            raise SpaceError(f'num_tensors of {self.label!r} must be at least 2, not {num_tensors}.')
        self.in_features = in_features
        self.out_features = out_features
        self.num_tensors = num_tensors
        self.layers = torch.nn.ModuleList()
        for target in range(1, num_tensors):
            edges = torch.nn.ModuleList()
            for source in range(target):
                candidates = self._operations(op_candidates, out_features if source else in_features)
                edges.append(LayerChoice(candidates, label=f'{self.label}/{source}_{target}'))
            self.layers.append(edges)

    def _operations(self, candidates: Sequence[Operation] | Mapping[str, Operation], in_features: int) -> Candidates:
        def make(factory: Operation) -> torch.nn.Module:
            return construction.made_by(self, factory, in_features, self.out_features)

        if isinstance(candidates, Mapping):
            return {name: make(factory) for name, factory in candidates.items()}
        return [make(factory) for factory in candidates]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        nodes = [inputs]
        for edges in self.layers:
            outputs: list[torch.Tensor] = []
            for source, edge in enumerate(edges):
                outputs.append(edge(nodes[source]))
            nodes.append(add_up(outputs))
        return nodes[-1]
