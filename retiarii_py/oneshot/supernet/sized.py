"""A layer with `ValueChoice` arguments, in a supernet.

The layer keeps weights of the largest size. For each set of arguments there is a *twin*: the same layer built without
weights, which borrows slices of them for one call. So a path computes exactly what its candidate does.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..._util.torch_compat import MODULE_TABLES, NormBase, buffers_of, parameters_of
from ...nn.base import ChoiceModule
from ...profiler import on_meta
from ...space.decision import Chooser, Decision
from ...space.expressions import ValueChoiceX, every_combination, has_choices, resolve
from ...space.scan import decisions_in
from ...space.wrapper import is_space
from .adaptive_width import make_adaptive
from .masking import Group, groups_of, run_groups
from .selection import Selection, cannot_mix, cannot_share
from .slicing import cut, layer_sizes_of, tiled

_MAX_COMBINATIONS = 4096
_MAX_TWINS = 256

Arguments: TypeAlias = tuple[tuple, dict]
"""The arguments and keywords of a layer's constructor."""


def constructor_call(layer: nn.Module) -> tuple[Callable[..., nn.Module], Arguments] | None:
    """The constructor and the `(args, kwargs)` of a layer that has choices among them."""
    fields = vars(layer)
    if '_layer_arguments' in fields:
        real = next((vars(cls)['_real'] for cls in type(layer).__mro__ if '_real' in vars(cls)), type(layer))
        return real, fields['_layer_arguments']
    if 'trace_kwargs' not in fields or is_space(layer):
        return None
    arguments = fields['trace_args'], fields['trace_kwargs']
    return (fields['trace_symbol'], arguments) if has_choices(arguments) else None


def widest(decision: Decision) -> int:
    """The option that is likely to make the largest network."""
    if decision.kind == 'input':
        return decision.size - 1
    return max(range(decision.size), key=decision.candidates.__getitem__) if decision.numeric else 0


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters(remove_duplicate=False)), **dict(module.named_buffers())}


class _Loan(NamedTuple):
    """One tensor that a twin borrows."""

    name: str
    table: dict
    """The twin's table of parameters or buffers, where it goes."""
    owner: nn.Module
    key: str
    shape: torch.Size


class Twin:
    """A layer without weights, called with slices of those of `layer`."""

    def __init__(self, module: nn.Module, layer: nn.Module) -> None:
        self.module = module
        self.shapes = {name: tensor.shape for name, tensor in _tensors(module).items()}
        self._pairs = [(each, layer.get_submodule(name)) for name, each in module.named_modules()]
        self._loans: list[_Loan] = []
        for name, shape in self.shapes.items():
            path, _, key = name.rpartition('.')
            borrower = module.get_submodule(path)
            owner = layer.get_submodule(path)
            table = parameters_of(borrower) if key in parameters_of(borrower) else buffers_of(borrower)
            table[key] = None
            self._loans.append(_Loan(name, table, owner, key, shape))

    def __call__(self, args: tuple, kwargs: dict, masks: Mapping[str, Tensor] | None = None) -> Any:
        for twin, original in self._pairs:
            vars(twin)['training'] = original.training
            if isinstance(twin, NormBase):
                vars(twin).update(momentum=original.momentum, track_running_stats=original.track_running_stats)
        for name, table, owner, key, shape in self._loans:
            tensor = cut(owner, key, getattr(owner, key), shape)
            table[key] = tensor * masks[name].to(tensor.dtype) if masks and name in masks else tensor
        try:
            return self.module(*args, **kwargs)
        finally:
            for _, table, _, key, _ in self._loans:
                table[key] = None


class _Mixture(NamedTuple):
    """The decisions of a layer that are weighted, and the runs that mix them."""

    decisions: list[Decision]
    groups: list[Group]


class SizedLayer:
    """The forward pass of such a layer. Creating it grows the layer's weights in place.

    Args:
        layer: A module for which `constructor_call` has an answer.
        selection: The supernet's settings.
        follows_input: Whether its twins adapt to the width of their input.
    """

    def __init__(self, layer: nn.Module, selection: Selection, follows_input: bool) -> None:
        self.layer = layer
        self.selection = selection
        self.follows_input = follows_input
        call = constructor_call(layer)
        assert call is not None
        self.make, self.arguments = call
        self.decisions = decisions_in(self.arguments)
        self.kind = layer_sizes_of(layer)
        # What a subclass has added. Its twins share these, with the path's values for any choices.
        self._fields = {key: value for key, value in vars(layer).items() if isinstance(value, ValueChoiceX)}
        self._twins: dict[tuple[int, ...], Twin] = {}
        self._mixtures: dict[tuple[int | None, ...], _Mixture] = {}
        name = type(layer).__name__
        if isinstance(layer, LazyModuleMixin):
            raise cannot_share(self.decisions, f'it is an argument of a {name}, where a layer of known size is needed')
        if isinstance(layer, nn.RNNBase):
            raise cannot_share(self.decisions, f'the weights of an {name} cannot be sliced')
        self._subclassed = self.make is not type(layer) and '_layer_arguments' in vars(layer)
        inner = [] if self._subclassed else list(layer.modules())[1:]
        if any(isinstance(each, ChoiceModule) or constructor_call(each) for each in inner):
            raise cannot_share(self.decisions, f'it is an argument of a {name}, which holds further choices')
        self._grow()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), '_twins': {}, '_mixtures': {}}

    def _build(self, arguments: Arguments) -> nn.Module:
        """The layer for resolved `arguments`, without weights."""
        args, kwargs = arguments
        try:
            with on_meta():
                return self.make(*args, **kwargs)
        except (ValueError, AssertionError, ArithmeticError) as error:
            reason = f'{type(self.layer).__name__} refuses the combination {kwargs or args} ({error})'
            raise cannot_share(self.decisions, reason) from None

    def _grow(self) -> None:
        """Enlarge each tensor to hold any variant. New values come from the variant in which it is largest."""
        variants = {
            repr(each): each for each in (resolve(self.arguments, choose) for choose in _combinations(self.decisions))
        }
        parts = dict(self.layer.named_modules())
        shapes: dict[str, list[tuple[torch.Size, str]]] = {}
        for key, arguments in variants.items():
            module = self._build(arguments)
            if any(not isinstance(parts.get(name), type(each)) for name, each in module.named_modules()):
                raise cannot_share(self.decisions, f'it changes which modules a {type(self.layer).__name__} has')
            for name, tensor in _tensors(module).items():
                shapes.setdefault(name, []).append((tensor.shape, key))
        built: dict[str, dict[str, Tensor]] = {}
        for name, options in shapes.items():
            if len({len(shape) for shape, _ in options}) > 1:
                raise cannot_share(self.decisions, f'it changes the number of dimensions of {name}')
            _, key = max(options, key=lambda option: option[0].numel())
            if key not in built:
                args, kwargs = variants[key]
                built[key] = _tensors(self.make(*args, **kwargs))
            path, _, attribute = name.rpartition('.')
            _enlarge(parts[path], attribute, built[key][name], [shape for shape, _ in options])

    def _twin(self, arguments: Arguments, choose: Chooser) -> Twin:
        module = self._build(arguments)
        twin = Twin(module, self.layer)
        if self._subclassed:
            module.__class__ = type(self.layer)
            own = {**vars(self.layer), **resolve(self._fields, choose)}
            vars(module).update({key: own[key] for key in own.keys() - vars(module).keys() - {'forward'}})
            for table in MODULE_TABLES:
                vars(module)[table] = ChainMap(vars(module)[table], vars(self.layer)[table])
        if self.follows_input:
            make_adaptive(module)
        return twin

    def _path_twin(self) -> Twin:
        """The twin for the selected path. The latest are kept."""
        key = tuple(map(self.selection.index, self.decisions.values()))
        if key not in self._twins:
            if len(self._twins) >= _MAX_TWINS:
                del self._twins[next(iter(self._twins))]
            self._twins[key] = self._twin(resolve(self.arguments, self.selection.index), self.selection.index)
        return self._twins[key]

    def _mixture(self) -> _Mixture:
        """That of the labels that are weighted now, with the others at their one option. The latest are kept."""
        settings = [self.selection[label] for label in self.decisions]
        key = tuple(setting if isinstance(setting, int) else None for setting in settings)
        if key not in self._mixtures:
            if len(self._mixtures) >= _MAX_TWINS:
                del self._mixtures[next(iter(self._mixtures))]
            fixed = {label: index for label, index in zip(self.decisions, key, strict=True) if index is not None}
            self._mixtures[key] = self._new_mixture(fixed)
        return self._mixtures[key]

    def _new_mixture(self, fixed: Mapping[str, int]) -> _Mixture:
        def weighted_in(value: object) -> dict[str, Decision]:
            return {label: decision for label, decision in decisions_in(value).items() if label not in fixed}

        def with_fixed(choose: Chooser) -> Chooser:
            return lambda decision: fixed[decision.label] if decision.label in fixed else choose(decision)

        args, kwargs = self.arguments
        inputs = self.kind.inputs
        if inputs in kwargs and inputs != self.kind.outputs and not has_choices(kwargs.get('groups')):
            # The layer before has masked its outputs.
            sizes = [resolve(kwargs[inputs], with_fixed(each)) for each in _combinations(weighted_in(kwargs[inputs]))]
            kwargs = {**kwargs, inputs: max(sizes, key=_count)}
        decisions = weighted_in((args, kwargs))
        if math.prod(decision.size for decision in decisions.values()) > _MAX_COMBINATIONS:
            raise cannot_mix(self.decisions, f'one layer depends on over {_MAX_COMBINATIONS} combinations of them')
        combinations = list(map(with_fixed, every_combination(decisions)))
        groups = groups_of(self.kind, (args, kwargs), combinations, lambda each: self._twin(each, with_fixed(widest)))
        return _Mixture(list(decisions.values()), groups)

    def _is_mixed(self) -> bool:
        return any(isinstance(self.selection[label], Tensor) for label in self.decisions)

    def refresh(self) -> None:
        """Build the twins for the selection, and let attributes such as `in_features` show its sizes."""
        if self._is_mixed():
            _, groups = self._mixture()
            twin = groups[-1].twin  # the widest
        else:
            twin = self._path_twin()
        fields = vars(twin.module)
        vars(self.layer).update({key: fields[key] for key in (self.kind.inputs, self.kind.outputs) if key in fields})

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self._is_mixed():
            return self._path_twin()(args, kwargs)
        decisions, groups = self._mixture()
        return run_groups(self.kind, groups, self.selection.joint(decisions), list(self.decisions), args, kwargs)


def _combinations(decisions: Mapping[str, Decision]) -> list[Chooser]:
    """All the ways to choose, or the extreme ones if they are many."""
    if math.prod(decision.size for decision in decisions.values()) > _MAX_TWINS:
        return [widest, lambda decision: 0, lambda decision: decision.size - 1]
    return list(every_combination(decisions))


def _count(size: int | tuple[int, ...]) -> int:
    return size if isinstance(size, int) else math.prod(size)


def _enlarge(owner: nn.Module, key: str, new: Tensor, shapes: list[torch.Size]) -> None:
    """Make `owner`'s tensor hold any of `shapes`. It stays the same object, so optimizers and tied layers follow."""
    old = getattr(owner, key, None)
    shape = tuple(map(max, zip(*shapes, *([] if old is None else [old.shape]), strict=True)))
    values = tiled(new.detach(), shape)
    if old is None:
        setattr(owner, key, nn.Parameter(values) if isinstance(new, nn.Parameter) else values)
    elif old.shape != shape:
        constant = old.numel() > 1 and not old.is_meta and bool(old.min() == old.max())  # such as a zeroed last layer
        old.data = (tiled(old.detach().cpu(), shape) if constant else values).to(old, copy=True)
