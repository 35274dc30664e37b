"""A small graph whose operations and wiring are both chosen."""

# TorchScript reads `type:` comments as its own, and infers the results of the methods that have no annotation.
# mypy: disable-error-code="no-untyped-def, override, call-overload"

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._util.frames import user_line
from ..errors import SpaceError
from ..space import construction
from ..space.context import peek
from ..space.labels import label_or_next
from .input_choice import ChosenInputs, InputChoice
from .layer_choice import LayerChoice

EDGE_BUILDER = 'cell edge builder'
"""The context in which a supernet builds a cell's edges, since it needs the operations for every possible input."""


class Cell(torch.nn.Module):
    """A small graph whose operations and wiring are both chosen. A node sums some operations on earlier nodes.

    Args:
        op_candidates: A list or dict of modules, or of factories called with `(node, op, input)`. `input` is `None`
            while the space is unfixed.
        num_nodes: How many nodes follow the inputs.
        num_ops_per_node: How many operations a node sums.
        num_predecessors: How many inputs the cell takes.
        merge_op: Which nodes the output joins: `'all'` new ones, or with `'loose_end'` those that no other reads.
            `output_node_indices` lists them.
        preprocessor: Maps the list of inputs to a new list.
        postprocessor: Called with the output and the list of inputs. Its result is the cell's.
        concat_dim: The dimension along which the output joins its nodes.
        label: The labels are `{label}/op_{node}_{op}` and `{label}/input_{node}_{op}`.
    """

    def __init__(
        self,
        op_candidates: Sequence[Any] | Mapping[str, Any] | Callable[[], Any],
        num_nodes: int,
        num_ops_per_node: int = 1,
        num_predecessors: int = 1,
        merge_op: str = 'all',
        preprocessor: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None,
        postprocessor: Callable[[torch.Tensor, list[torch.Tensor]], Any] | None = None,
        concat_dim: int = 1,
        *,
        label: str | None = None,
    ) -> None:
        super().__init__()
        self.label = label_or_next(label)
        if merge_op not in ('all', 'loose_end'):
            raise SpaceError(f"merge_op of {self.label!r} must be 'all' or 'loose_end', not {merge_op!r}.")
        if min(num_nodes, num_ops_per_node, num_predecessors) < 1:
            raise SpaceError(
                f'num_nodes, num_ops_per_node and num_predecessors of {self.label!r} must be at least 1, '
                f'at {user_line()}.'
            )
        self.num_nodes = num_nodes
        self.num_ops_per_node = num_ops_per_node
        self.num_predecessors = num_predecessors
        self.merge_op = merge_op
        self.concat_dim = concat_dim
        self.preprocessor = preprocessor
        self.ops = torch.nn.ModuleList()
        self.inputs = torch.nn.ModuleList()
        self.postprocessor = postprocessor

        nodes = range(num_predecessors, num_predecessors + num_nodes)
        read = set()
        for node in nodes:
            ops = torch.nn.ModuleList()
            inputs = torch.nn.ModuleList()
            for op in range(num_ops_per_node):
                source: torch.nn.Module = InputChoice(node, label=f'{self.label}/input_{node}_{op}')
                chosen = source.chosen[0] if isinstance(source, ChosenInputs) else None
                read.add(chosen)
                inputs.append(source)
                make_edge = functools.partial(self._edge, op_candidates, node, op)
                supernet_builder = None if construction.is_fixed() else peek(EDGE_BUILDER)
                ops.append(supernet_builder(make_edge, node) if supernet_builder else make_edge(chosen))
            self.ops.append(ops)
            self.inputs.append(inputs)
        self.output_node_indices = [node for node in nodes if merge_op == 'all' or node not in read]

    def _edge(self, candidates: Any, node: int, op: int, source: int | None) -> torch.nn.Module:
        return LayerChoice(self._operations(candidates, node, op, source), label=f'{self.label}/op_{node}_{op}')

    def _operations(self, candidates: Any, *position: int | None) -> Any:
        def make(candidate: Any) -> Any:
            if isinstance(candidate, torch.nn.Module) or not callable(candidate):
                return copy.deepcopy(candidate)
            return construction.made_by(self, candidate, *position)

        if isinstance(candidates, (Mapping, torch.nn.ModuleDict)):
            return {name: make(candidate) for name, candidate in candidates.items()}
        if callable(candidates) and not isinstance(candidates, torch.nn.Module):
            return candidates()
        return [make(candidate) for candidate in candidates]

    def forward(self, *inputs: Any) -> Any:
        """Takes the inputs one by one, or as one list."""
        is_one_list = len(inputs) == 1 and isinstance(inputs[0], (list, tuple))
        return self._run(list(inputs[0] if is_one_list else inputs))

    def _run(self, given: list[torch.Tensor]):
        if len(given) != self.num_predecessors:
            raise ValueError(f'The cell {self.label} takes {self.num_predecessors} inputs, not {len(given)}.')
        states = given.copy()
        if self.preprocessor is not None:
            states = list(self.preprocessor(states))
        return self._run_nodes(states, given)

    def _run_nodes(self, states: list[torch.Tensor], given: list[torch.Tensor]):
        """The output, from the preprocessed inputs `states`, to which each node is added."""
        for ops, sources in zip(self.ops, self.inputs):  # noqa: B905 (TorchScript has no `strict`)
            outputs: list[torch.Tensor] = []
            for op, source in zip(ops, sources):  # noqa: B905
                outputs.append(op(source(states)))
            states.append(add_up(outputs))
        output = torch.cat([states[node] for node in self.output_node_indices], self.concat_dim)
        if self.postprocessor is not None:
            return self.postprocessor(output, given)
        return output

    def __prepare_scriptable__(self) -> 'Cell':
        scriptable = copy.copy(self)
        scriptable.__class__ = _ScriptableCell if type(self) is Cell else type(self)
        return scriptable


class _ScriptableCell(Cell):
    """TorchScript has no `*args`, so there a cell takes a list, or up to two tensors."""

    def forward(self, first: torch.Tensor | list[torch.Tensor], second: torch.Tensor | None = None):
        given = [first] if isinstance(first, torch.Tensor) else first.copy()
        if second is not None:
            given.append(second)
        return self._run(given)


def add_up(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The sum as a new tensor, so that an in-place operation on one node never reaches another."""
    if len(tensors) == 1:
        return tensors[0].clone()
    total = tensors[0]
    for tensor in tensors[1:]:
        total = total + tensor
    return total
