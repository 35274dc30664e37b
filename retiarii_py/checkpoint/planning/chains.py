"""Two ways to see a model as a chain: its traced graph, or its submodules in the order they are called."""

from __future__ import annotations

import logging
from collections.abc import Callable
from itertools import accumulate, compress, pairwise

import torch
from torch import nn
from torch.fx import Node
from torch.fx.proxy import TraceError

from ..._util.tensors import tensors_in
from ..._util.torch_compat import TO_COPY_NAME, children_of, tree_leaves, version_of
from ...profiler.fx import MetaInfoProp
from ...profiler.fx.meter import Meter
from ...profiler.fx.trace import graph_module
from ...profiler.fx.tracer import MetaTracer
from ...profiler.recording.log import Operator, Storage
from ..plan import CallNames
from ..planned import Programs
from ..runtime.program import Program, storages, trace
from ..runtime.submodules import Forward, NamedModules, find_sequences, intercepted, is_block
from .stages import Chain, MeasuredCall
from .training_step import TrainingStep

_logger = logging.getLogger(__name__)

# A skip connection is long if it spans more than a quarter of the model's calls, within these bounds.
_SHORT_BLOCK = 12
_LONG_BLOCK = 32


def _loss(
    meter: Meter, rest_of_step: Callable[[object], torch.Tensor], output: object
) -> tuple[MeasuredCall, set[Storage]]:
    """Measures the rest of the step as a last call. Also gives the storages of the loss."""
    loss, usage = meter.forward(rest_of_step, (output,), {})
    return MeasuredCall('loss', usage, joined=False, recomputable=False), meter.storages(loss)


def graph_chain(training_step: TrainingStep, programs: Programs) -> Chain | None:
    """The chain of the traced graph, whose program joins `programs`. `None` if no graph can stand in for the model."""
    model = training_step.model
    with training_step.recording() as (recorder, (args, kwargs), rest_of_step):
        try:
            tracer = trace(model, args, kwargs)
            program = Program(tracer)
            meter = Meter(recorder)
            tensors = tuple(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            programs.add(model, args, kwargs, program)
            output, usages = MetaInfoProp(graph_module(tracer)).forward_pass(meter, tensors)
            first = len(recorder.log.operators)
            with recorder.autocast():
                model.forward(*args, **kwargs)
            traced = [operator for node in program.steps for operator in usages[node].operators]
            if _work(traced) != _work(recorder.log.operators[first:]):
                raise TraceError('The graph does not run the operators that the model runs.')
        except Exception:  # the model has been profiled, so whatever went wrong is down to tracing
            _logger.debug('No graph stands in for %s.', type(model).__name__, exc_info=True)
            return None
        loss, wanted = _loss(meter, rest_of_step, output)
        meter.backward(wanted)
        inputs = meter.storages(tensors)

    starts = _stage_starts(program, tracer)
    first_start = program.can_start.index(True)
    calls = [
        MeasuredCall(
            program.call_names[index],
            usages[node],
            starts_stage=starts[index] or index == first_start,
            recomputable=index >= first_start,
        )
        for index, node in enumerate(program.steps)
    ]
    return Chain([*calls, loss], inputs)


def _work(operators: list[Operator]) -> list[tuple[str, int]]:
    """Casts are left out, since calls that are measured apart share no autocast cache."""
    return [(operator.name, operator.flops) for operator in operators if operator.name != TO_COPY_NAME]


def _stage_starts(program: Program, tracer: MetaTracer) -> list[bool]:
    """Cuts where one activation holds all that the past passes on, so that a residual block stays whole.

    Blocks that read several earlier ones, as in a DenseNet or a stack of cells, are also cut from one another. So is
    what lies under a long skip connection, as in a U-Net.
    """
    count = len(program.steps)
    lifetimes = _lifetimes(program, tracer)
    crossing = _crossing(lifetimes, count)
    modules = dict(tracer.root.named_modules())
    starts = []
    seen = set[str]()
    for index, node in enumerate(program.steps):
        blocks = _repeated_blocks(node, modules) - seen
        seen |= blocks
        starts.append(program.can_start[index] and (crossing[index] <= 1 or bool(blocks)))

    longest = min(max(count // 4, _SHORT_BLOCK), _LONG_BLOCK)
    crossing = _crossing([(made, last) for made, last in lifetimes if last - made <= longest], count)
    for start, stop in pairwise([0, *compress(range(count), starts), count]):
        if stop - start > longest:
            starts[start:stop] = [starts[i] or (program.can_start[i] and crossing[i] <= 1) for i in range(start, stop)]
    return starts


def _lifetimes(program: Program, tracer: MetaTracer) -> list[tuple[int, int]]:
    """For each activation, the positions of the call that makes it and of the last that reads it."""
    made: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for node in tracer.graph.nodes:
        for key in storages([leaf for leaf in tensors_in(tracer.examples.get(node)) if leaf.requires_grad]):
            if made.setdefault(key, program.position.get(node, -1)) >= 0:
                last_use[key] = max(last_use.get(key, -1), program.last_use[node])
    return [(made[key], last) for key, last in last_use.items()]


def _crossing(lifetimes: list[tuple[int, int]], count: int) -> list[int]:
    """How many activations are live before each call."""
    changes = [0] * (count + 2)
    for made, last in lifetimes:
        changes[made + 1] += 1
        changes[last + 1] -= 1
    return list(accumulate(changes))


def _repeated_blocks(node: Node, modules: dict[str, nn.Module]) -> set[str]:
    """The modules around `node` that are blocks of the model's own, with a sibling of the same class."""
    found = set()
    for path in accumulate(node.meta['module'].split('.'), '{}.{}'.format):
        block = modules[path]
        parent = modules[path.rpartition('.')[0]]
        composite = path and children_of(block) and not isinstance(block, nn.Sequential)
        if composite and sum(type(sibling) is type(block) for sibling in parent.children()) > 1:
            found.add(path)
    return found


def submodule_chain(training_step: TrainingStep) -> Chain:
    """The chain of the blocks that the model's own `forward` calls. Only neighbours in a `Sequential` are joined."""
    calls: list[MeasuredCall] = []
    input_versions: list[list[tuple[torch.Tensor, int]]] = []  # of each call, to see which inputs are written to
    call_names = CallNames()
    measuring = False

    def handler(members: NamedModules, forwards: list[Forward], args: tuple, kwargs: dict) -> object:
        nonlocal measuring
        joined = False
        for (path, member), forward in zip(members, forwards, strict=True):
            if measuring or not torch.is_grad_enabled():
                result = forward(*args, **kwargs)
            elif is_block(member):
                input_versions.append([(tensor, version_of(tensor)) for tensor in tensors_in((args, kwargs))])
                measuring = True
                result, usage = meter.forward(forward, args, kwargs)
                calls.append(MeasuredCall(call_names.next(path), usage, joined=joined))
                measuring = False
                joined = True
            else:
                result = forward(*args, **kwargs)
                joined = False
            args = (result,)
            kwargs = {}
        return args[0]

    model = training_step.model
    with training_step.recording() as (recorder, (args, kwargs), rest_of_step):
        meter = Meter(recorder)
        with intercepted(find_sequences(model), handler), recorder.autocast():
            output = model.forward(*args, **kwargs)
        written: set[Storage] = set()
        for call, tensors in zip(reversed(calls), reversed(input_versions), strict=True):
            changed = [tensor for tensor, version in tensors if version_of(tensor) != version]
            written |= call.usage.writes | meter.storages(changed)
            call.input_overwritten = bool(call.usage.reads & written)
        loss, _ = _loss(meter, rest_of_step, output)
        meter.backward(None)
        return Chain([*calls, loss], meter.storages((args, kwargs)))
