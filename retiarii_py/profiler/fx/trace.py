"""From a model and example inputs to a graph."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from ..._util.torch_compat import assign_attribute, tree_leaves, without_dispatch_modes, without_function_modes
from ..support import compatibility
from .examples import Memoized
from .proxy import MetaProxy
from .tracer import MetaTracer, Opaque

_logger = logging.getLogger(__name__)


@compatibility(is_backward_compatible=False)
def symbolic_trace(model: nn.Module, /, *inputs: object, **keyword_inputs: object) -> GraphModule:
    """Traces `model(*inputs)` into a `torch.fx.GraphModule` that shares the model's layers and parameters.

    The model and the inputs may be real or on `meta`; no value is read. Code that needs shapes, ranks or types
    traces, and a branch on a tensor's value raises `torch.fx.proxy.TraceError`, naming the line. Each node has the
    path of the module that it belongs to in `node.meta['module']`.

    Args:
        model: The module to trace. It is left as it was.
        *inputs: Examples of its positional arguments.
        **keyword_inputs: Examples of its keyword arguments.

    >>> class Pool(nn.Module):
    ...     def forward(self, x):
    ...         return x.mean((2, 3)) if x.dim() == 4 else x
    >>> symbolic_trace(Pool(), torch.empty(2, 3, 8, 8))(torch.ones(5, 3, 8, 8)).shape
    torch.Size([5, 3])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'symbolic_trace takes a torch.nn.Module, not {type(model).__name__}')
    names = _argument_names(model, inputs, keyword_inputs)

    def run(tracer: MetaTracer) -> None:
        args = [tracer.placeholder(name, value) for name, value in zip(names, inputs, strict=True)]
        kwargs = {name: tracer.placeholder(name, value) for name, value in keyword_inputs.items()}
        tracer.trace(lambda: model(*_unpacked(args), **_unpacked(kwargs)))

    traced = graph_module(trace_with(run, model, (inputs, keyword_inputs), strict=False))
    traced.training = model.training
    return traced


def trace_with(run: Callable[[MetaTracer], None], model: nn.Module, inputs: object, strict: bool) -> MetaTracer:
    """Calls `run` with fresh tracers, each treating one more class as a whole, until one succeeds or the root fails."""
    tensors = chain(model.parameters(), (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)))
    device = next((tensor.device for tensor in tensors), torch.device('cpu'))
    opaque: set[type] = set()
    while True:
        tracer = MetaTracer(model, device, opaque, strict)
        try:
            with _unwatched(), Memoized():
                run(tracer)
        except Exception as error:
            curable = strict or isinstance(error, Opaque)
            if not curable or tracer.culprit is model or type(tracer.culprit) in opaque:
                raise
            _logger.debug('%s is called as a whole', type(tracer.culprit).__name__, exc_info=True)
            opaque.add(type(tracer.culprit))
        else:
            return tracer


def graph_module(tracer: MetaTracer) -> GraphModule:
    """The finished trace as a module."""
    leaves = tuple(f'{path}.' for path, target in tracer.targets.items() if isinstance(target, nn.Module))
    targets = {path: target for path, target in tracer.targets.items() if not path.startswith(leaves)}
    traced = GraphModule(nn.Module(), torch.fx.Graph(), type(tracer.root).__name__)
    for path, target in targets.items():
        assign_attribute(target, traced, path)
    traced.graph = tracer.graph
    return traced


@contextmanager
def _unwatched() -> Iterator[None]:
    """Hides a trace from whatever watches the caller: FLOP counters, the profiler, an enclosing checkpoint."""
    with (
        without_function_modes(),
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed),
    ):
        yield


def _argument_names(model: nn.Module, inputs: tuple, keyword_inputs: dict) -> list[str]:
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*inputs, **keyword_inputs)
    except TypeError as error:
        raise TypeError(f'The example inputs do not match {type(model).__name__}.forward{signature}: {error}') from None
    named = [name for name, p in signature.parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[index] if index < len(named) else f'input_{index}' for index in range(len(inputs))]


def _unpacked(value: Any) -> Any:
    """Gives the traced code real containers and real settings, with proxies only for the tensors in them."""
    example = value.meta if isinstance(value, MetaProxy) else value
    if isinstance(example, dict):
        return {key: _unpacked(value[key]) for key in example}
    if isinstance(example, (list, tuple)):
        items = [_unpacked(item) for item in value]
        return type(example)(*items) if hasattr(example, '_fields') else type(example)(items)
    if isinstance(value, MetaProxy) and isinstance(example, (bool, str, type(None))):
        return value.concrete()
    return value
