"""Cells whose operations depend on the input that they read, or whose output depends on the wiring."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...nn import Cell, InputChoice
from ...nn.cell import add_up
from ...space import construction
from ...space.context import peek
from ...space.labels import NAMESPACE
from .mixing import blend
from .selection import Selection


class PerInput(nn.ModuleList):
    """One edge of a cell in several variants, such as with and without a stride. Input `i` takes `variant_of[i]`."""

    def __init__(self, variants: Sequence[nn.Module], variant_of: list[int]) -> None:
        super().__init__(variants)
        self.variant_of = variant_of


def build_edge(make: Callable[[int], nn.Module], inputs: int) -> nn.Module:
    """`make(input)` for each input of a node. Inputs whose operations come out alike share them."""
    scope = peek(NAMESPACE)
    build = construction.current()
    assert build is not None
    start = scope.used, build.repeats
    variants: dict[str, nn.Module] = {}
    signatures = []
    for source in range(inputs):
        scope.used, build.repeats = start  # every variant has the automatic labels that a candidate's one edge has
        edge = make(source)
        signatures.append(_signature(edge))
        variants.setdefault(signatures[-1], edge)
    if len(variants) == 1:
        return variants[signatures[0]]
    return PerInput(list(variants.values()), [list(variants).index(each) for each in signatures])


def _signature(edge: nn.Module) -> str:
    """A text that is equal for edges that differ only in the values of their weights."""

    def settings(module: nn.Module) -> list[object]:
        shapes = [each.shape for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
        fields = {key: value for key, value in vars(module).items() if key[0] != '_' or key == '_layer_arguments'}
        return [type(module), shapes, fields]

    return repr([settings(module) for module in edge.modules()])


def needs_mixing(cell: Cell) -> bool:
    """Whether the cell's own forward pass, over its mixed choices, would not do."""
    return cell.merge_op == 'loose_end' or any(isinstance(op, PerInput) for ops in cell.ops for op in ops)  # type: ignore[attr-defined]


class MixedCell:
    """The forward pass of such a cell, which takes the place of `Cell._run`."""

    def __init__(self, cell: Cell, selection: Selection) -> None:
        self.cell: Any = cell
        self.selection = selection

    @property
    def shaping_labels(self) -> list[str]:
        """Those that decide the shape of the output, and so cannot be mixed: with loose ends, the wiring."""
        if self.cell.merge_op != 'loose_end':
            return []
        return [choice.label for choices in self.cell.inputs for choice in choices]

    def __call__(self, inputs: list[Tensor]) -> object:
        cell = self.cell
        if len(inputs) != cell.num_predecessors:
            raise ValueError(f'The cell {cell.label} takes {cell.num_predecessors} inputs, not {len(inputs)}.')
        states = list(inputs if cell.preprocessor is None else cell.preprocessor(list(inputs)))
        for ops, sources in zip(cell.ops, cell.inputs, strict=True):
            states.append(add_up([self._edge(op, source, states) for op, source in zip(ops, sources, strict=True)]))
        if cell.merge_op == 'loose_end':
            read = {self.source(each) for sources in cell.inputs for each in sources}
            cell.output_node_indices = [node for node in range(len(inputs), len(states)) if node not in read]
        output = torch.cat([states[node] for node in cell.output_node_indices], cell.concat_dim)
        return output if cell.postprocessor is None else cell.postprocessor(output, inputs)

    def source(self, choice: InputChoice) -> int:
        """The input that an edge reads on the selected path."""
        return self.selection.inputs(choice._decision)[0]

    def _edge(self, op: nn.Module, choice: InputChoice, states: list[Tensor]) -> Tensor:
        """One edge's output. With mixed inputs, each variant of `op` runs once, on the mixture of its own inputs."""
        if not isinstance(op, PerInput):
            return op(choice(states))
        if not isinstance(weights := self.selection[choice.label], Tensor):
            return op[op.variant_of[self.source(choice)]](choice(states))
        outputs = []
        shares = []
        for number, variant in enumerate(op):
            sources = [source for source, each in enumerate(op.variant_of) if each == number]
            shares.append(weights[sources].sum())
            within = weights[sources] / shares[-1].clamp(min=1e-12)
            outputs.append(variant(blend([states[source] for source in sources], within, [choice.label])))
        return blend(outputs, torch.stack(shares), [choice.label])
