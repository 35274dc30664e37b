"""A model's traced forward pass, and how to run it with checkpoints."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg
from torch.fx.proxy import TraceError

from ..._util.torch_compat import TreeSpec, storage_id, tree_flatten, tree_leaves, tree_unflatten
from ...profiler.fx import runtime
from ...profiler.fx.proxy import Unknown
from ...profiler.fx.trace import trace_with
from ...profiler.fx.tracer import MetaTracer, thaw
from ..plan import CallNames, Segment, Span, module_path, nest
from .recomputation import PassHistory, RepeatablePass
from .submodules import is_block
from .trace_key import PLAIN_VALUES, trace_key

_Values = dict[Node, Any]
"""The live values of a pass."""


def trace(model: nn.Module, args: tuple, kwargs: dict) -> MetaTracer:
    """Traces `model.forward` strictly, with one placeholder for each tensor among the arguments."""
    for _ in range(2):  # a first pass may fill a cache or set a flag, which does no harm
        before = trace_key(model, args, kwargs)
        tracer = _trace_once(model, args, kwargs)
        if trace_key(model, args, kwargs) == before:
            return tracer
    raise TraceError('The forward pass changes a variable outside the model, which a graph would freeze.')


def _trace_once(model: nn.Module, args: tuple, kwargs: dict) -> MetaTracer:
    leaves, layout = tree_flatten((args, kwargs))
    for leaf in leaves:
        if not isinstance(leaf, (torch.Tensor, *PLAIN_VALUES)):
            raise TraceError(f'An argument of type {type(leaf).__name__} cannot be traced.')

    def run(tracer: MetaTracer) -> None:
        proxies = [
            tracer.placeholder(f'input_{index}', leaf) if isinstance(leaf, torch.Tensor) else leaf
            for index, leaf in enumerate(leaves)
        ]
        proxy_args, proxy_kwargs = tree_unflatten(proxies, layout)
        tracer.trace(lambda: model.forward(*proxy_args, **proxy_kwargs))

    tracer = trace_with(run, model, leaves, strict=True)
    if any(example is Unknown for example in tracer.examples.values()):
        raise TraceError("The forward pass needs a tensor's value.")
    if tracer.leaked():
        raise TraceError('The forward pass stores a tensor outside the model.')
    return tracer


def storages(value: object) -> dict[int, int]:
    """The size of each storage in `value`, by an identity that holds while the storage lives."""
    found = (leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return {storage_id(storage): storage.nbytes() for storage in found}


def _may_change(attribute: Node, tracer: MetaTracer, written_storages: Container[int]) -> bool:
    """Whether the forward pass may update the tensor behind a `get_attr` node."""
    example = tracer.examples[attribute]
    if any(storage in written_storages for storage in storages(example)):
        return True
    # Batch norm's kernels update their statistics without declaring it, so every vector buffer counts as changing.
    return not isinstance(tracer.targets[str(attribute.target)], nn.Parameter) and example.dim() <= 1


class Program:
    """The calls of a traced forward pass, in order. It names modules by path, so it runs on any copy of the model.

    Attributes:
        steps: The graph's calls. A position is an index into these, and the inputs are at -1.
        call_names: What a `Segment` calls each step.
        last_use: For each value, the position of the last step that reads it.
        freed_after: For each step, the values that no later step reads.
        can_start: For each position, whether a checkpoint may begin there.
        changing: The paths of the tensors that the steps may update.
        hides_blocks: Whether a step calls as a whole a module that a plan over submodules could look into.
        depends_on_sizes: Whether the trace holds only for inputs of the traced sizes.
    """

    def __init__(self, tracer: MetaTracer) -> None:
        nodes = list(tracer.graph.nodes)
        self.placeholders = [node for node in nodes if node.op == 'placeholder']
        self.steps = [node for node in nodes if node.op.startswith('call_')]
        self.output = nodes[-1]
        self.position = {node: index for index, node in enumerate([*self.steps, self.output])}
        self.position.update(dict.fromkeys(self.placeholders, -1))
        self.last_use = {
            node: max((self.position[user] for user in node.users), default=index)
            for node, index in self.position.items()
        }
        self.freed_after: list[list[Node]] = [[] for _ in self.steps]
        for node, index in self.last_use.items():
            if 0 <= index < len(self.steps):
                self.freed_after[index].append(node)

        call_names = CallNames()
        self.call_names = [call_names.next(_name(node)) for node in self.steps]
        called = [target for target in tracer.targets.values() if isinstance(target, nn.Module)]
        opaque = [module for module in called if not type(module).__module__.startswith('torch.')]
        self.hides_blocks = bool(opaque) or not all(map(is_block, called))
        self.depends_on_sizes = bool(opaque) or any(node.target is runtime.expect for node in self.steps)

        last_write = {key: self.position[node] for node, written in tracer.writes.items() for key in storages(written)}
        self.can_start = self._starts(tracer, last_write)
        attributes = [node for node in nodes if node.op == 'get_attr']
        self.changing = {str(node.target) for node in attributes if _may_change(node, tracer, last_write)}
        self._targets = list(tracer.targets)
        self._spans: dict[tuple[Segment, ...], Span] = {}
        self._borders: dict[tuple[int, int], tuple[list[Node], list[Node]]] = {}

    def _starts(self, tracer: MetaTracer, last_write: dict[int, int]) -> list[bool]:
        """Where a checkpoint may begin: outside `no_grad` blocks, and where nothing live is later overwritten."""
        allowed = [True] * (len(self.steps) + 1)
        for node, index in self.position.items():
            written = max((last_write.get(key, -1) for key in storages(tracer.examples.get(node))), default=-1)
            until = self.last_use[node] if node.target is runtime.suspend_grad else min(written, self.last_use[node])
            allowed[index + 1 : until + 1] = [False] * max(until - index, 0)
        return allowed

    def locate(self, segments: tuple[Segment, ...]) -> Span:
        """The plan's segments as positions in this trace, which may differ from the one that was planned."""
        if segments not in self._spans:
            found = [(self._find(segment.first), self._find(segment.last)) for segment in segments]
            ranges = [
                (self.can_start.index(True, first[0]), self.can_start.index(True, last[-1] + 1), False)
                for first, last in found
                if first and last
            ]
            self._spans[segments] = nest(len(self.steps), ranges)
        return self._spans[segments]

    def _find(self, call_name: str) -> list[int]:
        """The positions of the steps that stand for a call of the planned trace."""
        if call_name in self.call_names:
            return [self.call_names.index(call_name)]
        # The call is gone, or hidden in a module that is now called as a whole: take what is nearest in the tree.
        path = module_path(call_name)
        while path:
            near = [i for i, node in enumerate(self.steps) if f'{node.meta["module"]}.'.startswith(f'{path}.')]
            called_whole = len(near) == 1 and self.call_names[near[0]] == path
            if called_whole and call_name.partition('@')[0] != path:
                warnings.warn(
                    f'The checkpointing plan cuts inside {path!r}, which now has to run as a whole, as a module with '
                    'hooks does. Training may need more memory than planned: plan again with the model as it is now.',
                    stacklevel=2,
                )
            if near:
                return near
            path = path.rpartition('.')[0]
        return []

    def border(self, span: Span) -> tuple[list[Node], list[Node]]:
        """The values that enter a span, and those that leave it."""
        key = (span.start, span.stop)
        if key not in self._borders:
            steps = self.steps[span.start : span.stop]
            read = dict.fromkeys(source for node in steps for source in node.all_input_nodes)
            self._borders[key] = (
                [node for node in read if self.position.get(node, span.start) < span.start],
                [node for node in steps if self.last_use[node] >= span.stop],
            )
        return self._borders[key]

    def run(
        self, model: nn.Module, segments: tuple[Segment, ...], history: PassHistory, args: tuple, kwargs: dict
    ) -> object:
        """Computes `model.forward(*args, **kwargs)`, checkpointing `segments`."""
        return ProgramPass(self, model, history).forward(self.locate(segments), (args, kwargs))

    def targets_in(self, model: nn.Module) -> dict[str, Any]:
        """The modules and tensors of `model` that the steps use, by path."""
        return {path: operator.attrgetter(path)(model) for path in self._targets}


class ProgramPass:
    """One forward pass of a program, which lives on in its checkpoints until backward is done."""

    def __init__(self, program: Program, model: nn.Module, history: PassHistory) -> None:
        self._program = program
        self._targets = program.targets_in(model)
        self._repeatable = RepeatablePass(model, history, [self._targets[path] for path in program.changing])

    def forward(self, whole: Span, inputs: object) -> object:
        """The program's result for `inputs`, which are `(args, kwargs)`, with the spans in `whole` checkpointed."""
        tensors = (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
        values = dict(zip(self._program.placeholders, tensors, strict=True))
        with torch.enable_grad():  # puts the mode back if a step raises inside a `no_grad` block
            self._run_span(whole, values, checkpointed=False)
        args, _ = self._arguments(self._program.output, values, checkpointed=False)
        return args[0]

    def _run_span(self, span: Span, values: _Values, checkpointed: bool) -> None:
        """Runs the span's steps, and leaves in `values` only what is read after it."""
        program = self._program
        index = span.start
        while index < span.stop:
            if inner := span.inner.get(index):
                entering, leaving = program.border(inner)
                leaves, layout = tree_flatten([values[node] for node in entering])
                results = self._repeatable.checkpoint(partial(self._run_segment, inner, layout), leaves)
                values.update(zip(leaving, results, strict=True))
                dead: Iterable[Node] = (node for node in entering if program.last_use[node] < inner.stop)
                index = inner.stop
                del leaves, results
            else:
                node = program.steps[index]
                values[node] = self.call(node, *self._arguments(node, values, checkpointed), checkpointed)
                dead = program.freed_after[index]
                index += 1
            for node in dead:
                del values[node]

    def _run_segment(self, span: Span, layout: TreeSpec, *leaves: object) -> list[object]:
        entering, leaving = self._program.border(span)
        values = dict(zip(entering, tree_unflatten(leaves, layout), strict=True))
        self._run_span(span, values, checkpointed=True)
        return [values[node] for node in leaving]

    def _arguments(self, node: Node, values: _Values, checkpointed: bool) -> tuple[tuple, dict]:
        sources = {}
        for source in node.all_input_nodes:
            if source.op != 'get_attr':
                sources[source] = values[source]
            elif checkpointed:
                path = str(source.target)
                sources[source] = self._repeatable.read(self._call_name(node), path, self._targets[path])
            else:
                sources[source] = self._targets[str(source.target)]
        return thaw(map_arg((node.args, node.kwargs), sources.__getitem__))

    def _call_name(self, node: Node) -> str:
        return self._program.call_names[self._program.position[node]]

    def call(self, node: Node, args: tuple, kwargs: dict, checkpointed: bool) -> object:
        """Runs one step."""
        function: Any = node.target
        if node.op == 'call_module':
            function = self._targets[function]
        elif node.op == 'call_method':
            function = getattr(args[0], function)
            args = args[1:]
        if not checkpointed:
            return function(*args, **kwargs)
        module = function if node.op == 'call_module' else None
        return self._repeatable.call(self._call_name(node), module, function, args, kwargs)


def _name(node: Node) -> str:
    if node.op == 'call_module':
        return str(node.target)
    return f'{node.meta["module"]}:{getattr(node.target, "__name__", node.target)}'
