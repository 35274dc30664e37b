"""A model that follows a plan: the same object in all but its `forward`."""

from __future__ import annotations

import copy
import functools
import logging
import warnings
import weakref
from collections.abc import Hashable
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._util.state import patched
from .._util.tensors import map_tensors
from .._util.torch_compat import REPLICATE_METHOD, is_exporting, never_compiled, tree_leaves
from .plan import Plan, module_path
from .runtime.program import Program, trace
from .runtime.recomputation import PassHistory
from .runtime.submodules import run_submodules
from .runtime.trace_key import input_sizes, trace_key

Model = TypeVar('Model', bound=nn.Module)

_logger = logging.getLogger(__name__)

_MOST_PROGRAMS = 16
_planned_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


class Programs:
    """A model's latest traces. It is traced again when its mode, its settings or the kind of input changes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Program | None] = {}
        self.history = PassHistory()
        """What its passes have shown, traced or not."""

    def get(self, model: nn.Module, args: tuple, kwargs: dict) -> Program | None:
        """The program for this call, or `None` after a warning if it cannot be traced."""
        any_size_key = trace_key(model, args, kwargs)
        known = self._known
        for key in (any_size_key, (any_size_key, input_sizes(args, kwargs))):
            if key in known:
                return known[key]
        program = None
        try:
            program = Program(trace(model, args, kwargs))
        except Exception as error:  # tracing runs the user's code, which may raise anything
            _logger.debug('%s cannot be traced.', type(model).__name__, exc_info=True)
            warnings.warn(
                f'This call of {type(model).__name__} runs without its checkpointing plan, because it cannot be '
                f'traced: {error}',
                stacklevel=2,
            )
        self.add(model, args, kwargs, program)
        return program

    def add(self, model: nn.Module, args: tuple, kwargs: dict, program: Program | None) -> None:
        """Remembers the program for calls like this one."""
        key = trace_key(model, args, kwargs)
        if program is None or program.depends_on_sizes:
            key = (key, input_sizes(args, kwargs))
        latest = list(self._known.items())[1 - _MOST_PROGRAMS :]
        self._known = dict([*latest, (key, program)])  # a new dict, since data-parallel threads may be reading

    def hide_blocks(self) -> bool:
        """Whether a trace had to call as a whole some module that a plan over submodules could look into."""
        return any(program.hides_blocks for program in self._known.values() if program)


def initialize_lazy_layers(model: nn.Module, args: tuple, kwargs: dict) -> None:
    """Gives lazy layers their weights in a pass of their own, since a checkpoint would repeat that first call."""
    if not any(isinstance(module, LazyModuleMixin) and module.has_uninitialized_params() for module in model.modules()):
        return
    args, kwargs = map_tensors(torch.clone, (args, kwargs))
    with patched((module, 'training', False) for module in model.modules()), torch.no_grad():
        model.forward(*args, **kwargs)


def apply_plan(model: Model, plan: Plan) -> Model:
    """Returns a module that trains as `model` does, within the plan's memory.

    It is an instance of the model's class and shares all its state, so training one trains both. `model` itself
    goes on running without the plan, and is what comes back if the plan recomputes nothing.

    Args:
        model: A module of the architecture that was planned. Any plan that it has is replaced.
        plan: From `find_plan` or `Plan.from_json`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'apply_plan takes a torch.nn.Module, not {type(model).__name__}')
    if not isinstance(plan, Plan):
        raise TypeError(f'apply_plan takes a Plan, not {type(plan).__name__}. Plan.from_json reads a stored one.')
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    for segment in plan.segments:
        for path in map(module_path, (segment.first, segment.last)):
            if path not in paths:
                raise ValueError(f'The plan is for another architecture: {type(model).__name__} has no module {path!r}')
    return follow(unplanned(model), plan) if plan.segments else unplanned(model)


def follow(model: Model, plan: Plan, programs: Programs | None = None) -> Model:
    """`apply_plan` without its checks. Pickles of planned models name this function."""
    cls = _planned_classes.get(type(model)) or _planned_class(type(model))
    _planned_classes[type(model)] = cls
    planned = _sharing_state(cls, model)
    object.__setattr__(planned, '_checkpointing', (model, plan, programs or Programs()))
    return planned


def unplanned(model: Model) -> Model:
    """The model that a plan was applied to, or `model` if it has none."""
    return getattr(model, '_checkpointing', (model,))[0]


def _sharing_state(cls: type, model: nn.Module) -> Any:
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, '__dict__', vars(model))
    return twin


def _is_being_captured(args: tuple, kwargs: dict) -> bool:
    symbolic = any(isinstance(leaf, torch.fx.Proxy) for leaf in tree_leaves((args, kwargs)))
    return symbolic or torch.jit.is_tracing() or is_exporting()


@never_compiled
def _run(model: nn.Module, plan: Plan, programs: Programs, args: tuple, kwargs: dict) -> object:
    initialize_lazy_layers(model, args, kwargs)
    if plan.over == 'modules':
        return run_submodules(model, plan.segments, programs.history, args, kwargs)
    program = programs.get(model, args, kwargs)
    if program is None:
        return model.forward(*args, **kwargs)
    return program.run(model, plan.segments, programs.history, args, kwargs)


def _planned_class(base: Any) -> type:
    """A subclass of `base` that goes by its name, and whose `forward` follows a plan."""

    class Planned(base):
        __slots__ = ('_checkpointing',)  # outside `__dict__`, which belongs to the unplanned model too

        @functools.wraps(base.forward)
        def forward(self, /, *args: object, **kwargs: object) -> object:
            checkpointing = getattr(self, '_checkpointing', None)  # a slice of a Sequential has none
            if checkpointing is None or not torch.is_grad_enabled() or _is_being_captured(args, kwargs):
                return super().forward(*args, **kwargs)
            model, plan, programs = checkpointing
            return _run(model, plan, programs, args, kwargs)

        def _unplanned(self) -> tuple[nn.Module, Plan, Programs]:
            return getattr(self, '_checkpointing', None) or (_sharing_state(base, self), Plan(0, 0, 0), Programs())

        def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
            return follow, self._unplanned()[:2]

        def __deepcopy__(self, memo: dict) -> nn.Module:
            model, plan, programs = self._unplanned()
            return follow(copy.deepcopy(model, memo), plan, programs)

        def _planned_replica(self) -> nn.Module:
            model, plan, programs = self._unplanned()
            return follow(getattr(model, REPLICATE_METHOD)(), plan, programs)

    setattr(Planned, REPLICATE_METHOD, Planned._planned_replica)
    for name in ('__name__', '__qualname__', '__module__', '__doc__'):
        setattr(Planned, name, getattr(base, name))
    return Planned
