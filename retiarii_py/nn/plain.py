"""A candidate in torch's own classes, for someone who does not have this package."""

from __future__ import annotations

from torch import fx, nn

from .._util.torch_compat import children_of
from ..space.inheritance import PATH_IN_SPACE
from .auto_activation import Formula
from .cell import Cell


class _OneLevelTracer(fx.Tracer):
    """Records a module's own `forward`, with each child as one call."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def with_torch_modules(model: nn.Module) -> nn.Module:
    """Replace the modules of this package in a candidate by `torch.fx.GraphModule`s with the same `state_dict`.

    A `Cell` stays. It takes its inputs either one by one or as a list, and a graph can only have one of the two.
    """
    replaced: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in replaced:
            children = children_of(module)
            for name, child in list(children.items()):
                if child is not None:
                    children[name] = visit(child)
            replaced[module] = _as_graph(module) if _is_replaceable(module) else module
        return replaced[module]

    return visit(model)


def _is_replaceable(module: nn.Module) -> bool:
    is_ours = type(module).__module__.startswith(f'{__package__}.')
    has_hooks = any(value for name, value in vars(module).items() if name.endswith('_hooks'))
    return is_ours and not has_hooks and not isinstance(module, Cell)


def _as_graph(module: nn.Module) -> fx.GraphModule:
    operands = (fx.PH,) * module.arity if isinstance(module, Formula) else None  # its `forward` takes any number
    traced = _OneLevelTracer().trace(module, operands)  # type: ignore[arg-type]
    graph = fx.Graph()  # one that does not remember the tracer's class
    graph.output(graph.graph_copy(traced, {}))
    twin = fx.GraphModule(module, graph, type(module).__name__.lstrip('_'))
    children_of(twin).clear()
    children_of(twin).update(children_of(module))
    vars(twin).update({name: value for name, value in vars(module).items() if name[0] != '_' or name == PATH_IN_SPACE})
    return twin
