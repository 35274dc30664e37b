"""`@model_wrapper`: the constructor of a search space, run unfixed or for one sample."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import SampleError, SpaceError, UndecidedChoiceError
from .blueprint import REQUEST, Blueprint
from .branches import Blueprints
from .construction import CONSTRUCTION, FIXED, Construction, Reservations, current, fixed_index, is_fixed, missing_label
from .context import ContextStack, hidden, peek
from .decision import following
from .expressions import ValueChoiceX, resolve
from .fixing import note_built
from .guards import Branching
from .labels import NAMESPACE, ModelNamespace
from .lightning_checkpoints import SAMPLE_FIELD, is_lightning_module, keep_sample_in_checkpoints
from .misuse import explaining_misuse
from .outside_changes import note_weights, refusing_edits_of_shared
from .scan import decisions_in, is_space_instance
from .structure import Args, Kwargs, fresh, is_module
from .tracing import remember_call

if TYPE_CHECKING:
    import torch

BLUEPRINTS = 'blueprints'
"""The context that lends a fixed build the unfixed builds that its search space has made already."""

_BUILDING = 'module under construction'
_Space = TypeVar('_Space', bound=Callable[..., Any])


class Unbuilt:
    """Marks the stand-in for a layer whose constructor failed in a fixed build, where it may yet go unchosen."""

    error: Exception


class _ClassItself:
    """`__wrapped__` of a class that is changed in place."""

    def __get__(self, instance: object, owner: type) -> type:
        # Before Python 3.11.9, `inspect.unwrap` follows the attribute on classes too, and would go round for ever.
        if instance is not None or sys._getframe(1).f_globals is vars(inspect):
            raise AttributeError('__wrapped__')
        return owner


def model_wrapper(cls: _Space) -> _Space:
    """Make a module class, or a function that returns a module, a search space.

    That scopes its automatic labels and remembers its arguments. A class is changed in place, so it pickles and
    `super()` works as before. Its subclasses are spaces too. What a function returns keeps its own type.

    Args:
        cls: A subclass of `torch.nn.Module` whose constructor makes choices, or such a function.

    Example:
        >>> from retiarii_py import fixed_arch, nn
        >>> @model_wrapper
        ... class Net(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nn.Linear(8, nn.ValueChoice([16, 32], label='width'))
        >>> with fixed_arch({'width': 32}):
        ...     Net().layer
        Linear(in_features=8, out_features=32, bias=True)
    """
    import torch

    if inspect.isfunction(cls):
        return cls if is_space(cls) else _wrap_function(cls)
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise TypeError(f'@model_wrapper goes on a subclass of torch.nn.Module or on a function, not on {cls!r}.')
    space: Any = cls
    if not is_space(space):
        own_hook = vars(space).get('__init_subclass__')

        def __init_subclass__(subclass: type, **kwargs: object) -> None:
            hook = own_hook.__get__(None, subclass) if own_hook else super(space, subclass).__init_subclass__  # type: ignore[arg-type]
            hook(**kwargs)
            _wrap_constructor(subclass)

        space.__init_subclass__ = classmethod(__init_subclass__)
        space.__wrapped__ = _ClassItself()
        space._is_model_wrapper = True
    _wrap_constructor(space)
    return cls


def is_space(model: object) -> bool:
    """Whether `model`, a class, a function or what either gives unfixed, has `@model_wrapper`."""
    return getattr(model, '_is_model_wrapper', False) if isinstance(model, type) else is_space_instance(model)


def _wrap_function(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def space(*args: object, **kwargs: object) -> torch.nn.Module:
        return _call(space, function, args, kwargs)

    space._is_model_wrapper = True  # type: ignore[attr-defined]
    return space


def _call(space: Callable[..., Any], function: Callable[..., Any], args: Args, kwargs: Kwargs) -> torch.nn.Module:
    """Run the `function` inside `space`. A candidate is left as it is returned, with no trace of this package."""
    given_args = fresh(args)
    given_kwargs = fresh(kwargs)

    def construct() -> torch.nn.Module:
        with ModelNamespace():
            call_args, call_kwargs = resolve((args, kwargs), fixed_index) if is_fixed() else (args, kwargs)
            model = function(*call_args, **call_kwargs)
        if not is_module(model):
            raise SpaceError(
                f'{space.__name__} has @model_wrapper, so it must return a module, not a {type(model).__name__}.'
            )
        return model

    if current() is not None:  # a space inside another is a part of that one's construction
        return construct()
    if is_fixed():
        return _build_outermost(space, given_args, given_kwargs, construct)
    with refusing_edits_of_shared(function, args, kwargs):
        model = _build_outermost(space, given_args, given_kwargs, construct)
    remember_call(model, space, None, given_args, given_kwargs)
    vars(model)['_is_model_wrapper'] = True
    return model


def _wrap_constructor(cls: Any) -> None:
    if is_lightning_module(cls):
        keep_sample_in_checkpoints(cls)
    init = cls.__init__
    if getattr(init, '_opens_scope', False):
        return

    @functools.wraps(init)
    def __init__(self: torch.nn.Module, *args: object, **kwargs: object) -> None:
        _construct(self, init, args, kwargs)

    __init__._opens_scope = True  # type: ignore[attr-defined]
    __init__.__signature__ = inspect.signature(init)  # type: ignore[attr-defined]  # `getfullargspec` does not unwrap
    cls.__init__ = __init__


def _construct(model: torch.nn.Module, init: Callable[..., None], args: Args, kwargs: Kwargs) -> None:
    """Run `init`, the constructor of a space, in the way that the open contexts ask for."""
    if peek(_BUILDING) is model:  # a subclass calling `super().__init__`
        init(model, *args, **kwargs)
        return
    # The constructor may edit its arguments, and later builds need them as they were given.
    given_args = fresh(args)
    given_kwargs = fresh(kwargs)

    def construct() -> torch.nn.Module:
        with ContextStack(_BUILDING, model), ModelNamespace():
            call_args, call_kwargs = resolve((args, kwargs), fixed_index) if is_fixed() else (args, kwargs)
            init(model, *call_args, **call_kwargs)
        remember_call(model, type(model), init, given_args, given_kwargs)
        return model

    if current() is not None:  # a space inside another is a part of that one's construction
        construct()
        return
    _build_outermost(type(model), given_args, given_kwargs, construct)
    if is_fixed() and is_lightning_module(type(model)):
        vars(model)[SAMPLE_FIELD] = dict(peek(FIXED))


def _build_outermost(
    space: Callable[..., Any], args: Args, kwargs: Kwargs, construct: Callable[[], torch.nn.Module]
) -> torch.nn.Module:
    """Run `construct`, which stands for `space(*args, **kwargs)`, unfixed or for the sample that is fixed."""
    sample = peek(FIXED)
    requested = peek(REQUEST)
    blueprints = peek(BLUEPRINTS)
    with hidden(NAMESPACE, REQUEST, BLUEPRINTS):
        if sample is None:
            model = _build_unfixed(construct, requested or Construction(None))
            if requested is None:  # the user's own instance
                note_weights(model, args, kwargs)
            return model
        model = _FixedBuild(sample, blueprints or Blueprints(space, args, kwargs)).run(construct)
        note_built(model)
        return model


def _build_unfixed(construct: Callable[[], torch.nn.Module], construction: Construction) -> torch.nn.Module:
    with ContextStack(CONSTRUCTION, construction), explaining_misuse(construction.decisions):
        model = construct()
    vars(model)['_blueprint'] = Blueprint.of(model, construction)
    return model


class _FixedBuild:
    """One candidate's construction, which consults the unfixed build only when it has to."""

    def __init__(self, sample: Mapping[str, object], blueprints: Blueprints) -> None:
        self.sample = sample
        self.blueprints = blueprints
        self.construction = Construction(sample, unfixed_reservations=self._reservations)

    def run(self, construct: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        with ContextStack(CONSTRUCTION, self.construction):
            try:
                model = construct()
                _settle_leftovers(model)
            except SampleError:
                raise
            except Exception:
                self._check_missing_labels()  # a placeholder may be the cause
                raise
        self._check_missing_labels()
        if self.construction.decisions and self._blueprint and self._blueprint.failure:
            raise SampleError(
                f'The sample lacks {list(self.construction.decisions)}, and no search can find them: with these values '
                f'of its ModelParameterChoices and the other choices undecided, the constructor raises '
                f'{self._blueprint.failure}'
            )
        return model

    @functools.cached_property
    def _blueprint(self) -> Blueprint | None:
        try:
            return self.blueprints.select(following(self.sample))[0]
        except UndecidedChoiceError:  # this class can only be built fixed
            return None

    def _reservations(self) -> Reservations:
        return self._blueprint.reservations if self._blueprint else {}

    def _check_missing_labels(self) -> None:
        """Raise `SampleError` if a label that took a placeholder is one that the candidate uses."""
        missing = self.construction.decisions
        if not missing:
            return
        blueprint = self._blueprint or Blueprint({})
        picks = blueprint.walk(following(self.sample))
        unused = self.blueprints.unused_parameters(blueprint, picks, missing)
        used = [decision for label, (decision, _) in picks.items() if label not in unused]
        unknown = [decision for label, decision in missing.items() if label not in blueprint.decisions]
        for decision in used if blueprint.failure else used + unknown:
            if decision.label not in self.sample:
                raise missing_label(decision, self.sample, blueprint.decisions) from None


def _settle_leftovers(model: torch.nn.Module) -> None:
    """Deal with choices that were made before the constructor ran, and so were not fixed when they were made."""
    from .._util.torch_compat import MODULE_TABLES

    not_the_users = {*MODULE_TABLES, 'trace_args', 'trace_kwargs'}
    for name, module in model.named_modules():
        if isinstance(module, Unbuilt):
            raise module.error
        fields = vars(module)
        if isinstance(module, Branching) or '_layer_arguments' in fields:
            raise made_outside(name, next(iter(decisions_in(module)), ''))
        for key, value in fields.items():
            holds_values = isinstance(value, (list, tuple, dict)) and value and key not in not_the_users
            if holds_values or isinstance(value, ValueChoiceX):
                fields[key] = resolve(value, fixed_index)


def made_outside(name: str, label: str) -> SpaceError:
    """The error for a module with choices that the space's constructor did not create."""
    return SpaceError(
        f'The module {name!r} holds the choice {label!r} but was created outside the constructor of the space, so it '
        'cannot be built again for each candidate. Create it in __init__, or pass in a function that creates it.'
    )
