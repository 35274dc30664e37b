"""A candidate in torch's own classes, for someone who does not have this package."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .._util.torch_compat import CHILDREN_TABLE, children_of, traceable_assert
from ..space.expressions import has_choices
from ..space.guards import Branching
from ..space.inheritance import PATH_IN_SPACE
from .auto_activation import Formula
from .cell import Cell

_CALL_FIELDS = ('trace_symbol', 'trace_args', 'trace_kwargs')

# A graph records these as calls, also when it is traced again, which is how torch unpickles it.
fx.wrap('hasattr')
fx.wrap('len')
fx.wrap('tuple')


def to_plain_torch(model: nn.Module) -> nn.Module:
    """Replace the modules of this package in a candidate by `torch.fx.GraphModule`s with the same `state_dict`.

    One that has hooks stays, since a pickle of a `GraphModule` would lose them.

    Args:
        model: A candidate, such as one built under `fixed_arch`. It is changed in place.

    Returns:
        `model`, or what replaces it.

    Example:
        >>> from retiarii_py import fixed_arch, nn
        >>> with fixed_arch({'skip': 0}):
        ...     model = nn.Sequential(nn.InputChoice(2, label='skip'))
        >>> isinstance(to_plain_torch(model)[0], nn.ChosenInputs)
        False
    """
    if '_blueprint' in vars(model) or any(isinstance(module, Branching) for module in model.modules()):
        raise TypeError(f'This {type(model).__name__} is a whole space. Build a candidate, under fixed_arch(sample).')
    replaced: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in replaced:
            children = children_of(module)
            for name, child in list(children.items()):
                if child is not None:
                    children[name] = visit(child)
            _forget_our_objects(module)
            replaced[module] = _replacement_for(module)
        return replaced[module]

    return visit(model)


def _forget_our_objects(module: nn.Module) -> None:
    """Drop the record of the constructor's call, if a pickle of that would need this package."""
    fields = vars(module)
    call = [fields.get(name) for name in _CALL_FIELDS]
    if type(call[0]).__module__.startswith('retiarii_py.') or has_choices(call):
        for name in _CALL_FIELDS:
            fields.pop(name, None)


def _replacement_for(module: nn.Module) -> nn.Module:
    is_ours = type(module).__module__.startswith(f'{__package__}.')
    has_hooks = any(value for name, value in vars(module).items() if name.endswith('_hooks'))
    if not is_ours or has_hooks:
        return module
    return _cell_as_graph(module) if isinstance(module, Cell) else _as_graph(module, type(module).__name__.lstrip('_'))


class _OneLevelTracer(fx.Tracer):
    """Records a module's own `forward`, with each child as one call."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _as_graph(module: nn.Module, class_name: str) -> fx.GraphModule:
    operands = (fx.PH,) * module.arity if isinstance(module, Formula) else None  # its `forward` takes any number
    traced = _OneLevelTracer().trace(module, operands)  # type: ignore[arg-type]
    graph = fx.Graph()  # one that does not remember the tracer's class
    graph.output(graph.graph_copy(traced, {}))
    twin = fx.GraphModule(module, graph, class_name)
    children_of(twin).clear()
    children_of(twin).update(children_of(module))
    vars(twin).update({name: value for name, value in vars(module).items() if name[0] != '_' or name == PATH_IN_SPACE})
    return twin


class _TraceableCell(Cell):
    """A cell whose `forward` has no branch, since a graph cannot hold one."""

    def forward(self, *inputs: Any) -> Any:
        is_one_list = hasattr(inputs[0], 'count') & (len(inputs) == 1)  # lists and tuples have it, and tensors do not
        listed = (inputs + (inputs,))[is_one_list - 1]  # noqa: RUF005 (the first input if so, else all of them)
        count = self.num_predecessors
        traceable_assert(len(listed) == count, f'The cell {self.label} takes {count} inputs.')
        given = [listed[index] for index in range(count)]
        states = given if self.preprocessor is None else tuple(self.preprocessor(given))
        return self._run_nodes([states[index] for index in range(count)], given)


def _cell_as_graph(cell: Cell) -> fx.GraphModule:
    traceable = copy.copy(cell)
    traceable.__class__ = _TraceableCell
    vars(traceable)[CHILDREN_TABLE] = dict(children_of(cell))
    for name in ('preprocessor', 'postprocessor'):
        function = vars(cell).get(name)  # a module would be among the children
        if function is not None:
            setattr(traceable, name, _as_module(function))
    twin = _as_graph(traceable, 'Cell')
    # TorchScript has no `*args`. Each `GraphModule` has a class of its own, which is not pickled.
    type(twin).__prepare_scriptable__ = lambda self: cell.__prepare_scriptable__()  # type: ignore[attr-defined]
    return twin


def _as_module(function: Callable[..., Any]) -> nn.Module:
    """A module that calls `function`, which a graph then need not look into."""
    module = nn.Module()
    module.forward = function
    return module
