"""Traces a model's Python code with `MetaProxy` inputs."""

from __future__ import annotations

import dataclasses
import gc
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.fx.proxy import Scope, TraceError, TracerBase

from ..._util.calls import Function
from ..._util.frames import user_line
from ..._util.state import ModuleState, preserved_random_state, python_draws
from ..._util.torch_compat import (
    HOOK_TABLES,
    SET_GRAD_ENABLED,
    buffers_of,
    current_saved_tensors_hooks,
    needs_values,
    no_torch_function,
    parameters_of,
    set_forward_grad_enabled,
    tree_leaves,
    tree_map,
    version_of,
)
from . import runtime
from .examples import OnTwins
from .patches import Patches
from .proxy import MetaProxy, Unknown

_STACKS = (nn.Sequential, nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder)
# Autocast and real kernels can answer these differently than a meta tensor does.
_UNRELIABLE = {'dtype', 'stride', 'is_contiguous', 'element_size', 'type', 'requires_grad'}
_TRACED_PROPERTIES = {'device', 'data', 'T', 'mT', 'H', 'mH', 'real', 'imag'}
_READS_VALUES = {'__bool__', '__int__', '__float__', '__index__', 'tolist', 'numpy', '__array__'}
_READS_SHAPE = {'size', 'dim', 'numel', 'is_floating_point', '__len__', '__hash__'}


class Opaque(TraceError):
    """The module being traced does something that a graph cannot hold, but calling it as a whole would."""


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    return 'forward' in vars(module) or any(vars(module)[name] for name in HOOK_TABLES)


class _Contexts(NamedTuple):
    """The blocks that code can open and that a graph cannot hold."""

    autocast_depth: int
    saved_tensors_hooks: object

    @classmethod
    def now(cls) -> _Contexts:
        torch.autocast_increment_nesting()  # the depth can only be read by changing it
        return cls(torch.autocast_decrement_nesting(), current_saved_tensors_hooks())


class _IndexProbe(NamedTuple):
    """A call of `__index__` on a proxy: where it came from, and the check that it added to the graph."""

    frame: int
    instruction: int
    check: Node


class MetaTracer(TracerBase):
    """One attempt to trace `root`. Modules of the `opaque` classes are called as a whole, like torch's own layers.

    A `strict` trace must be able to stand in for the model in training: it refuses code with effects that a graph
    would freeze or drop (hooks, attribute updates, Python's random numbers). After a failure, `culprit` is the
    innermost module that was being traced.
    """

    def __init__(self, root: nn.Module, device: torch.device, opaque: set[type], strict: bool) -> None:
        self.root = root
        self.graph = Graph()
        self.scope = Scope('', None)
        self.module_stack = OrderedDict()
        self.node_name_to_scope = {}
        self.examples: dict[Node, Any] = {}
        """What each node gives for the example inputs, with meta tensors for tensors."""
        self.writes: dict[Node, list[torch.Tensor]] = {}
        """The examples that each node changes in place."""
        self.targets: dict[str, Any] = {}
        """The module or tensor behind each `call_module` and `get_attr` node."""
        self.proxies: list[weakref.ref[MetaProxy]] = []
        self.culprit = root
        self.recording = False
        self._device = device
        self._opaque = opaque
        self._strict = strict
        self._paths = _paths_by_id(root)
        self._attributes: dict[int, Node] = {}
        self._constants: set[Node] = set()
        self._unreliable: set[Node] = set()
        self._probes: list[_IndexProbe] = []
        self._grad_enabled = True
        self._suspended: Node | None = None
        self._twins = OnTwins()
        self._patches = Patches(self)

    def placeholder(self, name: str, value: object) -> MetaProxy:
        """Adds an input that is like `value`."""
        node = self.create_node('placeholder', name, (), {})
        self.examples[node] = tree_map(lambda v: self._twins.twin(v) if isinstance(v, torch.Tensor) else v, value)
        return MetaProxy(node, self, self.examples[node])

    def trace(self, call: Callable[[], object]) -> None:
        """Records what `call` does with the placeholders, and leaves the model as it was."""
        state = ModuleState(self.root.modules())
        try:
            with preserved_random_state(), torch.enable_grad(), self._patches:
                self._outer_contexts = _Contexts.now()
                self.recording = True
                self._patches.shadow_builtins(self.root)
                result = self._through(self.root, call)
                self._follow_grad_mode()
                self.create_node('output', 'output', (self.create_arg(result),), {})
        finally:
            self.recording = False
            state.restore()

    def leaked(self) -> bool:
        """Whether the traced code stored a proxy somewhere that outlives the trace."""
        if any(proxy() is not None for proxy in self.proxies):
            gc.collect()
        return any(proxy() is not None for proxy in self.proxies)

    def module_called(self, module: nn.Module, call: Function, args: tuple, kwargs: dict) -> object:
        """Stands in for `module(*args, **kwargs)`, where `call` is the real `Module.__call__`."""
        if not self.recording:
            return self._unobserved(module, args, kwargs)
        path = self._paths.get(id(module))
        if path and self._is_leaf(module):
            self.targets[path] = module
            return self.record('call_module', path, args, kwargs)
        self._patches.shadow_builtins(module)
        # Global hooks, such as a memory tracker's, watch real runs and are not shown proxies.
        run = partial(call, module) if has_hooks(module) else module.forward
        if not path:
            return run(*args, **kwargs)
        outer = self.scope
        self.scope = Scope(path, type(module))
        self.module_stack[path] = (path, type(module))
        result = self._through(module, lambda: run(*args, **kwargs))
        self.module_stack.pop(path, None)
        self.scope = outer
        return result

    def _unobserved(self, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        """Calls a module for its example. Its hooks are not shown meta tensors, unless they make its parameters."""
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            raise TraceError(f'{type(module).__name__} has no parameters yet. Call the model once before tracing it.')
        return module.forward(*args, **kwargs)

    def _is_leaf(self, module: nn.Module) -> bool:
        if type(module) in self._opaque or (self._strict and has_hooks(module)):
            return True
        builtin = type(module).__module__.startswith(('torch.nn', 'torch.ao.nn'))
        return builtin and not isinstance(module, _STACKS if self._strict else nn.Sequential)

    def _through(self, module: nn.Module, call: Callable[[], object]) -> Any:
        """Traces `call`, which runs `module`. If it raises, `module` stays the culprit."""
        outer = self.culprit
        self.culprit = module
        if not self._strict or isinstance(module, nn.Sequential):
            result = call()
        else:
            state = ModuleState([module])
            draws = python_draws()
            result = call()
            if any(True for _ in state.changed()) or python_draws() != draws:
                raise Opaque(f"{type(module).__name__}.forward sets attributes or draws Python's random numbers")
        self.culprit = outer
        return result

    def assigning(self, module: nn.Module, name: str, value: object) -> None:
        """The traced code is about to set an attribute of a module."""
        if self._strict and id(module) in self._paths and getattr(module, name, Unknown) is not value:
            raise Opaque(f'A graph cannot set the attribute {name!r} of a module: {user_line()}')

    def function_applied(self, apply: Function, args: tuple, kwargs: dict) -> object:
        """Stands in for the `forward` of an autograd function, inside which torch has turned gradients off."""
        torch.set_grad_enabled(self._grad_enabled)  # `apply` puts it back
        with set_forward_grad_enabled(True):
            return self.record('call_function', apply, args, kwargs)

    def record_call(self, func: Function, args: tuple, kwargs: dict) -> object:
        """Stands in for a torch function."""
        name = getattr(func, '__name__', '')
        if name == SET_GRAD_ENABLED:
            self._grad_enabled = args[0]
            return func(*args, **kwargs)
        if name == '__set__':
            raise Opaque(f"Setting a tensor's `{_property_name(func)}` cannot be traced: {user_line()}")
        symbolic = any(type(leaf) is MetaProxy for leaf in tree_leaves((args, kwargs)))
        if name == '__get__':
            attribute = _property_name(func)
            if attribute in _TRACED_PROPERTIES:
                return self.record('call_function', getattr, (args[0], attribute), {})
            return func(*args)
        if name in _READS_VALUES and not symbolic:
            raise self._value_error()
        func = self._patches.original(func)
        if torch.overrides.is_tensor_method_or_property(func):
            if name in _READS_SHAPE and not symbolic:
                return func(*args, **kwargs)
            return self.record('call_method', name, args, kwargs)
        if func is torch.device and not symbolic:
            return func(*args, **kwargs)
        return self.record('call_function', func, args, kwargs)

    def create_proxy(self, kind: str, target: Any, args: tuple, kwargs: dict, *_: object, **__: object) -> Any:
        """How `torch.fx.Proxy`'s operators reach the tracer."""
        return self.record(kind, target, args, kwargs)

    def record(self, kind: str, target: Any, args: tuple, kwargs: dict) -> Any:
        """Adds a node, works out its example, and returns what the traced code should go on with."""
        if not self.recording:  # a proxy that outlived its trace
            args, kwargs = tree_map(lambda v: v.meta if type(v) is MetaProxy else v, (args, kwargs))
            return self._function(kind, target)(*args, **kwargs)
        if self._in_untraceable_block():
            raise Opaque(f'A graph cannot hold an autocast or checkpoint block: {user_line()}')
        self.recording = False
        try:
            self._follow_grad_mode()
            node = self.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs))  # type: ignore[arg-type]
            example = self.examples[node] = self._evaluate(node)
        finally:
            self.recording = True
        if example is None:
            return None
        if node in self.writes and args and isinstance(args[0], torch.Tensor) and example is self._twins.twin(args[0]):
            return args[0]  # so that `self.steps += 1` stores the buffer, not a proxy
        return MetaProxy(node, self, example)

    def _in_untraceable_block(self) -> bool:
        now = _Contexts.now()
        if now.autocast_depth != self._outer_contexts.autocast_depth:
            return True
        return self._strict and now.saved_tensors_hooks != self._outer_contexts.saved_tensors_hooks

    def create_node(self, kind: str, target: Any, args: tuple, kwargs: dict, *rest: Any, **options: Any) -> Node:
        """Also notes which module the node belongs to."""
        node = super().create_node(kind, target, args, kwargs, *rest, **options)
        node.meta['module'] = target if kind == 'call_module' else self.scope.module_path
        if getattr(target, '__module__', None) == runtime.__name__:
            node.meta['is_wrapped'] = True
        return node

    def create_arg(self, a: Any) -> Any:
        """Turns a Python value into what a node holds for it."""
        if isinstance(a, torch.Tensor):
            return self._attributes.get(id(a)) or self._attribute(a)
        if isinstance(a, torch.Size):
            return tuple(a)
        if isinstance(a, np.generic):
            return a.item()
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            fields = {field.name: getattr(a, field.name) for field in dataclasses.fields(a) if field.init}
            return self._built(type(a), (), fields)
        if isinstance(a, tuple) and hasattr(a, '_fields'):
            return self._built(type(a), tuple(a), {})
        if isinstance(a, dict) and type(a) is not dict:
            return self._built(type(a), (dict(a),), {})
        try:
            return super().create_arg(a)
        except NotImplementedError:
            raise Opaque(f'A graph cannot hold a {type(a).__name__}: {user_line()}') from None

    def _built(self, cls: type, args: tuple, kwargs: dict) -> Node:
        node = self.create_node('call_function', cls, self.create_arg(args), self.create_arg(kwargs))
        self.examples[node] = self._evaluate(node)
        return node

    def _attribute(self, tensor: torch.Tensor) -> Node:
        path = self._paths.get(id(tensor))
        if path is None and self._strict:
            raise Opaque(f'This tensor is no parameter, buffer or attribute of the model: {user_line()}')
        node = self.create_node('get_attr', path or f'_constant{len(self._constants)}', (), {})
        if path is None:
            self._constants.add(node)
        self._attributes[id(tensor)] = node
        self.targets[str(node.target)] = tensor
        self.examples[node] = self._twins.twin(tensor)
        return node

    def _function(self, kind: str, target: Any) -> Function:
        if kind == 'call_method':
            return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
        return self.targets[target] if kind == 'call_module' else target

    def _evaluate(self, node: Node) -> Any:
        """The example of `node`, from those of its inputs."""
        inputs = node.all_input_nodes
        if any(self.examples[source] is Unknown for source in inputs):
            return Unknown
        args, kwargs = thaw(map_arg((node.args, node.kwargs), self.examples.__getitem__))
        asked = args[1] if node.target is getattr else node.target
        if node.target is getattr and isinstance(args[0], torch.Tensor):
            if asked == 'device':
                return self._device
            if asked in ('is_cuda', 'is_cpu', 'is_meta'):
                return asked == f'is_{self._device.type}'
        leaves = tree_leaves((args, kwargs))
        with no_torch_function():
            versions = [(leaf, version_of(leaf)) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        try:
            with self._twins:
                example = self._function(node.op, node.target)(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if not needs_values(error):
                raise
            return Unknown
        if node.op == 'call_module' and list(map(id, tree_leaves((args, kwargs)))) != list(map(id, leaves)):
            raise Opaque(f'{node.target} changes a list or dict that it is given: {user_line()}')
        self._note_writes(node, versions)
        if not isinstance(example, torch.Tensor) and (asked in _UNRELIABLE or self._unreliable.intersection(inputs)):
            self._unreliable.add(node)
        return example

    def _note_writes(self, node: Node, versions: list[tuple[torch.Tensor, int]]) -> None:
        """Notes which of its arguments `node` changed, given their versions before it ran."""
        with no_torch_function():
            written = [tensor for tensor, version in versions if version_of(tensor) != version]
        if not written:
            return
        self.writes[node] = written
        if any(self.examples[constant] is tensor for tensor in written for constant in self._constants):
            raise Opaque(f'This writes to a tensor that the model neither holds nor makes with torch: {user_line()}')

    def _follow_grad_mode(self) -> None:
        """Adds a node where the traced code has entered or left a `no_grad` block since the last one."""
        if torch.is_grad_enabled() and self._suspended is not None:
            self.examples[self.create_node('call_function', runtime.resume_grad, (self._suspended,), {})] = None
            self._suspended = None
        elif not torch.is_grad_enabled() and self._suspended is None:
            self._suspended = self.create_node('call_function', runtime.suspend_grad, (), {})
            self.examples[self._suspended] = True

    def may_vary(self, proxy: MetaProxy, attribute: str) -> bool:
        """Whether autocast could change an attribute that would otherwise be fixed in the trace."""
        computed = proxy.node.op != 'placeholder' and isinstance(proxy.meta, torch.Tensor)
        return self._strict and attribute == 'dtype' and computed and proxy.meta.is_floating_point()

    def specialize(self, proxy: MetaProxy, convert: Callable[[Any], Any] | None) -> Any:
        """The definite value of `proxy`, or its `bool` or `len`. The graph will check that it is the same again."""
        if proxy.meta is Unknown or (isinstance(proxy.meta, torch.Tensor) and convert is not len):
            raise self._value_error()
        with no_torch_function():
            value = convert(proxy.meta) if convert else proxy.meta
        if not self.recording or (convert is len and _has_fixed_length(proxy.node, proxy.meta)):
            return value
        if self._strict and proxy.node in self._unreliable:
            raise Opaque(f'This depends on how a tensor is stored, which only a real run can tell: {user_line()}')
        checked = self.record('call_function', runtime.length, (proxy,), {}) if convert is len else proxy
        self.record('call_function', runtime.expect, (checked, value, user_line()), {})
        return value

    def probe(self, proxy: MetaProxy, caller: FrameType) -> Any:
        """`specialize` for `__index__`, which torch also calls just to see whether an argument is an integer."""
        value = self.specialize(proxy, None)
        if self.recording:
            self._probes.append(self._probe_at(caller))
        return value

    def drop_probes(self, caller: FrameType) -> None:
        """Torch is passing on the call that `caller` made with its proxies intact, so it did not use their values."""
        while self._probes:
            probe = self._probes.pop()
            if probe == self._probe_at(caller):
                self.graph.erase_node(probe.check)

    def _probe_at(self, caller: FrameType) -> _IndexProbe:
        return _IndexProbe(id(caller), caller.f_lasti, next(iter(reversed(self.graph.nodes))))

    def _value_error(self) -> TraceError:
        return TraceError(
            f"{user_line()} needs a tensor's value, but a trace knows only shapes and types. Branch on those, or "
            'use torch.where.'
        )


def _property_name(accessor: Any) -> str:
    """The name of the tensor property whose `__get__` or `__set__` a function mode was shown."""
    return accessor.__self__.__name__


def _paths_by_id(root: nn.Module) -> dict[int, str]:
    """The first dotted path of each module and tensor in `root`."""
    paths: dict[int, str] = {}
    for path, module in root.named_modules():
        paths.setdefault(id(module), path)
        for name, value in (*parameters_of(module).items(), *buffers_of(module).items(), *vars(module).items()):
            if isinstance(value, torch.Tensor):
                paths.setdefault(id(value), f'{path}.{name}' if path else name)
    return paths


def _has_fixed_length(node: Node, example: object) -> bool:
    if isinstance(example, torch.Tensor):
        return False
    return node.op == 'call_module' or node.target is operator.getitem or type(example) not in (tuple, list)


def thaw(value: Any) -> Any:
    """`value` with ordinary lists and dicts in place of torch.fx's immutable ones."""
    if type(value) is tuple:
        return tuple(map(thaw, value))
    if isinstance(value, torch.fx.immutable_collections.immutable_list):
        return list(map(thaw, value))
    if isinstance(value, torch.fx.immutable_collections.immutable_dict):
        return {key: thaw(item) for key, item in value.items()}
    return value
