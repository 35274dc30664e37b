"""FLOPs, memory and time for each node of a graph."""

from __future__ import annotations

from dataclasses import astuple, dataclass, field, fields
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from ..._util.tensors import tensors_in
from ..._util.torch_compat import no_torch_function
from ...units import format_bytes, format_count, format_seconds
from ..recording.log import Phase, Storage
from ..recording.recorder import Recorder
from ..result import table_lines
from ..settings import Settings
from ..support import compatibility
from ..timing.model import TimeModel, time_model
from .meter import CallMemory, Meter, size
from .tracer import thaw


@dataclass
class GraphInfo:
    """What one node costs in a training step on a GPU. Memory is in bytes and leaves out weights and their gradients.

    Attributes:
        fwd_flop: FLOPs of its forward pass, 2 per multiply-add.
        bwd_flop: FLOPs of its backward pass.
        fwd_mem_in: Inputs that it keeps for backward.
        fwd_mem_tmp: Intermediates that it keeps, such as a dropout mask.
        fwd_mem_out: Its output, if its consumers or its own backward keep it. Each storage counts once in the graph,
            so `fwd_mem_tmp` and `fwd_mem_out` add up over the nodes to all that the forward pass keeps.
        bwd_mem_tmp: The most scratch memory that its backward holds at once.
        bwd_mem_out: The gradients that it hands on to its inputs.
        fwd_time: Predicted seconds that the GPU works on its forward pass, without any wait for the host.
        bwd_time: The same for its backward pass. The times are left out when two `GraphInfo`s are compared.
    """

    fwd_flop: int = 0
    bwd_flop: int = 0
    fwd_mem_in: int = 0
    fwd_mem_tmp: int = 0
    fwd_mem_out: int = 0
    bwd_mem_tmp: int = 0
    bwd_mem_out: int = 0
    fwd_time: float = field(default=0.0, compare=False)
    bwd_time: float = field(default=0.0, compare=False)


_FORMATS = (*[format_count] * 2, *[format_bytes] * 5, *[format_seconds] * 2)  # of its fields


def is_phase(node: Node, phase: Phase) -> bool:
    """Whether `node.meta['phase']` is `phase`. Where it is not set, inputs are placeholders and the rest forward."""
    return node.meta.get('phase', _default_phase(node)) == Phase(phase)


class MetaInfoProp(Interpreter):
    """Takes a graph through forward and backward on meta tensors, and annotates its nodes.

    `run(*inputs)` sets these keys of `node.meta`: `info`, a `GraphInfo`; `shapes`, those of the tensors that the node
    gives; `module`, the path of the module that it belongs to; and `phase`. The graph's weights and the inputs may be
    real or on `meta`, and are left as they were.

    Args:
        graph_module: What `symbolic_trace` returns, or any other `GraphModule`.
        precision: As for `profile`.
        gpu: As for `profile`.
    """

    def __init__(self, graph_module: GraphModule, *, precision: str = 'fp32', gpu: str | None = None) -> None:
        if not isinstance(graph_module, GraphModule):
            raise TypeError(f'MetaInfoProp takes what symbolic_trace returns, not a {type(graph_module).__name__}')
        super().__init__(graph_module)
        self._settings = Settings(precision=precision, gpu=gpu)

    @compatibility(is_backward_compatible=False)
    def run(self, *inputs: object) -> Any:  # type: ignore[override]
        """Annotates the nodes, and returns the graph's output as meta tensors."""
        self._check_count(len(inputs))
        with Recorder(self._settings.gpu, self._settings.precision) as recorder, recorder.borrow(self.module):
            meter = Meter(recorder)
            adopted = recorder.adopt(inputs)
            recorder.phase = Phase.FORWARD
            output, usages = self.forward_pass(meter, adopted)
            meter.backward(meter.storages(output))
        self._annotate(usages, time_model(recorder.gpu))
        return output

    def _check_count(self, given: int) -> None:
        placeholders = self.graph.find_nodes(op='placeholder')
        if any(node.target.startswith('*') for node in placeholders):
            return
        required = sum(not node.args for node in placeholders)  # a placeholder's argument is its default
        if not required <= given <= len(placeholders):
            names = ', '.join(node.target for node in placeholders)
            raise TypeError(f'The graph takes the inputs ({names}), but run() got {given}')

    def forward_pass(self, meter: Meter, inputs: tuple) -> tuple[Any, dict[Node, CallMemory]]:
        """The first half of `run`, for a caller that has a recorder open and goes on to a loss of its own."""
        self._meter = meter
        self._usages: dict[Node, CallMemory] = {}
        try:
            return thaw(super().run(*inputs)), self._usages
        finally:
            del self._meter, self._usages
            self.env = {}

    def run_node(self, n: Node) -> Any:
        """Runs and measures one node."""
        if n.op.startswith('call_'):
            args, kwargs = thaw(self.fetch_args_kwargs_from_env(n))
            call = getattr(self, n.op)
            result, self._usages[n] = self._meter.forward(lambda a, k: call(n.target, a, k), (args, kwargs), {})
        else:
            result = super().run_node(n)
            self._usages[n] = CallMemory(outputs=self._meter.storages(result))
        with no_torch_function():
            n.meta['shapes'] = [tuple(tensor.shape) for tensor in tensors_in(result, objects=False)]
        return result

    def _annotate(self, usages: dict[Node, CallMemory], times: TimeModel) -> None:
        counted: set[Storage] = set()
        for node, usage in usages.items():
            node.meta['info'] = GraphInfo(
                fwd_flop=usage.flops,
                bwd_flop=usage.backward_flops,
                fwd_mem_in=size(usage.keeps & (usage.reads - usage.writes)),
                fwd_mem_tmp=size(usage.intermediates),
                bwd_mem_tmp=usage.backward_scratch,
                bwd_mem_out=usage.handed_on,
                fwd_time=sum(map(times.device_seconds, usage.operators)),
                bwd_time=sum(map(times.device_seconds, usage.backward_operators)),
            )
            node.meta.setdefault('phase', _default_phase(node))
            node.meta.setdefault('module', _owner(node))
            # What a node keeps counts for the node that made it, and a view did not make its output.
            only_views = bool((usage.reads - usage.writes) & usage.outputs)
            for source in node.all_input_nodes if only_views else (node, *node.all_input_nodes):
                kept = (usage.keeps & (usages[source].outputs | usages[source].writes)) - counted
                source.meta['info'].fwd_mem_out += size(kept)
                counted |= kept

    def summary(self) -> str:
        """A table of the nodes and their figures, which is also what printing this object shows."""
        nodes = list(self.graph.nodes)
        if any('info' not in node.meta for node in nodes):
            raise RuntimeError('There are no figures yet: call run(*inputs) first')

        def cells(info: tuple[float, ...]) -> list[str]:
            return [show(figure) for show, figure in zip(_FORMATS, info, strict=True)]

        rows = [['node', 'output', *(column.name for column in fields(GraphInfo))]]
        for node in nodes:
            shapes = ' '.join('x'.join(map(str, shape)) or 'scalar' for shape in node.meta['shapes'])
            rows.append([node.name, shapes, *cells(astuple(node.meta['info']))])
        totals = cells(tuple(map(sum, zip(*(astuple(node.meta['info']) for node in nodes), strict=True))))
        rows.append(['total', '', *totals[:2], '', *totals[3:5], '', '', *totals[7:]])
        return '\n'.join(line[2:].rstrip() for line in table_lines(rows))

    def __str__(self) -> str:
        return self.summary() if all('info' in node.meta for node in self.graph.nodes) else repr(self)


def _default_phase(node: Node) -> Phase:
    return Phase.PLACEHOLDER if node.op == 'placeholder' else Phase.FORWARD


def _owner(node: Node) -> str:
    if node.op == 'call_module':
        return str(node.target)
    return next((path for path, _ in reversed(node.meta.get('nn_module_stack', {}).values())), '')
